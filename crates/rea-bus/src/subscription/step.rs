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
                Err(parcels) => {
                    drop(state);
                    let (entries, lost) = copy_all(parcels);
                    state = self.state.lock();
                    state.mailbox.spilled(entries, lost, &self.rules, outbox);
                }
            }
        }
    }

    pub(super) fn note_timeout(&self) {
        self.incidents.timeouts.fetch_add(1, Relaxed);
        tracing::warn!(subscription = %self.rules.name, "a call has outlasted its timeout");
    }
}

/// Also returns how many events could not be copied.
#[inline(never)]
fn copy_all<T: Payload>(parcels: Vec<Parcel<T>>) -> (Vec<Entry<T>>, usize) {
    let expected = parcels.iter().map(Parcel::len).sum();
    let mut entries = Vec::with_capacity(expected);
    for parcel in parcels {
        match parcel {
            Parcel::Copied(copies) => entries.extend(copies),
            Parcel::Borrowed(segment) => entries.extend(segment.events().filter_map(Entry::copy)),
        }
    }
    let lost = expected - entries.len();
    (entries, lost)
}
