//! The subscriptions' side of a tracked event: who still owes an outcome, and what the others said.

use std::sync::Arc;
use std::task::{Poll, Waker};

use smallvec::SmallVec;

use super::Delivery;
use crate::context::Caller;
use crate::deadlock::Need;
use crate::event::Key;
use crate::sync::Mutex;
use crate::wait::wake_all;

/// In place of a holder.
const CLOSED: u64 = u64::MAX;

/// Kept small: there is one for each tracked event, and it passes from core to core.
#[derive(Default)]
pub(super) struct Tally {
    /// For each receipt, the subscription that has it. The first is routing's, which is closed only
    /// when all others have been split off.
    holders: SmallVec<u64, 2>,
    open_receipts: u32,
    handled: u32,
    discarded: u32,
    dead_lettered: Vec<(String, String)>,
    waker: Option<Waker>,
    /// A handler waits, and must learn for whom once the event is routed.
    wakes_when_routed: bool,
}

/// One outcome still owed. Dropped without one, it counts as a loss: never as a success.
pub(crate) struct Receipt {
    tally: Arc<Mutex<Tally>>,
    /// Its place among the holders, until it is closed.
    place: Option<u32>,
}

/// A receipt as seen by someone who waits for it.
pub(crate) struct Owed {
    tally: Arc<Mutex<Tally>>,
    place: usize,
    pub(crate) key: Option<Key>,
}

impl Tally {
    /// A new tally, and routing's receipt.
    pub(super) fn open() -> (Arc<Mutex<Self>>, Receipt) {
        let holders = SmallVec::from([Caller::ROUTING]);
        let tally = Arc::new(Mutex::new(Self { holders, open_receipts: 1, ..Self::default() }));
        (tally.clone(), Receipt { tally, place: Some(0) })
    }

    pub(super) fn delivery(&self) -> Delivery {
        Delivery {
            handled: self.handled as usize,
            discarded: self.discarded as usize,
            dead_lettered: self.dead_lettered.clone(),
            would_deadlock: false,
        }
    }

    /// What it leaves in `waker` is to be dropped outside the lock.
    pub(super) fn poll(
        &mut self,
        waker: &mut Option<Waker>,
        is_in_handler: bool,
    ) -> Poll<Delivery> {
        if self.open_receipts == 0 {
            return Poll::Ready(self.delivery());
        }
        std::mem::swap(&mut self.waker, waker);
        self.wakes_when_routed = is_in_handler;
        Poll::Pending
    }

    /// The outcomes still owed for an event with this key. There are none until it is routed.
    pub(super) fn needs(tally: &Arc<Mutex<Self>>, key: Option<&Key>) -> Vec<Need> {
        let holders = &tally.lock().holders;
        if holders[0] != CLOSED {
            return Vec::new();
        }
        let open = holders.iter().enumerate().filter(|(_, holder)| **holder != CLOSED);
        let owed = |place| Owed { tally: tally.clone(), place, key: key.cloned() };
        open.map(|(place, holder)| Need::OutcomeFrom(*holder, owed(place))).collect()
    }
}

impl Owed {
    pub(crate) fn is_open(&self) -> bool {
        self.tally.lock().holders[self.place] != CLOSED
    }
}

impl Receipt {
    /// Another receipt for the same event, for that subscription.
    pub(crate) fn split(&self, holder: u64) -> Self {
        let mut tally = self.tally.lock();
        let place = Some(tally.holders.len() as u32);
        tally.holders.push(holder);
        tally.open_receipts += 1;
        Self { tally: self.tally.clone(), place }
    }

    /// Whether anyone can still learn the outcome. Once false, it stays so.
    ///
    /// Each open receipt holds the tally once, and is counted under its lock, so any further holder
    /// is a `Tracked`, or one that is about to let go.
    pub(crate) fn is_awaited(&self) -> bool {
        let tally = self.tally.lock();
        Arc::strong_count(&self.tally) > tally.open_receipts as usize
    }

    /// Closes a receipt that stands for no outcome.
    pub(crate) fn routed(mut self) {
        self.close(|_| {});
    }

    pub(crate) fn handled(mut self) {
        self.close(|tally| tally.handled += 1);
    }

    pub(crate) fn dead_lettered(mut self, subscription: &str, cause: &str) {
        self.close(|tally| tally.dead_lettered.push((subscription.into(), cause.into())));
    }

    fn close(&mut self, record: impl FnOnce(&mut Tally)) {
        let Some(place) = self.place.take() else { return };
        let mut tally = self.tally.lock();
        record(&mut tally);
        tally.holders[place as usize] = CLOSED;
        tally.open_receipts -= 1;
        let has_news = tally.open_receipts == 0 || place == 0 && tally.wakes_when_routed;
        let waker = tally.waker.take_if(|_| has_news);
        drop(tally);
        wake_all(waker);
    }
}

impl Drop for Receipt {
    fn drop(&mut self) {
        self.close(|tally| tally.discarded += 1);
    }
}
