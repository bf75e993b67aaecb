//! Configuring a subscription. The last call names the handler and makes it live.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use smol_str::{SmolStr, format_smolstr};

use super::blocking::{BlockingHandler, EachEvent, WholeBatch};
use super::future::{AsyncHandler, current_spawner};
use super::mailbox::{Mailbox, SliceControl};
use super::rules::{Batching, Rules};
use super::subscriber::{Departure, Filter, Handler, Launch, MergeFn, State, Subscriber};
use super::verdict::Verdicts;
use super::{BatchVerdict, EventStream, Overflow, Retry, Subscription, Verdict};
use crate::bus::{Core, unique_id};
use crate::context::Caller;
use crate::event::{Event, EventRef, Payload};
use crate::lane::{Gate, LANE_CAPACITY, Room};
use crate::sync::Mutex;
use crate::topic::{TopicError, check_pattern};
use crate::wait::WaitList;

const DEFAULT_DEAD_LETTERS: usize = 10_000;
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

/// A subscription that is not live yet. [`Bus::subscribe`](crate::Bus::subscribe) makes one.
#[must_use = "nothing is subscribed until `handle`, one of its siblings, or `stream` is called"]
pub struct SubscriptionBuilder<T> {
    core: Arc<Core>,
    pattern: SmolStr,
    name: Option<SmolStr>,
    filters: Vec<Filter<T>>,
    merge: Option<MergeFn<T>>,
    capacity: usize,
    overflow: Overflow,
    concurrency: usize,
    retry: Option<Retry>,
    max_dead_letters: usize,
}

impl<T: Payload> SubscriptionBuilder<T> {
    pub(crate) fn new(core: Arc<Core>, pattern: &str) -> Self {
        Self {
            core,
            pattern: pattern.into(),
            name: None,
            filters: Vec::new(),
            merge: None,
            capacity: LANE_CAPACITY,
            overflow: Overflow::Wait,
            concurrency: 1,
            retry: None,
            max_dead_letters: DEFAULT_DEAD_LETTERS,
        }
    }

    /// Names it in counters, logs and errors. A name that is in use is refused.
    pub fn name(mut self, name: impl AsRef<str>) -> Self {
        self.name = Some(SmolStr::new(name));
        self
    }

    /// Takes only the events that pass. Calls may be chained, and all must pass.
    ///
    /// Filters run while routing, so they must be quick. If one panics, that event becomes a dead
    /// letter.
    pub fn filter(
        mut self,
        filter: impl Fn(EventRef<'_, T>) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.filters.push(Box::new(filter));
        self
    }

    /// How many events may wait, and what happens to more. The default is 16,384 and `Wait`.
    pub fn buffer(self, capacity: usize, overflow: Overflow) -> Self {
        Self { capacity, overflow, ..self }
    }

    /// With [`Overflow::LatestPerKey`], makes one payload of the older and the newer, in place of
    /// keeping the newer. It runs while routing, so it must be quick.
    pub fn merge(mut self, merge: impl Fn(&T, &T) -> T + Send + Sync + 'static) -> Self {
        self.merge = Some(Box::new(merge));
        self
    }

    /// How many calls may run at once; never two on one key. The default is 1, which keeps all
    /// events in order.
    pub fn concurrency(self, concurrency: usize) -> Self {
        Self { concurrency, ..self }
    }

    /// How failed events are retried. The default is three times.
    pub fn retry(self, retry: Retry) -> Self {
        Self { retry: Some(retry), ..self }
    }

    /// At this many dead letters the subscription pauses, until some are replayed or dropped. The
    /// default is 10,000.
    pub fn max_dead_letters(self, max_dead_letters: usize) -> Self {
        Self { max_dead_letters, ..self }
    }

    /// Goes live with a function that runs on the bus's threads. It may block.
    pub fn handle<R: Verdict>(
        self,
        handler: impl Fn(EventRef<'_, T>) -> R + Send + Sync + 'static,
    ) -> Result<Subscription, SubscribeError> {
        if self.concurrency == 1 {
            return self.handle_mut(handler);
        }
        let handler = Arc::new(handler);
        self.blocking(None, || {
            let handler = handler.clone();
            Box::new(EachEvent(move |event: EventRef<'_, T>| handler(event)))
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
        let only: Box<dyn BlockingHandler<T>> = Box::new(EachEvent(handler));
        self.go_live(Handler::Blocking([only].into()), None).map(|live| Subscription::new(live))
    }

    /// Goes live with an async function, which gets its own copy of each event. It must not block.
    ///
    /// See [`BusBuilder::spawner`](crate::BusBuilder::spawner) for where it runs.
    pub fn handle_async<F>(
        self,
        handler: impl Fn(Event<T>) -> F + Send + Sync + 'static,
    ) -> Result<Subscription, SubscribeError>
    where
        F: Future<Output: Verdict> + Send + 'static,
    {
        let handler: AsyncHandler<T> = Arc::new(move |events| {
            let call = handler(events[0].clone());
            Box::pin(async move { Verdicts::All(call.await.into_result()) })
        });
        self.go_live(Handler::Async(handler), None).map(|live| Subscription::new(live))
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
        let handler = Arc::new(handler);
        self.blocking(Some(Batching { max_events, max_wait }), || {
            Box::new(WholeBatch(handler.clone()))
        })
    }

    /// As [`handle_batch`](Self::handle_batch), with an async function.
    pub fn handle_batch_async<F>(
        self,
        max_events: usize,
        max_wait: Duration,
        handler: impl Fn(Vec<Event<T>>) -> F + Send + Sync + 'static,
    ) -> Result<Subscription, SubscribeError>
    where
        F: Future<Output: BatchVerdict> + Send + 'static,
    {
        let handler: AsyncHandler<T> = Arc::new(move |events| {
            let call = handler(events.to_vec());
            Box::pin(async move { call.await.into_verdicts() })
        });
        let batching = Some(Batching { max_events, max_wait });
        self.go_live(Handler::Async(handler), batching).map(|live| Subscription::new(live))
    }

    /// Goes live as a stream to pull events from.
    pub fn stream(self) -> Result<EventStream<T>, SubscribeError> {
        require(self.concurrency == 1, "a stream has one reader; remove `concurrency`")?;
        require(self.retry.is_none(), "a stream has no handler to retry; remove `retry`")?;
        self.go_live(Handler::Stream(None), None).map(EventStream::new)
    }

    fn blocking(
        self,
        batching: Option<Batching>,
        one_per_runner: impl Fn() -> Box<dyn BlockingHandler<T>>,
    ) -> Result<Subscription, SubscribeError> {
        let handlers =
            (0..self.concurrency.min(MAX_CONCURRENCY)).map(|_| one_per_runner()).collect();
        self.go_live(Handler::Blocking(handlers), batching).map(|live| Subscription::new(live))
    }

    fn check(&self, batching: Option<Batching>) -> Result<(), SubscribeError> {
        check_pattern(&self.pattern).map_err(SubscribeError::InvalidPattern)?;
        require(self.capacity > 0, "a buffer's capacity must be at least 1")?;
        require(
            (1..=MAX_CONCURRENCY).contains(&self.concurrency),
            "`concurrency` must be from 1 to 65,536",
        )?;
        require(self.max_dead_letters > 0, "`max_dead_letters` must be at least 1")?;
        require(
            batching.is_none_or(|batch| batch.max_events > 0),
            "a batch must take at least 1 event",
        )?;
        require(
            self.merge.is_none() || self.overflow == Overflow::LatestPerKey,
            "`merge` works only with `buffer(capacity, Overflow::LatestPerKey)`",
        )
    }

    fn go_live(
        self,
        handler: Handler<T>,
        batching: Option<Batching>,
    ) -> Result<Arc<Subscriber<T>>, SubscribeError> {
        self.check(batching)?;
        let Self { core, pattern, capacity, overflow, .. } = self;
        let caller = Caller { bus: core.id, subscription: unique_id() };
        let name =
            self.name.unwrap_or_else(|| format_smolstr!("{pattern}#{}", caller.subscription));
        let room = match overflow {
            Overflow::Wait if capacity < LANE_CAPACITY => Room::Credits(capacity),
            Overflow::LatestPerKey => Room::Keys { free: capacity, events: Default::default() },
            _ => Room::None,
        };
        let launch = match handler {
            Handler::Blocking(_) => Launch::Pool,
            Handler::Async(_) => Launch::Future(current_spawner(&core)),
            Handler::Stream(_) | Handler::Dropped => Launch::Never,
        };
        let rules = Rules {
            capacity,
            concurrency: self.concurrency as u32,
            overflow,
            borrows: matches!((&launch, overflow, batching), (Launch::Pool, Overflow::Wait, None)),
            gate_counts: !matches!(room, Room::None),
            gate: Gate::new(Some(name.clone()), room),
            batching: batching.unwrap_or(Batching::SINGLE),
            retry: self.retry.unwrap_or_default(),
            max_dead_letters: self.max_dead_letters,
            name,
        };
        let subscriber = Arc::new(Subscriber {
            state: Mutex::new(State {
                mailbox: Mailbox::new(&rules),
                handler,
                gate_stands: false,
                gate_stalled: false,
                departure: Departure::Present,
                alarm: None,
                waiters: WaitList::default(),
            }),
            control: SliceControl::default(),
            window: [AtomicU64::new(u64::MAX), AtomicU64::new(u64::MAX)],
            rules,
            filters: self.filters.into(),
            merge: self.merge,
            launch,
            pool: core.pool.clone(),
            lane: core.lanes.lane(&core).clone(),
            core,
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
