//! What a Rust team would otherwise use: a map from topic to channels, and a task per subscriber.

use std::sync::Arc;
use std::time::Instant;

use foldhash::HashMap;
use futures::StreamExt;
use tokio::sync::{broadcast, mpsc};
use tokio::task::{JoinHandle, spawn};

use super::workload::{KEYED_CONCURRENCY, KEYS, Message, Twist, passes};
use super::{Contestant, Role, Run, Runner, Workload};

/// Rings are allocated up front, and thousands of large ones would only exhaust the caches.
const MAX_TOTAL_SLOTS: usize = 1 << 24;

type Tasks = Vec<JoinHandle<u64>>;

fn capacities(workload: &Workload) -> Vec<usize> {
    let channels = if workload.twist == Twist::Wildcard {
        1
    } else {
        workload.topics().len() * workload.subscribers_per_topic
    };
    match workload.twist {
        Twist::SmallBuffer(capacity) => vec![capacity],
        _ => [256, 2_048, 16_384]
            .into_iter()
            .filter(|capacity| capacity * channels <= MAX_TOTAL_SLOTS)
            .collect(),
    }
}

pub(super) fn contestants<M: Message>(workload: &Workload) -> Vec<Contestant> {
    let mut contestants = vec![
        on_tokio::<M, PerSubscriber<mpsc::Sender<M>>>("tokio mpsc", workload),
        on_tokio::<M, PerSubscriber<kanal::AsyncSender<M>>>("kanal", workload),
    ];
    if !matches!(workload.twist, Twist::Keyed | Twist::Wildcard) {
        contestants.push(on_tokio::<M, Broadcast<M>>("tokio broadcast", workload));
    }
    // It carries only bytes.
    if !matches!(workload.twist, Twist::Keyed | Twist::Wildcard | Twist::Heap) {
        contestants.push(on_tokio::<M, EventBusRs>("event_bus_rs", workload));
    }
    if workload.target > 1.0 {
        let setting = |capacity| {
            let runner: Runner =
                Box::new(move |workload, events| dispatch_loop::<M>(workload, events, capacity));
            (format!("capacity {capacity}"), runner)
        };
        let settings = [2_048, 16_384].map(setting).into();
        contestants.push(Contestant {
            name: "no bus: one crossbeam channel",
            role: Role::Baseline,
            settings,
        });
    }
    contestants
}

/// A subscriber's own counters: one, or one for each key.
struct Counter(u64, Vec<u64>);

impl Counter {
    fn new(workload: &Workload) -> Self {
        Self(0, vec![0; if workload.twist == Twist::Keyed { KEYS } else { 0 }])
    }

    #[inline]
    fn add(&mut self, message: &impl Message) {
        *self.1.get_mut(message.key()).unwrap_or(&mut self.0) += message.value();
    }

    fn sum(self) -> u64 {
        self.0 + self.1.iter().sum::<u64>()
    }
}

/// Each publisher has a clone.
trait Peer<M>: Clone + Send {
    /// `each` is how many events every subscriber will get.
    fn wire(workload: &Workload, capacity: usize, each: usize, tasks: &mut Tasks) -> Self;
    async fn publish(&mut self, topic: &str, message: M);
}

/// As with rea, each publisher has a thread to itself and subscribers run on others.
fn on_tokio<M: Message, P: Peer<M>>(name: &'static str, workload: &Workload) -> Contestant {
    let mut settings = Vec::new();
    for capacity in capacities(workload) {
        for workers in [1, 2] {
            let runner: Runner = Box::new(move |workload, events| {
                drive::<M, P>(workload, events, capacity, workers)
            });
            settings.push((format!("capacity {capacity}, {workers} worker(s)"), runner));
        }
    }
    Contestant { name, role: Role::Peer, settings }
}

fn drive<M: Message, P: Peer<M>>(
    workload: &Workload,
    events: usize,
    capacity: usize,
    workers: usize,
) -> Run {
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(workers)
        .build()
        .expect("threads can start");
    let (mut tasks, filters) = (Vec::new(), workload.twist == Twist::Filter);
    let peer =
        runtime.block_on(async { P::wire(workload, capacity, workload.share(events), &mut tasks) });
    let mut peers = vec![peer; workload.publishers];
    let began = Instant::now();
    std::thread::scope(|scope| {
        for peer in &mut peers {
            scope.spawn(|| {
                runtime.block_on(async {
                    for (topic, message) in
                        workload.events(events).filter(|(_, message)| !filters || passes(message))
                    {
                        peer.publish(topic, message).await;
                    }
                });
            });
        }
    });
    let sum =
        tasks.into_iter().map(|task| runtime.block_on(task).expect("no subscriber panics")).sum();
    Run { took: began.elapsed(), sum }
}

trait Channel<M>: Sized + Send + Sync {
    fn subscribe(capacity: usize, events: usize, counter: Counter) -> (Self, JoinHandle<u64>);
    async fn deliver(&self, message: M);
}

impl<M: Message> Channel<M> for mpsc::Sender<M> {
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
                batch.drain(..).for_each(|message| counter.add(&message));
            }
            counter.sum()
        });
        (sender, task)
    }

    async fn deliver(&self, message: M) {
        if let Err(full) = self.try_send(message) {
            assert!(self.send(full.into_inner()).await.is_ok(), "the subscriber lives");
        }
    }
}

impl<M: Message> Channel<M> for kanal::AsyncSender<M> {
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

    async fn deliver(&self, message: M) {
        self.send(message).await.expect("the subscriber lives");
    }
}

/// A channel for each subscriber. Keyed work is split by key over two of them.
struct PerSubscriber<C> {
    routes: Arc<HashMap<String, Arc<[C]>>>,
    is_keyed: bool,
}

impl<C> Clone for PerSubscriber<C> {
    fn clone(&self) -> Self {
        Self { routes: self.routes.clone(), is_keyed: self.is_keyed }
    }
}

impl<M: Message, C: Channel<M>> Peer<M> for PerSubscriber<C> {
    fn wire(workload: &Workload, capacity: usize, each: usize, tasks: &mut Tasks) -> Self {
        let is_keyed = workload.twist == Twist::Keyed;
        let shards = if is_keyed { KEYED_CONCURRENCY } else { 1 };
        let mut subscribe = || {
            let subscribe = |_| C::subscribe(capacity, each / shards, Counter::new(workload));
            let (senders, new_tasks): (Vec<_>, Vec<_>) =
                (0..workload.subscribers_per_topic * shards).map(subscribe).unzip();
            tasks.extend(new_tasks);
            Arc::from(senders)
        };
        let for_all = (workload.twist == Twist::Wildcard).then(&mut subscribe);
        let routes = workload
            .topics()
            .iter()
            .map(|topic| (topic.clone(), for_all.clone().unwrap_or_else(&mut subscribe)));
        Self { routes: Arc::new(routes.collect()), is_keyed }
    }

    async fn publish(&mut self, topic: &str, message: M) {
        let senders = &self.routes[topic];
        let last =
            if self.is_keyed { message.key() % KEYED_CONCURRENCY } else { senders.len() - 1 };
        for sender in &senders[..if self.is_keyed { 0 } else { last }] {
            sender.deliver(message.clone()).await;
        }
        senders[last].deliver(message).await;
    }
}

/// `broadcast` overwrites what a slow subscriber has not read, so publishers must hold back.
#[derive(Clone)]
struct Broadcast<M> {
    /// With each sender, how many of this publisher's sends are known to fit.
    routes: HashMap<String, (broadcast::Sender<M>, usize)>,
    capacity: usize,
    publishers: usize,
}

impl<M: Message> Peer<M> for Broadcast<M> {
    fn wire(workload: &Workload, capacity: usize, each: usize, tasks: &mut Tasks) -> Self {
        let routes = workload.topics().iter().map(|topic| {
            let sender = broadcast::Sender::<M>::new(capacity);
            tasks.extend((0..workload.subscribers_per_topic).map(|_| {
                let (mut receiver, mut counter) = (sender.subscribe(), Counter::new(workload));
                spawn(async move {
                    for _ in 0..each {
                        counter.add(&receiver.recv().await.expect("nothing is overwritten"));
                    }
                    counter.sum()
                })
            }));
            (topic.clone(), (sender, 0))
        });
        Self { routes: routes.collect(), capacity, publishers: workload.publishers }
    }

    async fn publish(&mut self, topic: &str, message: M) {
        let (sender, room) = self.routes.get_mut(topic).expect("every topic is wired");
        while *room == 0 {
            let free = self.capacity - sender.len();
            // Several share the upper half, as they cannot know of each other's claims.
            let share =
                if free >= self.capacity / 2 { self.capacity / 2 / self.publishers } else { 0 };
            *room = if self.publishers == 1 { free } else { share };
            if *room == 0 {
                std::thread::yield_now();
            }
        }
        *room -= 1;
        assert!(sender.send(message).is_ok(), "the subscribers live");
    }
}

#[derive(Clone)]
struct EventBusRs(event_bus_rs::EventBus);

impl<M: Message> Peer<M> for EventBusRs {
    fn wire(workload: &Workload, capacity: usize, each: usize, tasks: &mut Tasks) -> Self {
        let bus = event_bus_rs::EventBus::new_with_topic_capacity(capacity);
        for topic in workload.topics() {
            tasks.extend((0..workload.subscribers_per_topic).map(|_| {
                let value =
                    |bytes: &[u8]| bytes.first_chunk().copied().map_or(0, u64::from_le_bytes);
                let events = bus.subscribe(topic).take(each);
                spawn(events.fold(0, move |sum, bytes| async move { sum + value(&bytes) }))
            }));
        }
        Self(bus)
    }

    async fn publish(&mut self, topic: &str, message: M) {
        // It has no publish that waits: a full topic is an error.
        while self.0.publish(topic, [message.value().to_le_bytes(); 8].as_flattened()).is_err() {
            std::thread::yield_now();
        }
    }
}

/// One channel and one thread that calls every handler: no isolation, no concurrency, no retries.
fn dispatch_loop<M: Message>(workload: &Workload, events: usize, capacity: usize) -> Run {
    let numbers: HashMap<&str, usize> =
        workload.topics().iter().map(String::as_str).zip(0..).collect();
    let subscribers =
        |_| (0..workload.subscribers_per_topic).map(|_| Counter::new(workload)).collect();
    let mut counters: Vec<Vec<Counter>> = workload.topics().iter().map(subscribers).collect();
    let (sender, receiver) = crossbeam_channel::bounded::<(usize, M)>(capacity);
    let began = Instant::now();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for (topic, message) in receiver {
                counters[topic].iter_mut().for_each(|counter| counter.add(&message));
            }
        });
        for (topic, message) in workload.events(events) {
            assert!(sender.send((numbers[topic], message)).is_ok(), "the loop lives");
        }
        drop(sender);
    });
    Run { took: began.elapsed(), sum: counters.into_iter().flatten().map(Counter::sum).sum() }
}
