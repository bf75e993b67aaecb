//! Copied events that wait: for their turn, for a retry, for a batch to fill, or as dead letters.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Instant, SystemTime};

use super::express::{ByClass, Class, Express};
use super::queue::Queue;
use super::{Entry, Mailbox, Outbox, Settled};
use crate::event::Payload;
use crate::observe::BreakerState;
use crate::subscription::policy::{Bucket, Circuit};
use crate::subscription::rules::Rules;
use crate::subscription::{DeadLetter, Discard};

/// Events that wait for a retry have left the buffer. New ones stop starting when as many wait as
/// the buffer holds, or this many if that is more.
const MIN_RETRY_ROOM: usize = 1_024;

pub(super) struct Backlog<T> {
    pub(super) queue: Queue<T>,
    /// How many of the queue's events are replayed dead letters.
    pub(super) replays: usize,
    /// Under `LatestPerKey`: the copies that have come since events could last start.
    pub(super) arrived_while_frozen: usize,
    /// Failed events by when they are due, then by the order in which they failed.
    pub(super) retrying: BTreeMap<(Instant, u64), Entry<T>>,
    pub(super) due: ByClass<VecDeque<Entry<T>>>,
    pub(super) express: Express,
    pub(super) circuit: Circuit,
    pub(super) bucket: Option<Bucket>,
    linger: Linger,
    /// By their numbers, each with the time of its redelivery.
    pub(super) dead: BTreeMap<u64, (DeadLetter, Option<Instant>)>,
    /// Letters up to this number have been handed out for redelivery.
    redelivered_through: u64,
}

/// A batch's wait to fill up.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Linger {
    NotBegun,
    Until(Option<Instant>),
    Over,
}

impl<T> Backlog<T> {
    #[inline]
    pub(super) fn due_len(&self) -> usize {
        self.due[Class::Ordinary].len() + self.due[Class::Express].len()
    }

    /// Whether events may start for the first time.
    #[inline]
    pub(super) fn takes_new(&self, rules: &Rules) -> bool {
        let room = if rules.is_serial() { 1 } else { rules.capacity().max(MIN_RETRY_ROOM) };
        self.retrying.len() + self.due_len() < room
    }

    #[inline]
    pub(super) fn is_full_of_dead(&self, rules: &Rules) -> bool {
        let policies = rules.policies();
        self.dead.len() >= policies.max_dead_letters && !policies.evicts_dead_letters
    }

    /// How many events the breaker and the rate let start.
    #[inline]
    pub(super) fn allowance(&self) -> usize {
        self.circuit.allowance().min(self.bucket.as_ref().map_or(usize::MAX, Bucket::allowance))
    }

    fn awaiting_redelivery(&self) -> impl Iterator<Item = &(DeadLetter, Option<Instant>)> {
        self.dead.range(self.redelivered_through + 1..).map(|(_, held)| held)
    }
}

impl<T: Payload> Mailbox<T> {
    #[inline]
    pub(super) fn backlog(&mut self, rules: &Rules) -> &mut Backlog<T> {
        self.backlog.get_or_insert_with(|| {
            Box::new(Backlog {
                queue: Queue::new(rules.policies().express_from),
                replays: 0,
                arrived_while_frozen: 0,
                retrying: BTreeMap::new(),
                due: ByClass::default(),
                express: Express::default(),
                circuit: Circuit::default(),
                bucket: rules.policies().rate.map(|rate| Bucket::full(rate, rules.clock.now())),
                linger: Linger::NotBegun,
                dead: BTreeMap::new(),
                redelivered_through: 0,
            })
        })
    }

    /// Whether the backlog has nothing to say about the next event.
    #[inline]
    pub(super) fn backlog_is_clear(&self) -> bool {
        self.backlog.as_ref().is_none_or(|backlog| {
            backlog.queue.len() == 0 && backlog.circuit.state() == BreakerState::Closed
        })
    }

    #[inline]
    pub(in crate::subscription) fn is_full_of_dead(&self, rules: &Rules) -> bool {
        self.backlog.as_ref().is_some_and(|backlog| backlog.is_full_of_dead(rules))
    }

    #[inline]
    pub(in crate::subscription) fn breaker(&self) -> BreakerState {
        self.backlog.as_ref().map_or(BreakerState::Closed, |backlog| backlog.circuit.state())
    }

    #[inline]
    pub(in crate::subscription) fn is_paused(&self, rules: &Rules) -> bool {
        self.is_full_of_dead(rules) || self.breaker() != BreakerState::Closed
    }

    pub(in crate::subscription) fn dead_letters(
        &self,
    ) -> impl ExactSizeIterator<Item = &DeadLetter> {
        self.backlog
            .as_ref()
            .map(|backlog| backlog.dead.values())
            .unwrap_or_default()
            .map(|(letter, _)| letter)
    }

    /// Returns whether it was there. The caller holds it too, so it is not really dropped here.
    pub(in crate::subscription) fn remove_dead_letter(&mut self, letter: &DeadLetter) -> bool {
        self.backlog.as_mut().is_some_and(|backlog| backlog.dead.remove(&letter.number()).is_some())
    }

    /// How many calls the backlog could fill now.
    #[inline]
    pub(super) fn startable_from_backlog(&self, rules: &Rules) -> usize {
        let Some(backlog) = &self.backlog else { return 0 };
        let calls = self.fillable_calls(backlog, rules);
        if rules.has_express() { calls.min(self.free_calls(backlog, rules)) } else { calls }
    }

    #[inline]
    fn fillable_calls(&self, backlog: &Backlog<T>, rules: &Rules) -> usize {
        let new = if backlog.takes_new(rules) { backlog.queue.ready_len() } else { 0 };
        let (ready, size) =
            ((backlog.due_len() + new).min(backlog.allowance()), rules.batching.max_events);
        if size == 1 {
            return ready;
        }
        let cannot_wait = rules.batching.max_wait.is_zero()
            || backlog.linger == Linger::Over
            || backlog.due_len() > 0
            || self.hurried
            || backlog.queue.len() >= rules.capacity().min(size);
        if cannot_wait { ready.div_ceil(size) } else { 0 }
    }

    /// When `on_alarm` is next needed, by the bus's clock.
    #[inline]
    pub(in crate::subscription) fn next_alarm(&mut self, rules: &Rules) -> Option<Instant> {
        let (backlog, policies, clock) = (self.backlog.as_mut()?, rules.policies(), &rules.clock);
        if backlog.queue.len() == 0 {
            backlog.linger = Linger::NotBegun;
        } else if backlog.linger == Linger::NotBegun && !rules.batching.max_wait.is_zero() {
            backlog.linger = Linger::Until(clock.now().checked_add(rules.batching.max_wait));
        }
        let mut next = if let Linger::Until(end) = backlog.linger { end } else { None };
        let mut also = |due: Option<Instant>| {
            if let Some(due) = due {
                next = Some(next.map_or(due, |next| next.min(due)));
            }
        };
        also(backlog.retrying.first_key_value().map(|((due, _), _)| *due));
        also(backlog.circuit.next_probe());
        if policies.redeliver_after.is_some() {
            also(backlog.awaiting_redelivery().next().and_then(|(_, due)| *due));
        }
        if let Some(bucket) =
            backlog.bucket.as_ref().filter(|_| backlog.queue.len() + backlog.due_len() > 0)
        {
            also(bucket.next_token());
        }
        if let (Some(time_to_live), Some(oldest)) = (policies.time_to_live, backlog.queue.oldest())
        {
            let age = clock.system_time().duration_since(oldest.event.time()).unwrap_or_default();
            also(clock.now().checked_add(time_to_live.saturating_sub(age)));
        }
        next
    }

    /// Returns the dead letters that are due for redelivery.
    pub(in crate::subscription) fn on_alarm(
        &mut self,
        rules: &Rules,
        outbox: &mut Outbox<T>,
    ) -> Vec<DeadLetter> {
        self.expire(rules, outbox);
        let (now, backlog) = (rules.clock.now(), self.backlog(rules));
        while let Some(first) = backlog.retrying.first_entry().filter(|first| first.key().0 <= now)
        {
            let entry = first.remove();
            backlog.due[backlog.queue.class_of(&entry)].push_back(entry);
        }
        if matches!(backlog.linger, Linger::Until(Some(end)) if end <= now) {
            backlog.linger = Linger::Over;
        }
        backlog.circuit.on_alarm(now);
        backlog.bucket.iter_mut().for_each(|bucket| bucket.fill(now, bucket.allowance() == 0));
        let due =
            backlog.awaiting_redelivery().take_while(|(_, due)| due.is_some_and(|due| due <= now));
        let letters: Vec<_> = due.map(|(letter, _)| letter.clone()).collect();
        backlog.redelivered_through =
            letters.last().map_or(backlog.redelivered_through, DeadLetter::number);
        letters
    }

    /// Discards the oldest events that have outlived their time. Returns the newest time that has.
    #[inline]
    pub(super) fn expire(&mut self, rules: &Rules, outbox: &mut Outbox<T>) -> Option<SystemTime> {
        let time_to_live = rules.policies().time_to_live?;
        let too_old = rules.clock.system_time().checked_sub(time_to_live)?;
        while !self.frozen
            && self
                .backlog(rules)
                .queue
                .oldest()
                .is_some_and(|oldest| oldest.event.time() <= too_old)
        {
            self.discard_oldest(Discard::Expired, rules, outbox);
        }
        Some(too_old)
    }

    pub(super) fn discard_oldest(
        &mut self,
        reason: Discard,
        rules: &Rules,
        outbox: &mut Outbox<T>,
    ) {
        if let Some(entry) = self.backlog(rules).queue.pop_oldest() {
            self.leave_buffer(&entry, rules, outbox);
            self.counts.discarded += 1;
            outbox.settled.push(Settled::Discarded(entry, reason));
        }
    }

    pub(super) fn discard_backlog(&mut self, outbox: &mut Outbox<T>) {
        let Some(backlog) = &mut self.backlog else { return };
        let queue = std::mem::replace(&mut backlog.queue, Queue::new(None));
        let retrying = std::mem::take(&mut backlog.retrying).into_values();
        let due =
            [Class::Express, Class::Ordinary].map(|class| std::mem::take(&mut backlog.due[class]));
        let failed: Vec<_> = due.into_iter().flatten().chain(retrying).collect();
        self.counts.in_flight -= failed.len() as u64;
        self.counts.discarded += failed.len() as u64;
        self.count_discarded(queue.len());
        let all = failed.into_iter().chain(queue.into_entries());
        outbox.settled.extend(all.map(|entry| Settled::Discarded(entry, Discard::Unsubscribed)));
    }
}
