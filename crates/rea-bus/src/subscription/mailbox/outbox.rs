//! What a change of state leaves to do once the lock is released, because it may run user code.

use std::task::Waker;

use super::{Entry, Parcel, Ticket};
use crate::lane::Segment;
use crate::subscription::{DeadLetter, Discard};

pub(in crate::subscription) struct Outbox<T> {
    pub settled: Vec<Settled<T>>,
    pub wakers: Vec<Waker>,
}

/// All of it is counted already.
pub(in crate::subscription) enum Settled<T> {
    Handled(Entry<T>),
    Discarded(Entry<T>, Discard),
    /// Discarded as the subscription ended.
    Abandoned(Parcel<T>),
    Buried(DeadLetter, Ticket),
    Evicted(DeadLetter),
    /// It only needs dropping.
    Spent(Segment<T>),
    BreakerOpened,
    BreakerClosed,
    Overflowed,
}

impl<T> Default for Outbox<T> {
    fn default() -> Self {
        Self { settled: Vec::new(), wakers: Vec::new() }
    }
}

impl<T> Outbox<T> {
    /// Dropping a segment may drop its batch's payloads.
    #[inline]
    pub fn spend(&mut self, segment: Segment<T>) {
        self.settled.push(Settled::Spent(segment));
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.settled.is_empty() && self.wakers.is_empty()
    }
}
