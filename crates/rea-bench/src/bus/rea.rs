//! rea, with its defaults but for what the workload asks.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use rea_bus::{Bus, EventStream, Overflow, SubscriptionBuilder};

use super::workload::{KEYED_CONCURRENCY, KEYS, Message, Twist, passes};
use super::{Contestant, Role, Run, Workload};

pub(super) const PATIENCE: Duration = Duration::from_secs(60);
/// Under a policy that drops, the publisher stays within this many events of the handler.
const POLICY_CAPACITY: u64 = 16_384;
const PACING_STEP: u64 = 1_024;
const CHURN_PER_MILLISECOND: u64 = 10;

pub(super) fn contestant<M: Message>() -> Contestant {
    Contestant {
        name: "rea",
        role: Role::Rea,
        settings: vec![("defaults".into(), Box::new(run::<M>))],
    }
}

#[derive(Default)]
struct Tally {
    sum: AtomicU64,
    /// The latest value handled, now and then.
    progress: AtomicU64,
}

/// A subscriber's own counter. It joins the total when its handler is dropped.
struct Counter(u64, Arc<Tally>);

impl Counter {
    #[inline]
    fn add(&mut self, message: &impl Message) {
        self.0 += message.value();
    }
}

impl Drop for Counter {
    fn drop(&mut self) {
        self.1.sum.fetch_add(self.0, Relaxed);
    }
}

/// Not an atomic addition: two calls on one counter at once would spoil the sum.
#[inline]
fn add(counter: &AtomicU64, message: &impl Message) {
    counter.store(counter.load(Relaxed) + message.value(), Relaxed);
}

async fn read<M: Message>(mut stream: EventStream<M>, in_bulk: bool, mut counter: Counter) {
    if in_bulk {
        while let Ok(events) = stream.recv_many(1_024).await {
            events.iter().for_each(|event| counter.add(event.payload()));
        }
    }
    while let Ok(event) = stream.recv().await {
        counter.add(event.payload());
    }
}

fn subscribe<M: Message>(
    builder: SubscriptionBuilder<M>,
    twist: Twist,
    tally: &Arc<Tally>,
    by_key: &Arc<[AtomicU64]>,
) {
    let (mut counter, by_key) = (Counter(0, tally.clone()), by_key.clone());
    let subscription = match twist {
        Twist::Keyed => builder
            .concurrency(KEYED_CONCURRENCY)
            .handle(move |e| add(&by_key[e.payload().key()], e.payload())),
        Twist::Async => builder.handle_async(move |event| {
            add(&by_key[0], event.payload());
            std::future::ready(())
        }),
        Twist::Stream { in_bulk } => {
            return drop(tokio::spawn(read(
                builder.stream().expect("the settings are valid"),
                in_bulk,
                counter,
            )));
        }
        Twist::Policy(overflow) => {
            builder.buffer(POLICY_CAPACITY as usize, overflow).handle_mut(move |event| {
                counter.add(event.payload());
                if event.payload().value().is_multiple_of(PACING_STEP) {
                    counter.1.progress.store(event.payload().value(), Relaxed);
                }
            })
        }
        Twist::Filter => {
            builder.filter(|e| passes(e.payload())).handle_mut(move |e| counter.add(e.payload()))
        }
        Twist::SmallBuffer(capacity) => {
            builder.buffer(capacity, Overflow::Wait).handle_mut(move |e| counter.add(e.payload()))
        }
        _ => builder.handle_mut(move |event| counter.add(event.payload())),
    };
    subscription.expect("the settings are valid").detach();
}

fn publish<M: Message>(bus: &Bus, workload: &Workload, events: usize, tally: &Tally) {
    let events = workload.events::<M>(events);
    let sent = |outcome: Result<_, _>| assert!(outcome.is_ok(), "the bus is open");
    match workload.twist {
        Twist::Keyed => {
            for (topic, message) in events {
                let key = message.key();
                sent(bus.event(topic, message).key(key).publish_blocking());
            }
        }
        Twist::Policy(_) => events.for_each(|(topic, message)| {
            let number = message.value();
            while number.is_multiple_of(PACING_STEP)
                && number + PACING_STEP > tally.progress.load(Relaxed) + POLICY_CAPACITY
            {
                std::thread::yield_now();
            }
            sent(bus.event(topic, message).key(number).publish_blocking());
        }),
        _ => {
            for (topic, message) in events {
                sent(bus.publish_blocking(topic, message));
            }
        }
    }
}

fn churn<M: Message>(bus: &Bus, is_done: &AtomicBool) {
    let (began, mut made) = (Instant::now(), 0);
    while !is_done.load(Relaxed) {
        while made < began.elapsed().as_millis() as u64 * CHURN_PER_MILLISECOND {
            made += 1;
            drop(bus.subscribe::<M>(&format!("session.{made}.*")).handle(|_| {}));
        }
        std::thread::sleep(Duration::from_millis(1));
    }
}

fn run<M: Message>(workload: &Workload, events: usize) -> Run {
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(1)
        .build()
        .expect("threads can start");
    let (bus, tally, is_done) = (Bus::new(), Arc::<Tally>::default(), AtomicBool::new(false));
    let by_key: Arc<[AtomicU64]> = (0..KEYS).map(|_| AtomicU64::new(0)).collect();
    let wildcard = ["shop.order.*".to_owned()];
    for pattern in if workload.twist == Twist::Wildcard { &wildcard } else { workload.topics() } {
        let _on_tokio = runtime.enter();
        (0..workload.subscribers_per_topic)
            .for_each(|_| subscribe::<M>(bus.subscribe(pattern), workload.twist, &tally, &by_key));
    }

    let began = Instant::now();
    std::thread::scope(|scope| {
        if workload.twist == Twist::Churn {
            scope.spawn(|| churn::<M>(&bus, &is_done));
        }
        std::thread::scope(|scope| {
            (0..workload.publishers)
                .for_each(|_| drop(scope.spawn(|| publish::<M>(&bus, workload, events, &tally))));
        });
        is_done.store(true, Relaxed);
    });
    // Only shutdown waits for a stream's reader. It also drops the handlers, which is not their work.
    let is_stream = matches!(workload.twist, Twist::Stream { .. });
    assert!(if is_stream {
        bus.shutdown_blocking(PATIENCE).drained
    } else {
        bus.wait_idle_blocking(PATIENCE)
    });
    let took = began.elapsed();

    bus.shutdown_blocking(PATIENCE);
    drop(runtime);
    Run {
        took,
        sum: tally.sum.load(Relaxed) + by_key.iter().map(|sum| sum.load(Relaxed)).sum::<u64>(),
    }
}
