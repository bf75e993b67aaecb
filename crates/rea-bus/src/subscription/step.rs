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
        let mut entries = Vec::with_capacity(parcels.iter().map(Parcel::len).sum());
        let mut lost = Vec::new();
        for parcel in parcels {
            match parcel {
                Parcel::Copied(copies) => entries.extend(copies),
                Parcel::Borrowed(segment) => {
                    for event in segment.events() {
                        let Some(mut entry) = Entry::copy(event) else {
                            lost.push(event.key());
                            continue;
                        };
                        entry.ticket.has_room = true;
                        entries.push(entry);
                    }
                }
            }
        }
        let mut state = self.state.lock();
        let merges = state.mailbox.spilled(entries, lost, &self.rules, outbox);
        self.merge(state, merges, outbox)
    }

    /// Leaves no event beyond the reach of a policy that drops or replaces, if that has work to do.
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
