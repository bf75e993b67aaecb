//! A private way onto the bus, for events that are kept elsewhere.

use std::fmt;
use std::sync::Arc;

use crate::event::Payload;
use crate::lane::Lane;
use crate::{Bus, Draft, SubscriptionBuilder};

/// What is published through an inlet reaches only what was subscribed through it. A store can
/// thus give each subscriber its own events, under their own topics, as `rea-log` does.
///
/// Such a subscription shares the bus's workers, snapshot and shutdown. It keeps no dead letters:
/// the store has the event, and learns of its failure from the [`Delivery`](crate::Delivery).
///
/// ```
/// let bus = rea_bus::Bus::new();
/// let others = bus.subscribe::<u32>("order.paid").handle(|_| {})?;
/// let inlet = bus.inlet::<u32>("mail");
/// let mail = inlet.subscribe("order.paid").handle(|_| {})?;
///
/// inlet.event("order.paid", 42).publish_blocking()?;
/// assert_eq!(mail.close_blocking().counts.handled, 1);
/// assert_eq!(others.close_blocking().counts.handled, 0);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Inlet<T> {
    bus: Bus,
    lane: Arc<Lane<T>>,
}

impl Bus {
    /// The [`Inlet`] of this name and type. It lasts as long as the bus, so use few names.
    pub fn inlet<T: Payload>(&self, name: &str) -> Inlet<T> {
        Inlet { bus: self.clone(), lane: self.core().lanes.private_lane(self.core(), name) }
    }
}

impl<T: Payload> Inlet<T> {
    /// As [`Bus::subscribe`].
    pub fn subscribe(&self, pattern: &str) -> SubscriptionBuilder<T> {
        SubscriptionBuilder::behind_an_inlet(self.bus.core(), &self.lane, pattern)
    }

    /// As [`Bus::event`].
    #[inline]
    pub fn event<'a>(&'a self, topic: &'a str, payload: T) -> Draft<'a, T> {
        Draft::new(&self.lane, topic, payload)
    }
}

impl<T> fmt::Debug for Inlet<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Inlet").finish_non_exhaustive()
    }
}
