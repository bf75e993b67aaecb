//! Routing's side of a subscription: which of a segment's events it takes, and in what form.
//! Filters, payloads' `Clone` and the merge function run here, under no lock.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::Failure;
use super::mailbox::{Entry, Merge, Outbox};
use super::subscriber::Subscriber;
use crate::event::{Key, Payload};
use crate::lane::Segment;
use crate::pool::TaskRef;
use crate::publish::Receipt;
use crate::sync::{shielded, survive};

/// The events of a segment that go no further.
#[derive(Default)]
struct Refused {
    filtered: u64,
    uncopyable: u64,
    /// Their keys, if they paid at the gate.
    paid: Vec<Option<Key>>,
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
        let (first, end) = (batch.headers.position, batch.headers.position + batch.len() as u64);
        let takes_all = self.filters.is_empty()
            && self.window[0].load(Relaxed) <= first
            && self.window[1].load(Relaxed) >= end;
        if takes_all && self.rules.borrows && receipts.is_empty() && !batch.headers.has_priorities {
            let mut state = self.state.lock();
            if state.mailbox.can_borrow() {
                state.mailbox.receive_segment(segment);
                return self.settle(state, &mut Outbox::default(), Some(ready));
            }
        }
        self.offer_one_by_one(segment, takes_all, receipts, ready);
    }

    #[inline(never)]
    fn offer_one_by_one(
        self: &Arc<Self>,
        mut segment: Segment<T>,
        takes_all: bool,
        receipts: &[(u32, Receipt)],
        ready: &mut Vec<TaskRef>,
    ) {
        let mut refused = Refused::default();
        let mut doomed = Vec::new();
        if !takes_all {
            let picked = self.pick(&segment, &mut refused, &mut doomed);
            segment = segment.with_only(picked);
        }
        let headers = &segment.routed.batch.headers;
        let is_special =
            |&index: &u32| headers.priority(index) > 0 || find(receipts, index).is_some();
        let may_be_special = headers.has_priorities || !receipts.is_empty();
        let is_plain =
            doomed.is_empty() && !(may_be_special && segment.indexes().iter().any(is_special));

        let mut outbox = Outbox::default();
        let mut merges = Vec::new();
        let mut state = self.state.lock();
        if segment.len() > 0 && is_plain && self.rules.borrows && state.mailbox.can_borrow() {
            state.mailbox.receive_segment(segment);
        } else if segment.len() > 0 {
            drop(state);
            let entries = self.copy_out(&segment, receipts, &doomed, &mut refused);
            state = self.state.lock();
            merges = state.mailbox.receive_copies(entries, &self.rules, &mut outbox);
        }
        let counts = &mut state.mailbox.counts;
        counts.filtered += refused.filtered;
        counts.accepted += refused.uncopyable;
        counts.discarded += refused.uncopyable;
        for key in &refused.paid {
            self.rules.gate.release(key.as_ref(), 1, &mut outbox.wakers);
        }
        if !merges.is_empty() {
            drop(state);
            merges.iter_mut().for_each(|merge| self.fold(merge));
            state = self.state.lock();
            state.mailbox.merged(merges, &mut outbox);
        }
        self.settle(state, &mut outbox, Some(ready));
    }

    /// The indexes that lie in the window and pass the filters, or make one panic.
    fn pick(
        &self,
        segment: &Segment<T>,
        refused: &mut Refused,
        doomed: &mut Vec<(u32, Failure)>,
    ) -> Vec<u32> {
        let batch = &segment.routed.batch;
        let window = self.window[0].load(Relaxed)..self.window[1].load(Relaxed);
        let mut picked = Vec::with_capacity(segment.len());
        for &index in segment.indexes() {
            if !window.contains(&(batch.headers.position + u64::from(index))) {
                continue;
            }
            let event = batch.get(index);
            match shielded(|| self.filters.iter().all(|filter| filter(event))) {
                Ok(true) => picked.push(index),
                Ok(false) => {
                    refused.filtered += 1;
                    refused.paid.extend(self.rules.gate_counts.then(|| event.key()));
                }
                Err(panic) => {
                    picked.push(index);
                    doomed.push((
                        index,
                        Failure::permanent(format_args!("a filter panicked: {panic}")),
                    ));
                }
            }
        }
        picked
    }

    fn copy_out(
        &self,
        segment: &Segment<T>,
        receipts: &[(u32, Receipt)],
        doomed: &[(u32, Failure)],
        refused: &mut Refused,
    ) -> Vec<Entry<T>> {
        let mut entries = Vec::with_capacity(segment.len());
        for &index in segment.indexes() {
            let event = segment.routed.batch.get(index);
            let receipt = find(receipts, index).map(Receipt::split);
            if let Some(mut entry) = Entry::copy(event) {
                entry.ticket.receipts.extend(receipt);
                entry.ticket.doomed = find(doomed, index).cloned().map(Box::new);
                entries.push(entry);
            } else {
                refused.uncopyable += 1;
                refused.paid.extend(self.rules.gate_counts.then(|| event.key()));
            }
        }
        entries
    }

    /// Leaves one entry that stands for all: the newest event, the highest priority, every receipt.
    fn fold(&self, Merge { kept, newer, .. }: &mut Merge<T>) {
        for Entry { mut event, mut ticket } in newer.drain(..) {
            event.header.priority = event.priority().max(kept.event.priority());
            let merge = self.merge.as_ref();
            let merged =
                merge.map(|merge| shielded(|| merge(kept.event.payload(), event.payload())));
            let unmerged = match merged {
                Some(Ok(merged)) => Some(std::mem::replace(&mut event.payload, merged)),
                Some(Err(panic)) => {
                    let cause = format_args!("the merge function panicked: {panic}");
                    kept.ticket.doomed = Some(Box::new(Failure::permanent(cause)));
                    None
                }
                None => None,
            };
            kept.ticket.credits += ticket.credits;
            kept.ticket.receipts.append(&mut ticket.receipts);
            kept.ticket.doomed = ticket.doomed.or(kept.ticket.doomed.take());
            let older = std::mem::replace(&mut kept.event, event);
            survive(|| drop((older, unmerged)));
        }
    }
}

#[inline]
fn find<V>(by_index: &[(u32, V)], index: u32) -> Option<&V> {
    by_index.binary_search_by_key(&index, |(at, _)| *at).ok().map(|found| &by_index[found].1)
}
