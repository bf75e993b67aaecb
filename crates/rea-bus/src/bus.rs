//! The bus's public face.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use crate::BoxFuture;
use crate::clock::{Clock, ManualClock};
use crate::deadlock::Waits;
use crate::event::{AnyPayload, Payload};
use crate::lane::LaneTable;
use crate::observe::{Histogram, Reporter, Snapshot, Traffic};
use crate::pool::Pool;
use crate::publish::{Draft, PublishError};
use crate::registry::Registry;
use crate::shutdown::ShutdownReport;
use crate::subscription::{AnySubscriber, SubscriptionBuilder, Until};
use crate::sync::Mutex;
use crate::wait::{block_on, block_until};

const DEFAULT_MAX_WORKERS: usize = 256;
const DEFAULT_REPORT_INTERVAL: Duration = Duration::from_secs(60);

pub(crate) type Spawner = Arc<dyn Fn(BoxFuture) + Send + Sync>;

/// Carries events from publishers to subscribers, inside one process. Clones are the same bus.
///
/// When the last clone is dropped, subscriptions finish what was published and then end. A
/// handler that holds a clone keeps the bus alive, so a program should call
/// [`shutdown`](Self::shutdown) before it exits.
///
/// ```
/// let bus = rea_bus::Bus::new();
/// let mut joined = bus.subscribe::<&str>("user.*").stream()?;
///
/// let for_module = bus.clone();
/// std::thread::spawn(move || for_module.publish_blocking("user.joined", "Ada"));
/// assert_eq!(joined.recv_blocking()?.payload(), &"Ada");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Bus(Arc<Owner>);

/// Tells the users' handles, whose last drop ends the bus, from the bus's own references.
struct Owner(Arc<Core>);

pub(crate) struct Core {
    pub(crate) id: u64,
    pub(crate) lanes: LaneTable,
    /// It holds the shared pool.
    pub(crate) clock: Clock,
    /// Those of subscriptions that have threads of their own.
    pub(crate) own_pools: Mutex<Vec<Weak<Pool>>>,
    pub(crate) registry: Mutex<Registry>,
    pub(crate) waits: Mutex<Waits>,
    pub(crate) reporter: Arc<Reporter>,
    pub(crate) spawner: Option<Spawner>,
}

pub(crate) fn pool_spawner(pool: &Arc<Pool>, priority: u8) -> Spawner {
    let pool = pool.clone();
    Arc::new(move |future| pool.spawn(future, priority))
}

/// A number that no other bus or subscription in this process has.
pub(crate) fn unique_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Relaxed)
}

/// Settings for a new [`Bus`].
///
/// ```
/// use std::time::Duration;
///
/// let bus = rea_bus::Bus::builder().workers(4).max_workers(64).report_every(Some(Duration::from_secs(10))).build();
/// assert_eq!(bus.snapshot().pool.threads, 0);
/// ```
#[must_use]
pub struct BusBuilder {
    workers: Option<usize>,
    max_workers: Option<usize>,
    spawner: Option<Spawner>,
    clock: Option<ManualClock>,
    report_interval: Option<Duration>,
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
    /// Handlers that wait for room in another's buffer do not count, or they could starve it.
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

    /// Has the bus go by a manual clock, for tests.
    pub fn clock(mut self, clock: &ManualClock) -> Self {
        self.clock = Some(clock.clone());
        self
    }

    /// How often a busy bus logs its [`Snapshot`] as one line, through `tracing` at level INFO.
    /// The default is once a minute. An idle bus logs nothing.
    ///
    /// # Panics
    /// If the interval is zero.
    pub fn report_every(self, interval: Option<Duration>) -> Self {
        assert!(interval != Some(Duration::ZERO), "pass `None` for no report");
        Self { report_interval: interval, ..self }
    }

    /// Makes the bus. It starts no thread until there is work.
    pub fn build(self) -> Bus {
        let cores = || std::thread::available_parallelism().map_or(1, usize::from);
        let workers = self.workers.unwrap_or_else(cores);
        let limit = self.max_workers.unwrap_or(DEFAULT_MAX_WORKERS.max(workers));
        let clock = Clock::new(Pool::new(workers.min(limit), limit), self.clock);
        Bus(Arc::new(Owner(Arc::new_cyclic(|core| Core {
            id: unique_id(),
            lanes: LaneTable::default(),
            reporter: Reporter::new(core.clone(), clock.clone(), self.report_interval),
            clock,
            own_pools: Mutex::default(),
            registry: Mutex::default(),
            waits: Mutex::default(),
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
        let report_interval = Some(DEFAULT_REPORT_INTERVAL);
        BusBuilder { workers: None, max_workers: None, spawner: None, clock: None, report_interval }
    }

    #[inline]
    pub(crate) fn core(&self) -> &Arc<Core> {
        &self.0.0
    }

    /// Starts a subscription to the events of type `T` whose topics match `pattern`.
    ///
    /// A pattern is tokens joined by dots. `*` stands for one token, and a last `>` for one or more.
    ///
    /// ```
    /// # let bus = rea_bus::Bus::new();
    /// let orders = bus.subscribe::<u32>("order.*").handle(|e| println!("{}", e.topic()))?;
    /// bus.publish_blocking("order.paid", 42_u32)?;
    /// bus.publish_blocking("order.line.added", 42_u32)?;
    /// assert_eq!(orders.close_blocking().counts.handled, 1);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn subscribe<T: Payload>(&self, pattern: &str) -> SubscriptionBuilder<T> {
        SubscriptionBuilder::typed(self.core(), pattern)
    }

    /// Starts a subscription to the matching events of every type, as for an audit trail.
    ///
    /// Events of one type keep their order; those of different types may pass each other.
    ///
    /// ```
    /// # let bus = rea_bus::Bus::new();
    /// let mut audit = bus.subscribe_any(">").stream()?;
    /// bus.publish_blocking("user.joined", "Ada")?;
    ///
    /// let event = audit.recv_blocking()?;
    /// assert_eq!((event.topic(), event.payload().type_name()), ("user.joined", "&str"));
    /// assert_eq!(event.payload().downcast_ref(), Some(&"Ada"));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn subscribe_any(&self, pattern: &str) -> SubscriptionBuilder<AnyPayload> {
        SubscriptionBuilder::of_every_type(self.core(), pattern)
    }

    /// Starts an event that needs more than a topic and a payload: a key, a priority, tracking.
    ///
    /// ```
    /// # let bus = rea_bus::Bus::new();
    /// let mut orders = bus.subscribe::<u32>("order.*").stream()?;
    /// bus.event("order.paid", 2_500_u32).key("customer-7").priority(9).publish_blocking()?;
    /// assert_eq!(orders.recv_blocking()?.priority(), 9);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[inline]
    pub fn event<'a, T: Payload>(&'a self, topic: &'a str, payload: T) -> Draft<'a, T> {
        Draft::new(self.core().lanes.lane(self.core()), topic, payload)
    }

    /// Publishes, waiting for room. It works on any executor, and never runs a handler.
    ///
    /// Cancelling is safe: if the future is dropped before it is done, the event reached nobody.
    ///
    /// ```
    /// # futures::executor::block_on(async {
    /// # let bus = rea_bus::Bus::new();
    /// let mut orders = bus.subscribe::<u32>("order.*").stream()?;
    /// bus.publish("order.paid", 42_u32).await?;
    /// assert_eq!(orders.recv().await?.payload(), &42);
    /// # Ok::<(), Box<dyn std::error::Error>>(()) }).unwrap();
    /// ```
    #[inline]
    pub fn publish<'a, T: Payload>(
        &'a self,
        topic: &'a str,
        payload: T,
    ) -> impl Future<Output = Result<(), PublishError<T>>> + Send + 'a {
        self.event(topic, payload).publish()
    }

    /// Publishes, blocking this thread until there is room.
    ///
    /// ```
    /// # let bus = rea_bus::Bus::new();
    /// let slow = bus.subscribe::<u32>("n").buffer(1, rea_bus::Overflow::Wait).handle(|_| {})?;
    /// (0..100_u32).try_for_each(|n| bus.publish_blocking("n", n))?;
    /// assert_eq!(slow.close_blocking().counts.handled, 100);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[inline(always)]
    pub fn publish_blocking<T: Payload>(
        &self,
        topic: &str,
        payload: T,
    ) -> Result<(), PublishError<T>> {
        self.event(topic, payload).publish_blocking()
    }

    /// Publishes, blocking this thread for at most `timeout`.
    ///
    /// ```
    /// # use rea_bus::{Overflow, Refusal};
    /// # let bus = rea_bus::Bus::new();
    /// let _unread = bus.subscribe::<u32>("n").buffer(1, Overflow::Wait).stream()?;
    /// bus.publish_blocking("n", 1_u32)?;
    /// let late = bus.publish_timeout("n", 2_u32, std::time::Duration::from_millis(5)).unwrap_err();
    /// assert!(matches!(late.refusal(), Refusal::TimedOut { .. }));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn publish_timeout<T: Payload>(
        &self,
        topic: &str,
        payload: T,
        timeout: Duration,
    ) -> Result<(), PublishError<T>> {
        self.event(topic, payload).publish_timeout(timeout)
    }

    /// Publishes if there is room now. If not, the error hands the payload back.
    ///
    /// ```
    /// # let bus = rea_bus::Bus::new();
    /// let _unread = bus.subscribe::<u32>("n").buffer(1, rea_bus::Overflow::Wait).stream()?;
    /// bus.try_publish("n", 1_u32)?;
    /// assert_eq!(bus.try_publish("n", 2_u32).unwrap_err().into_payload(), 2);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[inline]
    pub fn try_publish<T: Payload>(&self, topic: &str, payload: T) -> Result<(), PublishError<T>> {
        self.event(topic, payload).try_publish()
    }

    /// The counters, which are always on.
    ///
    /// ```
    /// # futures::executor::block_on(async {
    /// # let bus = rea_bus::Bus::new();
    /// let _unread = bus.subscribe::<u32>("order.paid").name("mail").stream()?;
    /// bus.publish("order.paid", 42_u32).await?;
    /// bus.publish("order.piad", 43_u32).await?;
    /// bus.wait_idle().await;
    ///
    /// let now = bus.snapshot();
    /// assert_eq!((now.published, now.unrouted), (2, 1));
    /// assert_eq!(now.subscription("mail").map(|mail| mail.counts.queued), Some(1));
    /// # Ok::<(), Box<dyn std::error::Error>>(()) }).unwrap();
    /// ```
    pub fn snapshot(&self) -> Snapshot {
        self.core().snapshot()
    }

    /// Waits until every event is dealt with, follow-ups published by handlers included.
    ///
    /// It does not wait for what only the caller can bring about: a stream being read, dead letters
    /// being cleared, a [`ManualClock`] moving. Cancelling it changes nothing.
    ///
    /// ```
    /// # futures::executor::block_on(async {
    /// # let bus = rea_bus::Bus::new();
    /// let mail = bus.subscribe::<u32>("order.paid").handle(|_| {})?;
    /// bus.publish("order.paid", 42_u32).await?;
    /// bus.wait_idle().await;
    /// assert_eq!(mail.stats().counts.handled, 1);
    /// # Ok::<(), Box<dyn std::error::Error>>(()) }).unwrap();
    /// ```
    pub async fn wait_idle(&self) {
        self.core().wait_for_all(Until::Idle).await;
    }

    /// As [`wait_idle`](Self::wait_idle), blocking this thread. `false` means that time ran out.
    #[must_use]
    pub fn wait_idle_blocking(&self, timeout: Duration) -> bool {
        block_until(Instant::now().checked_add(timeout), self.core().wait_for_all(Until::Idle))
            .is_some()
    }

    /// Ends the bus: refuses new publishers, still accepts handlers' follow-up events, drains for
    /// at most `timeout`, discards the rest and ends the threads.
    ///
    /// If it is cancelled, publishers stay refused and draining goes on; call it again to finish.
    ///
    /// ```
    /// # futures::executor::block_on(async {
    /// # let bus = rea_bus::Bus::new();
    /// bus.subscribe::<u32>("order.paid").handle(|_| {})?.detach();
    /// bus.publish("order.paid", 42_u32).await?;
    ///
    /// let report = bus.shutdown(std::time::Duration::from_secs(5)).await;
    /// assert!(report.drained && report.total.handled == 1);
    /// assert!(bus.try_publish("order.paid", 43_u32).is_err());
    /// # Ok::<(), Box<dyn std::error::Error>>(()) }).unwrap();
    /// ```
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
        let (mut subscriptions, mut handle) =
            (Vec::with_capacity(subscribers.len()), Histogram::default());
        for subscriber in subscribers {
            let (stats, is_live) = subscriber.stats(&mut handle);
            total += stats.counts;
            subscriptions.extend(is_live.then_some(stats));
        }
        let (lanes, mut traffic) = (self.lanes.all(), Traffic::default());
        lanes.iter().for_each(|lane| traffic.add(&lane.traffic()));
        let mut pool = self.clock.pool.stats();
        self.own_pools().iter().for_each(|own| pool += own.stats());
        Snapshot {
            unrouted: lanes.iter().map(|lane| lane.unrouted()).sum(),
            published: lanes.iter().map(|lane| lane.published()).sum(),
            subscriptions,
            total,
            pool,
            hot_topics: traffic.hot_topics(),
            hot_keys: traffic.hot_keys(),
            enqueue_latency: traffic.enqueue.latency(),
            route_latency: traffic.route.latency(),
            handle_latency: handle.latency(),
        }
    }

    /// The host's executor, if futures that start now are to run on it.
    pub(crate) fn host_spawner(&self) -> Option<Spawner> {
        #[cfg(feature = "tokio")]
        if let (None, Ok(runtime)) = (&self.spawner, tokio::runtime::Handle::try_current()) {
            return Some(Arc::new(move |future| drop(runtime.spawn(future))));
        }
        self.spawner.clone()
    }

    pub(crate) fn current_spawner(&self, priority: u8) -> Spawner {
        self.host_spawner().unwrap_or_else(|| pool_spawner(&self.clock.pool, priority))
    }

    pub(crate) fn add_pool(&self, pool: Arc<Pool>) -> Arc<Pool> {
        let mut pools = self.own_pools.lock();
        pools.retain(|pool| pool.strong_count() > 0);
        pools.push(Arc::downgrade(&pool));
        pool
    }

    pub(crate) fn own_pools(&self) -> Vec<Arc<Pool>> {
        self.own_pools.lock().iter().filter_map(Weak::upgrade).collect()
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
        self.reporter.stop();
        self.clock.pool.stop();
    }
}
