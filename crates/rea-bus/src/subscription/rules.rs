//! A subscription's settings, once they are checked.

use std::sync::Arc;
use std::time::Duration;

use smol_str::SmolStr;

use super::Retry;
use crate::lane::Gate;

/// What happens to a new event when a subscription's buffer is full.
///
/// Capacity counts waiting events, not those inside the handler.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Overflow {
    /// Publishers of this subscription's topics wait. Nothing is lost.
    ///
    /// A capacity below [`LANE_CAPACITY`](crate::LANE_CAPACITY) is held exactly. A larger buffer
    /// also takes the events that were already on their way when it filled: at most two lanes'
    /// worth more.
    Wait,
    /// The new event is discarded.
    DropNewest,
    /// The oldest waiting event is discarded.
    DropOldest,
    /// An event replaces the waiting one with the same key, full or not. It takes that one's place
    /// in the queue, and the higher of their priorities; see also
    /// [`merge`](crate::SubscriptionBuilder::merge). Events with a new key, or none, wait for room.
    LatestPerKey,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Batching {
    pub(super) max_events: usize,
    pub(super) max_wait: Duration,
}

impl Batching {
    pub(super) const SINGLE: Self = Self { max_events: 1, max_wait: Duration::ZERO };
}

pub(super) struct Rules {
    pub(super) capacity: usize,
    pub(super) concurrency: u32,
    pub(super) overflow: Overflow,
    /// Whether the handler can run over events where they lie, in their batch.
    pub(super) borrows: bool,
    /// Whether publishers pay at the gate for each event. If not, it stands only while full.
    pub(super) gate_counts: bool,
    pub(super) gate: Arc<Gate>,
    pub(super) batching: Batching,
    pub(super) retry: Retry,
    pub(super) max_dead_letters: usize,
    pub(super) name: SmolStr,
}

impl Rules {
    /// One call at a time means one order for all events, not just for each key.
    #[inline]
    pub(super) fn is_serial(&self) -> bool {
        self.concurrency == 1
    }

    /// Room in a counted buffer comes back only when a slice ends, so slices stay a small part of it.
    #[inline]
    pub(super) fn longest_slice(&self) -> usize {
        if self.gate_counts { (self.capacity / 8).max(1) } else { usize::MAX }
    }

    /// Whether the queue must know which events share a key even when all priorities are equal.
    pub(super) fn tracks_keys(&self) -> bool {
        !self.is_serial() || self.batching.max_events > 1 || self.overflow == Overflow::LatestPerKey
    }
}
