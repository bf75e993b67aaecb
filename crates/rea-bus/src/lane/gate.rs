//! Where publishers wait for room: in the lane, or in one subscription's buffer.

use std::sync::Arc;
use std::task::Waker;

use foldhash::HashMap;
use smol_str::SmolStr;

use crate::event::Key;
use crate::sync::Mutex;
use crate::wait::{Place, WaitList, wake_all};

/// A gate that counts has a credit for each place in the buffer, taken from publishing until the
/// event leaves. One that does not count has none, and stands only while its buffer is full.
pub(crate) struct Gate {
    /// The id and name of the subscription behind it, or `None` for the lane's own.
    pub(crate) owner: Option<(u64, SmolStr)>,
    counting: Counting,
    state: Mutex<State>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Counting {
    /// By event, for one lane, which may therefore take credits in advance.
    Events,
    /// By event, for several lanes. Each may overdraw it by one.
    SharedEvents,
    /// Events with one key share a credit.
    Keys,
}

#[derive(Default)]
struct State {
    /// Below 0 after the buffer was shrunk, or dead letters were replayed into it.
    free: isize,
    events_by_key: HashMap<Key, usize>,
    /// Its subscription is paused, so waiting for it could take any time.
    stalled: bool,
    waiters: WaitList,
}

/// A gate as its lane holds it, under the intake's lock.
pub(crate) struct Toll {
    pub(crate) gate: Arc<Gate>,
    /// Credits already taken from the gate, so that most events need not lock it.
    prepaid: usize,
}

/// Why a publisher may not pass.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Shut {
    Full,
    Stalled,
}

impl Toll {
    pub(crate) fn new(gate: Arc<Gate>) -> Self {
        Self { gate, prepaid: 0 }
    }

    /// Checks for room. Without any, `waiter` is entered before the gate's lock is released.
    #[inline]
    pub(crate) fn check(
        &mut self,
        key: Option<&Key>,
        waiter: Option<&mut Waiter>,
    ) -> Result<(), Shut> {
        if self.prepaid > 0 {
            return Ok(());
        }
        let mut state = self.gate.state.lock();
        if state.free > 0 && self.gate.counting == Counting::Events {
            self.prepaid = std::mem::take(&mut state.free) as usize;
            return Ok(());
        }
        if state.free > 0 || key.is_some_and(|key| state.events_by_key.contains_key(key)) {
            return Ok(());
        }
        if state.stalled {
            return Err(Shut::Stalled);
        }
        waiter.into_iter().for_each(|waiter| waiter.enter(&self.gate, &mut state.waiters));
        Err(Shut::Full)
    }

    /// Takes the room that `check` found. If that was a key which has left since, its credit is free.
    #[inline]
    pub(crate) fn pay(&mut self, key: Option<&Key>) {
        match self.prepaid.checked_sub(1) {
            Some(left) => self.prepaid = left,
            None => self.gate.charge(key),
        }
    }

    /// Gives back what was taken in advance.
    pub(crate) fn refund(&mut self) {
        self.gate.state.lock().free += std::mem::take(&mut self.prepaid) as isize;
    }
}

impl Gate {
    pub(crate) fn new(owner: Option<(u64, SmolStr)>, counting: Counting) -> Arc<Self> {
        Arc::new(Self { owner, counting, state: Mutex::default() })
    }

    /// Takes one event's room, whether or not there is any.
    pub(crate) fn charge(&self, key: Option<&Key>) {
        let mut state = self.state.lock();
        let sharing = key.filter(|_| self.counting == Counting::Keys).map(|key| {
            let sharing = state.events_by_key.entry(key.clone()).or_default();
            *sharing += 1;
            *sharing
        });
        state.free -= isize::from(sharing.unwrap_or(1) == 1);
    }

    /// Gives back the room of `count` events with this key, which have left the buffer.
    pub(crate) fn release(&self, key: Option<&Key>, count: usize, wakers: &mut Vec<Waker>) {
        let mut state = self.state.lock();
        let freed = match key.and_then(|key| Some((key, state.events_by_key.get_mut(key)?))) {
            None => count,
            Some((_, sharing)) if *sharing > count => {
                *sharing -= count;
                0
            }
            Some((key, _)) => usize::from(state.events_by_key.remove(key).is_some()),
        };
        state.add(freed as isize, wakers);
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

    fn enter(&mut self, gate: &Arc<Gate>, waiters: &mut WaitList) {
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
