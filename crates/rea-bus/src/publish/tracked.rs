//! Tracked publishing: learning what every subscriber did with one event.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use crate::sync::Mutex;
use crate::wait::{block_on, block_until, wake_all};

/// Resolves when every subscription that accepted the event has an outcome for it.
///
/// Dropping it stops the tracking, not the event. A handler that waits for an event which needs its
/// own turn, by key or at concurrency 1, waits for ever: give such a wait a timeout.
#[must_use = "await it, or publish without tracking"]
pub struct Tracked(Arc<Mutex<Tally>>);

/// What became of a tracked event.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Delivery {
    /// How many subscriptions handled it, or handled the newer event that replaced it.
    pub handled: usize,
    /// How many lost it: to an overflow policy, to unsubscribing or to shutdown.
    pub discarded: usize,
    /// The subscriptions that gave up on it, each with the cause.
    pub dead_lettered: Vec<(String, String)>,
}

impl Delivery {
    /// Whether at least one subscription handled it, and none lost it or gave up on it.
    pub fn is_handled(&self) -> bool {
        self.handled > 0 && self.discarded == 0 && self.dead_lettered.is_empty()
    }
}

#[derive(Default)]
struct Tally {
    open_receipts: usize,
    delivery: Delivery,
    waker: Option<Waker>,
}

/// One outcome still owed. Dropped without one, it counts as a loss: never as a success.
pub(crate) struct Receipt(Option<Arc<Mutex<Tally>>>);

impl Tracked {
    /// The receipt is routing's own; it splits one off for each subscription.
    pub(super) fn new() -> (Self, Receipt) {
        let tally = Arc::new(Mutex::new(Tally { open_receipts: 1, ..Tally::default() }));
        (Self(tally.clone()), Receipt(Some(tally)))
    }

    /// Waits on this thread.
    pub fn wait_blocking(self) -> Delivery {
        block_on(self)
    }

    /// Waits on this thread for at most `timeout`. After `None` it can be waited for again.
    pub fn wait_timeout(&mut self, timeout: Duration) -> Option<Delivery> {
        block_until(Instant::now().checked_add(timeout), self)
    }
}

impl Future for Tracked {
    type Output = Delivery;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Delivery> {
        let mut waker = Some(cx.waker().clone());
        let mut tally = self.0.lock();
        if tally.open_receipts == 0 {
            return Poll::Ready(tally.delivery.clone());
        }
        std::mem::swap(&mut tally.waker, &mut waker);
        Poll::Pending
    }
}

impl std::fmt::Debug for Tracked {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Tracked").finish_non_exhaustive()
    }
}

impl Receipt {
    pub(crate) fn split(&self) -> Self {
        Self(self.0.clone().inspect(|tally| tally.lock().open_receipts += 1))
    }

    /// Closes a receipt that stands for no outcome.
    pub(crate) fn routed(mut self) {
        self.close(|_| {});
    }

    pub(crate) fn handled(mut self) {
        self.close(|delivery| delivery.handled += 1);
    }

    pub(crate) fn dead_lettered(mut self, subscription: &str, cause: &str) {
        self.close(|delivery| delivery.dead_lettered.push((subscription.into(), cause.into())));
    }

    fn close(&mut self, record: impl FnOnce(&mut Delivery)) {
        let Some(tally) = self.0.take() else { return };
        let mut tally = tally.lock();
        record(&mut tally.delivery);
        tally.open_receipts -= 1;
        let waker = if tally.open_receipts == 0 { tally.waker.take() } else { None };
        drop(tally);
        wake_all(waker);
    }
}

impl Drop for Receipt {
    fn drop(&mut self) {
        self.close(|delivery| delivery.discarded += 1);
    }
}
