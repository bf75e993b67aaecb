//! What a Rust team would otherwise use: a map from topic to channels, and a task per subscriber.

use std::time::Instant;

use foldhash::HashMap;
use futures::StreamExt;
use tokio::sync::{broadcast, mpsc};
use tokio::task::{JoinHandle, spawn, yield_now};

use super::workload::{KEYED_CONCURRENCY, KEYS, Payload};
use super::{Contestant, Role, Run, Runner, Workload};

const CAPACITIES: [usize; 3] = [256, 2_048, 16_384];
/// Rings are allocated up front, and thousands of large ones would only exhaust the caches.
const MAX_TOTAL_SLOTS: usize = 1 << 24;

pub(super) fn contestants(workload: &Workload) -> Vec<Contestant> {
    let mut contestants = vec![
        on_tokio::<PerSubscriber<mpsc::Sender<Payload>>>("tokio mpsc", workload),
        on_tokio::<PerSubscriber<kanal::AsyncSender<Payload>>>("kanal", workload),
    ];
    if !workload.is_keyed {
        contestants.push(on_tokio::<Broadcast>("tokio broadcast", workload));
        contestants.push(on_tokio::<EventBusRs>("event_bus_rs", workload));
    }
    let setting = |capacity| {
        let runner: Runner =
            Box::new(move |workload, events| dispatch_loop(workload, events, capacity));
        (format!("capacity {capacity}"), runner)
    };
    let settings = CAPACITIES.map(setting).into();
    contestants.push(Contestant {
        name: "no bus: one crossbeam channel",
        role: Role::Baseline,
        settings,
    });
    contestants
}

/// A subscriber's own counters: one, or one for each key.
struct Counter(u64, Vec<u64>);

impl Counter {
    fn new(workload: &Workload) -> Self {
        Self(0, vec![0; if workload.is_keyed { KEYS } else { 0 }])
    }

    #[inline]
    fn add(&mut self, payload: &Payload) {
        *self.1.get_mut(payload[1] as usize).unwrap_or(&mut self.0) += payload[0];
    }

    fn sum(self) -> u64 {
        self.0 + self.1.iter().sum::<u64>()
    }
}

trait Peer: Sized {
    /// `each` is how many events every subscriber will get.
    fn wire(
        workload: &Workload,
        capacity: usize,
        each: usize,
        tasks: &mut Vec<JoinHandle<u64>>,
    ) -> Self;
    async fn publish(&mut self, topic: &str, payload: Payload);
}

/// As with rea, the publisher has a thread to itself and subscribers run on others.
fn on_tokio<P: Peer>(name: &'static str, workload: &Workload) -> Contestant {
    let channels = workload.topics.len() * workload.subscribers_per_topic;
    let mut settings = Vec::new();
    for capacity in CAPACITIES.into_iter().filter(|capacity| capacity * channels <= MAX_TOTAL_SLOTS)
    {
        for workers in [1, 2] {
            let runner: Runner = Box::new(move |workload, events| {
                let runtime =
                    tokio::runtime::Builder::new_multi_thread().worker_threads(workers).build();
                runtime.expect("threads can start").block_on(drive::<P>(workload, events, capacity))
            });
            settings.push((format!("capacity {capacity}, {workers} worker(s)"), runner));
        }
    }
    Contestant { name, role: Role::Peer, settings }
}

async fn drive<P: Peer>(workload: &Workload, events: usize, capacity: usize) -> Run {
    let mut tasks = Vec::new();
    let mut peer = P::wire(workload, capacity, events / workload.topics.len(), &mut tasks);
    let began = Instant::now();
    for (topic, payload) in workload.events(events) {
        peer.publish(topic, payload).await;
    }
    let mut sum = 0;
    for task in tasks {
        sum += task.await.expect("no subscriber panics");
    }
    Run { took: began.elapsed(), sum }
}

trait Channel: Sized {
    fn subscribe(capacity: usize, events: usize, counter: Counter) -> (Self, JoinHandle<u64>);
    async fn deliver(&self, payload: Payload);
}

impl Channel for mpsc::Sender<Payload> {
    fn subscribe(
        capacity: usize,
        mut left: usize,
        mut counter: Counter,
    ) -> (Self, JoinHandle<u64>) {
        let (sender, mut receiver) = mpsc::channel(capacity);
        let task = spawn(async move {
            let mut batch = Vec::new();
            while left > 0 {
                left -= receiver.recv_many(&mut batch, capacity).await;
                batch.drain(..).for_each(|payload| counter.add(&payload));
            }
            counter.sum()
        });
        (sender, task)
    }

    async fn deliver(&self, payload: Payload) {
        if self.try_send(payload).is_err() {
            self.send(payload).await.expect("the subscriber lives");
        }
    }
}

impl Channel for kanal::AsyncSender<Payload> {
    fn subscribe(capacity: usize, events: usize, mut counter: Counter) -> (Self, JoinHandle<u64>) {
        let (sender, receiver) = kanal::bounded_async(capacity);
        let task = spawn(async move {
            for _ in 0..events {
                counter.add(&receiver.recv().await.expect("the publisher lives"));
            }
            counter.sum()
        });
        (sender, task)
    }

    async fn deliver(&self, payload: Payload) {
        self.send(payload).await.expect("the subscriber lives");
    }
}

/// A channel for each subscriber. Keyed work is split by key over two of them.
struct PerSubscriber<C> {
    routes: HashMap<String, Vec<C>>,
    is_keyed: bool,
}

impl<C: Channel> Peer for PerSubscriber<C> {
    fn wire(
        workload: &Workload,
        capacity: usize,
        each: usize,
        tasks: &mut Vec<JoinHandle<u64>>,
    ) -> Self {
        let shards = if workload.is_keyed { KEYED_CONCURRENCY } else { 1 };
        let routes = workload.topics.iter().map(|topic| {
            let subscribe = |_| C::subscribe(capacity, each / shards, Counter::new(workload));
            let (senders, new_tasks): (Vec<_>, Vec<_>) =
                (0..workload.subscribers_per_topic * shards).map(subscribe).unzip();
            tasks.extend(new_tasks);
            (topic.clone(), senders)
        });
        Self { routes: routes.collect(), is_keyed: workload.is_keyed }
    }

    async fn publish(&mut self, topic: &str, payload: Payload) {
        let senders = &self.routes[topic];
        if self.is_keyed {
            return senders[payload[1] as usize % KEYED_CONCURRENCY].deliver(payload).await;
        }
        for sender in senders {
            sender.deliver(payload).await;
        }
    }
}

/// `broadcast` overwrites what a slow subscriber has not read, so the publisher must hold back.
struct Broadcast {
    /// With each sender, how many sends are known to fit.
    routes: HashMap<String, (broadcast::Sender<Payload>, usize)>,
    capacity: usize,
}

impl Peer for Broadcast {
    fn wire(
        workload: &Workload,
        capacity: usize,
        each: usize,
        tasks: &mut Vec<JoinHandle<u64>>,
    ) -> Self {
        let routes = workload.topics.iter().map(|topic| {
            let sender = broadcast::Sender::new(capacity);
            tasks.extend((0..workload.subscribers_per_topic).map(|_| {
                let (mut receiver, mut counter) = (sender.subscribe(), Counter::new(workload));
                spawn(async move {
                    for _ in 0..each {
                        counter.add(&receiver.recv().await.expect("nothing is overwritten"));
                    }
                    counter.sum()
                })
            }));
            (topic.clone(), (sender, capacity))
        });
        Self { routes: routes.collect(), capacity }
    }

    async fn publish(&mut self, topic: &str, payload: Payload) {
        let (sender, room) = self.routes.get_mut(topic).expect("every topic is wired");
        while *room == 0 {
            *room = self.capacity - sender.len();
            if *room == 0 {
                std::thread::yield_now();
            }
        }
        *room -= 1;
        sender.send(payload).expect("the subscribers live");
    }
}

struct EventBusRs(event_bus_rs::EventBus);

impl Peer for EventBusRs {
    fn wire(
        workload: &Workload,
        capacity: usize,
        each: usize,
        tasks: &mut Vec<JoinHandle<u64>>,
    ) -> Self {
        let bus = event_bus_rs::EventBus::new_with_topic_capacity(capacity);
        for topic in &workload.topics {
            tasks.extend((0..workload.subscribers_per_topic).map(|_| {
                let first_field =
                    |bytes: &[u8]| bytes.first_chunk().copied().map_or(0, u64::from_le_bytes);
                let events = bus.subscribe(topic).take(each);
                spawn(events.fold(0, move |sum, bytes| async move { sum + first_field(&bytes) }))
            }));
        }
        Self(bus)
    }

    async fn publish(&mut self, topic: &str, payload: Payload) {
        let bytes = payload.map(u64::to_le_bytes);
        // It has no publish that waits: a full topic is an error.
        while self.0.publish(topic, bytes.as_flattened()).is_err() {
            std::thread::yield_now();
            yield_now().await;
        }
    }
}

/// One channel and one thread that calls every handler: no isolation, no concurrency, no retries.
fn dispatch_loop(workload: &Workload, events: usize, capacity: usize) -> Run {
    let numbers: HashMap<&str, usize> =
        workload.topics.iter().map(String::as_str).zip(0..).collect();
    let subscribers =
        |_| (0..workload.subscribers_per_topic).map(|_| Counter::new(workload)).collect();
    let mut counters: Vec<Vec<Counter>> = workload.topics.iter().map(subscribers).collect();
    let (sender, receiver) = crossbeam_channel::bounded::<(usize, Payload)>(capacity);
    let began = Instant::now();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for (topic, payload) in receiver {
                counters[topic].iter_mut().for_each(|counter| counter.add(&payload));
            }
        });
        for (topic, payload) in workload.events(events) {
            sender.send((numbers[topic], payload)).expect("the loop lives");
        }
        drop(sender);
    });
    Run { took: began.elapsed(), sum: counters.into_iter().flatten().map(Counter::sum).sum() }
}
