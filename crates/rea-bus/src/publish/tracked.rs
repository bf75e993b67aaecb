//! Tracked publishing: learning what every subscriber did with one event.

use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use smallvec::{SmallVec, smallvec};

use crate::bus::Core;
use crate::context::{self, Caller};
use crate::deadlock::{Need, Wait};
use crate::event::Key;
use crate::sync::Mutex;
use crate::wait::{block_on, block_until, wake_all};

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
    /// Dropped first, so that the list of waits never holds the last of `tracking`, and its waker.
    wait: Option<Box<Wait>>,
    tracking: Arc<Tracking>,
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

struct Tracking {
    core: Weak<Core>,
    key: Option<Key>,
    tally: Mutex<Tally>,
}

#[derive(Default)]
struct Tally {
    /// For each receipt, the subscription that has it, until it is closed. The first is routing's,
    /// which is closed only when all others have been split off.
    holders: SmallVec<[Option<u64>; 2]>,
    open_receipts: usize,
    delivery: Delivery,
    waker: Option<Waker>,
    /// A handler waits, and must learn for whom once the event is routed.
    wakes_when_routed: bool,
}

/// One outcome still owed. Dropped without one, it counts as a loss: never as a success.
pub(crate) struct Receipt {
    tracking: Arc<Tracking>,
    /// Its place among the holders, until it is closed.
    place: Option<u32>,
}

/// A receipt as seen by someone who waits for it.
pub(crate) struct Owed(Arc<Tracking>, usize);

impl Tracked {
    /// The receipt is routing's own; it splits one off for each subscription.
    pub(super) fn new(core: Weak<Core>, key: Option<Key>) -> (Self, Receipt) {
        let holders = smallvec![Some(Caller::ROUTING)];
        let tally = Mutex::new(Tally { holders, open_receipts: 1, ..Tally::default() });
        let tracking = Arc::new(Tracking { core, key, tally });
        (Self { wait: None, tracking: tracking.clone() }, Receipt { tracking, place: Some(0) })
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

    /// The outcomes still owed. There are none until routing has said by whom.
    fn needs(&self) -> Vec<Need> {
        let holders = &self.tracking.tally.lock().holders;
        if holders[0].is_some() {
            return Vec::new();
        }
        let need = |(place, holder): (usize, &Option<u64>)| {
            Some(Need::OutcomeFrom((*holder)?, Owed(self.tracking.clone(), place)))
        };
        holders.iter().enumerate().filter_map(need).collect()
    }
}

impl Future for Tracked {
    type Output = Delivery;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Delivery> {
        let (mut waker, is_in_handler) = (Some(cx.waker().clone()), context::current().is_some());
        let mut wait = self.wait.take();
        wait.iter_mut().for_each(|wait| wait.lift());
        {
            let mut tally = self.tracking.tally.lock();
            if tally.open_receipts == 0 {
                return Poll::Ready(tally.delivery.clone());
            }
            std::mem::swap(&mut tally.waker, &mut waker);
            tally.wakes_when_routed = is_in_handler;
        }
        if is_in_handler {
            let mut wait =
                wait.unwrap_or_else(|| Box::new(Wait::new(|| self.tracking.core.upgrade())));
            if wait.is_hopeless(self.needs(), cx) {
                let so_far = self.tracking.tally.lock().delivery.clone();
                return Poll::Ready(Delivery { would_deadlock: true, ..so_far });
            }
            self.wait = Some(wait);
        }
        Poll::Pending
    }
}

impl std::fmt::Debug for Tracked {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Tracked").finish_non_exhaustive()
    }
}

impl Owed {
    pub(crate) fn is_open(&self) -> bool {
        self.0.tally.lock().holders[self.1].is_some()
    }

    pub(crate) fn key(&self) -> Option<&Key> {
        self.0.key.as_ref()
    }
}

impl Receipt {
    /// Another receipt for the same event, for that subscription.
    pub(crate) fn split(&self, holder: u64) -> Self {
        let mut tally = self.tracking.tally.lock();
        let place = Some(tally.holders.len() as u32);
        tally.holders.push(Some(holder));
        tally.open_receipts += 1;
        Self { tracking: self.tracking.clone(), place }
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
        let Some(place) = self.place.take() else { return };
        let mut tally = self.tracking.tally.lock();
        record(&mut tally.delivery);
        tally.holders[place as usize] = None;
        tally.open_receipts -= 1;
        let has_news = tally.open_receipts == 0 || place == 0 && tally.wakes_when_routed;
        let waker = tally.waker.take_if(|_| has_news);
        drop(tally);
        wake_all(waker);
    }
}

impl Drop for Receipt {
    fn drop(&mut self) {
        self.close(|delivery| delivery.discarded += 1);
    }
}
