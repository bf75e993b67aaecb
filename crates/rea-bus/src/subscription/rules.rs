//! A subscription's settings, once they are checked.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::task::Waker;
use std::time::Duration;

use smol_str::SmolStr;

use super::policy::Rate;
use super::{Breaker, Retry};
use crate::clock::Clock;
use crate::event::Key;
use crate::lane::Gate;

/// What happens to a new event when a buffer is full.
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
    /// The new event becomes a [`DeadLetter`](crate::DeadLetter), to be replayed later.
    DeadLetter,
    /// The subscription works off its buffer, and ends with an error. The new event is discarded,
    /// as is each that is published until then; a [`Sender`](crate::Sender) is refused instead.
    /// Replayed dead letters take no room.
    Fail,
}

/// Why an event was discarded, as the [discard hook](crate::SubscriptionBuilder::on_discard) is told.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Discard {
    /// The buffer was full.
    Overflow,
    /// A newer event with its key took its place.
    Replaced,
    /// It outlived its time to live.
    Expired,
    /// The subscription was dropped or emptied, or the bus shut down.
    Unsubscribed,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Batching {
    pub(super) max_events: usize,
    pub(super) max_wait: Duration,
}

impl Batching {
    pub(super) const SINGLE: Self = Self { max_events: 1, max_wait: Duration::ZERO };
}

pub(super) const UNBOUNDED: usize = isize::MAX as usize;

/// The settings that quick events never look at.
#[derive(Clone, PartialEq)]
pub(super) struct Policies {
    pub(super) retry: Retry,
    pub(super) breaker: Breaker,
    pub(super) rate: Option<Rate>,
    pub(super) time_to_live: Option<Duration>,
    pub(super) timeout: Option<Duration>,
    pub(super) max_dead_letters: usize,
    pub(super) evicts_dead_letters: bool,
    pub(super) redeliver_after: Option<Duration>,
    /// The least priority of an express event.
    pub(super) express_from: Option<u8>,
}

impl Policies {
    pub(super) const DEFAULT: Self = Self {
        retry: Retry::times(3),
        breaker: Breaker::DEFAULT,
        rate: None,
        time_to_live: None,
        timeout: None,
        max_dead_letters: 10_000,
        evicts_dead_letters: false,
        redeliver_after: None,
        express_from: None,
    };
}

pub(super) struct Rules {
    /// This and `gate_counts` change only under the subscription's lock.
    pub(super) capacity: AtomicUsize,
    /// Whether publishers pay at the gate for each event. If not, it stands only while full.
    pub(super) gate_counts: AtomicBool,
    /// The concurrency, and one more under `express`.
    pub(super) most_calls: u32,
    pub(super) overflow: Overflow,
    /// Whether events can be taken from where they lie, in their batch.
    pub(super) borrows: bool,
    pub(super) batching: Batching,
    pub(super) gate: Arc<Gate>,
    pub(super) clock: Clock,
    /// `None` stands for the defaults, which keeps most subscriptions small.
    pub(super) policies: Option<Box<Policies>>,
    pub(super) name: SmolStr,
}

impl Rules {
    #[inline]
    pub(super) fn capacity(&self) -> usize {
        self.capacity.load(Relaxed)
    }

    #[inline]
    pub(super) fn gate_counts(&self) -> bool {
        self.gate_counts.load(Relaxed)
    }

    #[inline]
    pub(super) fn policies(&self) -> &Policies {
        self.policies.as_deref().unwrap_or(&Policies::DEFAULT)
    }

    /// One call at a time means one order for all events, not just for each key.
    #[inline]
    pub(super) fn is_serial(&self) -> bool {
        self.most_calls == 1
    }

    #[inline]
    pub(super) fn has_express(&self) -> bool {
        self.policies().express_from.is_some()
    }

    /// How many calls may run, not counting the one that is spared for express events.
    #[inline]
    pub(super) fn concurrency(&self) -> u32 {
        self.most_calls - u32::from(self.has_express())
    }

    #[inline]
    pub(super) fn conflates(&self) -> bool {
        self.overflow == Overflow::LatestPerKey
    }

    /// Whether the rest of a running slice may be taken back: for other runners, or to overflow.
    #[inline]
    pub(super) fn shares_slices(&self) -> bool {
        !self.is_serial() || self.overflow != Overflow::Wait
    }

    /// Room in a counted buffer comes back only when a slice ends, so slices stay a small part of it.
    #[inline]
    pub(super) fn longest_slice(&self) -> usize {
        if self.gate_counts() { (self.capacity() / 8).max(1) } else { usize::MAX }
    }

    /// Whether the queue must know which events share a key even when all priorities are equal.
    #[inline]
    pub(super) fn tracks_keys(&self) -> bool {
        !self.is_serial() || self.batching.max_events > 1 || self.conflates()
    }

    /// Gives publishers the room of events that have left the buffer.
    #[inline]
    pub(super) fn release(&self, key: Option<&Key>, events: usize, wakers: &mut Vec<Waker>) {
        if self.gate_counts() && events > 0 {
            self.gate.release(key, events, wakers);
        }
    }

    /// As `release`, for one event with each of `keys`.
    #[inline]
    pub(super) fn release_each(
        &self,
        keys: impl ExactSizeIterator<Item = Option<Key>>,
        wakers: &mut Vec<Waker>,
    ) {
        if self.gate_counts() && keys.len() > 0 {
            self.gate.release_each(keys, wakers);
        }
    }
}
