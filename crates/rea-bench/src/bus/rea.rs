//! rea, with its defaults.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use rea_bus::Bus;

use super::workload::{KEYED_CONCURRENCY, KEYS, Payload};
use super::{Contestant, Role, Run, Workload};

const PATIENCE: Duration = Duration::from_secs(60);

pub(super) fn contestant() -> Contestant {
    Contestant { name: "rea", role: Role::Rea, settings: vec![("defaults".into(), Box::new(run))] }
}

/// A subscriber's own counter. It joins the total when its handler is dropped.
struct Counter {
    own: u64,
    total: Arc<AtomicU64>,
}

impl Counter {
    fn add(&mut self, payload: &Payload) {
        self.own += payload[0];
    }
}

impl Drop for Counter {
    fn drop(&mut self) {
        self.total.fetch_add(self.own, Relaxed);
    }
}

fn run(workload: &Workload, events: usize) -> Run {
    let bus = Bus::new();
    let total = Arc::new(AtomicU64::new(0));
    let by_key: Arc<[AtomicU64]> = (0..KEYS).map(|_| AtomicU64::new(0)).collect();
    for topic in &workload.topics {
        for _ in 0..workload.subscribers_per_topic {
            let builder = bus.subscribe::<Payload>(topic);
            let subscription = if workload.is_keyed {
                let by_key = by_key.clone();
                // Not an atomic addition: two calls on one key at once would spoil the sum.
                builder.concurrency(KEYED_CONCURRENCY).handle(move |event| {
                    let counter = &by_key[event.payload()[1] as usize];
                    counter.store(counter.load(Relaxed) + event.payload()[0], Relaxed);
                })
            } else {
                let mut counter = Counter { own: 0, total: total.clone() };
                builder.handle_mut(move |event| counter.add(event.payload()))
            };
            subscription.expect("the topics are valid").detach();
        }
    }

    let began = Instant::now();
    if workload.is_keyed {
        for (topic, payload) in workload.events(events) {
            bus.event(topic, payload).key(payload[1]).publish_blocking().expect("the bus is open");
        }
    } else {
        for (topic, payload) in workload.events(events) {
            bus.publish_blocking(topic, payload).expect("the bus is open");
        }
    }
    assert!(bus.wait_idle_blocking(PATIENCE), "the bus did not drain");
    let took = began.elapsed();

    bus.shutdown_blocking(PATIENCE);
    Run { took, sum: total.load(Relaxed) + by_key.iter().map(|sum| sum.load(Relaxed)).sum::<u64>() }
}
