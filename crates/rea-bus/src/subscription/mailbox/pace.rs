//! How long a blocking handler's calls take, which decides how they are run.

use std::time::Duration;

/// Below this, handing events to other threads costs more than running them here.
const QUICK_NANOS: u32 = 500;
/// The shortest sleep or round trip takes about this long.
const BLOCKING_NANOS: u32 = 50_000;
/// One stall must not outweigh many calls.
const LONGEST_SAMPLE_NANOS: u32 = 1_000_000;

#[derive(Clone, Copy)]
pub(in crate::subscription) struct Pace {
    nanos_per_call: u32,
}

impl Pace {
    pub(super) const QUICK: Self = Self { nanos_per_call: 0 };
    /// Neither quick nor blocking, until the next calls have been timed.
    pub(super) const UNKNOWN: Self = Self { nanos_per_call: 2 * QUICK_NANOS };

    #[inline]
    pub fn is_quick(self) -> bool {
        self.nanos_per_call < QUICK_NANOS
    }

    #[inline]
    pub fn is_blocking(self) -> bool {
        self.nanos_per_call >= BLOCKING_NANOS
    }

    pub fn record(&mut self, took: Duration, calls: usize) {
        let sample = (took.as_nanos() as u64 / calls as u64).min(LONGEST_SAMPLE_NANOS.into());
        self.nanos_per_call = (self.nanos_per_call + sample as u32) / 2;
    }

    pub fn doubt(&mut self) {
        self.nanos_per_call = self.nanos_per_call.max(Self::UNKNOWN.nanos_per_call);
    }
}
