//! Why a publish did not happen.

use std::fmt;

use crate::lane::{Gate, Shut};
use crate::topic::TopicError;

/// A publish that reached nobody. It hands the payload back.
pub struct PublishError<T> {
    refusal: Box<Refusal>,
    payload: T,
}

/// The cause of a [`PublishError`].
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Refusal {
    /// The topic breaks the grammar.
    InvalidTopic(TopicError),
    /// There is no room now, and the call does not wait.
    Full {
        /// The subscription whose buffer is full, or `None` if routing is behind.
        subscription: Option<String>,
    },
    /// There was no room before the timeout.
    TimedOut {
        /// The subscription whose buffer is full, or `None` if routing is behind.
        subscription: Option<String>,
    },
    /// A subscription's buffer is full and the subscription is paused, so waiting would not help.
    Stalled {
        /// Its name.
        subscription: String,
    },
    /// The wait could never end: a handler publishes into a cycle of full buffers, or a filter or
    /// hook, which routing waits for, would have to wait itself.
    WouldDeadlock {
        /// The subscription whose buffer is full, or `None` if routing is behind.
        subscription: Option<String>,
    },
    /// The bus is shutting down, or has.
    ShutDown,
}

impl Refusal {
    #[cold]
    pub(crate) fn at(gate: &Gate, shut: Shut) -> Box<Self> {
        Box::new(match (gate.owner.as_ref().map(|(_, name)| name.to_string()), shut) {
            (Some(subscription), Shut::Stalled) => Self::Stalled { subscription },
            (subscription, _) => Self::Full { subscription },
        })
    }
}

impl<T> PublishError<T> {
    pub(super) fn new(refusal: Box<Refusal>, payload: T) -> Self {
        Self { refusal, payload }
    }

    /// Why it was refused.
    pub fn refusal(&self) -> &Refusal {
        &self.refusal
    }

    /// The payload that was not published.
    pub fn into_payload(self) -> T {
        self.payload
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let place = |subscription: &Option<String>| match subscription {
            Some(name) => format!("the buffer of subscription {name:?}"),
            None => "the queue of events awaiting routing".into(),
        };
        match self {
            Self::InvalidTopic(error) => error.fmt(f),
            Self::Full { subscription } => {
                write!(f, "{} is full; try again, or use a publish that waits", place(subscription))
            }
            Self::TimedOut { subscription } => {
                write!(f, "{} stayed full until the timeout; try again", place(subscription))
            }
            Self::Stalled { subscription } => write!(
                f,
                "subscription {subscription:?} is full and paused; try again once its breaker closes, or replay or drop its dead letters"
            ),
            Self::WouldDeadlock { subscription } => write!(
                f,
                "{} is full, and cannot drain while this call waits; enlarge a buffer in the cycle, or give one a policy that drops",
                place(subscription)
            ),
            Self::ShutDown => f.write_str("the bus is shut down; publish before calling shutdown"),
        }
    }
}

impl<T> fmt::Display for PublishError<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.refusal.fmt(f)
    }
}

/// Leaves the payload out: it need not be `Debug`, and may hold secrets.
impl<T> fmt::Debug for PublishError<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PublishError").field(&self.refusal).finish()
    }
}

impl<T> std::error::Error for PublishError<T> {}
