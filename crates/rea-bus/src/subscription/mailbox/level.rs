//! A queue's ready entries of one priority, oldest first.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use super::queue::{Arrival, SlotId};

/// An entry that has left it is skipped when it comes to the top.
pub(super) struct Level {
    pub(super) priority: u8,
    /// Most become ready as they arrive, and so need no sorting.
    in_order: VecDeque<(Arrival, SlotId)>,
    late: BinaryHeap<Reverse<(Arrival, SlotId)>>,
}

impl Level {
    pub(super) fn new(priority: u8) -> Self {
        Self { priority, in_order: VecDeque::new(), late: BinaryHeap::new() }
    }

    pub(super) fn push(&mut self, ready: (Arrival, SlotId)) {
        match self.in_order.back() {
            Some(last) if *last > ready => self.late.push(Reverse(ready)),
            _ => self.in_order.push_back(ready),
        }
    }

    pub(super) fn first(
        &mut self,
        is_here: impl Fn((Arrival, SlotId)) -> bool,
    ) -> Option<(Arrival, SlotId)> {
        while self.in_order.front().is_some_and(|first| !is_here(*first)) {
            self.in_order.pop_front();
        }
        while self.late.peek().is_some_and(|Reverse(first)| !is_here(*first)) {
            self.late.pop();
        }
        self.in_order
            .front()
            .into_iter()
            .chain(self.late.peek().map(|Reverse(first)| first))
            .min()
            .copied()
    }
}
