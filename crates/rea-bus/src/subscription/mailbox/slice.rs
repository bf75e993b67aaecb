//! The quick path's bookkeeping: a runner takes a whole segment, and reports once.
//!
//! With a concurrency above 1, a call that suddenly blocks must not hold up the other keys in its
//! slice. So such slices are watched, and if one stands still its rest is taken back. The same is
//! done when a policy that drops or replaces has to look at all that waits.

use super::{Entry, Mailbox, Outbox, Parcel, Phase, Settled};
use crate::context::CallId;
use crate::event::{Key, Payload};
use crate::lane::Segment;
use crate::observe::Counts;
use crate::subscription::Failure;
use crate::subscription::rules::Rules;
use crate::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

const EVENTS_PER_LOAN: usize = 256;
/// Past any real count of started events.
const TAKEN_BACK: u32 = 1 << 30;

/// What a running slice shares with other threads, outside the lock.
#[derive(Default)]
pub(in crate::subscription) struct SliceControl {
    started: AtomicU32,
    interrupted: AtomicBool,
}

impl SliceControl {
    /// Asks to start one more event, after `started` of them.
    #[inline(always)]
    pub fn claim_next(&self, started: usize, is_watched: bool) -> bool {
        if self.interrupted.load(Relaxed) {
            false
        } else if is_watched {
            self.started.fetch_add(1, Relaxed) < TAKEN_BACK
        } else {
            self.started.store(started as u32 + 1, Relaxed);
            true
        }
    }

    pub fn started(&self) -> usize {
        self.started.load(Relaxed) as usize
    }

    pub fn interrupt(&self) {
        self.interrupted.store(true, Relaxed);
    }
}

pub(super) enum Slice<T> {
    None,
    Running,
    Watched(Segment<T>, CallId),
    /// A stream's reader takes its events one by one, with no lock. Those that it has not taken
    /// still count as queued, and anything that concerns them recalls it first.
    Lent(Segment<T>),
    /// Its rest is back in the inbox, and the key of the event in the handler is held.
    TakenBack(Option<Box<Key>>),
}

impl<T> Slice<T> {
    #[inline]
    pub(super) fn is_running(&self) -> bool {
        matches!(self, Self::Running | Self::Watched(..) | Self::Lent(_))
    }

    #[inline]
    pub(super) fn segment(&self) -> Option<&Segment<T>> {
        match self {
            Self::Watched(segment, _) | Self::Lent(segment) => Some(segment),
            _ => None,
        }
    }
}

/// How a slice ended. All that it started were handled, but for the last if that `failed`.
pub(in crate::subscription) struct SliceEnd<T> {
    pub started: usize,
    rest: Option<Segment<T>>,
    /// The entry is missing if the event could not be copied.
    failed: Option<Box<(Option<Entry<T>>, Failure)>>,
}

impl<T: Payload> SliceEnd<T> {
    /// Call it under no lock: it may copy a payload, and drop a batch of them.
    #[inline]
    pub fn new(segment: Segment<T>, started: usize, outcome: Result<(), Failure>) -> Self {
        Self {
            started,
            rest: (started < segment.len()).then(|| segment.part(started..segment.len())),
            failed: outcome
                .err()
                .map(|failure| Box::new((Entry::copy(segment.event(started - 1)), failure))),
        }
    }
}

impl<T: Payload> Mailbox<T> {
    /// The first event counts as started here; the others stay `queued` until the slice ends.
    #[inline]
    pub(super) fn begin_slice(
        &mut self,
        segment: Segment<T>,
        call: CallId,
        rules: &Rules,
        control: &SliceControl,
        outbox: &mut Outbox<T>,
    ) -> Segment<T> {
        rules.release_each(segment.keys(0..1), &mut outbox.wakers);
        self.counts.queued -= 1;
        self.counts.in_flight += 1;
        self.busy += 1;
        control.started.store(1, Relaxed);
        control.interrupted.store(false, Relaxed);
        self.slice = if rules.shares_slices() {
            Slice::Watched(segment.clone(), call)
        } else {
            Slice::Running
        };
        segment
    }

    #[inline]
    pub(in crate::subscription) fn end_slice(
        &mut self,
        end: SliceEnd<T>,
        rules: &Rules,
        outbox: &mut Outbox<T>,
    ) {
        let SliceEnd { started, mut rest, failed } = end;
        self.end_call();
        let mut held_key = None;
        match std::mem::replace(&mut self.slice, Slice::None) {
            Slice::TakenBack(key) => {
                held_key = key;
                rest.take().into_iter().for_each(|segment| outbox.spend(segment));
            }
            running => {
                self.count_passed(running.segment(), started, rules, outbox);
                if let Slice::Watched(segment, _) = running {
                    outbox.spend(segment);
                }
            }
        }
        if let Some(rest) = rest {
            self.return_rest(rest, outbox);
        }
        if started > 1 || failed.is_none() {
            self.note_success(outbox);
        }
        match failed.map(|failed| *failed) {
            Some((Some(entry), failure)) => {
                if let Some(key) =
                    entry.event.key().filter(|_| held_key.is_none() && !rules.is_serial())
                {
                    self.backlog(rules).queue.hold(key.clone(), CallId::NONE);
                }
                let moment = (rules.clock.now(), fastrand::f64());
                let if_transient = (!failure.is_permanent()).then_some(moment);
                self.note_failure(if_transient, entry.event.key(), rules, outbox);
                return self.fail(entry, failure, moment, rules, outbox);
            }
            Some(_) => self.counts.discarded += 1,
            None => self.counts.handled += 1,
        }
        self.counts.in_flight -= 1;
        if let Some(key) = held_key {
            self.backlog(rules).queue.release(&key);
        }
    }

    /// For a stream's reader: events are handled by being given out. If it wants just one, and the
    /// buffer's room need not come back event by event, it is lent more.
    #[inline]
    pub(super) fn give_slice(
        &mut self,
        wanted: usize,
        rules: &Rules,
        control: &SliceControl,
        outbox: &mut Outbox<T>,
    ) -> Option<Segment<T>> {
        let room_is_awaited = rules.gate_counts() || self.is_full(rules);
        let lends = wanted == 1 && !room_is_awaited && self.is_plain(rules);
        let segment = self.inbox.pop_up_to(if lends { EVENTS_PER_LOAN } else { wanted })?;
        let given = segment.len().min(wanted);
        self.counts.queued -= given as u64;
        self.counts.handled += given as u64;
        rules.release_each(segment.keys(0..given), &mut outbox.wakers);
        if given < segment.len() {
            control.started.store(1, Relaxed);
            self.slice = Slice::Lent(segment.clone());
        }
        Some(segment)
    }

    #[inline]
    pub(in crate::subscription) fn recall(
        &mut self,
        rules: &Rules,
        control: &SliceControl,
        outbox: &mut Outbox<T>,
    ) {
        if matches!(self.slice, Slice::Lent(_))
            && let Slice::Lent(segment) = std::mem::replace(&mut self.slice, Slice::None)
        {
            self.take_rest(segment, rules, control, outbox);
        }
    }

    /// Stops whoever is going through `segment`, and returns how far it had got.
    fn take_rest(
        &mut self,
        segment: Segment<T>,
        rules: &Rules,
        control: &SliceControl,
        outbox: &mut Outbox<T>,
    ) -> usize {
        let started = control.started.swap(TAKEN_BACK, Relaxed) as usize;
        self.count_passed(Some(&segment), started, rules, outbox);
        if started < segment.len() {
            self.return_rest(segment.part(started..segment.len()), outbox);
        }
        outbox.spend(segment);
        started
    }

    /// Counts all but the last of `started` events as handled. Only a slice under `Wait`, where keys
    /// do not matter, may come without its segment.
    #[inline]
    fn count_passed(
        &mut self,
        segment: Option<&Segment<T>>,
        started: usize,
        rules: &Rules,
        outbox: &mut Outbox<T>,
    ) {
        let passed = 1 + std::mem::take(&mut self.counted) as usize..started;
        self.counts.queued -= passed.len() as u64;
        self.counts.handled += passed.len() as u64;
        match segment {
            Some(segment) => rules.release_each(segment.keys(passed), &mut outbox.wakers),
            None => rules.release(None, passed.len(), &mut outbox.wakers),
        }
    }

    /// Counts what a slice has handled without ending it, for when its current call has to wait.
    pub(in crate::subscription) fn count_progress(
        &mut self,
        rules: &Rules,
        control: &SliceControl,
        outbox: &mut Outbox<T>,
    ) {
        if self.slice.is_running() {
            let started = control.started();
            self.count_passed(self.slice.segment().cloned().as_ref(), started, rules, outbox);
            self.counted = started as u32 - 1;
        }
    }

    fn return_rest(&mut self, rest: Segment<T>, outbox: &mut Outbox<T>) {
        if self.phase == Phase::Ended {
            self.count_discarded(rest.len());
            outbox.settled.push(Settled::Abandoned(Parcel::Borrowed(rest)));
        } else {
            self.inbox.put_back(rest);
        }
    }

    /// Whether a running slice should stop after its current event.
    #[inline]
    pub(in crate::subscription) fn wants_interrupt(&self) -> bool {
        (self.inbox.has_copies() || self.phase == Phase::Ended) && self.slice.is_running()
    }

    /// The counts, with a running slice's progress so far.
    pub(in crate::subscription) fn current_counts(&self, control: &SliceControl) -> Counts {
        let mut counts = self.counts;
        if self.slice.is_running() {
            let passed = u64::from(control.started.load(Relaxed) - 1 - self.counted);
            counts.queued -= passed;
            counts.handled += passed;
        }
        counts
    }

    /// Returns the rest of a watched slice to the inbox. Its runner stops after its current event.
    pub(super) fn take_back(
        &mut self,
        rules: &Rules,
        control: &SliceControl,
        outbox: &mut Outbox<T>,
    ) {
        self.recall(rules, control, outbox);
        let Slice::Watched(segment, call) = &self.slice else { return };
        let (segment, call) = (segment.clone(), *call);
        let key = segment.event(self.take_rest(segment.clone(), rules, control, outbox) - 1).key();
        if let Some(key) = &key {
            self.backlog(rules).queue.hold(key.clone(), call);
        }
        self.slice = Slice::TakenBack(key.map(Box::new));
    }
}
