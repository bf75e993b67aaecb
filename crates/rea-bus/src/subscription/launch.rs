//! The last call of a builder: it names the handler, checks the settings and goes live.

use std::any::{Any, TypeId};
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};
use std::time::Duration;

use smol_str::format_smolstr;

use super::blocking::{self, BlockingHandler};
use super::builder::SubscriptionBuilder;
use super::future;
use super::lifecycle::{Departure, Home};
use super::mailbox::{Mailbox, SliceControl};
use super::rules::{Batching, Policies, Rules};
use super::subscriber::{Callbacks, Handler, Incidents, Launch, State, Subscriber};
use super::{BatchVerdict, EventStream, Overflow, Subscription, Verdict};
use crate::bus::{pool_spawner, unique_id};
use crate::context::Caller;
use crate::event::{Event, EventRef, Payload};
use crate::lane::{Counting, Gate, LANE_CAPACITY, Window};
use crate::pool::Pool;
use crate::sync::Mutex;
use crate::topic::{TopicError, check_pattern};
use crate::wait::WaitList;

const MAX_CONCURRENCY: usize = 65_536;

/// Why a subscription did not go live.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum SubscribeError {
    /// The pattern breaks the grammar.
    InvalidPattern(TopicError),
    /// A setting is out of range, or cannot work with another. The text says which.
    InvalidSetting(&'static str),
    /// A live subscription has this name.
    NameInUse(String),
    /// The bus is shutting down, or has.
    ShutDown,
}

impl fmt::Display for SubscribeError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::InvalidPattern(error) => error.fmt(f),
            Self::InvalidSetting(problem) => f.write_str(problem),
            Self::NameInUse(name) => {
                write!(f, "a subscription named {name:?} is live; close it, or choose another name")
            }
            Self::ShutDown => {
                f.write_str("the bus is shut down; subscribe before calling shutdown")
            }
        }
    }
}

impl std::error::Error for SubscribeError {}

impl<T: Payload> SubscriptionBuilder<T> {
    /// Goes live with a function that runs on the bus's threads. It may block.
    ///
    /// ```
    /// # let bus = rea_bus::Bus::new();
    /// let log = bus.subscribe::<String>("log.>").handle(|e| println!("{}", e.payload()))?;
    /// bus.publish_blocking("log.info", String::from("started"))?;
    /// assert_eq!(log.close_blocking().counts.handled, 1);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn handle<R: Verdict>(
        self,
        handler: impl Fn(EventRef<'_, T>) -> R + Send + Sync + 'static,
    ) -> Result<Subscription, SubscribeError> {
        if self.most_calls() == 1 {
            return self.handle_mut(handler);
        }
        let (kind, handler) = (handler.type_id(), Arc::new(handler));
        self.blocking(kind, None, || {
            let handler = handler.clone();
            Box::new(blocking::EachEvent(move |event: EventRef<'_, T>| handler(event)))
        })
    }

    /// As [`handle`](Self::handle), for a function that changes what it owns. One call runs at a time.
    ///
    /// ```
    /// # let bus = rea_bus::Bus::new();
    /// let mut total = 0;
    /// let sum = bus.subscribe::<u32>("sale").handle_mut(move |e| {
    ///     total += e.payload();
    ///     println!("{total} so far");
    /// })?;
    /// bus.publish_blocking("sale", 5_u32)?;
    /// assert_eq!(sum.close_blocking().counts.handled, 1);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn handle_mut<R: Verdict>(
        self,
        handler: impl FnMut(EventRef<'_, T>) -> R + Send + 'static,
    ) -> Result<Subscription, SubscribeError> {
        require(
            self.concurrency == 1,
            "`handle_mut` runs one call at a time; use `handle` with `concurrency`",
        )?;
        require(
            self.policies.express_from.is_none(),
            "`handle_mut` runs one call at a time; use `handle` with `express`",
        )?;
        let kind = handler.type_id();
        let only: Box<dyn BlockingHandler<T>> = Box::new(blocking::EachEvent(handler));
        self.subscribe(kind, Handler::Blocking([only].into()), None)
    }

    /// Goes live with an async function, which gets its own copy of each event. It must not block.
    ///
    /// See [`BusBuilder::spawner`](crate::BusBuilder::spawner) for where it runs.
    ///
    /// ```
    /// # futures::executor::block_on(async {
    /// # let bus = rea_bus::Bus::new();
    /// async fn notify(_customer: u32) -> std::io::Result<()> { Ok(()) }
    ///
    /// let push = bus.subscribe::<u32>("order.paid").concurrency(64).handle_async(|e| notify(*e.payload()))?;
    /// bus.publish("order.paid", 7_u32).await?;
    /// assert_eq!(push.close().await.counts.handled, 1);
    /// # Ok::<(), Box<dyn std::error::Error>>(()) }).unwrap();
    /// ```
    pub fn handle_async<F>(
        self,
        handler: impl Fn(Event<T>) -> F + Send + Sync + 'static,
    ) -> Result<Subscription, SubscribeError>
    where
        F: Future<Output: Verdict> + Send + 'static,
    {
        self.subscribe(
            handler.type_id(),
            Handler::Async(Arc::new(future::EachEvent(handler))),
            None,
        )
    }

    /// Goes live with a function that takes up to `max_events` at once, as soon as that many wait
    /// or the first has waited `max_wait`.
    ///
    /// A batch holds one event of a key at most, so that retrying some of it cannot reorder a key.
    ///
    /// ```
    /// # let bus = rea_bus::Bus::new();
    /// use std::time::Duration;
    ///
    /// let _writer = bus.subscribe::<String>("row").handle_batch(500, Duration::from_millis(5), |rows| {
    ///     rows.iter().map(|row| row.payload().parse::<u32>()).collect::<Vec<_>>()
    /// })?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn handle_batch<R: BatchVerdict>(
        self,
        max_events: usize,
        max_wait: Duration,
        handler: impl Fn(&[Event<T>]) -> R + Send + Sync + 'static,
    ) -> Result<Subscription, SubscribeError> {
        let (kind, handler) = (handler.type_id(), Arc::new(handler));
        let batching = Some(Batching { max_events, max_wait });
        self.blocking(kind, batching, || Box::new(blocking::WholeBatch(handler.clone())))
    }

    /// As [`handle_batch`](Self::handle_batch), with an async function.
    ///
    /// ```
    /// # let bus = rea_bus::Bus::new();
    /// # async fn insert_all<T>(_: Vec<T>) -> std::io::Result<()> { Ok(()) }
    /// let wait = std::time::Duration::from_millis(5);
    /// let writer = bus.subscribe::<u32>("row").handle_batch_async(500, wait, insert_all)?;
    /// bus.publish_blocking("row", 1_u32)?;
    /// assert_eq!(writer.close_blocking().counts.handled, 1);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn handle_batch_async<F>(
        self,
        max_events: usize,
        max_wait: Duration,
        handler: impl Fn(Vec<Event<T>>) -> F + Send + Sync + 'static,
    ) -> Result<Subscription, SubscribeError>
    where
        F: Future<Output: BatchVerdict> + Send + 'static,
    {
        let batching = Some(Batching { max_events, max_wait });
        self.subscribe(
            handler.type_id(),
            Handler::Async(Arc::new(future::WholeBatch(handler))),
            batching,
        )
    }

    /// Goes live as an [`EventStream`] to pull events from.
    ///
    /// ```
    /// # let bus = rea_bus::Bus::new();
    /// let mut prices = bus.subscribe::<f64>("px.>").stream()?;
    /// bus.publish_blocking("px.eur.usd", 1.09)?;
    /// assert_eq!(prices.recv_blocking()?.topic(), "px.eur.usd");
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn stream(self) -> Result<EventStream<T>, SubscribeError> {
        let Policies { retry, breaker, timeout, .. } = self.policies;
        require(self.concurrency == 1, "a stream has one reader; remove `concurrency`")?;
        require(
            self.policies.express_from.is_none(),
            "a stream has no calls to wait for, and gives urgent events first; remove `express`",
        )?;
        require(
            (retry, breaker, timeout) == (Policies::DEFAULT.retry, Policies::DEFAULT.breaker, None),
            "a stream has no handler that could fail; remove `retry`, `breaker` and `timeout`",
        )?;
        require(
            self.priority == 0 && self.own_threads.is_none(),
            "a stream runs where it is read; remove `priority` and `own_threads`",
        )?;
        self.go_live(None, Handler::Stream(None), None).map(EventStream::new)
    }

    fn most_calls(&self) -> usize {
        self.concurrency.min(MAX_CONCURRENCY) + usize::from(self.policies.express_from.is_some())
    }

    fn blocking(
        self,
        kind: TypeId,
        batching: Option<Batching>,
        one_per_runner: impl Fn() -> Box<dyn BlockingHandler<T>>,
    ) -> Result<Subscription, SubscribeError> {
        let handlers = (0..self.most_calls()).map(|_| one_per_runner()).collect();
        self.subscribe(kind, Handler::Blocking(handlers), batching)
    }

    fn subscribe(
        self,
        kind: TypeId,
        handler: Handler<T>,
        batching: Option<Batching>,
    ) -> Result<Subscription, SubscribeError> {
        Ok(Subscription::new(self.go_live(Some(kind), handler, batching)?))
    }

    fn check(&self, is_async: bool, batching: Option<Batching>) -> Result<(), SubscribeError> {
        check_pattern(&self.pattern).map_err(SubscribeError::InvalidPattern)?;
        let Policies {
            breaker,
            rate,
            time_to_live,
            timeout,
            max_dead_letters,
            evicts_dead_letters,
            redeliver_after,
            express_from,
            ..
        } = self.policies;
        require(
            self.capacity != Some(0),
            "a buffer's capacity must be at least 1; for none, use `no_buffer`",
        )?;
        require(
            (1..=MAX_CONCURRENCY).contains(&self.concurrency),
            "`concurrency` must be from 1 to 65,536",
        )?;
        require(
            !self.is_behind_an_inlet
                || (max_dead_letters, evicts_dead_letters, redeliver_after)
                    == (Policies::DEFAULT.max_dead_letters, false, None),
            "its dead letters are stored, not kept in memory; remove `max_dead_letters`, \
             `evict_dead_letters` and `redeliver_after`",
        )?;
        require(max_dead_letters > 0, "`max_dead_letters` must be at least 1")?;
        require(
            batching.is_none_or(|batch| batch.max_events > 0),
            "a batch must take at least 1 event",
        )?;
        require(self.own_threads != Some(0), "`own_threads` must be at least 1")?;
        require(
            express_from != Some(0),
            "`express` needs a priority of at least 1; at 0 no event would be left to pass",
        )?;
        require(
            express_from.is_none()
                || is_async
                || self.own_threads.is_none_or(|threads| threads > self.concurrency),
            "an express call needs a thread; make `own_threads` greater than `concurrency`",
        )?;
        require(
            breaker.failures != Some(0),
            "a breaker needs at least 1 failure; for none, use `Breaker::off`",
        )?;
        require(
            rate.is_none_or(|rate| {
                rate.per_second > 0.0 && rate.per_second.is_finite() && rate.burst > 0
            }),
            "a rate must be finite and above 0, with a burst of at least 1",
        )?;
        require(
            ![time_to_live, timeout, redeliver_after].contains(&Some(Duration::ZERO)),
            "`time_to_live`, `timeout` and `redeliver_after` must be above zero",
        )?;
        require(
            self.callbacks.merge.is_none() || self.overflow == Overflow::LatestPerKey,
            "`merge` works only with `buffer(capacity, Overflow::LatestPerKey)`",
        )?;
        require(
            self.priority == 0
                || self.own_threads.is_none() && !(is_async && self.core.host_spawner().is_some()),
            "`priority` orders the shared pool only; this handler runs on its own threads or the host's runtime",
        )
    }

    fn go_live(
        self,
        handler_type: Option<TypeId>,
        handler: Handler<T>,
        batching: Option<Batching>,
    ) -> Result<Arc<Subscriber<T>>, SubscribeError> {
        self.check(matches!(handler, Handler::Async(_)), batching)?;
        let most_calls = self.most_calls();
        let Self { core, home, pattern, overflow, priority, mut policies, callbacks, .. } = self;
        if self.is_behind_an_inlet {
            (policies.max_dead_letters, policies.evicts_dead_letters) = (0, true);
        }
        let caller = Caller { bus: core.id, subscription: unique_id() };
        let name =
            self.name.unwrap_or_else(|| format_smolstr!("{pattern}#{}", caller.subscription));
        let own_pool = self.own_threads.map(|threads| core.add_pool(Pool::new(threads, threads)));
        let launch = match handler {
            Handler::Blocking(_) => Launch::Pool,
            Handler::Async(_) => Launch::Future(
                own_pool
                    .as_ref()
                    .map_or_else(|| core.current_spawner(priority), |own| pool_spawner(own, 0)),
            ),
            Handler::Stream(_) | Handler::Dropped => Launch::Never,
        };

        let (capacity, has_one_lane) = (self.capacity.unwrap_or(0), matches!(home, Home::Lane(_)));
        let counting =
            Counting { by_key: overflow == Overflow::LatestPerKey, in_advance: has_one_lane };
        let gate_counts = counting.by_key
            || overflow == Overflow::Wait && (capacity < LANE_CAPACITY || !has_one_lane);
        let gate = Gate::new(Some((caller.subscription, name.clone())), counting);
        gate.adjust(if gate_counts { capacity as isize } else { 0 }, &mut Vec::new());
        let looks_at_each = policies.rate.is_some()
            || policies.time_to_live.is_some()
            || policies.timeout.is_some()
            || policies.express_from.is_some();
        let shares_slices = most_calls > 1 || overflow != Overflow::Wait;
        // A future's slice cannot be taken back.
        let can_slice =
            batching.is_none() && !(shares_slices && matches!(launch, Launch::Future(_)));
        let rules = Rules {
            capacity: AtomicUsize::new(capacity),
            gate_counts: AtomicBool::new(gate_counts),
            most_calls: most_calls as u32,
            overflow,
            borrows: can_slice && !looks_at_each && !matches!(home, Home::Alone),
            batching: batching.unwrap_or(Batching::SINGLE),
            gate,
            clock: core.clock.clone(),
            policies: (policies != Policies::DEFAULT).then(|| Box::new(policies)),
            name,
        };
        let state = State {
            mailbox: Mailbox::new(&rules, matches!(launch, Launch::Never)),
            handler,
            paid_from: 0,
            gate_stands: false,
            gate_stalled: false,
            gate_barred: false,
            departure: Departure::Present,
            timers: [None, None],
            waiters: WaitList::default(),
        };
        let Callbacks { filters, merge, on_discard } = &callbacks;
        let has_callbacks = !filters.is_empty() || merge.is_some() || on_discard.is_some();
        let subscriber = Arc::new(Subscriber {
            state: Mutex::new(state),
            control: SliceControl::default(),
            window: Window::unopened(),
            rules,
            callbacks: has_callbacks.then(|| Box::new(callbacks)),
            launch,
            own_pool,
            priority,
            home,
            core,
            handler_type,
            incidents: Incidents::default(),
            flushing: AtomicU32::new(0),
            caller,
            pattern,
            warned_of_type: AtomicBool::new(false),
        });
        subscriber.go_live().map(|()| subscriber)
    }
}

fn require(holds: bool, otherwise: &'static str) -> Result<(), SubscribeError> {
    holds.then_some(()).ok_or(SubscribeError::InvalidSetting(otherwise))
}
