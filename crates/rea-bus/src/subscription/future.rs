//! Running async handlers. There is one future for each call under way, never one per queued event.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::Poll;
use std::time::Instant;

use super::mailbox::{Job, Outbox, SliceControl, SliceEnd, Step};
use super::subscriber::{Handler, Subscriber};
use super::verdict::Verdicts;
use super::{BatchVerdict, Failure, Verdict};
use crate::bus::Spawner;
use crate::context::{self, Inside};
use crate::event::{Event, Payload};
use crate::lane::Segment;
use crate::sync::{shielded, survive};
use crate::wait::yield_now;

/// A handler that is always ready would otherwise keep its executor's thread to itself.
const QUICK_CALLS_BETWEEN_YIELDS: usize = 1_024;
const SLOW_CALLS_BETWEEN_YIELDS: usize = 32;

type Call<'a> = Pin<Box<dyn Future<Output = Verdicts> + Send + 'a>>;

/// Nothing of the user's runs until the future is polled.
pub(super) trait AsyncHandler<T>: Send + Sync {
    fn call<'a>(&'a self, events: &'a [Event<T>]) -> Call<'a>;

    /// Handles events until one fails or has to wait. `control` counts those that it starts.
    fn run_slice<'a>(&'a self, _: &'a Segment<T>, _: &'a SliceControl) -> Call<'a> {
        unreachable!("batch handlers get copies, never segments")
    }
}

pub(super) struct EachEvent<F>(pub(super) F);

impl<T, H, F> AsyncHandler<T> for EachEvent<H>
where
    T: Payload,
    H: Fn(Event<T>) -> F + Send + Sync,
    F: Future<Output: Verdict> + Send,
{
    fn call<'a>(&'a self, events: &'a [Event<T>]) -> Call<'a> {
        Box::pin(async { Verdicts::All(self.0(events[0].clone()).await.into_result()) })
    }

    fn run_slice<'a>(&'a self, segment: &'a Segment<T>, control: &'a SliceControl) -> Call<'a> {
        Box::pin(async {
            for started in 1..=segment.len() {
                let (mut call, mut polls) =
                    (pin!(self.0(segment.event(started - 1).to_event())), 0);
                let counted = std::future::poll_fn(|cx| {
                    polls += 1;
                    call.as_mut().poll(cx).map(Verdict::into_result)
                });
                let outcome = counted.await;
                if outcome.is_err()
                    || polls > 1
                    || started == segment.len()
                    || !control.claim_next(started, false)
                {
                    return Verdicts::All(outcome);
                }
            }
            unreachable!("a slice is never empty")
        })
    }
}

pub(super) struct WholeBatch<F>(pub(super) F);

impl<T, H, F> AsyncHandler<T> for WholeBatch<H>
where
    T: Payload,
    H: Fn(Vec<Event<T>>) -> F + Send + Sync,
    F: Future<Output: BatchVerdict> + Send,
{
    fn call<'a>(&'a self, events: &'a [Event<T>]) -> Call<'a> {
        Box::pin(async { self.0(events.to_vec()).await.into_verdicts() })
    }
}

struct Runner<T: Payload> {
    subscriber: Arc<Subscriber<T>>,
    /// What it is working on: at most one of the two.
    job: Job<T>,
    slice: Option<Segment<T>>,
    outbox: Outbox<T>,
    /// Set if this step is timed.
    began: Option<Instant>,
    calls_until_yield: usize,
    stopped: bool,
}

impl<T: Payload> Subscriber<T> {
    pub(super) fn spawn_runner(self: &Arc<Self>, spawn: &Spawner) {
        let runner = Runner {
            subscriber: self.clone(),
            job: Job::default(),
            slice: None,
            outbox: Outbox::default(),
            began: None,
            calls_until_yield: QUICK_CALLS_BETWEEN_YIELDS,
            stopped: false,
        };
        survive(|| spawn(Box::pin(runner.run())));
    }
}

impl<T: Payload> Runner<T> {
    async fn run(mut self) {
        let mut verdicts = None;
        while let Some(handler) = self.next(verdicts.take(), false) {
            if self.calls_until_yield == 0 {
                self.calls_until_yield = QUICK_CALLS_BETWEEN_YIELDS;
                yield_now().await;
                self.began = self.began.map(|_| Instant::now());
            }
            verdicts = Some(self.call(&*handler).await);
        }
    }

    /// Settles the last step, and takes the next.
    fn next(
        &mut self,
        verdicts: Option<Verdicts>,
        is_abandoned: bool,
    ) -> Option<Arc<dyn AsyncHandler<T>>> {
        let Self { subscriber, job, outbox, .. } = self;
        let (rules, control) = (&subscriber.rules, &subscriber.control);
        let took = self.began.take().map(|began| began.elapsed());
        let ended = self.slice.take().zip(verdicts.as_ref());
        let ended = ended
            .map(|(segment, verdict)| SliceEnd::new(segment, control.started(), verdict.of(0, 1)));
        let calls = ended.as_ref().map_or(1, |end| end.started);

        let mut state = subscriber.state.lock();
        if is_abandoned {
            state.mailbox.end(outbox);
        }
        match (ended, &verdicts) {
            (Some(end), _) => state.mailbox.end_slice(end, rules, outbox),
            (None, Some(verdicts)) => state.mailbox.finish(job, verdicts, rules, outbox),
            (None, None) => {}
        }
        let pace = &mut state.mailbox.pace;
        verdicts.inspect(|_| pace.record(took, calls));
        let cost = if pace.is_quick() {
            1
        } else {
            QUICK_CALLS_BETWEEN_YIELDS / SLOW_CALLS_BETWEEN_YIELDS
        };
        self.calls_until_yield = self.calls_until_yield.saturating_sub(calls * cost);
        let is_timed = pace.wants_timing();

        let step;
        (state, step) = subscriber.next_step(state, job, QUICK_CALLS_BETWEEN_YIELDS / cost, outbox);
        let handler = match (&step, &state.handler) {
            (Step::Call | Step::Slice(_), Handler::Async(handler)) => Some(handler.clone()),
            _ => None,
        };
        if let Step::Slice(segment) = step {
            self.slice = Some(segment);
        }
        self.stopped = handler.is_none();
        state.mailbox.runners -= u32::from(self.stopped);
        subscriber.settle(state, outbox, None);
        self.began = is_timed.then(Instant::now);
        handler
    }

    async fn call(&self, handler: &dyn AsyncHandler<T>) -> Verdicts {
        let Self { subscriber, job, .. } = self;
        let mut call = match &self.slice {
            Some(segment) => handler.run_slice(segment, &subscriber.control),
            None => handler.call(&job.events),
        };
        let trace = job.shared_trace();
        let guarded = std::future::poll_fn(|cx| {
            let _inside = Inside::enter(subscriber.caller, job.call());
            context::set_trace(trace);
            shielded(|| call.as_mut().poll(cx))
                .unwrap_or_else(|panic| Poll::Ready(Verdicts::panic(panic)))
        });
        let verdicts = match subscriber.rules.policies().timeout {
            None => guarded.await,
            Some(timeout) => {
                subscriber.rules.clock.within(timeout, guarded).await.unwrap_or_else(|| {
                    subscriber.note_timeout();
                    Verdicts::All(Err(Failure::transient(format_args!(
                        "timed out after {timeout:?}"
                    ))))
                })
            }
        };
        survive(|| drop(call));
        verdicts
    }
}

/// An executor that drops a runner has shut down, and nothing could ever run this handler again.
impl<T: Payload> Drop for Runner<T> {
    fn drop(&mut self) {
        if self.stopped {
            return;
        }
        if !self.subscriber.state.lock().mailbox.has_ended() {
            tracing::error!(
                subscription = %self.subscriber.rules.name,
                "the executor of an async handler is gone, so its subscription has ended and \
                 its events are discarded; shut the bus down before the runtime",
            );
        }
        let is_in_call = self.job.len() > 0 || self.slice.is_some();
        self.next(
            is_in_call.then(|| Verdicts::All(Err(Failure::transient("its executor shut down")))),
            true,
        );
    }
}
