//! What every contestant is asked to do.

use std::hint::black_box;
use std::sync::OnceLock;

use rea_bus::Overflow;

pub const KEYS: usize = 10_000;
pub const KEYED_CONCURRENCY: usize = 2;
const SCHEDULE: usize = 10_000;

/// 64 bytes. A subscriber adds the value to its counter.
pub trait Message: Clone + Send + Sync + Unpin + 'static {
    fn new(value: u64, key: u64) -> Self;
    fn value(&self) -> u64;
    fn key(&self) -> usize;
}

pub type Plain = [u64; 8];

impl Message for Plain {
    #[inline]
    fn new(value: u64, key: u64) -> Self {
        [value, key, 2, 3, 4, 5, 6, 7]
    }

    #[inline]
    fn value(&self) -> u64 {
        self[0]
    }

    #[inline]
    fn key(&self) -> usize {
        self[1] as usize
    }
}

pub type OnHeap = ([u64; 5], String);

impl Message for OnHeap {
    #[inline]
    fn new(value: u64, key: u64) -> Self {
        ([value, key, 2, 3, 4], black_box("a customer's name and street").into())
    }

    #[inline]
    fn value(&self) -> u64 {
        self.0[0]
    }

    #[inline]
    fn key(&self) -> usize {
        self.0[1] as usize
    }
}

/// How a workload differs from plain handlers on exact topics.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Twist {
    None,
    Keyed,
    Heap,
    Async,
    /// Read with `recv_many`, or one by one.
    Stream {
        in_bulk: bool,
    },
    /// Half the events pass. Peers filter before they send.
    Filter,
    /// The publisher holds back, so that nothing is lost.
    Policy(Overflow),
    /// A `Wait` buffer of this size, which is held exactly.
    SmallBuffer(usize),
    /// All topics go to one subscriber: in rea by a wildcard, in the peers by their map.
    Wildcard,
    /// Subscriptions come and go meanwhile, in rea only: the peers' maps cannot change.
    Churn,
}

pub struct Workload {
    pub name: &'static str,
    pub description: &'static str,
    /// How many times the best peer's rate rea must reach.
    pub target: f64,
    pub subscribers_per_topic: usize,
    pub publishers: usize,
    pub twist: Twist,
    topic_count: usize,
    /// With the topic of each event in turn, repeated for as long as it takes.
    topics: OnceLock<(Vec<String>, Vec<u32>)>,
}

impl Workload {
    pub fn all() -> Vec<Self> {
        let pipe = |name, description, twist| Self {
            name,
            description,
            target: 1.0,
            subscribers_per_topic: 1,
            publishers: 1,
            twist,
            topic_count: 1,
            topics: OnceLock::new(),
        };
        let routed = |name, description, twist| Self {
            topic_count: 1_000,
            subscribers_per_topic: 5,
            ..pipe(name, description, twist)
        };
        let policy = |name, overflow| {
            pipe(name, "a pipe under this overflow policy, never full", Twist::Policy(overflow))
        };
        vec![
            Self {
                target: 3.0,
                ..routed("routed", "events on 1,000 topics, to 5,000 subscribers", Twist::None)
            },
            Self {
                target: 2.0,
                ..pipe("pipe", "events from one publisher to one subscriber", Twist::None)
            },
            Self {
                target: 10.0,
                subscribers_per_topic: 64,
                ..pipe("fan-out", "deliveries to 64 subscribers", Twist::None)
            },
            Self {
                target: 2.0,
                ..pipe("keyed", "events on 10,000 keys, two at once", Twist::Keyed)
            },
            Self {
                subscribers_per_topic: 1_000,
                ..pipe("fan-out-1000", "deliveries to 1,000 subscribers", Twist::None)
            },
            pipe("heap", "a pipe, with a string in each payload", Twist::Heap),
            Self { publishers: 2, ..pipe("publishers-2", "a pipe from two threads", Twist::None) },
            Self {
                publishers: 8,
                ..pipe("publishers-8", "a pipe from eight threads", Twist::None)
            },
            pipe("async", "a pipe into an async handler on tokio", Twist::Async),
            pipe(
                "stream",
                "a pipe into a stream, read one by one",
                Twist::Stream { in_bulk: false },
            ),
            pipe(
                "stream-many",
                "a pipe into a stream, read with recv_many",
                Twist::Stream { in_bulk: true },
            ),
            pipe("filter", "a pipe whose filter passes half the events", Twist::Filter),
            pipe(
                "wait-1024",
                "a pipe with an exact buffer of 1,024, for the peers too",
                Twist::SmallBuffer(1_024),
            ),
            policy("drop-newest", Overflow::DropNewest),
            policy("drop-oldest", Overflow::DropOldest),
            policy("dead-letter", Overflow::DeadLetter),
            policy("fail", Overflow::Fail),
            policy("latest-per-key", Overflow::LatestPerKey),
            Self {
                topic_count: 1_000_000,
                ..pipe("topics", "a million distinct topics, to one subscriber", Twist::Wildcard)
            },
            routed("churn", "as routed, beside 10,000 subscribes and drops a second", Twist::Churn),
        ]
    }

    fn scheduled(&self) -> &(Vec<String>, Vec<u32>) {
        self.topics.get_or_init(|| {
            let turns = 0..SCHEDULE.max(self.topic_count);
            let mut schedule: Vec<_> = turns.map(|turn| (turn % self.topic_count) as u32).collect();
            if self.twist != Twist::Wildcard {
                fastrand::Rng::with_seed(1).shuffle(&mut schedule);
            }
            ((0..self.topic_count).map(|topic| format!("shop.order.{topic}")).collect(), schedule)
        })
    }

    pub fn topics(&self) -> &[String] {
        &self.scheduled().0
    }

    /// The nearest number of events that gives every publisher, topic and key the same share.
    pub fn round(&self, events: usize) -> usize {
        let is_uniform = self.topic_count == 1 && self.twist != Twist::Keyed;
        events.max(1).next_multiple_of(
            if is_uniform { 2 } else { self.scheduled().1.len() } * self.publishers,
        )
    }

    pub fn units_per_event(&self) -> f64 {
        if self.topic_count == 1 { self.subscribers_per_topic as f64 } else { 1.0 }
    }

    /// How many of that many events each subscriber gets.
    pub fn share(&self, events: usize) -> usize {
        match self.twist {
            Twist::Wildcard => events,
            Twist::Filter => events / 2,
            _ => events / self.topic_count,
        }
    }

    /// One publisher's part of that many events, each with its topic.
    #[inline]
    pub fn events<M: Message>(&self, events: usize) -> impl Iterator<Item = (&str, M)> {
        let (topics, schedule) = self.scheduled();
        let turns = schedule.iter().enumerate().cycle().take(events / self.publishers);
        turns.enumerate().map(|(number, (turn, &topic))| {
            (black_box(topics[topic as usize].as_str()), M::new(number as u64, turn as u64))
        })
    }

    pub fn expected_sum(&self, events: usize) -> u64 {
        let each = events / self.publishers;
        let sum = if self.twist == Twist::Filter {
            each / 2 * (each / 2 - 1)
        } else {
            each * (each - 1) / 2
        };
        (sum * self.publishers * self.subscribers_per_topic) as u64
    }
}

#[inline]
pub fn passes(message: &impl Message) -> bool {
    message.value().is_multiple_of(2)
}
