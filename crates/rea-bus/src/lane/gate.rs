//! Where publishers wait for room: in the lane, or in one subscription's buffer.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::Waker;

use smol_str::SmolStr;

use super::Segment;
use super::listing::Listing;
use crate::event::Key;
use crate::sync::Mutex;
use crate::wait::{Place, WaitList, wake_all};

/// A gate that counts has a credit for each place in the buffer, taken from publishing until the
/// event leaves. One that does not count has none, and stands only while its buffer is full.
pub(crate) struct Gate {
    /// The id and name of the subscription behind it, or `None` for the lane's own.
    pub(crate) owner: Option<(u64, SmolStr)>,
    pub(super) counting: Counting,
    /// The keys of events before this position of the lane are listed, or have left.
    pub(super) listed_before: AtomicU64,
    pub(super) state: Mutex<State>,
}

#[derive(Default, Clone, Copy)]
pub(crate) struct Counting {
    /// Events with one key share a credit, once that key is *listed* for each of them.
    ///
    /// An event that is paid for in advance takes a whole credit, and its key is listed later: by
    /// routing, many at once, or by a publisher that runs out of credits. So publishers look no key
    /// up while there is room.
    pub(crate) by_key: bool,
    /// It serves one lane, which may therefore take credits in advance. Several lanes pay event by
    /// event, and each may overdraw it by one.
    pub(crate) in_advance: bool,
}

#[derive(Default)]
pub(super) struct State {
    /// Below 0 after the buffer was shrunk, or dead letters were replayed into it.
    pub(super) free: isize,
    /// Only if it counts by key.
    listing: Option<Box<Listing>>,
    /// Its subscription is paused, so waiting for it could take any time.
    pub(super) stalled: bool,
    /// Nobody passes, whatever the room, until its subscription has caught up with merging.
    pub(super) barred: bool,
    pub(super) waiters: WaitList,
}

impl Gate {
    pub(crate) fn new(owner: Option<(u64, SmolStr)>, counting: Counting) -> Arc<Self> {
        let state = State { listing: counting.by_key.then(Box::default), ..State::default() };
        Arc::new(Self {
            owner,
            counting,
            listed_before: AtomicU64::new(0),
            state: Mutex::new(state),
        })
    }

    /// Takes one event's room, whether or not there is any.
    pub(crate) fn charge(&self, key: Option<&Key>) {
        let mut state = self.state.lock();
        state.free += state.list(key.cloned()) - 1;
    }

    /// Lists the keys of a segment that is being routed. Returns whether any two events that hold
    /// room share a key; if not, there is nothing to replace.
    pub(crate) fn list_keys<T>(&self, segment: &Segment<T>, wakers: &mut Vec<Waker>) -> bool {
        let (batch, mut state) = (&segment.routed.batch, self.state.lock());
        if self.counting.in_advance {
            let batch_end = batch.headers.position + batch.len() as u64;
            let listed = segment.count_before(self.listed_before.fetch_max(batch_end, Relaxed));
            let spared = state.list(segment.keys(listed..segment.len()).flatten());
            state.add(spared, wakers);
        }
        state.listing.as_ref().is_some_and(|listing| listing.repeats() > 0)
    }

    /// Gives back the room of `count` events with this key, which have left the buffer.
    pub(crate) fn release(&self, key: Option<&Key>, count: usize, wakers: &mut Vec<Waker>) {
        let mut state = self.state.lock();
        let freed = state.unlist(key.filter(|_| self.counting.by_key).cloned(), count);
        state.add(freed, wakers);
    }

    /// Gives back the room of one event for each of `keys`.
    pub(crate) fn release_each(
        &self,
        keys: impl ExactSizeIterator<Item = Option<Key>>,
        wakers: &mut Vec<Waker>,
    ) {
        let mut state = self.state.lock();
        let freed = if self.counting.by_key {
            keys.map(|key| state.unlist(key, 1)).sum()
        } else {
            keys.len() as isize
        };
        state.add(freed, wakers);
    }

    /// Adds credits, or takes some away.
    pub(crate) fn adjust(&self, by: isize, wakers: &mut Vec<Waker>) {
        self.state.lock().add(by, wakers);
    }

    pub(crate) fn set_stalled(&self, stalled: bool, wakers: &mut Vec<Waker>) {
        let mut state = self.state.lock();
        state.stalled = stalled;
        state.waiters.take_all(wakers);
    }

    pub(crate) fn set_barred(&self, barred: bool, wakers: &mut Vec<Waker>) {
        let mut state = self.state.lock();
        state.barred = barred;
        state.waiters.take_all(wakers);
    }

    /// Has every waiter try again.
    pub(crate) fn wake_waiters(&self, wakers: &mut Vec<Waker>) {
        self.state.lock().waiters.take_all(wakers);
    }

    pub(crate) fn waiting(&self) -> usize {
        self.state.lock().waiters.len()
    }

    fn leave(&self, place: Place) {
        let mut next = Vec::new();
        let mut state = self.state.lock();
        let own = state.waiters.leave(place);
        if own.is_none() {
            // It was woken for room that it may not have used: the next in line gets that chance.
            state.waiters.take(1, &mut next);
        }
        drop(state);
        wake_all(next);
    }
}

impl State {
    pub(super) fn is_listed(&self, key: &Key) -> bool {
        self.listing.as_ref().is_some_and(|listing| listing.contains(key))
    }

    /// Lists one event for each of `keys`. Returns how many need no credit of their own.
    #[inline]
    pub(super) fn list(&mut self, keys: impl IntoIterator<Item = Key>) -> isize {
        self.listing.as_mut().map_or(0, |listing| listing.add(keys) as isize)
    }

    /// Returns how many credits these events leave free.
    #[inline]
    fn unlist(&mut self, key: Option<Key>, count: usize) -> isize {
        match (&mut self.listing, key) {
            (Some(listing), Some(key)) => listing.remove(key, count).into(),
            _ => count as isize,
        }
    }

    #[inline]
    fn add(&mut self, credits: isize, wakers: &mut Vec<Waker>) {
        self.free += credits;
        if !self.waiters.is_empty() {
            self.waiters.take(credits.min(self.free).max(0) as usize, wakers);
        }
    }
}

/// One publisher's wait. Dropping it gives up its place and passes on a wake-up that it got.
#[derive(Default)]
pub(crate) struct Waiter {
    /// Before an attempt, the waker to enter; after it, whichever is left over to drop.
    waker: Option<Waker>,
    at: Option<(Arc<Gate>, Place)>,
    /// The place at another gate, to be given up once the lane is unlocked.
    stale: Option<(Arc<Gate>, Place)>,
}

impl Waiter {
    pub(crate) fn before_attempt(&mut self, waker: &Waker) {
        self.waker = Some(waker.clone());
    }

    pub(crate) fn after_attempt(&mut self) {
        self.waker = None;
        if let Some((gate, place)) = self.stale.take() {
            gate.leave(place);
        }
    }

    /// The subscription that it waits for, if it is not routing.
    pub(crate) fn awaited(&self) -> Option<u64> {
        Some(self.at.as_ref()?.0.owner.as_ref()?.0)
    }

    pub(super) fn enter(&mut self, gate: &Arc<Gate>, waiters: &mut WaitList) {
        self.stale = self.at.take_if(|(at, _)| !Arc::ptr_eq(at, gate));
        let mut place = self.at.take().map(|(_, place)| place);
        self.waker = self.waker.take().and_then(|waker| waiters.enter(&mut place, waker));
        self.at = place.map(|place| (gate.clone(), place));
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        if let Some((gate, place)) = self.at.take() {
            gate.leave(place);
        }
    }
}
