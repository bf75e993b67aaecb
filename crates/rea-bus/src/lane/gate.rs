//! Where publishers wait for room: in the lane, or in one subscription's buffer.

use std::sync::Arc;
use std::task::Waker;

use foldhash::HashMap;
use smol_str::SmolStr;

use crate::event::Key;
use crate::sync::Mutex;
use crate::wait::{Place, WaitList, wake_all};

pub(crate) struct Gate {
    /// The subscription behind it, or `None` for the lane's own.
    pub(crate) owner: Option<SmolStr>,
    state: Mutex<State>,
}

struct State {
    room: Room,
    /// Its subscription is paused, so waiting for it would be waiting for a person.
    stalled: bool,
    waiters: WaitList,
}

/// How a gate counts.
pub(crate) enum Room {
    /// Not at all: it stands in publishers' way only while its buffer is full.
    None,
    /// One credit for each event from publishing until it leaves the buffer.
    Credits(usize),
    /// One credit for each distinct key, with the number of events that share it.
    Keys { free: usize, events: HashMap<Key, u32> },
}

/// Why a publisher may not pass.
pub(crate) struct Shut {
    pub(crate) gate: Arc<Gate>,
    pub(crate) stalled: bool,
}

/// A gate as its lane holds it, under the intake's lock.
pub(crate) struct Toll {
    pub(crate) gate: Arc<Gate>,
    /// Credits already taken from the gate, so that most events need not lock it.
    prepaid: usize,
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
        let has_room = match &mut state.room {
            Room::None => false,
            Room::Credits(free) => {
                self.prepaid = std::mem::take(free);
                self.prepaid > 0
            }
            Room::Keys { free, events } => *free > 0 || key.is_some_and(|k| events.contains_key(k)),
        };
        if has_room {
            return Ok(());
        }
        if let Some(waiter) = waiter.filter(|_| !state.stalled) {
            waiter.enter(&self.gate, &mut state.waiters);
        }
        Err(Shut { gate: self.gate.clone(), stalled: state.stalled })
    }

    /// Takes the room that `check` found.
    #[inline]
    pub(crate) fn pay(&mut self, key: Option<&Key>) {
        if self.prepaid > 0 {
            self.prepaid -= 1;
        } else if let Room::Keys { free, events } = &mut self.gate.state.lock().room {
            // `check` may have passed on a key that has left since; that freed the credit used here.
            let sharing = key.map(|key| events.entry(key.clone()).or_default());
            if sharing.as_ref().is_none_or(|count| **count == 0) {
                *free -= 1;
            }
            if let Some(count) = sharing {
                *count += 1;
            }
        }
    }
}

impl Gate {
    pub(crate) fn new(owner: Option<SmolStr>, room: Room) -> Arc<Self> {
        let state = Mutex::new(State { room, stalled: false, waiters: WaitList::default() });
        Arc::new(Self { owner, state })
    }

    /// Gives back the room of `count` events with this key, which have left the buffer.
    pub(crate) fn release(&self, key: Option<&Key>, count: usize, wakers: &mut Vec<Waker>) {
        let mut state = self.state.lock();
        let freed = match &mut state.room {
            Room::None => 0,
            Room::Credits(free) => {
                *free += count;
                count
            }
            Room::Keys { free, events } => {
                let freed = match key.and_then(|key| Some((key, events.get_mut(key)?))) {
                    None => count,
                    Some((_, sharing)) if *sharing as usize > count => {
                        *sharing -= count as u32;
                        0
                    }
                    Some((key, _)) => usize::from(events.remove(key).is_some()),
                };
                *free += freed;
                freed
            }
        };
        state.waiters.take(freed, wakers);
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
