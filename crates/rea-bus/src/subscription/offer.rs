//! Routing's side of a subscription: which of a segment's events it takes, and in what form.
//! Filters and payloads' `Clone` run here, under no lock.

use std::sync::Arc;
use std::time::Instant;

use super::Failure;
use super::conflate::newest_per_key;
use super::mailbox::{Entry, Merge, Outbox};
use super::subscriber::{Launch, State, Subscriber};
use crate::event::{EventRef, Headers, Key, Payload, find_by_index};
use crate::lane::Segment;
use crate::pool::TaskRef;
use crate::publish::Receipt;
use crate::sync::{MutexGuard, shielded};

/// The events of a segment that go no further.
#[derive(Default)]
struct Refused {
    filtered: usize,
    uncopyable: usize,
    /// Where the gate counts by key, the keys of both.
    keys: Vec<Option<Key>>,
    /// These were never copied. Their room is held by the events that replaced them.
    replaced: usize,
}

impl<T: Payload> Subscriber<T> {
    /// `receipts` are those of the whole batch, by index.
    #[inline]
    pub(crate) fn offer(
        self: &Arc<Self>,
        segment: Segment<T>,
        receipts: &[(u32, Receipt)],
        ready: &mut Vec<TaskRef>,
    ) {
        let batch = &segment.routed.batch;
        let is_plain =
            self.rules.borrows && receipts.is_empty() && !self.may_need_copies(&batch.headers);
        if is_plain
            && self.callbacks.is_none()
            && !self.rules.conflates()
            && self.window.holds_all(batch)
        {
            let mut state = self.state.lock();
            if state.mailbox.can_borrow(segment.len(), &self.rules)
                && state.paid_from <= batch.headers.position
            {
                state.mailbox.receive_segment(segment);
                return self.settle(state, &mut Outbox::default(), Some(ready));
            }
        }
        self.offer_one_by_one(&self.window.clip(&segment), receipts, ready);
    }

    /// A future is polled between others, so its trace context must be its own to set again.
    #[inline]
    fn may_need_copies(&self, headers: &Headers) -> bool {
        headers.has_priorities || headers.has_traces && matches!(self.launch, Launch::Future(_))
    }

    #[inline(never)]
    fn offer_one_by_one(
        self: &Arc<Self>,
        offered: &Segment<T>,
        receipts: &[(u32, Receipt)],
        ready: &mut Vec<TaskRef>,
    ) {
        let (mut refused, mut doomed) = (Refused::default(), Vec::new());
        let (mut outbox, mut merges) = (Outbox::default(), Vec::new());
        let may_replace =
            self.rules.conflates() && self.rules.gate.list_keys(offered, &mut outbox.wakers);
        let segment = self.filter(offered, &mut refused, &mut doomed);
        let is_special = |(event, index): (EventRef<'_, T>, &u32)| {
            let has_own_trace = event.trace().is_some() && matches!(self.launch, Launch::Future(_));
            event.priority() > 0 || has_own_trace || find_by_index(receipts, *index).is_some()
        };
        let may_be_special =
            self.may_need_copies(&segment.routed.batch.headers) || !receipts.is_empty();
        let is_plain = doomed.is_empty()
            && !(may_be_special && segment.events().zip(segment.indexes()).any(is_special));

        let mut state = self.state.lock();
        if segment.len() > 0
            && is_plain
            && !may_replace
            && self.rules.borrows
            && state.mailbox.can_borrow(segment.len(), &self.rules)
        {
            state.mailbox.receive_segment(segment);
        } else if segment.len() > 0 {
            drop(state);
            let mut entries = if may_replace && is_plain && !self.looks_at_replaced() {
                Self::copy_newest(&segment, &mut refused)
            } else {
                self.copy_out(&segment, receipts, &doomed, &mut refused)
            };
            if self.rules.conflates() && !may_replace {
                // This spares the queue a search for each key.
                entries.iter_mut().for_each(|entry| entry.ticket.has_room = true);
            }
            state = self.state.lock();
            merges = state.mailbox.receive_copies(entries, &self.rules, &mut outbox);
        }
        let counts = &mut state.mailbox.counts;
        counts.filtered += refused.filtered as u64;
        counts.accepted += (refused.uncopyable + refused.replaced) as u64;
        counts.discarded += (refused.uncopyable + refused.replaced) as u64;
        if let unpaid @ 1.. = offered.count_before(state.paid_from) {
            self.rules.gate.adjust(-(unpaid as isize), &mut outbox.wakers);
        }
        let keyless = refused.filtered + refused.uncopyable - refused.keys.len();
        self.rules.release(None, keyless, &mut outbox.wakers);
        self.rules.release_each(refused.keys.into_iter(), &mut outbox.wakers);
        self.merge_and_settle(state, merges, &mut outbox, Some(ready));
    }

    pub(super) fn merge_and_settle<'a>(
        self: &'a Arc<Self>,
        state: MutexGuard<'a, State<T>>,
        merges: Vec<Merge<T>>,
        outbox: &mut Outbox<T>,
        ready: Option<&mut Vec<TaskRef>>,
    ) {
        let state = self.merge(state, merges, outbox);
        self.settle(self.enforce_capacity(state, outbox), outbox, ready);
    }

    #[inline]
    fn note_key(&self, event: EventRef<'_, T>, refused: &mut Refused) {
        if self.rules.conflates() {
            refused.keys.push(event.key());
        }
    }

    /// The events that pass the filters, or make one panic.
    fn filter(
        &self,
        segment: &Segment<T>,
        refused: &mut Refused,
        doomed: &mut Vec<(u32, Failure)>,
    ) -> Segment<T> {
        let Some(filters) =
            self.callbacks().map(|callbacks| &callbacks.filters).filter(|all| !all.is_empty())
        else {
            return segment.clone();
        };
        let (began, mut picked) = (Instant::now(), Vec::with_capacity(segment.len()));
        for (event, &index) in segment.events().zip(segment.indexes()) {
            match shielded(|| filters.iter().all(|filter| filter(event))) {
                Ok(true) => picked.push(index),
                Ok(false) => self.note_key(event, refused),
                Err(panic) => {
                    picked.push(index);
                    doomed.push((
                        index,
                        Failure::permanent(format_args!("a filter panicked: {panic}")),
                    ));
                }
            }
        }
        // A panic takes its time, and is reported as what it is.
        if doomed.is_empty() {
            self.note_if_slow("filter", began, segment.len());
        }
        refused.filtered = segment.len() - picked.len();
        segment.with_only(picked)
    }

    fn copy_newest(segment: &Segment<T>, refused: &mut Refused) -> Vec<Entry<T>> {
        let (newest, counts) = newest_per_key(segment);
        let mut entries = Vec::with_capacity(newest.len());
        for (event, count) in newest.events().zip(counts) {
            if let Some(mut entry) = Entry::copy(event) {
                entry.ticket.credits = count;
                refused.replaced += count - 1;
                entries.push(entry);
            } else {
                refused.uncopyable += count;
                refused.keys.extend(std::iter::repeat_n(event.key(), count));
            }
        }
        entries
    }

    fn copy_out(
        &self,
        segment: &Segment<T>,
        receipts: &[(u32, Receipt)],
        doomed: &[(u32, Failure)],
        refused: &mut Refused,
    ) -> Vec<Entry<T>> {
        let mut entries = Vec::with_capacity(segment.len());
        for (event, &index) in segment.events().zip(segment.indexes()) {
            let receipt =
                find_by_index(receipts, index).map(|all| all.split(self.caller.subscription));
            let Some(entry) = Entry::copy(event) else {
                refused.uncopyable += 1;
                self.note_key(event, refused);
                continue;
            };
            entries.push(entry);
            if let Some(Entry { ticket, .. }) =
                entries.last_mut().filter(|_| receipt.is_some() || !doomed.is_empty())
            {
                ticket.receipts.extend(receipt);
                ticket.doomed = find_by_index(doomed, index).cloned().map(Box::new);
            }
        }
        entries
    }
}
