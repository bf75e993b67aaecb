//! Running async handlers. There is one future for each call under way, never one per queued event.

use std::pin::Pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Instant;

use super::Failure;
use super::mailbox::{Job, Outbox, Step};
use super::subscriber::{Handler, Subscriber};
use super::verdict::Verdicts;
use crate::bus::{Core, Spawner};
use crate::context::Inside;
use crate::event::{Event, Payload};
use crate::sync::{shielded, survive};
use crate::wait::yield_now;

/// A handler that is always ready would otherwise keep its executor's thread to itself.
const CALLS_BETWEEN_YIELDS: usize = 128;

pub(super) type Call = Pin<Box<dyn Future<Output = Verdicts> + Send>>;
pub(super) type AsyncHandler<T> = Arc<dyn Fn(&[Event<T>]) -> Call + Send + Sync>;

/// Where a subscription that is made now runs its futures.
pub(super) fn current_spawner(core: &Core) -> Spawner {
    if let Some(spawner) = &core.spawner {
        return spawner.clone();
    }
    #[cfg(feature = "tokio")]
    if let Ok(runtime) = tokio::runtime::Handle::try_current() {
        return Arc::new(move |future| drop(runtime.spawn(future)));
    }
    let pool = core.pool.clone();
    Arc::new(move |future| pool.spawn(future))
}

struct Runner<T: Payload> {
    subscriber: Arc<Subscriber<T>>,
    job: Job<T>,
    stopped: bool,
}

impl<T: Payload> Subscriber<T> {
    pub(super) fn spawn_runner(self: &Arc<Self>, spawn: &Spawner) {
        let runner = Runner { subscriber: self.clone(), job: Job::default(), stopped: false };
        survive(|| spawn(Box::pin(runner.run())));
    }
}

impl<T: Payload> Runner<T> {
    async fn run(mut self) {
        let mut outbox = Outbox::default();
        let mut verdicts = None;
        for calls in 1.. {
            let Some(handler) = self.next(verdicts.take(), &mut outbox) else { break };
            if calls % CALLS_BETWEEN_YIELDS == 0 {
                yield_now().await;
            }
            verdicts = Some(self.call(handler).await);
        }
        self.stopped = true;
    }

    /// Settles the last job, and takes the next.
    fn next(
        &mut self,
        verdicts: Option<Verdicts>,
        outbox: &mut Outbox<T>,
    ) -> Option<AsyncHandler<T>> {
        let (subscriber, job) = (&self.subscriber, &mut self.job);
        let mut state = subscriber.state.lock();
        if let Some(verdicts) = verdicts {
            state.mailbox.finish(job, &verdicts, Instant::now, &subscriber.rules, outbox);
        }
        let step = state.mailbox.next(job, &subscriber.rules, &subscriber.control, outbox);
        let handler = match (step, &state.handler) {
            (Step::Call, Handler::Async(handler)) => Some(handler.clone()),
            _ => None,
        };
        state.mailbox.runners -= u32::from(handler.is_none());
        subscriber.settle(state, outbox, None);
        handler
    }

    async fn call(&self, handler: AsyncHandler<T>) -> Verdicts {
        let mut call = None;
        let verdicts = std::future::poll_fn(|cx| {
            let _inside = Inside::enter(self.subscriber.caller);
            shielded(|| call.get_or_insert_with(|| handler(&self.job.events)).as_mut().poll(cx))
                .unwrap_or_else(|panic| Poll::Ready(Verdicts::panic(panic)))
        })
        .await;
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
        let subscriber = &self.subscriber;
        let had_ended = subscriber.change(|state, outbox| {
            let had_ended = state.mailbox.has_ended();
            state.mailbox.end(outbox);
            if self.job.len() > 0 {
                let dropped = Verdicts::All(Err(Failure::transient("its executor shut down")));
                state.mailbox.finish(
                    &mut self.job,
                    &dropped,
                    Instant::now,
                    &subscriber.rules,
                    outbox,
                );
            }
            had_ended
        });
        if !had_ended {
            tracing::error!(
                subscription = %subscriber.rules.name,
                "the executor of an async handler is gone, so its subscription has ended and \
                 its events are discarded; shut the bus down before the runtime",
            );
        }
    }
}
