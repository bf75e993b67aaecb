//! `LatestPerKey`: making one event of several with a key. The merge function runs here, under no lock.

use foldhash::HashMap;

use super::lifecycle::Home;
use super::mailbox::{Entry, Merge, Outbox};
use super::subscriber::{State, Subscriber};
use super::{Discard, Failure};
use crate::context::{self, Inside};
use crate::event::Payload;
use crate::lane::Segment;
use crate::sync::{MutexGuard, shielded, survive};

/// The newest event of each key, in the place of that key's first, and how many each stands for.
pub(super) fn newest_per_key<T>(segment: &Segment<T>) -> (Segment<T>, Vec<usize>) {
    let (mut places, mut newest, mut counts) = (HashMap::default(), Vec::new(), Vec::new());
    for (key, &index) in segment.keys(0..segment.len()).zip(segment.indexes()) {
        let next = newest.len();
        let place = key.map_or(next, |key| *places.entry(key).or_insert(next));
        if place == next {
            newest.push(index);
            counts.push(1);
        } else {
            newest[place] = index;
            counts[place] += 1;
        }
    }
    (segment.with_only(newest), counts)
}

impl<T: Payload> Subscriber<T> {
    /// Whether a merge function or the discard hook must be shown each event that is replaced.
    pub(super) fn looks_at_replaced(&self) -> bool {
        self.callbacks().is_some_and(|user| user.merge.is_some() || user.on_discard.is_some())
    }

    /// Carries out `merges`, with the lock released meanwhile.
    pub(super) fn merge<'a>(
        &'a self,
        state: MutexGuard<'a, State<T>>,
        mut merges: Vec<Merge<T>>,
        outbox: &mut Outbox<T>,
    ) -> MutexGuard<'a, State<T>> {
        if merges.is_empty() {
            return state;
        }
        drop(state);
        // Nothing leaves the buffer meanwhile, so the user's code must not wait, on whichever thread.
        // A sender to a buffer by itself stays what it is to its own bus.
        let trace = context::trace();
        let inside = (!matches!(self.home, Home::Alone)).then(|| Inside::routing(self.caller.bus));
        merges.iter_mut().for_each(|merge| self.fold(merge));
        drop(inside);
        context::set_trace(trace);
        let mut state = self.state.lock();
        state.mailbox.merged(merges, &self.rules, outbox);
        state
    }

    /// Leaves one entry that stands for all: the newest event, the highest priority, the receipts.
    fn fold(&self, Merge { kept, newer, .. }: &mut Merge<T>) {
        let merge = self.callbacks().and_then(|callbacks| callbacks.merge.as_ref());
        for Entry { mut event, mut ticket } in newer.drain(..) {
            event.header.priority = event.priority().max(kept.event.priority());
            let unmerged = match merge
                .map(|merge| shielded(|| merge(kept.event.payload(), event.payload())))
            {
                Some(Ok(merged)) => Some(std::mem::replace(&mut event.payload, merged)),
                Some(Err(panic)) => {
                    let cause = format_args!("the merge function panicked: {panic}");
                    kept.ticket.doomed = Some(Box::new(Failure::permanent(cause)));
                    None
                }
                None => None,
            };
            kept.ticket.absorb(&mut ticket);
            let inherited = kept.ticket.doomed.take().filter(|_| merge.is_some());
            kept.ticket.doomed = ticket.doomed.or(inherited);
            let older = std::mem::replace(&mut kept.event, event);
            self.tell_hook(older.borrowed(), Discard::Replaced);
            survive(|| drop((older, unmerged)));
        }
    }
}
