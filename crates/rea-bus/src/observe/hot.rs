//! What a lane's events are like: their commonest topics and keys, and how long they waited.

use std::time::{Duration, SystemTime};

use smol_str::SmolStr;

use super::{Histogram, Hot};
use crate::event::{Batch, Key};

const COUNTERS: usize = 16;
const SHOWN: usize = 8;
/// Counts are halved when they cover this many events, so that the past fades.
const FULL_WEIGHT: f32 = (1 << 20) as f32;
/// A small batch is looked at whole; of a larger one, this many events and a few more.
const SAMPLES: usize = 8;
const EVENTS_PER_FURTHER_SAMPLE: usize = 1_024;

/// Misra and Gries's summary: a count is never too high, and at most a `COUNTERS`th of all too low.
#[derive(Clone)]
struct Commonest<V>(Vec<(V, f32)>);

impl<V> Default for Commonest<V> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<V: Clone> Commonest<V> {
    fn count(&mut self, is_it: impl Fn(&V) -> bool, make: impl FnOnce() -> V, mut weight: f32) {
        if let Some((_, count)) = self.0.iter_mut().find(|(known, _)| is_it(known)) {
            *count += weight;
            return;
        }
        if self.0.len() >= COUNTERS {
            let cut = self.0.iter().fold(weight, |least, (_, count)| count.min(least));
            self.0.iter_mut().for_each(|(_, count)| *count -= cut);
            self.0.retain(|(_, count)| *count > 0.0);
            weight -= cut;
        }
        if weight > 0.0 {
            self.0.push((make(), weight));
        }
    }

    fn shares<N>(&self, total: f32, name: impl Fn(&V) -> N) -> Vec<Hot<N>> {
        let mut hot: Vec<_> = self
            .0
            .iter()
            .map(|(value, count)| Hot { name: name(value), share: count / total })
            .collect();
        hot.sort_by(|a, b| b.share.total_cmp(&a.share));
        hot.retain(|hot| hot.share >= 0.01);
        hot.truncate(SHOWN);
        hot
    }
}

#[derive(Default, Clone)]
pub(crate) struct Traffic {
    topics: Commonest<SmolStr>,
    keys: Commonest<Key>,
    events: f32,
    pub(crate) enqueue: Histogram,
    pub(crate) route: Histogram,
    /// Publishes that had to wait, and whose batch has not been counted yet.
    waited: usize,
}

impl Traffic {
    pub(crate) fn note_wait(&mut self, waited: Duration) {
        self.enqueue.record(waited.as_nanos() as u64, 1.0);
        self.waited += 1;
    }

    pub(crate) fn note_routed<T>(&mut self, batch: &Batch<T>, now: SystemTime) {
        let len = batch.len();
        let waited = self.waited.min(len);
        self.waited -= waited;
        self.enqueue.record(0, (len - waited) as f32);

        let samples = len.min(SAMPLES + len / EVENTS_PER_FURTHER_SAMPLE);
        let weight = len as f32 / samples as f32;
        for nth in 0..samples {
            // At random within its stretch, as a fixed stride would fall in step with a publisher's loop.
            let index = fastrand::usize(nth * len / samples..(nth + 1) * len / samples) as u32;
            let topic = batch.headers.topic(index);
            self.topics.count(|known| known == topic, || topic.into(), weight);
            if let Some(key) = batch.headers.key(index) {
                self.keys.count(|known| *known == key, || key.clone(), weight);
            }
            let age = now.duration_since(batch.headers.stamp(index)).unwrap_or_default();
            self.route.record(age.as_nanos() as u64, weight);
        }
        self.events += len as f32;
        if self.events > FULL_WEIGHT {
            let counts = self
                .topics
                .0
                .iter_mut()
                .map(|(_, count)| count)
                .chain(self.keys.0.iter_mut().map(|(_, count)| count));
            counts.chain([&mut self.events]).for_each(|count| *count /= 2.0);
        }
    }

    pub(crate) fn add(&mut self, other: &Self) {
        for (topic, count) in &other.topics.0 {
            self.topics.count(|known| known == topic, || topic.clone(), *count);
        }
        for (key, count) in &other.keys.0 {
            self.keys.count(|known| known == key, || key.clone(), *count);
        }
        self.events += other.events;
        self.enqueue.add(&other.enqueue);
        self.route.add(&other.route);
    }

    pub(crate) fn hot_topics(&self) -> Vec<Hot<String>> {
        self.topics.shares(self.events, SmolStr::to_string)
    }

    pub(crate) fn hot_keys(&self) -> Vec<Hot<Key>> {
        self.keys.shares(self.events, Key::clone)
    }
}
