//! Running handlers that are plain functions, on the pool.

use std::sync::Arc;
use std::time::Instant;

use super::mailbox::{Entry, Failed, Job, Outbox, Parcel, SliceControl, SliceEnd, Step};
use super::subscriber::{Handler, Subscriber};
use super::verdict::Verdicts;
use super::{BatchVerdict, Failure, Verdict};
use crate::context::Inside;
use crate::event::{Event, EventRef, Payload};
use crate::lane::Segment;
use crate::pool::{Pool, Task, TaskRef, Worker};
use crate::sync::shielded;

/// A run that lasted into the next tick with fewer calls than this may have been a slow one.
const FEW_CALLS: usize = 64;

pub(super) trait BlockingHandler<T>: Send {
    fn call(&mut self, events: &[Event<T>]) -> Verdicts;

    /// Handles events until one fails or `bounds` say to stop. Returns how many it started.
    fn run_slice(
        &mut self,
        segment: &Segment<T>,
        bounds: Bounds<'_>,
    ) -> (usize, Result<(), Failure>);
}

#[derive(Clone, Copy)]
pub(super) struct Bounds<'a> {
    control: &'a SliceControl,
    is_watched: bool,
    pool: &'a Pool,
    tick: u32,
}

pub(super) struct EachEvent<F>(pub(super) F);

impl<T, F, R> BlockingHandler<T> for EachEvent<F>
where
    F: FnMut(EventRef<'_, T>) -> R + Send,
    R: Verdict,
{
    fn call(&mut self, events: &[Event<T>]) -> Verdicts {
        Verdicts::All(self.0(events[0].borrowed()).into_result())
    }

    /// The loop that every quick event passes through, compiled together with the handler.
    fn run_slice(
        &mut self,
        segment: &Segment<T>,
        bounds: Bounds<'_>,
    ) -> (usize, Result<(), Failure>) {
        let Bounds { control, is_watched, pool, tick } = bounds;
        let (events, indexes) = (segment.routed.batch.view(), segment.indexes());
        let mut started = 0;
        let outcome = shielded(|| {
            loop {
                let event = events.get(indexes[started]);
                started += 1;
                self.0(event).into_result()?;
                if started == indexes.len()
                    || pool.tick() != tick
                    || !control.claim_next(started, is_watched)
                {
                    return Ok(());
                }
            }
        });
        (started, outcome.unwrap_or_else(|panic| Err(Failure::panic(panic))))
    }
}

pub(super) struct WholeBatch<F>(pub(super) Arc<F>);

impl<T, F, R> BlockingHandler<T> for WholeBatch<F>
where
    F: Fn(&[Event<T>]) -> R + Send + Sync,
    R: BatchVerdict,
{
    fn call(&mut self, events: &[Event<T>]) -> Verdicts {
        self.0(events).into_verdicts()
    }

    fn run_slice(&mut self, _: &Segment<T>, _: Bounds<'_>) -> (usize, Result<(), Failure>) {
        unreachable!("batch handlers get copies, never segments")
    }
}

/// One runner: it takes steps until there are none, or until the next tick if others wait.
impl<T: Payload> Task for Subscriber<T> {
    fn run(self: Arc<Self>, worker: &Worker) -> Option<TaskRef> {
        let (rules, control, pool) = (&self.rules, &self.control, &self.pool);
        let mut bounds =
            Bounds { control, is_watched: !rules.is_serial(), pool, tick: pool.tick() };
        let (mut job, mut outbox) = (Job::default(), Outbox::default());
        let _inside = Inside::enter(self.caller);
        let mut state = self.state.lock();
        let Handler::Blocking(idle) = &mut state.handler else { return None };
        let mut handler = idle.pop()?;
        let yields = loop {
            if pool.tick() != bounds.tick {
                if state.mailbox.startable(rules) > 0 {
                    break true;
                }
                bounds.tick = pool.tick();
            }
            let step = state.mailbox.next(&mut job, rules, control, &mut outbox);
            if matches!(step, Step::Stop) {
                state.mailbox.runners -= 1;
                break false;
            }
            let pace = state.mailbox.pace;
            self.settle(state, &mut outbox, None);
            if pace.is_blocking() {
                worker.expect_blocking(pool);
            }
            // Reading the clock would cost more than a whole quick slice often does.
            let began = (bounds.is_watched || !pace.is_quick()).then(Instant::now);
            let (calls, took);
            match step {
                Step::Slice(segment) => {
                    let (started, outcome) = handler.run_slice(&segment, bounds);
                    (calls, took) = (started, began.map(|began| began.elapsed()));
                    let end = end_of_slice(segment, started, outcome);
                    state = self.state.lock();
                    state.mailbox.end_slice(end, rules, &mut outbox);
                }
                Step::Call => {
                    let verdicts =
                        shielded(|| handler.call(&job.events)).unwrap_or_else(Verdicts::panic);
                    (calls, took) = (1, began.map(|began| began.elapsed()));
                    state = self.state.lock();
                    state.mailbox.finish(&mut job, &verdicts, Instant::now, rules, &mut outbox);
                }
                Step::Spill(parcels) => {
                    let (entries, lost) = copy_all(parcels);
                    state = self.state.lock();
                    state.mailbox.spilled(entries, lost, rules, &mut outbox);
                    continue;
                }
                Step::Stop => unreachable!("the loop ended above"),
            }
            match took {
                Some(took) => state.mailbox.pace.record(took, calls),
                None if calls < FEW_CALLS && pool.tick() != bounds.tick => {
                    state.mailbox.pace.doubt()
                }
                None => {}
            }
        };
        // The handler is dropped only when no runner holds an event, which this one just did.
        if let Handler::Blocking(idle) = &mut state.handler {
            idle.push(handler);
        }
        self.settle(state, &mut outbox, None);
        yields.then_some(self)
    }
}

#[inline]
fn end_of_slice<T: Payload>(
    segment: Segment<T>,
    started: usize,
    outcome: Result<(), Failure>,
) -> SliceEnd<T> {
    SliceEnd {
        started,
        rest: (started < segment.len()).then(|| segment.part(started..segment.len())),
        failed: outcome.err().map(|failure| {
            Box::new(Failed {
                entry: Entry::copy(segment.event(started - 1)),
                failure,
                at: Instant::now(),
            })
        }),
    }
}

/// Also returns how many events could not be copied.
fn copy_all<T: Payload>(parcels: Vec<Parcel<T>>) -> (Vec<Entry<T>>, usize) {
    let (mut entries, mut expected) = (Vec::new(), 0);
    for parcel in parcels {
        expected += parcel.len();
        match parcel {
            Parcel::Copied(copies) => entries.extend(copies),
            Parcel::Borrowed(segment) => {
                entries
                    .extend((0..segment.len()).filter_map(|nth| Entry::copy(segment.event(nth))));
            }
        }
    }
    let lost = expected - entries.len();
    (entries, lost)
}
