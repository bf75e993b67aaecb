//! One subscription's events, as a state machine. It starts no thread and runs no user code.
//!
//! Events wait in two places. The *inbox* holds ranges of batches, which a quick, plain handler
//! runs over as *slices*, with no work per event. Whatever needs more than that (priorities,
//! retries, several calls at once, an overflow policy) is copied to the *backlog*. All of the
//! backlog came before all of the inbox, and a slice starts only when nothing else is under way.

mod backlog;
mod entry;
mod inbox;
mod outbox;
mod pace;
mod queue;
mod slice;

use std::time::Instant;

use super::rules::Rules;
use crate::event::Payload;
use crate::lane::Segment;
use crate::stats::Counts;
use backlog::Backlog;
pub(super) use backlog::Merge;
pub(super) use entry::{Entry, Job, Ticket};
use inbox::Inbox;
pub(super) use inbox::Parcel;
pub(super) use outbox::{Outbox, Settled};
use pace::Pace;
pub(super) use slice::{Failed, SliceControl, SliceEnd};
use slice::{Slice, Watch};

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
    watch: Option<Watch>,
}

/// What a runner does next.
pub(super) enum Step<T> {
    Slice(Segment<T>),
    /// Call the handler with the job that `next` filled.
    Call,
    /// Copy these to the backlog, through `spilled`.
    Spill(Vec<Parcel<T>>),
    Stop,
}

impl<T: Payload> Mailbox<T> {
    pub(super) fn new(rules: &Rules) -> Self {
        Self {
            counts: Counts::default(),
            phase: Phase::Live,
            // A subscription that asked for concurrency gets it until its calls prove quick.
            pace: if rules.is_serial() { Pace::QUICK } else { Pace::UNKNOWN },
            hurried: false,
            runners: 0,
            busy: 0,
            frozen: false,
            has_stalled: false,
            inbox: Inbox::default(),
            backlog: None,
            slice: Slice::None,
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
    }

    pub(super) fn has_ended(&self) -> bool {
        self.phase == Phase::Ended
    }

    /// Whether no thread holds any of its events.
    pub(super) fn is_at_rest(&self) -> bool {
        self.busy == 0 && !self.frozen
    }

    #[inline]
    pub(super) fn can_borrow(&self) -> bool {
        self.phase != Phase::Ended && !self.inbox.pins_too_much()
    }

    #[inline]
    pub(super) fn receive_segment(&mut self, segment: Segment<T>) {
        self.accept(segment.len());
        self.inbox.push_segment(segment);
    }

    /// Returns the merges that `LatestPerKey` calls for; hand them back through `merged`.
    pub(super) fn receive_copies(
        &mut self,
        entries: Vec<Entry<T>>,
        rules: &Rules,
        outbox: &mut Outbox<T>,
    ) -> Vec<Merge<T>> {
        self.accept(entries.len());
        let earlier_ones_are_elsewhere =
            !self.inbox.is_empty() || self.slice.is_running() || self.frozen;
        if rules.borrows && earlier_ones_are_elsewhere && self.phase != Phase::Ended {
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

    fn count_discarded(&mut self, queued_events: usize) {
        self.counts.queued -= queued_events as u64;
        self.counts.discarded += queued_events as u64;
    }

    /// Ends a spill. `lost` events could not be copied.
    pub(super) fn spilled(
        &mut self,
        entries: Vec<Entry<T>>,
        lost: usize,
        rules: &Rules,
        outbox: &mut Outbox<T>,
    ) {
        self.frozen = false;
        self.count_discarded(lost);
        rules.gate.release(None, lost, &mut outbox.wakers);
        self.admit(entries, rules, outbox);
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
        if self.runs_alone(rules) { 1 } else { rules.concurrency }
    }

    #[inline]
    fn is_held(&self, rules: &Rules) -> bool {
        self.frozen || self.is_paused(rules)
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

    #[inline]
    pub(super) fn next(
        &mut self,
        job: &mut Job<T>,
        rules: &Rules,
        control: &SliceControl,
        outbox: &mut Outbox<T>,
    ) -> Step<T> {
        if self.is_held(rules) || self.busy >= self.max_runners(rules) {
            return Step::Stop;
        }
        if !self.inbox.is_empty() {
            let nothing_is_ahead = self.counts.in_flight == 0 && self.backlog_len() == 0;
            if nothing_is_ahead
                && self.runs_alone(rules)
                && let Some(segment) = self.inbox.pop_up_to(rules.longest_slice())
            {
                return Step::Slice(self.begin_slice(segment, rules, control, outbox));
            }
            if self.inbox.has_copies() || self.startable_from_backlog(rules) == 0 {
                self.frozen = true;
                return Step::Spill(self.inbox.take_for_backlog());
            }
        }
        if self.backlog.is_some() && self.take(job, rules.batching.max_events, rules, outbox) {
            return Step::Call;
        }
        Step::Stop
    }

    /// When `on_alarm` is next needed. `now` is called only if a new wait begins.
    #[inline]
    pub(super) fn next_alarm(
        &mut self,
        now: impl Fn() -> Instant,
        rules: &Rules,
        control: &SliceControl,
    ) -> Option<Instant> {
        let watch = self.keep_watch(&now, rules, control);
        watch.into_iter().chain(self.backlog_alarm(&now, rules)).min()
    }

    pub(super) fn on_alarm(
        &mut self,
        now: Instant,
        rules: &Rules,
        control: &SliceControl,
        outbox: &mut Outbox<T>,
    ) {
        if let Some(backlog) = &mut self.backlog {
            backlog.on_alarm(now);
        }
        self.check_watch(now, rules, control, outbox);
    }

    /// Discards all that waits. Calls under way settle their own events when they return.
    pub(super) fn end(&mut self, outbox: &mut Outbox<T>) {
        self.phase = Phase::Ended;
        for parcel in self.inbox.take_all() {
            self.count_discarded(parcel.len());
            outbox.settled.push(Settled::Spent(parcel));
        }
        self.discard_backlog(outbox);
    }
}
