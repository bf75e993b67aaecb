//! A subscription's settings. The calls that make it live are in `launch`.

use std::sync::Arc;
use std::time::Duration;

use smol_str::SmolStr;

use super::lifecycle::Home;
use super::policy::Rate;
use super::rules::{Policies, UNBOUNDED};
use super::subscriber::Callbacks;
use super::{Breaker, Discard, Overflow, Retry};
use crate::bus::Core;
use crate::event::{AnyPayload, EventRef, Payload};
use crate::lane::{LANE_CAPACITY, Lane};

/// A subscription that is not live yet. [`Bus::subscribe`](crate::Bus::subscribe) makes one.
///
/// An event meets the settings in this order: filters, buffer, age, priority, breaker, rate, the
/// handler with its timeout, retries, dead letters. One that cannot work with the others is refused.
///
/// ```
/// use rea_bus::{Bus, Overflow, Retry};
/// use std::time::Duration;
///
/// let bus = Bus::new();
/// let mail = bus.subscribe::<u32>("order.*")
///     .name("mail")
///     .filter(|e| *e.payload() > 1_000)
///     .buffer(1_024, Overflow::DropOldest)
///     .time_to_live(Duration::from_secs(3_600))
///     .on_discard(|e, why| eprintln!("no mail for {}: {why:?}", e.id()))
///     .rate_limit(50.0, 10)
///     .concurrency(8)
///     .own_threads(8)
///     .timeout(Duration::from_secs(30))
///     .retry(Retry::times(5))
///     .redeliver_after(Duration::from_secs(600))
///     .handle(|e| println!("mailing about {} cents", e.payload()))?;
///
/// bus.publish_blocking("order.paid", 2_500_u32)?;
/// assert_eq!(mail.close_blocking().counts.handled, 1);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[must_use = "nothing is subscribed until `handle`, one of its siblings, or `stream` is called"]
pub struct SubscriptionBuilder<T> {
    pub(super) core: Arc<Core>,
    pub(super) home: Home<T>,
    pub(super) pattern: SmolStr,
    pub(super) name: Option<SmolStr>,
    pub(super) callbacks: Callbacks<T>,
    /// `None` for no buffer at all.
    pub(super) capacity: Option<usize>,
    pub(super) overflow: Overflow,
    pub(super) concurrency: usize,
    pub(super) priority: u8,
    pub(super) own_threads: Option<usize>,
    pub(super) policies: Policies,
    pub(super) is_behind_an_inlet: bool,
}

impl SubscriptionBuilder<AnyPayload> {
    pub(crate) fn of_every_type(core: &Arc<Core>, pattern: &str) -> Self {
        Self::new(core, Home::EveryLane, pattern)
    }
}

impl<T: Payload> SubscriptionBuilder<T> {
    pub(crate) fn typed(core: &Arc<Core>, pattern: &str) -> Self {
        Self::new(core, Home::Lane(core.lanes.lane(core).clone()), pattern)
    }

    pub(crate) fn behind_an_inlet(core: &Arc<Core>, lane: &Arc<Lane<T>>, pattern: &str) -> Self {
        Self { is_behind_an_inlet: true, ..Self::new(core, Home::Lane(lane.clone()), pattern) }
    }

    pub(super) fn alone(core: &Arc<Core>) -> Self {
        Self::new(core, Home::Alone, "buffer")
    }

    fn new(core: &Arc<Core>, home: Home<T>, pattern: &str) -> Self {
        Self {
            core: core.clone(),
            home,
            pattern: pattern.into(),
            name: None,
            callbacks: Callbacks { filters: Vec::new(), merge: None, on_discard: None },
            capacity: Some(LANE_CAPACITY),
            overflow: Overflow::Wait,
            concurrency: 1,
            priority: 0,
            own_threads: None,
            policies: Policies::DEFAULT,
            is_behind_an_inlet: false,
        }
    }

    /// Names it in counters, logs and errors. A name that is in use is refused.
    pub fn name(mut self, name: impl AsRef<str>) -> Self {
        self.name = Some(SmolStr::new(name));
        self
    }

    /// Takes only the events that pass. Calls may be chained, and all must pass.
    ///
    /// Filters run while routing, so they must be quick; a slow one is reported. If one panics, that
    /// event becomes a dead letter.
    pub fn filter(
        mut self,
        filter: impl Fn(EventRef<'_, T>) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.callbacks.filters.push(Box::new(filter));
        self
    }

    /// How many events may wait, and what happens to more. The default is 16,384 and `Wait`.
    pub fn buffer(self, capacity: usize, overflow: Overflow) -> Self {
        Self { capacity: Some(capacity.min(UNBOUNDED)), overflow, ..self }
    }

    /// Lets any number of events wait. Memory is then the only limit.
    pub fn unbounded(self) -> Self {
        self.buffer(UNBOUNDED, Overflow::Wait)
    }

    /// Keeps an event only while the handler is free, or the stream's reader is waiting.
    pub fn no_buffer(self) -> Self {
        Self { capacity: None, overflow: Overflow::DropNewest, ..self }
    }

    /// With [`Overflow::LatestPerKey`], makes one payload of the older and the newer, in place of
    /// keeping the newer. It may run while routing, so it must be quick.
    pub fn merge(mut self, merge: impl Fn(&T, &T) -> T + Send + Sync + 'static) -> Self {
        self.callbacks.merge = Some(Box::new(merge));
        self
    }

    /// Discards events once their [time](crate::Event::time) is this long ago, unless they are
    /// inside the handler.
    pub fn time_to_live(mut self, time_to_live: Duration) -> Self {
        self.policies.time_to_live = Some(time_to_live);
        self
    }

    /// Is told of each discarded event, once, with the reason. It may run while routing, so it must
    /// be quick. A panic in it is counted, and changes nothing else.
    pub fn on_discard(
        mut self,
        hook: impl Fn(EventRef<'_, T>, Discard) + Send + Sync + 'static,
    ) -> Self {
        self.callbacks.on_discard = Some(Box::new(hook));
        self
    }

    /// How many calls may run at once; never two on one key. The default is 1, which keeps all
    /// events in order.
    pub fn concurrency(self, concurrency: usize) -> Self {
        Self { concurrency, ..self }
    }

    /// Keeps events of at least this [priority](crate::Event::priority) from waiting for slow calls
    /// of a lower one.
    ///
    /// - A batch never mixes such *express* events with others.
    /// - While no express call is running, one may start even though
    ///   [`concurrency`](Self::concurrency) calls are running already. So at most one more than
    ///   that runs, and express events alone never use the extra one.
    /// - Order holds for each key, as with a concurrency above 1: an express event waits for earlier
    ///   ones with its key. Under [`Overflow::LatestPerKey`] it makes the one that waits express.
    ///
    /// The buffer, a batch's wait to fill, the rate and the breaker apply to express events as to
    /// any. It is refused for a stream and for `handle_mut`, which cannot make a second call, and
    /// for a blocking handler whose [`own_threads`](Self::own_threads) leave none to spare.
    ///
    /// ```
    /// # let bus = rea_bus::Bus::new();
    /// # fn render(_: u32) {}
    /// let pages = bus.subscribe::<u32>("page").concurrency(2).express(1).handle(|e| render(*e.payload()))?;
    /// for page in 0..100_u32 {
    ///     bus.event("page", page).key(page).publish_blocking()?;
    /// }
    /// bus.event("page", 404_u32).key(404_u32).priority(1).publish_blocking()?;
    /// assert_eq!(pages.close_blocking().counts.handled, 101);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn express(mut self, priority: u8) -> Self {
        self.policies.express_from = Some(priority);
        self
    }

    /// When the shared workers are scarce, a higher one runs first; none is starved. The default is 0.
    pub fn priority(self, priority: u8) -> Self {
        Self { priority, ..self }
    }

    /// Runs the handler on up to this many threads of its own, in place of the shared pool or the
    /// host's runtime.
    pub fn own_threads(self, threads: usize) -> Self {
        Self { own_threads: Some(threads), ..self }
    }

    /// Starts at most `per_second` events a second, retries included, and `burst` at once after a lull.
    pub fn rate_limit(mut self, per_second: f64, burst: u32) -> Self {
        self.policies.rate = Some(Rate { per_second, burst });
        self
    }

    /// A future that takes longer is dropped, and counts as failed. A blocking call cannot be
    /// stopped: it is reported, and holds its key until it returns.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.policies.timeout = Some(timeout);
        self
    }

    /// How failed events are retried. The default is three times.
    pub fn retry(mut self, retry: Retry) -> Self {
        self.policies.retry = retry;
        self
    }

    /// When to pause a handler whose every call fails. The default is after 20 in a row.
    pub fn breaker(mut self, breaker: Breaker) -> Self {
        self.policies.breaker = breaker;
        self
    }

    /// At this many dead letters the subscription pauses, until some are replayed or dropped. The
    /// default is 10,000.
    pub fn max_dead_letters(mut self, max_dead_letters: usize) -> Self {
        self.policies.max_dead_letters = max_dead_letters;
        self
    }

    /// Forgets the oldest dead letter to make room for a new one, in place of pausing.
    pub fn evict_dead_letters(mut self) -> Self {
        self.policies.evicts_dead_letters = true;
        self
    }

    /// Replays each dead letter by itself after this long, as often as it fails again.
    pub fn redeliver_after(mut self, wait: Duration) -> Self {
        self.policies.redeliver_after = Some(wait);
        self
    }
}
