//! Subscriptions.
//!
//! The [`mailbox`] is the state machine: what is queued, what may run next, what becomes of a
//! failure. A [`Subscriber`] is the shell around it that locks, wakes and sets timers. Events come
//! in through [`offer`], and go out through [`blocking`], [`future`] or [`stream`].

mod blocking;
mod builder;
mod dead_letter;
mod future;
mod handle;
mod lifecycle;
mod mailbox;
mod offer;
mod retry;
mod rules;
mod stream;
mod subscriber;
mod verdict;

pub use builder::{SubscribeError, SubscriptionBuilder};
pub use dead_letter::DeadLetter;
pub use handle::Subscription;
pub(crate) use lifecycle::{AnySubscriber, Until, wait_until};
pub use retry::Retry;
pub use rules::Overflow;
pub use stream::{EventStream, TryRecvError};
pub(crate) use subscriber::Subscriber;
pub use verdict::{BatchVerdict, Failure, Verdict};
