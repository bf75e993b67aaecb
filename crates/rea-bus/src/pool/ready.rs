//! The tasks that wait for a worker.

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};

use super::TaskRef;

/// From a long queue a worker takes several tasks, to keep off the shared lock.
const MAX_HAND: usize = 64;
/// Every so many turns priority does not count, so that it starves nothing, routing least of all.
const TURNS_PER_FAIR_TURN: u64 = 8;

#[derive(Default)]
pub(super) struct Ready {
    pub(super) plain: VecDeque<TaskRef>,
    urgent: BTreeMap<(Reverse<u8>, u64), TaskRef>,
    urgent_arrivals: u64,
    turns: u64,
}

impl Ready {
    #[inline]
    pub(super) fn len(&self) -> usize {
        self.plain.len() + self.urgent.len()
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub(super) fn extend(&mut self, tasks: impl IntoIterator<Item = TaskRef>, priority: u8) {
        if priority == 0 {
            return self.plain.extend(tasks);
        }
        for task in tasks {
            self.urgent_arrivals += 1;
            self.urgent.insert((Reverse(priority), self.urgent_arrivals), task);
        }
    }

    /// Moves the next few tasks to an empty `hand`.
    pub(super) fn deal(&mut self, hand: &mut VecDeque<TaskRef>) {
        if self.urgent.is_empty() {
            let share = (self.plain.len() / MAX_HAND).clamp(1, MAX_HAND).min(self.plain.len());
            return hand.extend(self.plain.drain(..share));
        }
        self.turns += 1;
        if !self.turns.is_multiple_of(TURNS_PER_FAIR_TURN) {
            return hand.extend(self.urgent.pop_first().map(|(_, task)| task));
        }
        let oldest = self.urgent.keys().min_by_key(|(_, arrival)| *arrival).copied();
        hand.extend(
            self.plain
                .pop_front()
                .into_iter()
                .chain(oldest.and_then(|key| self.urgent.remove(&key))),
        );
    }
}
