//! Running handlers that are plain functions, on the pool.

use std::sync::{Arc, Weak};
use std::task::Wake;
use std::time::Instant;

use super::mailbox::{Job, Outbox, SliceControl, SliceEnd, Step};
use super::subscriber::{Handler, Subscriber};
use super::verdict::Verdicts;
use super::{BatchVerdict, Failure, Verdict};
use crate::context::{self, Inside};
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
        let (has_traces, mut started) = (segment.routed.batch.headers.has_traces, 0);
        let outcome = shielded(|| {
            loop {
                let event = events.get(indexes[started]);
                started += 1;
                if has_traces {
                    context::set_trace(event.trace());
                }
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

/// One runner: it takes steps until there are none, or until the next tick if there are more.
impl<T: Payload> Task for Subscriber<T> {
    fn run(self: Arc<Self>, worker: &Worker) -> Option<TaskRef> {
        let (rules, control, pool) = (&self.rules, &self.control, self.pool());
        let mut bounds =
            Bounds { control, is_watched: rules.shares_slices(), pool, tick: pool.tick() };
        let (mut job, mut outbox) = (Job::default(), Outbox::default());
        let _inside = Inside::enter(self.caller, job.call());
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
            let step;
            (state, step) = self.next_step(state, &mut job, usize::MAX, &mut outbox);
            let segment = match step {
                Step::Slice(segment) => Some(segment),
                Step::Call => None,
                Step::Stop => break false,
            };
            let pace = &state.mailbox.pace;
            let (is_timed, blocks) = (
                pace.wants_timing() || !rules.is_serial() && segment.is_some(),
                pace.is_blocking(),
            );
            self.settle(state, &mut outbox, None);
            if blocks {
                worker.expect_blocking(pool);
            }
            let began = is_timed.then(Instant::now);
            let (calls, took);
            if let Some(segment) = segment {
                let (started, outcome) = handler.run_slice(&segment, bounds);
                (calls, took) = (started, began.map(|began| began.elapsed()));
                context::set_trace(None);
                let end = SliceEnd::new(segment, started, outcome);
                state = self.state.lock();
                state.mailbox.end_slice(end, rules, &mut outbox);
            } else {
                let verdicts = self.call(&mut *handler, &job);
                (calls, took) = (1, began.map(|began| began.elapsed()));
                state = self.state.lock();
                state.mailbox.finish(&mut job, &verdicts, rules, &mut outbox);
            }
            state.mailbox.pace.record(took, calls);
            if took.is_none() && calls < FEW_CALLS && pool.tick() != bounds.tick {
                state.mailbox.pace.doubt();
            }
        };
        state.mailbox.runners -= u32::from(!yields);
        // The handler is dropped only when no runner holds an event, which this one just did.
        if let Handler::Blocking(idle) = &mut state.handler {
            idle.push(handler);
        }
        self.settle(state, &mut outbox, None);
        if yields { pool.requeue(self.clone(), self.priority) } else { None }
    }
}

struct Overdue<T>(Weak<Subscriber<T>>);

impl<T: Payload> Wake for Overdue<T> {
    fn wake(self: Arc<Self>) {
        self.0.upgrade().inspect(|subscriber| subscriber.note_timeout());
    }
}

impl<T: Payload> Subscriber<T> {
    #[inline]
    fn call(self: &Arc<Self>, handler: &mut dyn BlockingHandler<T>, job: &Job<T>) -> Verdicts {
        let clock = &self.rules.clock;
        let due =
            self.rules.policies().timeout.and_then(|timeout| clock.now().checked_add(timeout));
        let _timer =
            due.map(|due| clock.set_timer(due, Arc::new(Overdue(Arc::downgrade(self))).into()));
        context::set_trace(job.shared_trace());
        let verdicts = shielded(|| handler.call(&job.events)).unwrap_or_else(Verdicts::panic);
        context::set_trace(None);
        verdicts
    }
}
