//! How far a long job has got, and how fast it has been going of late.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

const WINDOW: Duration = Duration::from_secs(10);
const BETWEEN_SAMPLES: Duration = Duration::from_millis(100);

/// How far a rebuild or a verification has got.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Progress {
    /// How many documents this run of the service has dealt with.
    pub done: u64,
    /// About how many are left.
    pub left: u64,
    /// The rate over the last ten seconds.
    pub per_second: f64,
    /// At that rate; `None` while it stands still.
    pub seconds_left: Option<f64>,
}

#[derive(Default)]
pub(super) struct Meter {
    samples: VecDeque<(Instant, u64)>,
    pub progress: Progress,
}

impl Meter {
    pub fn note(&mut self, done: u64, left: u64, now: Instant) {
        if self.samples.back().is_none_or(|(at, _)| now - *at >= BETWEEN_SAMPLES) {
            self.samples.push_back((now, done));
        }
        while self.samples.get(1).is_some_and(|(at, _)| now - *at >= WINDOW) {
            self.samples.pop_front();
        }
        let (since, then) = self.samples[0];
        let per_second =
            done.saturating_sub(then) as f64 / (now - since).max(BETWEEN_SAMPLES).as_secs_f64();
        let seconds_left = (per_second > 0.0).then(|| left as f64 / per_second);
        self.progress = Progress { done, left, per_second, seconds_left };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rate_is_that_of_the_last_ten_seconds() {
        let (mut meter, began) = (Meter::default(), Instant::now());
        meter.note(0, 9_000, began);
        assert_eq!(meter.progress.seconds_left, None);
        for second in 1..=30 {
            meter.note(5_000 + 100 * second, 1_000, began + Duration::from_secs(second));
        }
        assert_eq!((meter.progress.per_second, meter.progress.seconds_left), (100.0, Some(10.0)));
    }
}
