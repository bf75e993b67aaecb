//! The user's handle on a live subscription.

use std::fmt;
use std::sync::Arc;

use super::{AnySubscriber, DeadLetter, SubscribeError, Until, wait_until};
use crate::observe::{Histogram, SubscriptionStats};
use crate::wait::block_on;

/// A live subscription. Dropping it unsubscribes at once: what was still queued is discarded, and
/// counted. [`close`](Self::close) drains first.
///
/// ```
/// # let bus = rea_bus::Bus::new();
/// let mail = bus.subscribe::<u32>("order.paid").name("mail").handle(|_| {})?;
/// mail.set_capacity(100)?;
/// bus.publish_blocking("order.paid", 42_u32)?;
///
/// let last = mail.close_blocking();
/// assert_eq!((last.name.as_str(), last.capacity, last.counts.handled), ("mail", Some(100), 1));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[must_use = "dropping a subscription ends it; keep it, or call `detach`"]
pub struct Subscription {
    subscriber: Arc<dyn AnySubscriber>,
    ends_on_drop: bool,
}

impl Subscription {
    pub(super) fn new(subscriber: Arc<dyn AnySubscriber>) -> Self {
        Self { subscriber, ends_on_drop: true }
    }

    /// The name that it was given, or else its pattern and a number.
    pub fn name(&self) -> &str {
        self.subscriber.name()
    }

    /// Its counters now.
    pub fn stats(&self) -> SubscriptionStats {
        self.subscriber.stats(&mut Histogram::default()).0
    }

    /// Whether it still takes events. A shutdown ends that, and so does [`Overflow::Fail`](crate::Overflow::Fail).
    pub fn is_live(&self) -> bool {
        self.subscriber.is_live()
    }

    /// Changes its buffer's capacity while it is live. If that now holds too many, `DropOldest`
    /// discards the excess, and the other policies take no more until it has drained.
    pub fn set_capacity(&self, capacity: usize) -> Result<(), SubscribeError> {
        self.subscriber.clone().set_capacity(capacity)
    }

    /// Discards the tracked events that wait, for a retry too, and stays live. It is for a store whose
    /// events have become another process's. Returns whether nothing waits or runs any more; until
    /// then, call it again.
    pub fn discard_waiting(&self) -> bool {
        self.subscriber.clone().discard_waiting();
        let counts = self.stats().counts;
        counts.queued + counts.in_flight == 0
    }

    /// Keeps it for the life of the bus.
    pub fn detach(mut self) {
        self.ends_on_drop = false;
    }

    /// Handles all that was published before this call, then ends. When it returns, no call is
    /// running or will start, and the handler is dropped.
    ///
    /// Dropping the future is like dropping the subscription. Where waiting would deadlock, as in
    /// the subscription's own handler, it returns at once and the draining goes on. A subscription
    /// whose dead letters are full cannot drain, and discards the rest.
    pub fn close(self) -> impl Future<Output = SubscriptionStats> + Send {
        self.subscriber.clone().begin_close();
        self.gone()
    }

    /// As [`close`](Self::close), blocking this thread.
    pub fn close_blocking(self) -> SubscriptionStats {
        block_on(self.close())
    }

    /// Discards what is queued, as dropping does, and also waits for the running calls to return.
    pub fn abort(self) -> impl Future<Output = SubscriptionStats> + Send {
        self.subscriber.clone().end();
        self.gone()
    }

    async fn gone(mut self) -> SubscriptionStats {
        wait_until(&*self.subscriber, Until::Gone).await;
        self.ends_on_drop = false;
        self.stats()
    }

    /// The events that it gave up on, oldest first.
    pub fn dead_letters(&self) -> Vec<DeadLetter> {
        self.subscriber.dead_letters()
    }

    /// Queues these dead letters again, for this subscription alone, behind what waits now.
    /// Returns how many of them it still held.
    pub fn replay_dead_letters(&self, letters: &[DeadLetter]) -> usize {
        self.subscriber.clone().remove_dead_letters(letters, true)
    }

    /// Forgets these dead letters. Returns how many of them it still held.
    pub fn drop_dead_letters(&self, letters: &[DeadLetter]) -> usize {
        self.subscriber.clone().remove_dead_letters(letters, false)
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        if self.ends_on_drop {
            self.subscriber.clone().end();
        }
    }
}

impl fmt::Debug for Subscription {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Subscription").field(&self.name()).finish()
    }
}
