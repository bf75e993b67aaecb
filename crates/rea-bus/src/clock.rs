//! The time that policies go by, real or manual, and timers on it. They hold no thread.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::{Arc, Weak};
use std::task::{Poll, Waker};
use std::time::{Duration, Instant, SystemTime};

use crate::pool::Pool;
use crate::sync::Mutex;
use crate::wait::{Latch, wake_all};

/// A clock that moves only when told to, so that tests of handlers need not sleep.
///
/// Events' times, retries, timeouts, rates, ages, batch waits and the breaker all go by it. The
/// deadlines of calls that wait, such as `shutdown`, stay real.
///
/// ```
/// use rea_bus::{Bus, ManualClock};
/// use std::time::Duration;
///
/// let (clock, patience) = (ManualClock::new(), Duration::from_secs(60));
/// let bus = Bus::builder().clock(&clock).build();
/// let mail = bus.subscribe::<u32>("order.paid").handle(|_| Err::<(), _>("no answer"))?;
///
/// bus.publish_blocking("order.paid", 42_u32)?;
/// for _retry in 0..3 {
///     assert!(bus.wait_idle_blocking(patience));
///     clock.advance(Duration::from_secs(1));
/// }
/// assert!(bus.wait_idle_blocking(patience));
/// assert_eq!(mail.dead_letters()[0].attempts(), 4);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct ManualClock(Arc<Mutex<Manual>>);

struct Manual {
    now: Instant,
    system_time: SystemTime,
    timers: Timers,
    pools: Vec<Weak<Pool>>,
}

impl ManualClock {
    /// It starts at the present time.
    pub fn new() -> Self {
        let (now, system_time) = (Instant::now(), SystemTime::now());
        Self(Arc::new(Mutex::new(Manual {
            now,
            system_time,
            timers: Timers::default(),
            pools: vec![],
        })))
    }

    /// The time that it shows.
    pub fn now(&self) -> SystemTime {
        self.0.lock().system_time
    }

    /// Moves it on, and starts what is then due. Call `wait_idle` before, and after to see the result.
    ///
    /// A wait that begins as a result, such as the one before a second retry, begins at the new time.
    pub fn advance(&self, by: Duration) {
        let mut manual = self.0.lock();
        let now = manual.now + by;
        (manual.now, manual.system_time) = (now, manual.system_time + by);
        let (due, pools) = (manual.timers.take_due(now), manual.pools.clone());
        drop(manual);
        // The tick is what has a lane read the clock again.
        pools.iter().filter_map(Weak::upgrade).for_each(|pool| pool.advance_tick());
        wake_all(due);
    }
}

impl Default for ManualClock {
    fn default() -> Self {
        Self::new()
    }
}

impl std::fmt::Debug for ManualClock {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("ManualClock").field(&self.now()).finish()
    }
}

#[derive(Clone)]
pub(crate) struct Clock {
    pub(crate) pool: Arc<Pool>,
    manual: Option<ManualClock>,
}

impl Clock {
    pub(crate) fn new(pool: Arc<Pool>, manual: Option<ManualClock>) -> Self {
        manual.iter().for_each(|manual| manual.0.lock().pools.push(Arc::downgrade(&pool)));
        Self { pool, manual }
    }

    pub(crate) fn real(&self) -> Self {
        Self { pool: self.pool.clone(), manual: None }
    }

    pub(crate) fn is_manual(&self) -> bool {
        self.manual.is_some()
    }

    pub(crate) fn now(&self) -> Instant {
        self.manual.as_ref().map_or_else(Instant::now, |manual| manual.0.lock().now)
    }

    pub(crate) fn system_time(&self) -> SystemTime {
        self.manual.as_ref().map_or_else(SystemTime::now, ManualClock::now)
    }

    /// It never wakes the waker itself, so it may be called under a lock.
    pub(crate) fn set_timer(&self, due: Instant, waker: Waker) -> Timer {
        let Some(manual) = &self.manual else {
            return Timer { clock: self.clone(), key: self.pool.add_timer(due, waker), due };
        };
        let mut manual = manual.0.lock();
        if due > manual.now {
            return Timer { clock: self.clone(), key: manual.timers.add(due, waker), due };
        }
        drop(manual);
        Timer { clock: self.real(), key: self.pool.add_timer(Instant::now(), waker), due }
    }

    /// Runs `future` for at most `limit`, or until the pool stops: then the answer is `None`.
    pub(crate) async fn within<F: Future>(&self, limit: Duration, future: F) -> Option<F::Output> {
        let (deadline, mut future, mut timer) = (self.now().checked_add(limit), pin!(future), None);
        std::future::poll_fn(|cx| {
            if let Poll::Ready(output) = future.as_mut().poll(cx) {
                return Poll::Ready(Some(output));
            }
            let (passed, _) = timer.get_or_insert_with(|| {
                let passed = Arc::new(Latch::default());
                (passed.clone(), deadline.map(|deadline| self.set_timer(deadline, passed.into())))
            });
            if self.pool.is_stopped() {
                Poll::Ready(None)
            } else {
                passed.poll_open(cx).map(|()| None)
            }
        })
        .await
    }
}

/// Dropping it cancels it.
pub(crate) struct Timer {
    clock: Clock,
    key: TimerKey,
    pub(crate) due: Instant,
}

impl Drop for Timer {
    fn drop(&mut self) {
        let waker = match &self.clock.manual {
            Some(manual) => manual.0.lock().timers.remove(self.key),
            None => self.clock.pool.remove_timer(self.key),
        };
        drop(waker);
    }
}

pub(crate) type TimerKey = (Instant, u64);

#[derive(Default)]
pub(crate) struct Timers {
    waiting: BTreeMap<TimerKey, Waker>,
    added: u64,
}

impl Timers {
    pub(crate) fn add(&mut self, due: Instant, waker: Waker) -> TimerKey {
        self.added += 1;
        self.waiting.insert((due, self.added), waker);
        (due, self.added)
    }

    pub(crate) fn remove(&mut self, key: TimerKey) -> Option<Waker> {
        self.waiting.remove(&key)
    }

    pub(crate) fn next_due(&self) -> Option<Instant> {
        self.waiting.first_key_value().map(|((due, _), _)| *due)
    }

    pub(crate) fn take_due(&mut self, now: Instant) -> Vec<Waker> {
        let due = || self.waiting.first_entry().filter(|t| t.key().0 <= now).map(|t| t.remove());
        std::iter::from_fn(due).collect()
    }

    pub(crate) fn take_all(&mut self) -> Vec<Waker> {
        std::mem::take(&mut self.waiting).into_values().collect()
    }
}
