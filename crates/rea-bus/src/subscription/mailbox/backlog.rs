//! The life of copied events: overflow, batching, verdicts, retries and dead letters.

use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;

use foldhash::HashMap;

use super::queue::{Arrival, Queue, SlotId};
use super::{Entry, Job, Mailbox, Outbox, Phase, Settled};
use crate::event::{Event, Key, Payload};
use crate::subscription::rules::Rules;
use crate::subscription::verdict::Verdicts;
use crate::subscription::{DeadLetter, Failure, Overflow};

/// Events that wait for a retry have left the buffer. New ones stop starting when as many wait as
/// the buffer holds, or this many if that is more.
const MIN_RETRY_ROOM: usize = 1_024;

pub(super) struct Backlog<T> {
    queue: Queue<T>,
    /// Failed events by when they are due, then by the order in which they failed.
    retrying: BTreeMap<(Instant, u64), Entry<T>>,
    due: VecDeque<Entry<T>>,
    linger: Linger,
    dead: BTreeMap<u64, DeadLetter>,
}

/// A batch's wait to fill up.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Linger {
    NotBegun,
    Until(Option<Instant>),
    Over,
}

/// A waiting event, taken out of the queue, and the newer ones with its key.
pub(in crate::subscription) struct Merge<T> {
    pub slot: SlotId,
    pub kept: Entry<T>,
    pub newer: Vec<Entry<T>>,
}

impl<T> Backlog<T> {
    pub(super) fn hold(&mut self, key: Key) {
        self.queue.hold(key);
    }

    pub(super) fn release(&mut self, key: &Key) {
        self.queue.release(key);
    }

    pub(super) fn on_alarm(&mut self, now: Instant) {
        while let Some(first) = self.retrying.first_entry().filter(|first| first.key().0 <= now) {
            self.due.push_back(first.remove());
        }
        if matches!(self.linger, Linger::Until(Some(end)) if end <= now) {
            self.linger = Linger::Over;
        }
    }

    /// Whether events may start for the first time.
    fn takes_new(&self, rules: &Rules) -> bool {
        let room = if rules.is_serial() { 1 } else { rules.capacity.max(MIN_RETRY_ROOM) };
        self.retrying.len() + self.due.len() < room
    }
}

impl<T: Payload> Mailbox<T> {
    pub(super) fn backlog(&mut self) -> &mut Backlog<T> {
        self.backlog.get_or_insert_with(|| {
            Box::new(Backlog {
                queue: Queue::default(),
                retrying: BTreeMap::new(),
                due: VecDeque::new(),
                linger: Linger::NotBegun,
                dead: BTreeMap::new(),
            })
        })
    }

    #[inline]
    pub(super) fn backlog_len(&self) -> usize {
        self.backlog.as_ref().map_or(0, |backlog| backlog.queue.len())
    }

    #[inline]
    pub(in crate::subscription) fn is_paused(&self, rules: &Rules) -> bool {
        self.backlog.as_ref().is_some_and(|backlog| backlog.dead.len() >= rules.max_dead_letters)
    }

    pub(in crate::subscription) fn dead_letters(
        &self,
    ) -> impl ExactSizeIterator<Item = &DeadLetter> {
        self.backlog.as_ref().map(|backlog| backlog.dead.values()).unwrap_or_default()
    }

    pub(in crate::subscription) fn remove_dead_letter(
        &mut self,
        letter: &DeadLetter,
    ) -> Option<DeadLetter> {
        self.backlog.as_mut()?.dead.remove(&letter.number())
    }

    /// Applies the overflow policy to events that are already counted as queued.
    pub(super) fn admit(
        &mut self,
        entries: Vec<Entry<T>>,
        rules: &Rules,
        outbox: &mut Outbox<T>,
    ) -> Vec<Merge<T>> {
        let has_ended = self.phase == Phase::Ended;
        let already_settled = outbox.settled.len();
        let mut discard = |entry| outbox.settled.push(Settled::Discarded(entry));
        let mut newer = HashMap::<SlotId, Vec<Entry<T>>>::default();
        let queue = &mut self.backlog().queue;
        for entry in entries {
            let is_full = queue.len() >= rules.capacity;
            let replaces = match rules.overflow {
                Overflow::LatestPerKey => entry.event.key().and_then(|key| queue.last_with(key)),
                _ => None,
            };
            match (rules.overflow, replaces) {
                _ if has_ended => discard(entry),
                // A replay was asked for by name, so no policy loses it or merges it away.
                _ if entry.ticket.credits == 0 => queue.push(entry, rules.tracks_keys()),
                (Overflow::DropNewest, _) if is_full => discard(entry),
                (Overflow::DropOldest, _) if is_full => {
                    queue.pop_oldest().into_iter().for_each(&mut discard);
                    queue.push(entry, rules.tracks_keys());
                }
                (_, Some(waiting)) => newer.entry(waiting).or_default().push(entry),
                _ => queue.push(entry, rules.tracks_keys()),
            }
        }
        let merge = |(slot, newer)| Some(Merge { slot, kept: queue.check_out(slot)?, newer });
        let merges: Vec<_> = newer.into_iter().filter_map(merge).collect();
        let replaced = merges.iter().map(|merge| merge.newer.len()).sum::<usize>();
        self.count_discarded(outbox.settled.len() - already_settled + replaced);
        self.frozen |= !merges.is_empty();
        merges
    }

    pub(in crate::subscription) fn merged(
        &mut self,
        merges: Vec<Merge<T>>,
        outbox: &mut Outbox<T>,
    ) {
        self.frozen = false;
        for Merge { slot, kept, .. } in merges {
            if self.has_ended() {
                // With the rest of the queue, it has been counted as discarded.
                outbox.settled.push(Settled::Discarded(kept));
            } else {
                self.backlog().queue.check_in(slot, kept);
            }
        }
    }

    /// How many calls the backlog could fill now.
    #[inline]
    pub(super) fn startable_from_backlog(&self, rules: &Rules) -> usize {
        let Some(backlog) = &self.backlog else { return 0 };
        let new = if backlog.takes_new(rules) { backlog.queue.ready_len() } else { 0 };
        let (ready, size) = (backlog.due.len() + new, rules.batching.max_events);
        if size == 1 {
            return ready;
        }
        let cannot_wait = rules.batching.max_wait.is_zero()
            || backlog.linger == Linger::Over
            || !backlog.due.is_empty()
            || self.hurried
            || backlog.queue.len() >= rules.capacity.min(size);
        if cannot_wait { ready.div_ceil(size) } else { 0 }
    }

    pub(super) fn backlog_alarm(
        &mut self,
        now: impl Fn() -> Instant,
        rules: &Rules,
    ) -> Option<Instant> {
        let backlog = self.backlog.as_mut()?;
        if backlog.queue.len() == 0 {
            backlog.linger = Linger::NotBegun;
        } else if backlog.linger == Linger::NotBegun && !rules.batching.max_wait.is_zero() {
            backlog.linger = Linger::Until(now().checked_add(rules.batching.max_wait));
        }
        let linger = if let Linger::Until(end) = backlog.linger { end } else { None };
        linger.into_iter().chain(backlog.retrying.first_key_value().map(|((due, _), _)| *due)).min()
    }

    /// Fills `job` with up to `size` events, and returns whether it got any.
    pub(super) fn take(
        &mut self,
        job: &mut Job<T>,
        size: usize,
        rules: &Rules,
        outbox: &mut Outbox<T>,
    ) -> bool {
        if self.is_held(rules) || self.startable_from_backlog(rules) == 0 {
            return false;
        }
        let backlog = self.backlog();
        backlog.due.drain(..size.min(backlog.due.len())).for_each(|entry| job.push(entry));
        // New events must not slip past those whose keys the retried ones hold.
        let size = if rules.is_serial() && job.len() > 0 { 0 } else { size };
        let mut fence = Arrival::MAX;
        while job.len() < size && !self.is_paused(rules) && self.backlog().takes_new(rules) {
            let Some(mut entry) = self.backlog().queue.pop(&mut fence) else { break };
            if !rules.is_serial() {
                fence = Arrival::MAX;
            }
            self.counts.queued -= 1;
            self.counts.in_flight += 1;
            if rules.gate_counts && entry.ticket.credits > 0 {
                rules.gate.release(
                    entry.event.key(),
                    entry.ticket.credits as usize,
                    &mut outbox.wakers,
                );
            }
            match entry.ticket.doomed.take() {
                Some(failure) => self.bury(entry, *failure, rules, outbox),
                None => job.push(entry),
            }
        }
        self.busy += u32::from(job.len() > 0);
        job.len() > 0
    }

    /// Fills `job` for a stream's reader. An event counts as handled once it is given out.
    pub(in crate::subscription) fn hand_out(
        &mut self,
        job: &mut Job<T>,
        size: usize,
        rules: &Rules,
        outbox: &mut Outbox<T>,
    ) {
        if self.take(job, size, rules, outbox) {
            self.end_call();
            self.counts.handled += job.len() as u64;
            job.events.iter().for_each(|event| self.land(event));
        }
    }

    /// Settles a job's events. `now` is called only if one failed.
    pub(in crate::subscription) fn finish(
        &mut self,
        job: &mut Job<T>,
        verdicts: &Verdicts,
        now: impl Fn() -> Instant,
        rules: &Rules,
        outbox: &mut Outbox<T>,
    ) {
        self.end_call();
        // One time and one jitter for all, so that what failed together is retried together.
        let mut moment = None;
        let events = job.len();
        for (index, entry) in job.drain().enumerate() {
            match verdicts.of(index, events) {
                Ok(()) => {
                    self.counts.handled += 1;
                    self.land(&entry.event);
                    outbox.settled.push(Settled::Handled(entry));
                }
                Err(failure) => {
                    let moment = *moment.get_or_insert_with(|| (now(), fastrand::f64()));
                    self.fail(entry, failure, moment, rules, outbox);
                }
            }
        }
    }

    /// The event is in flight no more.
    fn land(&mut self, event: &Event<T>) {
        self.counts.in_flight -= 1;
        if let Some(key) = event.key() {
            self.backlog().release(key);
        }
    }

    pub(super) fn fail(
        &mut self,
        mut entry: Entry<T>,
        failure: Failure,
        (now, jitter): (Instant, f64),
        rules: &Rules,
        outbox: &mut Outbox<T>,
    ) {
        entry.ticket.attempts = entry.ticket.attempts.saturating_add(1);
        match rules
            .retry
            .wait_after(entry.ticket.attempts, jitter)
            .filter(|_| !failure.is_permanent())
        {
            None => self.bury(entry, failure, rules, outbox),
            Some(_) if self.phase == Phase::Ended => {
                self.counts.discarded += 1;
                self.land(&entry.event);
                outbox.settled.push(Settled::Discarded(entry));
            }
            Some(wait) => {
                self.counts.retried += 1;
                let place = (now + wait, self.counts.retried);
                self.backlog().retrying.insert(place, entry);
            }
        }
    }

    fn bury(&mut self, entry: Entry<T>, failure: Failure, rules: &Rules, outbox: &mut Outbox<T>) {
        self.counts.dead_lettered += 1;
        self.land(&entry.event);
        let letter =
            DeadLetter::new(rules.name.clone(), entry.event, failure, entry.ticket.attempts);
        self.backlog().dead.insert(letter.number(), letter.clone());
        outbox.settled.push(Settled::Buried(letter, entry.ticket));
    }

    pub(super) fn discard_backlog(&mut self, outbox: &mut Outbox<T>) {
        let Some(backlog) = &mut self.backlog else { return };
        let queue = std::mem::take(&mut backlog.queue);
        let retrying = std::mem::take(&mut backlog.retrying).into_values();
        let failed: Vec<_> = backlog.due.drain(..).chain(retrying).collect();
        self.counts.in_flight -= failed.len() as u64;
        self.counts.discarded += failed.len() as u64;
        self.count_discarded(queue.len());
        outbox
            .settled
            .extend(failed.into_iter().chain(queue.into_entries()).map(Settled::Discarded));
    }
}
