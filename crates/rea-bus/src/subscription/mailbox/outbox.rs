//! What a change of state leaves to do once the lock is released, because it may run user code.

use std::task::Waker;

use super::{Entry, Parcel, Ticket};
use crate::subscription::DeadLetter;
use crate::sync::survive;
use crate::wait::wake_all;

pub(in crate::subscription) struct Outbox<T> {
    pub settled: Vec<Settled<T>>,
    pub wakers: Vec<Waker>,
}

pub(in crate::subscription) enum Settled<T> {
    Handled(Entry<T>),
    Discarded(Entry<T>),
    Buried(DeadLetter, Ticket),
    /// Already counted; it only needs dropping.
    Spent(Parcel<T>),
}

impl<T> Default for Outbox<T> {
    fn default() -> Self {
        Self { settled: Vec::new(), wakers: Vec::new() }
    }
}

impl<T> Outbox<T> {
    #[inline]
    pub fn flush(&mut self) {
        if !self.settled.is_empty() || !self.wakers.is_empty() {
            self.flush_now();
        }
    }

    #[inline(never)]
    fn flush_now(&mut self) {
        for settled in self.settled.drain(..) {
            survive(|| settled.conclude());
        }
        wake_all(self.wakers.drain(..));
    }
}

impl<T> Settled<T> {
    fn conclude(self) {
        match self {
            Self::Handled(entry) => entry.ticket.receipts.into_iter().for_each(|r| r.handled()),
            Self::Discarded(entry) => drop(entry),
            Self::Spent(parcel) => drop(parcel),
            Self::Buried(letter, ticket) => {
                tracing::error!(
                    subscription = letter.subscription(),
                    topic = letter.topic(),
                    id = %letter.id(),
                    attempts = letter.attempts(),
                    cause = letter.cause(),
                    "gave up on an event; it is kept as a dead letter",
                );
                for receipt in ticket.receipts {
                    receipt.dead_lettered(letter.subscription(), letter.cause());
                }
            }
        }
    }
}
