//! How long a handler's calls take. It decides how blocking ones are run, and feeds the snapshot.

use std::time::Duration;

use crate::observe::Histogram;

/// Below this, handing events to other threads costs more than running them here.
const QUICK_NANOS: u32 = 500;
/// The shortest sleep or round trip takes about this long.
const BLOCKING_NANOS: u32 = 50_000;
/// One stall must not outweigh many calls.
const LONGEST_SAMPLE_NANOS: u32 = 1_000_000;
/// Reading the clock costs more than a quick step often does, so only one in this many is timed.
const STEPS_PER_SAMPLE: u8 = 32;

#[derive(Default)]
pub(in crate::subscription) struct Pace {
    nanos_per_call: u32,
    untimed_calls: u32,
    steps_to_skip: u8,
    pub histogram: Option<Box<Histogram>>,
}

impl Pace {
    #[inline]
    pub fn is_quick(&self) -> bool {
        self.nanos_per_call < QUICK_NANOS
    }

    #[inline]
    pub fn is_blocking(&self) -> bool {
        self.nanos_per_call >= BLOCKING_NANOS
    }

    #[inline]
    pub fn wants_timing(&self) -> bool {
        self.steps_to_skip == 0 || !self.is_quick()
    }

    #[inline]
    pub fn record(&mut self, took: Option<Duration>, calls: usize) {
        self.untimed_calls = self.untimed_calls.saturating_add(calls as u32);
        match took {
            Some(took) => self.sample(took.as_nanos() as u64 / calls as u64),
            None => self.steps_to_skip = self.steps_to_skip.saturating_sub(1),
        }
    }

    fn sample(&mut self, nanos: u64) {
        self.nanos_per_call =
            (self.nanos_per_call + nanos.min(LONGEST_SAMPLE_NANOS.into()) as u32) / 2;
        self.steps_to_skip = STEPS_PER_SAMPLE;
        let weight = std::mem::take(&mut self.untimed_calls) as f32;
        self.histogram.get_or_insert_default().record(nanos.max(1), weight);
    }

    /// Makes it neither quick nor blocking, until the next calls have been timed.
    pub fn doubt(&mut self) {
        self.nanos_per_call = self.nanos_per_call.max(2 * QUICK_NANOS);
    }
}
