//! The bus's public face.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use crate::BoxFuture;
use crate::event::Payload;
use crate::lane::LaneTable;
use crate::pool::Pool;
use crate::publish::{Draft, PublishError};
use crate::registry::Registry;
use crate::shutdown::ShutdownReport;
use crate::stats::Snapshot;
use crate::subscription::{AnySubscriber, SubscriptionBuilder};
use crate::sync::Mutex;
use crate::wait::{block_on, block_until};

const DEFAULT_MAX_WORKERS: usize = 256;

pub(crate) type Spawner = Arc<dyn Fn(BoxFuture) + Send + Sync>;

/// Carries events from publishers to subscribers, inside one process. Clones are the same bus.
///
/// When the last clone is dropped, subscriptions finish what was published and then end. A
/// handler that holds a clone keeps the bus alive, so a program should call
/// [`shutdown`](Self::shutdown) before it exits.
#[derive(Clone)]
pub struct Bus(Arc<Owner>);

/// Tells the users' handles, whose last drop ends the bus, from the bus's own references.
struct Owner(Arc<Core>);

pub(crate) struct Core {
    pub(crate) id: u64,
    pub(crate) lanes: LaneTable,
    pub(crate) pool: Arc<Pool>,
    pub(crate) registry: Mutex<Registry>,
    pub(crate) spawner: Option<Spawner>,
}

/// A number that no other bus or subscription in this process has.
pub(crate) fn unique_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Relaxed)
}

/// Settings for a new [`Bus`].
#[derive(Default)]
#[must_use]
pub struct BusBuilder {
    workers: Option<usize>,
    max_workers: Option<usize>,
    spawner: Option<Spawner>,
}

impl BusBuilder {
    /// How many threads run handlers at once, not counting blocked ones. The default is one a core.
    ///
    /// # Panics
    /// If `workers` is 0.
    pub fn workers(mut self, workers: usize) -> Self {
        assert!(workers > 0, "a bus needs at least one worker");
        self.workers = Some(workers);
        self
    }

    /// How far the pool may grow while handlers block. The default is 256, or `workers` if more.
    ///
    /// # Panics
    /// If `max_workers` is 0.
    pub fn max_workers(mut self, max_workers: usize) -> Self {
        assert!(max_workers > 0, "a bus needs at least one worker");
        self.max_workers = Some(max_workers);
        self
    }

    /// Runs async handlers through `spawn`, on the host's executor.
    ///
    /// Without one they run on the bus's own threads or, with the `tokio` feature, on the tokio
    /// runtime from which they were subscribed.
    pub fn spawner(mut self, spawn: impl Fn(BoxFuture) + Send + Sync + 'static) -> Self {
        self.spawner = Some(Arc::new(spawn));
        self
    }

    /// Makes the bus. It starts no thread until there is work.
    pub fn build(self) -> Bus {
        let cores = || std::thread::available_parallelism().map_or(1, usize::from);
        let workers = self.workers.unwrap_or_else(cores);
        let limit = self.max_workers.unwrap_or(DEFAULT_MAX_WORKERS.max(workers));
        Bus(Arc::new(Owner(Arc::new(Core {
            id: unique_id(),
            lanes: LaneTable::default(),
            pool: Pool::new(workers.min(limit), limit),
            registry: Mutex::default(),
            spawner: self.spawner,
        }))))
    }
}

impl Bus {
    /// A bus with the default settings.
    pub fn new() -> Self {
        Self::builder().build()
    }

    /// Starts a bus with other settings.
    pub fn builder() -> BusBuilder {
        BusBuilder::default()
    }

    #[inline]
    fn core(&self) -> &Arc<Core> {
        &self.0.0
    }

    /// Starts a subscription to the events of type `T` whose topics match `pattern`.
    ///
    /// A pattern is tokens joined by dots. `*` stands for one token, and a last `>` for one or more.
    pub fn subscribe<T: Payload>(&self, pattern: &str) -> SubscriptionBuilder<T> {
        SubscriptionBuilder::new(self.core().clone(), pattern)
    }

    /// Starts an event that needs more than a topic and a payload: a key, a priority, tracking.
    #[inline]
    pub fn event<'a, T: Payload>(&'a self, topic: &'a str, payload: T) -> Draft<'a, T> {
        Draft::new(self.core().lanes.lane(self.core()), topic, payload)
    }

    /// Publishes, waiting for room. It works on any executor, and never runs a handler.
    ///
    /// Cancelling is safe: if the future is dropped before it is done, the event reached nobody.
    #[inline]
    pub fn publish<'a, T: Payload>(
        &'a self,
        topic: &'a str,
        payload: T,
    ) -> impl Future<Output = Result<(), PublishError<T>>> + Send + 'a {
        self.event(topic, payload).publish()
    }

    /// Publishes, blocking this thread until there is room.
    #[inline(always)]
    pub fn publish_blocking<T: Payload>(
        &self,
        topic: &str,
        payload: T,
    ) -> Result<(), PublishError<T>> {
        self.event(topic, payload).publish_blocking()
    }

    /// Publishes, blocking this thread for at most `timeout`.
    pub fn publish_timeout<T: Payload>(
        &self,
        topic: &str,
        payload: T,
        timeout: Duration,
    ) -> Result<(), PublishError<T>> {
        self.event(topic, payload).publish_timeout(timeout)
    }

    /// Publishes if there is room now. If not, the error hands the payload back.
    #[inline]
    pub fn try_publish<T: Payload>(&self, topic: &str, payload: T) -> Result<(), PublishError<T>> {
        self.event(topic, payload).try_publish()
    }

    /// The counters, which are always on.
    pub fn snapshot(&self) -> Snapshot {
        self.core().snapshot()
    }

    /// Waits until every event is dealt with, follow-ups published by handlers included.
    /// Cancelling it changes nothing.
    pub async fn wait_idle(&self) {
        self.core().idle().await;
    }

    /// As [`wait_idle`](Self::wait_idle), blocking this thread. `false` means that time ran out.
    #[must_use]
    pub fn wait_idle_blocking(&self, timeout: Duration) -> bool {
        block_until(Instant::now().checked_add(timeout), self.core().idle()).is_some()
    }

    /// Ends the bus: refuses new publishers, still accepts handlers' follow-up events, drains for
    /// at most `timeout`, discards the rest and ends the threads.
    ///
    /// If it is cancelled, publishers stay refused and draining goes on; call it again to finish.
    pub async fn shutdown(&self, timeout: Duration) -> ShutdownReport {
        self.core().shut_down(timeout).await
    }

    /// As [`shutdown`](Self::shutdown), blocking this thread.
    pub fn shutdown_blocking(&self, timeout: Duration) -> ShutdownReport {
        block_on(self.shutdown(timeout))
    }
}

impl Default for Bus {
    fn default() -> Self {
        Self::new()
    }
}

impl std::fmt::Debug for Bus {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Bus").finish_non_exhaustive()
    }
}

impl Core {
    pub(crate) fn subscribers(&self) -> Vec<Arc<dyn AnySubscriber>> {
        self.registry.lock().list().0
    }

    pub(crate) fn snapshot(&self) -> Snapshot {
        let (subscribers, mut total) = self.registry.lock().list();
        let mut subscriptions = Vec::with_capacity(subscribers.len());
        for subscriber in subscribers {
            let (stats, is_live) = subscriber.stats();
            total += stats.counts;
            subscriptions.extend(is_live.then_some(stats));
        }
        let lanes = self.lanes.all();
        Snapshot {
            unrouted: lanes.iter().map(|lane| lane.unrouted()).sum(),
            published: lanes.iter().map(|lane| lane.published()).sum(),
            subscriptions,
            total,
            pool: self.pool.stats(),
        }
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.0.registry.lock().refuse_new();
        self.0.subscribers().into_iter().for_each(AnySubscriber::begin_close);
    }
}

impl Drop for Core {
    fn drop(&mut self) {
        self.pool.stop();
    }
}
