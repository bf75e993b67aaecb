//! Tracked publishing: learning what every subscriber did with one event.

use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use super::receipt::{Receipt, Tally};
use crate::bus::Core;
use crate::context;
use crate::deadlock::Wait;
use crate::event::Key;
use crate::sync::Mutex;
use crate::wait::{block_on, block_until};

/// Resolves when every subscription that accepted the event has an outcome for it.
///
/// Dropping it stops the tracking, not the event. A handler that waits for an event which needs its
/// own turn, by key, at concurrency 1 or through other handlers that wait, is told so by
/// [`Delivery::would_deadlock`]. A handler that has polled it counts as waiting until it resolves, is
/// dropped or is polled elsewhere.
///
/// ```
/// let bus = rea_bus::Bus::new();
/// let (own, (tell, told)) = (bus.clone(), std::sync::mpsc::channel());
/// let _steps = bus.subscribe::<u32>("step").handle(move |step| {
///     if *step.payload() == 1 {
///         let next = own.event("step", 2_u32).publish_tracked_blocking().unwrap();
///         tell.send(next.wait_blocking()).unwrap();
///     }
/// })?;
/// bus.publish_blocking("step", 1_u32)?;
/// assert!(told.recv()?.would_deadlock);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[must_use = "await it, or publish without tracking"]
pub struct Tracked {
    /// Dropped first, so that the list of waits never holds the last of `tally`, and its waker.
    wait: Option<Box<Wait>>,
    tally: Arc<Mutex<Tally>>,
    core: Weak<Core>,
    key: Option<Key>,
}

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
    /// The wait was given up, as a subscription cannot get to the event until the waiting handler,
    /// filter or hook returns. The event is still on its way, and the other fields count the outcomes
    /// so far. Publish without waiting, or pass the [`Tracked`] to another task.
    pub would_deadlock: bool,
}

impl Delivery {
    /// Whether at least one subscription handled it, and none lost it, gave up on it or still owes it.
    pub fn is_handled(&self) -> bool {
        self.handled > 0
            && self.discarded == 0
            && self.dead_lettered.is_empty()
            && !self.would_deadlock
    }
}

impl Tracked {
    /// The receipt is routing's own; it splits one off for each subscription.
    pub(super) fn new(core: Weak<Core>, key: Option<Key>) -> (Self, Receipt) {
        let (tally, receipt) = Tally::open();
        (Self { wait: None, tally, core, key }, receipt)
    }

    /// Waits on this thread.
    pub fn wait_blocking(self) -> Delivery {
        block_on(self)
    }

    /// Waits on this thread for at most `timeout`. After `None` it can be waited for again.
    pub fn wait_timeout(&mut self, timeout: Duration) -> Option<Delivery> {
        let delivery = block_until(Instant::now().checked_add(timeout), &mut *self);
        self.wait = None;
        delivery
    }
}

impl Future for Tracked {
    type Output = Delivery;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Delivery> {
        let (mut waker, is_in_handler) = (Some(cx.waker().clone()), context::current().is_some());
        let mut wait = self.wait.take();
        wait.iter_mut().for_each(|wait| wait.lift());
        let polled = self.tally.lock().poll(&mut waker, is_in_handler);
        if polled.is_pending() && is_in_handler {
            let mut wait = wait.unwrap_or_else(|| Box::new(Wait::new(|| self.core.upgrade())));
            if wait.is_hopeless(Tally::needs(&self.tally, self.key.as_ref()), cx) {
                let so_far = self.tally.lock().delivery();
                return Poll::Ready(Delivery { would_deadlock: true, ..so_far });
            }
            self.wait = Some(wait);
        }
        polled
    }
}

impl std::fmt::Debug for Tracked {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Tracked").finish_non_exhaustive()
    }
}
