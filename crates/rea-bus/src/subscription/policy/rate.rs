//! How many events may start under a rate limit.

use std::time::{Duration, Instant};

/// A timer is a little late. Events that were waiting for it lose none of their turns by that.
const LATENESS_SECONDS: f64 = 0.002;
/// Against rounding, by which a token could be due and yet not whole.
const EPSILON: f64 = 1e-6;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(in crate::subscription) struct Rate {
    pub per_second: f64,
    pub burst: u32,
}

pub(in crate::subscription) struct Bucket {
    rate: Rate,
    tokens: f64,
    filled_at: Instant,
}

impl Bucket {
    pub fn full(rate: Rate, now: Instant) -> Self {
        Self { rate, tokens: rate.burst.into(), filled_at: now }
    }

    pub fn fill(&mut self, now: Instant, was_awaited: bool) {
        let Rate { per_second, burst } = self.rate;
        let brim = f64::from(burst) + if was_awaited { per_second * LATENESS_SECONDS } else { 0.0 };
        let gained = now.saturating_duration_since(self.filled_at).as_secs_f64() * per_second;
        self.tokens = (self.tokens + gained).min(brim.max(self.tokens));
        self.filled_at = self.filled_at.max(now);
    }

    pub fn allowance(&self) -> usize {
        (self.tokens + EPSILON) as usize
    }

    pub fn spend(&mut self, events: usize) {
        self.tokens -= events as f64;
    }

    /// When there will be a token, if there is none.
    pub fn next_token(&self) -> Option<Instant> {
        let wait = Duration::try_from_secs_f64((1.0 - self.tokens) / self.rate.per_second).ok();
        self.filled_at
            .checked_add(wait.filter(|_| self.allowance() == 0)?.max(Duration::from_nanos(1)))
    }
}
