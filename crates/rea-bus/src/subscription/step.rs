//! What every kind of runner does to get its next events.

use std::sync::atomic::Ordering::Relaxed;

use super::mailbox::{Entry, Job, Outbox, Parcel, Step};
use super::subscriber::{State, Subscriber};
use crate::event::Payload;
use crate::sync::MutexGuard;

impl<T: Payload> Subscriber<T> {
    /// Takes a slice of up to `longest` events, or fills `job`. It may unlock on the way, to copy
    /// events to the backlog.
    #[inline(always)]
    pub(super) fn next_step<'a>(
        &'a self,
        mut state: MutexGuard<'a, State<T>>,
        job: &mut Job<T>,
        longest: usize,
        outbox: &mut Outbox<T>,
    ) -> (MutexGuard<'a, State<T>>, Step<T>) {
        loop {
            match state.mailbox.next(job, longest, &self.rules, &self.control, outbox) {
                Ok(step) => return (state, step),
                Err(parcels) => state = self.spill(state, parcels, outbox),
            }
        }
    }

    /// Copies parcels to the backlog, with the lock released meanwhile.
    #[inline(never)]
    fn spill<'a>(
        &'a self,
        state: MutexGuard<'a, State<T>>,
        parcels: Vec<Parcel<T>>,
        outbox: &mut Outbox<T>,
    ) -> MutexGuard<'a, State<T>> {
        drop(state);
        let expected = parcels.iter().map(Parcel::len).sum();
        let mut entries = Vec::with_capacity(expected);
        let let_in = |mut entry: Entry<T>| {
            entry.ticket.has_room = true;
            entry
        };
        for parcel in parcels {
            match parcel {
                Parcel::Copied(copies) => entries.extend(copies),
                Parcel::Borrowed(segment) => {
                    entries.extend(segment.events().filter_map(Entry::copy).map(let_in))
                }
            }
        }
        let (lost, mut state) = (expected - entries.len(), self.state.lock());
        state.mailbox.spilled(entries, lost, &self.rules, outbox);
        state
    }

    /// Leaves no event beyond the reach of a policy that drops, if that has work to do.
    pub(super) fn enforce_capacity<'a>(
        &'a self,
        mut state: MutexGuard<'a, State<T>>,
        outbox: &mut Outbox<T>,
    ) -> MutexGuard<'a, State<T>> {
        while let Some(parcels) = state.mailbox.spill_for_policy(&self.rules, &self.control, outbox)
        {
            state = self.spill(state, parcels, outbox);
        }
        state
    }

    pub(super) fn note_timeout(&self) {
        self.incidents.timeouts.fetch_add(1, Relaxed);
        tracing::warn!(subscription = %self.rules.name, "a call has outlasted its timeout");
    }
}
