//! Events that a subscription gave up on.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use smol_str::SmolStr;

use super::Failure;
use crate::bus::unique_id;
use crate::event::{Event, EventId, Payload};

/// An event that failed for good, kept until it is replayed or dropped.
///
/// ```
/// use rea_bus::{Bus, Failure};
///
/// let bus = Bus::new();
/// let mail = bus.subscribe::<u32>("order.paid").handle(|_| {
///     Err::<(), _>(Failure::permanent("no such address"))
/// })?;
/// bus.event("order.paid", 42_u32).publish_tracked_blocking()?.wait_blocking();
///
/// let letters = mail.dead_letters();
/// assert_eq!(letters[0].cause(), "no such address");
/// assert_eq!(letters[0].event::<u32>().unwrap().payload(), &42);
/// assert_eq!(mail.drop_dead_letters(&letters), 1);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct DeadLetter(Arc<Letter<dyn Any + Send + Sync>>);

struct Letter<E: ?Sized> {
    number: u64,
    subscription: SmolStr,
    topic: SmolStr,
    id: EventId,
    failure: Failure,
    attempts: u32,
    event: E,
}

impl DeadLetter {
    pub(super) fn new<T: Payload>(
        subscription: SmolStr,
        event: Event<T>,
        failure: Failure,
        attempts: u32,
    ) -> Self {
        let (number, topic, id) = (unique_id(), event.header.topic.clone(), event.id());
        Self(Arc::new(Letter { number, subscription, topic, id, failure, attempts, event }))
    }

    /// Later letters have higher numbers.
    pub(super) fn number(&self) -> u64 {
        self.0.number
    }

    /// The event, if `T` is the subscription's payload type.
    pub fn event<T: Payload>(&self) -> Option<&Event<T>> {
        self.0.event.downcast_ref()
    }

    /// The event's id.
    pub fn id(&self) -> EventId {
        self.0.id
    }

    /// The event's topic.
    pub fn topic(&self) -> &str {
        &self.0.topic
    }

    /// The name of the subscription that gave up.
    pub fn subscription(&self) -> &str {
        &self.0.subscription
    }

    /// The last attempt's error.
    pub fn cause(&self) -> &str {
        self.0.failure.cause()
    }

    /// How often the handler was tried.
    pub fn attempts(&self) -> u32 {
        self.0.attempts
    }
}

impl fmt::Debug for DeadLetter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeadLetter")
            .field("subscription", &self.subscription())
            .field("topic", &self.topic())
            .field("id", &self.id())
            .field("cause", &self.cause())
            .field("attempts", &self.attempts())
            .finish_non_exhaustive()
    }
}
