//! Recent durations in 512 bytes, so that every subscription can have its own.

use std::time::Duration;

use super::Latency;

const BUCKETS: usize = 128;
/// With three to a doubling, they reach over an hour, and each is right to an eighth.
const BUCKETS_PER_DOUBLING: f32 = 3.0;
/// At this weight all are halved, so that the past fades and a float can still count by ones.
const FULL_WEIGHT: f32 = (1 << 20) as f32;

#[derive(Clone)]
pub(crate) struct Histogram {
    /// The first is for no time at all.
    weights: [f32; BUCKETS],
    total: f32,
}

impl Default for Histogram {
    fn default() -> Self {
        Self { weights: [0.0; BUCKETS], total: 0.0 }
    }
}

impl Histogram {
    /// `weight` is the number of events that the sample stands for.
    pub(crate) fn record(&mut self, nanos: u64, weight: f32) {
        let bucket = if nanos == 0 {
            0
        } else {
            1 + ((nanos as f32).log2() * BUCKETS_PER_DOUBLING) as usize
        };
        self.weights[bucket.min(BUCKETS - 1)] += weight;
        self.total += weight;
        if self.total > FULL_WEIGHT {
            self.weights.iter_mut().chain([&mut self.total]).for_each(|weight| *weight /= 2.0);
        }
    }

    pub(crate) fn add(&mut self, other: &Self) {
        self.weights.iter_mut().zip(other.weights).for_each(|(own, other)| *own += other);
        self.total += other.total;
    }

    pub(crate) fn latency(&self) -> Option<Latency> {
        let total: f32 = self.weights.iter().sum();
        let percentile = |fraction: f32| {
            let mut below = 0.0;
            let reached = self.weights.iter().position(|weight| {
                below += weight;
                below >= total * fraction
            });
            match reached.unwrap_or(BUCKETS - 1) {
                0 => Duration::ZERO,
                bucket => Duration::from_nanos(
                    ((bucket as f32 - 0.5) / BUCKETS_PER_DOUBLING).exp2() as u64,
                ),
            }
        };
        (total > 0.0).then(|| Latency {
            p50: percentile(0.5),
            p90: percentile(0.9),
            p99: percentile(0.99),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_right_to_an_eighth() {
        let mut histogram = Histogram::default();
        assert_eq!(histogram.latency(), None);
        (1..=1_000).for_each(|micros| histogram.record(micros * 1_000, 1.0));
        let Latency { p50, p90, p99 } = histogram.latency().unwrap();
        for (found, micros) in [(p50, 500.0), (p90, 900.0), (p99, 990.0)] {
            assert!((found.as_secs_f64() * 1e6 / micros - 1.0).abs() < 0.125, "{found:?}");
        }
    }

    #[test]
    fn the_past_fades() {
        let mut histogram = Histogram::default();
        (0..1_000).for_each(|_| histogram.record(u64::MAX, 1e5));
        (0..100).for_each(|_| histogram.record(0, 1e5));
        assert_eq!(histogram.latency().unwrap().p99, Duration::ZERO);
    }
}
