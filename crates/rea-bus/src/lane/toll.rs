//! A publisher's side of a gate: checking for room, and paying for it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::gate::{Gate, State, Waiter};
use crate::event::Key;

/// A gate as its lane holds it, under the intake's lock.
pub(crate) struct Toll {
    pub(crate) gate: Arc<Gate>,
    /// Credits already taken from the gate, so that most events need not lock it.
    prepaid: usize,
    unlisted: Unlisted,
}

/// Why a publisher may not pass.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Shut {
    Full,
    Stalled,
}

impl Toll {
    pub(crate) fn new(gate: Arc<Gate>) -> Self {
        Self { gate, prepaid: 0, unlisted: Unlisted::default() }
    }

    /// Checks for room. Without any, `waiter` is entered before the gate's lock is released.
    #[inline]
    pub(crate) fn check(
        &mut self,
        key: Option<&Key>,
        waiter: Option<&mut Waiter>,
    ) -> Result<(), Shut> {
        if self.prepaid > 0 { Ok(()) } else { self.check_at_gate(key, waiter) }
    }

    fn check_at_gate(
        &mut self,
        key: Option<&Key>,
        waiter: Option<&mut Waiter>,
    ) -> Result<(), Shut> {
        let mut state = self.gate.state.lock();
        if !state.barred {
            if state.free <= 0 {
                self.unlisted.list(&self.gate, &mut state);
            }
            if state.free > 0 && self.gate.counting.in_advance {
                self.prepaid = std::mem::take(&mut state.free) as usize;
                return Ok(());
            }
            if state.free > 0 || key.is_some_and(|key| state.is_listed(key)) {
                return Ok(());
            }
            if state.stalled {
                return Err(Shut::Stalled);
            }
        }
        waiter.into_iter().for_each(|waiter| waiter.enter(&self.gate, &mut state.waiters));
        Err(Shut::Full)
    }

    /// Takes the room that `check` found, for the event at this position of the lane. If that was a
    /// key which has left since, its credit is free.
    #[inline]
    pub(crate) fn pay(&mut self, key: Option<&Key>, position: u64) {
        let Some(left) = self.prepaid.checked_sub(1) else {
            // `check` has listed all earlier keys, and routing cannot see this event yet.
            self.gate.listed_before.fetch_max(position + 1, Relaxed);
            return self.gate.charge(key);
        };
        self.prepaid = left;
        if let Some(key) = key.filter(|_| self.gate.counting.by_key) {
            self.unlisted.push(position, key.clone(), &self.gate);
        }
    }

    /// Gives back what was taken in advance.
    pub(crate) fn refund(&mut self) {
        let mut state = self.gate.state.lock();
        self.unlisted.list(&self.gate, &mut state);
        state.free += std::mem::take(&mut self.prepaid) as isize;
    }
}

/// The keys of prepaid events that routing may not have listed yet, by their positions in the lane.
#[derive(Default)]
struct Unlisted(VecDeque<(u64, Key)>);

impl Unlisted {
    #[inline]
    fn push(&mut self, position: u64, key: Key, gate: &Gate) {
        if self.0.len() == self.0.capacity() {
            self.forget_listed(gate);
        }
        self.0.push_back((position, key));
    }

    fn forget_listed(&mut self, gate: &Gate) {
        let listed_before = gate.listed_before.load(Relaxed);
        self.0.drain(..self.0.partition_point(|(position, _)| *position < listed_before));
    }

    /// It need wake nobody for the credits that this frees: they were free before, which woke a
    /// waiter, and each that gets through wakes the next.
    fn list(&mut self, gate: &Gate, state: &mut State) {
        self.forget_listed(gate);
        if let Some((last, _)) = self.0.back() {
            gate.listed_before.fetch_max(last + 1, Relaxed);
            state.free += state.list(self.0.drain(..).map(|(_, key)| key));
        }
    }
}
