//! Ways to wait on state instead of on time.

use std::sync::{Arc, Condvar, Mutex};
use std::task::Wake;
use std::time::{Duration, Instant};

use rea_bus::{Bus, Counts, ManualClock, Retry, Subscription, SubscriptionBuilder};

/// Only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(30);
pub const AT_ONCE: Retry = Retry::times(3).backoff(Duration::ZERO, Duration::ZERO);

pub fn seeds() -> u64 {
    std::env::var("REA_SEEDS").map_or(40, |seeds| seeds.parse().unwrap())
}

/// A list that handlers add to and tests wait on.
pub struct Seen<T>(Arc<(Mutex<Vec<T>>, Condvar)>);

impl<T> Clone for Seen<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T: Clone> Seen<T> {
    pub fn new() -> Self {
        Self(Arc::default())
    }

    pub fn push(&self, item: T) {
        self.0.0.lock().unwrap().push(item);
        self.0.1.notify_all();
    }

    pub fn now(&self) -> Vec<T> {
        self.0.0.lock().unwrap().clone()
    }

    #[track_caller]
    pub fn at_least(&self, count: usize) -> Vec<T> {
        let (list, changed) = &*self.0;
        let waited =
            changed.wait_timeout_while(list.lock().unwrap(), PATIENCE, |l| l.len() < count);
        let list = waited.unwrap().0.clone();
        assert!(list.len() >= count, "saw {} of {count}", list.len());
        list
    }
}

/// A waker that records its number.
pub struct Woken(pub Seen<u8>, pub u8);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.push(self.1);
    }
}

/// Holds handlers until it is opened.
#[derive(Clone)]
pub struct Gate {
    arrivals: Seen<()>,
    opened: Seen<()>,
}

impl Gate {
    pub fn new() -> Self {
        Self { arrivals: Seen::new(), opened: Seen::new() }
    }

    pub fn pass(&self) {
        self.arrivals.push(());
        self.opened.at_least(1);
    }

    #[track_caller]
    pub fn await_arrivals(&self, count: usize) {
        self.arrivals.at_least(count);
    }

    pub fn open(&self) {
        self.opened.push(());
    }
}

pub fn recording(builder: SubscriptionBuilder<u32>) -> (Subscription, Seen<u32>) {
    let seen = Seen::new();
    let record = seen.clone();
    (builder.handle(move |event| record.push(*event.payload())).unwrap(), seen)
}

/// A subscription on "t" whose handler is stuck in event 0, and records the events after it.
pub fn stuck(bus: &Bus, builder: SubscriptionBuilder<u32>) -> (Subscription, Seen<u32>, Gate) {
    let (seen, gate) = (Seen::new(), Gate::new());
    let (record, hold) = (seen.clone(), gate.clone());
    let subscription = builder.handle(move |event| match *event.payload() {
        0 => hold.pass(),
        number => record.push(number),
    });
    bus.publish_blocking("t", 0_u32).unwrap();
    gate.await_arrivals(1);
    (subscription.unwrap(), seen, gate)
}

/// Stops the routing of `u32`s until `gate` opens, so that those published meanwhile form one batch.
pub fn hold_routing(bus: &Bus, gate: &Gate) -> Subscription {
    let hold = gate.clone();
    let builder = bus.subscribe::<u32>("hold").filter(move |_| {
        hold.pass();
        false
    });
    let subscription = builder.handle(|_| {}).unwrap();
    bus.publish_blocking("hold", 0_u32).unwrap();
    gate.await_arrivals(1);
    subscription
}

pub fn publish_all(bus: &Bus, topic: &str, numbers: impl IntoIterator<Item = u32>) {
    numbers.into_iter().for_each(|number| bus.publish_blocking(topic, number).unwrap());
}

#[track_caller]
pub fn idle(bus: &Bus) {
    assert!(bus.wait_idle_blocking(PATIENCE), "not idle: {:#?}", bus.snapshot());
}

#[track_caller]
pub fn eventually(holds: impl Fn() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < PATIENCE, "it never came true");
        std::thread::sleep(Duration::from_micros(200));
    }
}

/// Also waits until the overflow policy has seen them.
#[track_caller]
pub fn await_accepted(subscription: &Subscription, accepted: u64) {
    eventually(|| {
        let stats = subscription.stats();
        let fits = |capacity| stats.counts.queued <= capacity as u64;
        stats.counts.accepted == accepted && stats.capacity.is_none_or(fits)
    });
}

#[track_caller]
pub fn assert_accounted(counts: Counts) {
    let Counts { handled, discarded, dead_lettered, queued, in_flight, .. } = counts;
    assert_eq!(
        counts.accepted,
        handled + discarded + dead_lettered + queued + in_flight,
        "{counts:?}"
    );
}

pub fn on_manual_clock() -> (Bus, ManualClock) {
    let clock = ManualClock::new();
    (Bus::builder().clock(&clock).build(), clock)
}

/// Moves the clock between two moments of rest.
#[track_caller]
pub fn advance(bus: &Bus, clock: &ManualClock, millis: u64) {
    idle(bus);
    clock.advance(Duration::from_millis(millis));
    idle(bus);
}

/// What every bus in this process has logged.
pub fn logged() -> String {
    static LOG: Mutex<Vec<u8>> = Mutex::new(Vec::new());
    struct Writer;
    impl std::io::Write for Writer {
        fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
            LOG.lock().unwrap().write(bytes)
        }

        fn flush(&mut self) -> std::io::Result<()> {
            Ok(())
        }
    }
    static STARTED: std::sync::Once = std::sync::Once::new();
    STARTED.call_once(|| tracing_subscriber::fmt().with_writer(|| Writer).init());
    String::from_utf8_lossy(&LOG.lock().unwrap()).into()
}

pub fn lines_logged(words: &[&str]) -> usize {
    logged().lines().filter(|line| words.iter().all(|word| line.contains(word))).count()
}
