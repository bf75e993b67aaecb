//! One subscription's events, as a state machine. It starts no thread and runs no user code.
//!
//! Events wait in two places. The *inbox* holds ranges of batches, which a quick, plain handler
//! runs over as *slices*, with no work per event. Whatever needs more than that (priorities,
//! retries, several calls at once, an overflow policy) is copied to the *backlog*. All of the
//! backlog came before all of the inbox, and a slice starts only when nothing else is under way.

mod backlog;
mod dispatch;
mod entry;
mod express;
mod inbox;
mod level;
mod outbox;
mod overflow;
mod pace;
mod queue;
mod slice;
mod watch;

use super::Overflow;
use super::rules::Rules;
use crate::deadlock::Obstacle;
use crate::event::{Key, Payload};
use crate::lane::Segment;
use crate::observe::Counts;
use backlog::Backlog;
pub(super) use entry::{Entry, Job, Ticket};
use inbox::Inbox;
pub(super) use inbox::Parcel;
pub(super) use outbox::{Outbox, Settled};
pub(super) use overflow::Merge;
use pace::Pace;
use slice::Slice;
pub(super) use slice::{SliceControl, SliceEnd};
use watch::Watch;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Phase {
    Live,
    /// Takes nothing that is published from now on, but earlier events may still be routed to it.
    Closing,
    /// Has all that it will get, and ends when that is done.
    Sealed,
    Ended,
}

pub(super) struct Mailbox<T> {
    pub(super) counts: Counts,
    pub(super) phase: Phase,
    pub(super) pace: Pace,
    /// Batches no longer wait to fill up.
    pub(super) hurried: bool,
    /// `Overflow::Fail` has sealed it.
    pub(super) overflowed: bool,
    /// For a stream: how many events its reader is waiting for.
    pub(super) wanted: Option<usize>,
    /// Runners that are queued or running.
    pub(super) runners: u32,
    /// Runners that are inside the handler.
    busy: u32,
    /// Events are being copied or merged outside the lock; none may start until they are back.
    frozen: bool,
    /// A call has stood still since `busy` was last 0, so the others must not queue behind it.
    has_stalled: bool,
    inbox: Inbox<T>,
    backlog: Option<Box<Backlog<T>>>,
    slice: Slice<T>,
    /// How many of the running slice's events are already counted as handled.
    counted: u32,
    watch: Option<Watch>,
}

/// What a runner does next.
pub(super) enum Step<T> {
    Slice(Segment<T>),
    /// Call the handler with the job that `next` filled.
    Call,
    Stop,
}

impl<T: Payload> Mailbox<T> {
    pub(super) fn new(rules: &Rules, is_stream: bool) -> Self {
        let mut pace = Pace::default();
        if !rules.is_serial() {
            // A subscription that asked for concurrency gets it until its calls prove quick.
            pace.doubt();
        }
        Self {
            counts: Counts::default(),
            phase: Phase::Live,
            pace,
            overflowed: false,
            wanted: is_stream.then_some(0),
            hurried: false,
            runners: 0,
            busy: 0,
            frozen: false,
            has_stalled: false,
            inbox: Inbox::default(),
            backlog: None,
            slice: Slice::None,
            counted: 0,
            watch: None,
        }
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.counts.queued + self.counts.in_flight == 0
    }

    /// Whether it needs nothing but a runner: no alarm, no interrupt, no ending.
    #[inline]
    pub(super) fn is_plain(&self, rules: &Rules) -> bool {
        self.backlog.is_none()
            && self.phase == Phase::Live
            && rules.is_serial()
            && !self.inbox.has_copies()
            && !self.withholds_room(rules)
    }

    pub(super) fn has_ended(&self) -> bool {
        self.phase == Phase::Ended
    }

    #[inline]
    pub(super) fn is_full(&self, rules: &Rules) -> bool {
        self.counts.queued >= rules.capacity() as u64
    }

    /// Whether it is paused until someone clears its dead letters.
    pub(super) fn needs_a_person(&self, rules: &Rules) -> bool {
        self.is_full_of_dead(rules) && rules.policies().redeliver_after.is_none()
    }

    /// Which of its calls must return before an event can move on: one with `key`, or else any.
    pub(super) fn obstacle(
        &self,
        key: Option<&Key>,
        threads: usize,
        rules: &Rules,
    ) -> Option<Obstacle> {
        if self.busy == 0 || self.frozen {
            return None;
        }
        if let Some(holder) = key.and_then(|key| self.backlog.as_ref()?.queue.holder_of(key)) {
            return Some(Obstacle::Call(holder));
        }
        let has_work = |backlog: &Backlog<T>| {
            if self.busy < rules.concurrency() {
                backlog.queue.ready_len() + backlog.due_len() + backlog.retrying.len() > 0
            } else {
                rules.has_express() && backlog.spare_call_has_work()
            }
        };
        let could_start = self.slice.is_running()
            || !self.inbox.is_empty()
            || self.backlog.as_deref().is_some_and(has_work);
        let (running, most_calls) = (self.busy as usize, threads.min(rules.most_calls as usize));
        (running >= most_calls || !could_start).then_some(Obstacle::AllCalls(running))
    }

    /// Whether no thread holds any of its events.
    pub(super) fn is_at_rest(&self) -> bool {
        self.busy == 0 && !self.frozen
    }

    #[inline]
    pub(super) fn can_borrow(&self, events: usize, rules: &Rules) -> bool {
        let needs_no_policy = rules.overflow == Overflow::Wait
            || self.counts.queued as usize + events <= rules.capacity() && !self.overflowed;
        needs_no_policy && self.phase != Phase::Ended && !self.inbox.pins_too_much()
    }

    #[inline]
    pub(super) fn receive_segment(&mut self, segment: Segment<T>) {
        self.accept(segment.len());
        self.inbox.push_segment(segment);
    }

    /// Returns the merges that `LatestPerKey` calls for; hand them back through `merged`.
    pub(super) fn receive_copies(
        &mut self,
        mut entries: Vec<Entry<T>>,
        rules: &Rules,
        outbox: &mut Outbox<T>,
    ) -> Vec<Merge<T>> {
        self.accept(entries.len());
        let earlier_ones_are_elsewhere =
            !self.inbox.is_empty() || self.slice.is_running() || self.frozen;
        if earlier_ones_are_elsewhere && !self.has_ended() {
            // Under the other policies they are admitted as soon as the inbox can be spilled.
            if rules.overflow == Overflow::Wait {
                let spared =
                    entries.into_iter().filter_map(|e| self.unless_doomed(e, rules, outbox));
                entries = spared.collect();
            }
            if self.frozen && rules.conflates() {
                self.backlog(rules).arrived_while_frozen += entries.len();
            }
            self.inbox.push_copies(entries);
            return Vec::new();
        }
        self.admit(entries, rules, outbox)
    }

    #[inline]
    fn accept(&mut self, events: usize) {
        self.counts.accepted += events as u64;
        self.counts.queued += events as u64;
    }

    /// The entry is queued no more, and its room goes back to the publishers.
    #[inline]
    fn leave_buffer(&mut self, entry: &Entry<T>, rules: &Rules, outbox: &mut Outbox<T>) {
        self.counts.queued -= 1;
        if entry.ticket.is_replay {
            self.backlog(rules).replays -= 1;
        }
        rules.release(entry.event.key(), entry.ticket.credits, &mut outbox.wakers);
    }

    fn count_discarded(&mut self, queued_events: usize) {
        self.counts.queued -= queued_events as u64;
        self.counts.discarded += queued_events as u64;
    }

    /// Ends a spill. `lost` has the keys of events that could not be copied. Hand the merges back
    /// through `merged`.
    pub(super) fn spilled(
        &mut self,
        entries: Vec<Entry<T>>,
        lost: Vec<Option<Key>>,
        rules: &Rules,
        outbox: &mut Outbox<T>,
    ) -> Vec<Merge<T>> {
        self.frozen = false;
        self.count_discarded(lost.len());
        rules.release_each(lost.into_iter(), &mut outbox.wakers);
        self.admit(entries, rules, outbox)
    }

    #[inline]
    fn end_call(&mut self) {
        self.busy -= 1;
        self.has_stalled &= self.busy > 0;
    }

    /// A handler that is quick runs on one thread, whatever its concurrency allows.
    #[inline]
    fn runs_alone(&self, rules: &Rules) -> bool {
        rules.is_serial() || rules.borrows && self.pace.is_quick() && !self.has_stalled
    }

    #[inline]
    fn max_runners(&self, rules: &Rules) -> u32 {
        if self.runs_alone(rules) { 1 } else { rules.most_calls }
    }

    #[inline]
    fn is_held(&self, rules: &Rules) -> bool {
        self.frozen
            || self
                .backlog
                .as_ref()
                .is_some_and(|b| b.is_full_of_dead(rules) || b.circuit.allowance() == 0)
    }

    /// How many calls could start now, given the runners.
    #[inline]
    pub(super) fn startable(&self, rules: &Rules) -> usize {
        if self.is_held(rules) {
            return 0;
        }
        usize::from(!self.inbox.is_empty()) + self.startable_from_backlog(rules)
    }

    /// Returns how many more runners to start, and counts them as started.
    #[inline]
    pub(super) fn hire(&mut self, rules: &Rules) -> u32 {
        let vacancies = self.max_runners(rules).saturating_sub(self.runners);
        if vacancies == 0 {
            return 0;
        }
        let on_their_way = (self.runners - self.busy) as usize;
        let hired =
            self.startable(rules).saturating_sub(on_their_way).min(vacancies as usize) as u32;
        self.runners += hired;
        hired
    }

    /// Takes a slice of up to `longest` events, or fills `job`. An error is for the caller to copy
    /// to the backlog first, through `spilled`.
    #[inline]
    pub(super) fn next(
        &mut self,
        job: &mut Job<T>,
        longest: usize,
        rules: &Rules,
        control: &SliceControl,
        outbox: &mut Outbox<T>,
    ) -> Result<Step<T>, Vec<Parcel<T>>> {
        self.recall(rules, control, outbox);
        if self.is_held(rules) || self.busy >= self.max_runners(rules) {
            return Ok(Step::Stop);
        }
        let is_stream = self.wanted.is_some();
        if !self.inbox.is_empty() {
            if self.counts.in_flight == 0 && self.backlog_is_clear() && self.runs_alone(rules) {
                if is_stream && let Some(segment) = self.give_slice(longest, rules, control, outbox)
                {
                    return Ok(Step::Slice(segment));
                }
                if let Some(segment) = self.inbox.pop_up_to(longest.min(rules.longest_slice())) {
                    return Ok(Step::Slice(self.begin_slice(
                        segment,
                        job.call(),
                        rules,
                        control,
                        outbox,
                    )));
                }
            }
            let breaker = &rules.policies().breaker;
            if self.backlog.as_ref().is_some_and(|b| b.circuit.keys_to_pass_over(breaker).is_some())
            {
                // That call chooses among all that wait.
                self.frozen = true;
                return Err(self.inbox.take_all());
            }
            if self.inbox.has_copies() || self.startable_from_backlog(rules) == 0 {
                self.frozen = true;
                return Err(self.inbox.take_for_backlog());
            }
        }
        let size = if is_stream { longest } else { rules.batching.max_events };
        Ok(if self.backlog.is_some() && self.take(job, size, rules, outbox) {
            Step::Call
        } else {
            Step::Stop
        })
    }

    /// Discards all that waits. Calls under way settle their own events when they return.
    pub(super) fn end(&mut self, outbox: &mut Outbox<T>) {
        self.phase = Phase::Ended;
        self.discard_backlog(outbox);
        for parcel in self.inbox.take_all() {
            self.count_discarded(parcel.len());
            outbox.settled.push(Settled::Abandoned(parcel));
        }
    }
}
