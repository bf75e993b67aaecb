//! Copied events on their way through the handler: starting, verdicts, retries and dead letters.

use std::time::Instant;

use super::backlog::Backlog;
use super::express::Class;
use super::queue::Arrival;
use super::{Entry, Job, Mailbox, Outbox, Settled};
use crate::context::CallId;
use crate::event::{Event, Key, Payload};
use crate::observe::BreakerState;
use crate::subscription::rules::{Policies, Rules};
use crate::subscription::verdict::Verdicts;
use crate::subscription::{DeadLetter, Discard, Failure};

/// When a call failed, and the jitter for all its events, so that they are retried together.
pub(super) type Moment = (Instant, f64);

impl<T: Payload> Mailbox<T> {
    /// Fills `job` with up to `size` events, and returns whether it got any.
    #[inline]
    pub(super) fn take(
        &mut self,
        job: &mut Job<T>,
        size: usize,
        rules: &Rules,
        outbox: &mut Outbox<T>,
    ) -> bool {
        let too_old = self.expire(rules, outbox);
        if let Some(bucket) = &mut self.backlog(rules).bucket {
            bucket.fill(rules.clock.now(), false);
        }
        if self.startable_from_backlog(rules) == 0 {
            return false;
        }
        let size = size.min(self.backlog(rules).allowance());
        let (mut fence, mut has_retries) = (Arrival::MAX, false);
        let class = self.next_class(rules);
        while job.len() < size
            && let Some(mut entry) =
                self.next_entry(class, job.call(), &mut fence, &mut has_retries, rules, outbox)
        {
            if let Some(failure) = entry.ticket.doomed.take() {
                self.land(&entry.event, rules);
                self.bury(entry, *failure, rules, outbox);
            } else if too_old.is_some_and(|too_old| entry.event.time() <= too_old) {
                self.drop_in_flight(entry, Discard::Expired, rules, outbox);
            } else {
                job.push(entry);
            }
        }
        if job.len() == 0 {
            return false;
        }
        self.busy += 1;
        let backlog = self.backlog(rules);
        backlog.note_start(class, job.len());
        backlog.circuit.on_start();
        backlog.bucket.iter_mut().for_each(|bucket| bucket.spend(job.len()));
        true
    }

    /// A retry that is due, or else a new event, which is in flight from here on.
    #[inline]
    fn next_entry(
        &mut self,
        class: Class,
        call: CallId,
        fence: &mut Arrival,
        has_retries: &mut bool,
        rules: &Rules,
        outbox: &mut Outbox<T>,
    ) -> Option<Entry<T>> {
        let backlog = self.backlog(rules);
        if backlog.is_full_of_dead(rules) {
            return None;
        }
        // In a serial batch, new events must not slip past those whose keys the retried ones hold.
        let takes_new = backlog.takes_new(rules) && !(*has_retries && rules.is_serial());
        let mut turn = 0;
        if !rules.is_serial() {
            *fence = Arrival::MAX;
            if let Some(keys) = backlog.circuit.keys_to_pass_over(&rules.policies().breaker) {
                // The turns go round the express candidates, then the ordinary ones.
                let candidates = |class| backlog.candidates(class, takes_new);
                let express = candidates(Class::Express);
                let among_all = keys.checked_rem(express + candidates(Class::Ordinary))?;
                let before = if class == Class::Ordinary { express } else { 0 };
                turn = among_all.saturating_sub(before).checked_rem(candidates(class))?;
            }
        }
        if let Some(retry) = backlog.due[class].remove(turn) {
            *has_retries = true;
            backlog.queue.hand_over(&retry, call);
            return Some(retry);
        }
        let entry = match turn - backlog.due[class].len() {
            _ if !takes_new => None,
            0 => backlog.queue.pop(class, fence, call),
            nth => backlog.queue.pop_nth_ready(class, nth, call),
        }?;
        self.leave_buffer(&entry, rules, outbox);
        self.counts.in_flight += 1;
        Some(entry)
    }

    /// Ends a stream reader's job: an event counts as handled once it is given out.
    pub(in crate::subscription) fn hand_out(&mut self, job: &Job<T>, rules: &Rules) {
        self.end_call();
        self.counts.handled += job.len() as u64;
        job.events.iter().for_each(|event| self.land(event, rules));
    }

    /// Settles a job's events.
    #[inline]
    pub(in crate::subscription) fn finish(
        &mut self,
        job: &mut Job<T>,
        verdicts: &Verdicts,
        rules: &Rules,
        outbox: &mut Outbox<T>,
    ) {
        self.end_call();
        self.note_end(job, rules);
        let (events, mut any_handled, mut any_transient, mut moment) =
            (job.len(), false, false, None);
        let mut only_key = None;
        for (index, entry) in job.drain().enumerate() {
            match verdicts.of(index, events) {
                Ok(()) => {
                    any_handled = true;
                    self.counts.handled += 1;
                    self.land(&entry.event, rules);
                    if std::mem::needs_drop::<T>() || !entry.ticket.receipts.is_empty() {
                        outbox.settled.push(Settled::Handled(entry));
                    }
                }
                Err(failure) => {
                    only_key = entry.event.key().filter(|_| events == 1).cloned();
                    any_transient |= !failure.is_permanent();
                    let moment =
                        *moment.get_or_insert_with(|| (rules.clock.now(), fastrand::f64()));
                    self.fail(entry, failure, moment, rules, outbox);
                }
            }
        }
        if any_handled {
            self.note_success(outbox);
        } else {
            self.note_failure(moment.filter(|_| any_transient), only_key.as_ref(), rules, outbox);
        }
    }

    #[inline]
    pub(super) fn note_success(&mut self, outbox: &mut Outbox<T>) {
        if self.backlog.as_mut().is_some_and(|backlog| backlog.circuit.on_success()) {
            outbox.settled.push(Settled::BreakerClosed);
        }
    }

    /// `moment` is missing if the failure was permanent, and `key` unless the call had just one.
    pub(super) fn note_failure(
        &mut self,
        moment: Option<Moment>,
        key: Option<&Key>,
        rules: &Rules,
        outbox: &mut Outbox<T>,
    ) {
        let Backlog { circuit, queue, .. } = self.backlog(rules);
        let Some((now, _)) = moment else { return circuit.on_no_news() };
        let Policies { breaker, retry, .. } = rules.policies();
        // The only way to the other key, in order, is to give up on the events before it.
        let must_reach_another_key = circuit.blames_only(key)
            && circuit.state() == BreakerState::Probing
            && rules.is_serial()
            && retry.ever_gives_up()
            && queue.newest_first().any(|waiting| waiting.event.key() != key);
        if must_reach_another_key {
            circuit.on_no_news();
        } else if circuit.on_failure(now, breaker) {
            outbox.settled.push(Settled::BreakerOpened);
        }
    }

    /// The event is in flight no more.
    #[inline]
    fn land(&mut self, event: &Event<T>, rules: &Rules) {
        self.counts.in_flight -= 1;
        if let Some(key) = event.key() {
            self.backlog(rules).queue.release(key);
        }
    }

    /// Discards what waits, for a retry too. Nothing goes while some events are outside the backlog, as
    /// those would then be handled without the ones before them.
    pub(in crate::subscription) fn discard_waiting(
        &mut self,
        rules: &Rules,
        outbox: &mut Outbox<T>,
    ) {
        if self.frozen || !self.inbox.is_empty() || self.slice.is_running() {
            return;
        }
        while self.backlog(rules).queue.len() > 0 {
            self.discard_oldest(Discard::Unsubscribed, rules, outbox);
        }
        let Backlog { retrying, due, .. } = self.backlog(rules);
        let mut failed = Vec::from_iter(std::mem::take(retrying).into_values());
        failed.extend(
            [Class::Express, Class::Ordinary]
                .into_iter()
                .flat_map(|class| std::mem::take(&mut due[class])),
        );
        failed
            .into_iter()
            .for_each(|entry| self.drop_in_flight(entry, Discard::Unsubscribed, rules, outbox));
    }

    fn drop_in_flight(
        &mut self,
        entry: Entry<T>,
        reason: Discard,
        rules: &Rules,
        outbox: &mut Outbox<T>,
    ) {
        self.counts.discarded += 1;
        self.land(&entry.event, rules);
        outbox.settled.push(Settled::Discarded(entry, reason));
    }

    pub(super) fn fail(
        &mut self,
        mut entry: Entry<T>,
        failure: Failure,
        (now, jitter): Moment,
        rules: &Rules,
        outbox: &mut Outbox<T>,
    ) {
        entry.ticket.attempts = entry.ticket.attempts.saturating_add(1);
        match rules
            .policies()
            .retry
            .wait_after(entry.ticket.attempts, jitter)
            .filter(|_| !failure.is_permanent())
        {
            None => {
                self.land(&entry.event, rules);
                self.bury(entry, failure, rules, outbox);
            }
            Some(_) if self.has_ended() => {
                self.drop_in_flight(entry, Discard::Unsubscribed, rules, outbox)
            }
            Some(wait) => {
                self.counts.retried += 1;
                let place = (now + wait, self.counts.retried);
                let backlog = self.backlog(rules);
                backlog.queue.hand_over(&entry, CallId::NONE);
                backlog.retrying.insert(place, entry);
            }
        }
    }

    /// The event is counted as neither queued nor in flight.
    pub(super) fn bury(
        &mut self,
        entry: Entry<T>,
        failure: Failure,
        rules: &Rules,
        outbox: &mut Outbox<T>,
    ) {
        self.counts.dead_lettered += 1;
        let (policies, dead) = (rules.policies(), &mut self.backlog(rules).dead);
        let letter =
            DeadLetter::new(rules.name.clone(), entry.event, failure, entry.ticket.attempts);
        let redelivery =
            policies.redeliver_after.and_then(|wait| rules.clock.now().checked_add(wait));
        dead.insert(letter.number(), (letter.clone(), redelivery));
        outbox.settled.push(Settled::Buried(letter, entry.ticket));
        if policies.evicts_dead_letters && dead.len() > policies.max_dead_letters {
            outbox
                .settled
                .extend(dead.pop_first().map(|(_, (oldest, _))| Settled::Evicted(oldest)));
        }
    }
}
