//! What every contestant is asked to do.

use std::hint::black_box;

/// 64 bytes. A subscriber adds the first field to its counter; the second is the key.
pub type Payload = [u64; 8];

pub const KEYS: usize = 10_000;
pub const KEYED_CONCURRENCY: usize = 2;

pub struct Workload {
    pub name: &'static str,
    pub description: &'static str,
    /// How many times the best peer's rate rea must reach.
    pub target: f64,
    pub topics: Vec<String>,
    pub subscribers_per_topic: usize,
    pub is_keyed: bool,
    counts_deliveries: bool,
    /// The topic of each event in turn, repeated for as long as it takes. Each comes equally often.
    schedule: Vec<u16>,
}

impl Workload {
    pub fn all() -> [Self; 4] {
        let new = |name, description, target, topics: usize, subscribers_per_topic| {
            let mut schedule: Vec<_> = (0..10_000).map(|turn| (turn % topics) as u16).collect();
            fastrand::Rng::with_seed(1).shuffle(&mut schedule);
            Self {
                name,
                description,
                target,
                topics: (0..topics).map(|topic| format!("shop.order.{topic}")).collect(),
                subscribers_per_topic,
                is_keyed: false,
                counts_deliveries: false,
                schedule,
            }
        };
        [
            new("routed", "events on 1,000 topics, to 5,000 subscribers", 3.0, 1_000, 5),
            new("pipe", "events from one publisher to one subscriber", 2.0, 1, 1),
            Self {
                counts_deliveries: true,
                ..new("fan-out", "deliveries to 64 subscribers", 10.0, 1, 64)
            },
            Self {
                is_keyed: true,
                ..new("keyed", "events on 10,000 keys, two at once", 2.0, 1, 1)
            },
        ]
    }

    /// The nearest number of events that gives every topic and key the same share.
    pub fn round(&self, events: usize) -> usize {
        events.max(1).next_multiple_of(self.schedule.len())
    }

    pub fn units_per_event(&self) -> f64 {
        if self.counts_deliveries { self.subscribers_per_topic as f64 } else { 1.0 }
    }

    /// Each event's topic and payload.
    pub fn events(&self, events: usize) -> impl Iterator<Item = (&str, Payload)> {
        let turns = self.schedule.iter().enumerate().cycle().take(events);
        turns.enumerate().map(|(number, (turn, &topic))| {
            let payload = [number as u64, (turn % KEYS) as u64, 2, 3, 4, 5, 6, 7];
            (black_box(self.topics[usize::from(topic)].as_str()), payload)
        })
    }

    pub fn expected_sum(&self, events: usize) -> u64 {
        (events * (events - 1) / 2 * self.subscribers_per_topic) as u64
    }
}
