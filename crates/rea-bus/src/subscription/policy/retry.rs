//! Whether and when to try again.

use std::time::Duration;

/// How a subscription retries a failed event. The default is `Retry::times(3)`.
///
/// The waits start at 100 ms and double, up to 30 s, each lengthened by up to a quarter at random.
/// A wait holds the event's key, or the whole subscription if its concurrency is 1, but no thread.
/// [Permanent](crate::Failure::permanent) failures and panics are not retried.
///
/// ```
/// use rea_bus::Retry;
/// use std::time::Duration;
///
/// let patient = Retry::forever().backoff(Duration::from_secs(1), Duration::from_secs(60));
/// # assert_ne!(patient, Retry::default());
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Retry {
    retries: Option<u32>,
    first_wait: Duration,
    longest_wait: Duration,
}

/// Keeps `now + wait` from overflowing.
const LONGEST_POSSIBLE_WAIT: Duration = Duration::from_secs(365 * 24 * 3_600);

impl Retry {
    /// Up to `retries` attempts after the first.
    pub const fn times(retries: u32) -> Self {
        Self { retries: Some(retries), ..Self::forever() }
    }

    /// The first failure makes a dead letter.
    pub const fn never() -> Self {
        Self::times(0)
    }

    /// Until it works.
    pub const fn forever() -> Self {
        Self {
            retries: None,
            first_wait: Duration::from_millis(100),
            longest_wait: Duration::from_secs(30),
        }
    }

    /// Sets the first wait, and the longest that doubling may reach.
    #[must_use]
    pub const fn backoff(self, first_wait: Duration, longest_wait: Duration) -> Self {
        Self { first_wait, longest_wait, ..self }
    }

    pub(in crate::subscription) fn ever_gives_up(&self) -> bool {
        self.retries.is_some()
    }

    /// The wait after that many failed attempts, or `None` to give up. `jitter` is from 0 to 1.
    pub(in crate::subscription) fn wait_after(
        &self,
        attempts: u32,
        jitter: f64,
    ) -> Option<Duration> {
        if self.retries.is_some_and(|retries| attempts > retries) {
            return None;
        }
        let doubled = self.first_wait.saturating_mul(1 << (attempts - 1).min(31));
        let jittered = doubled.min(LONGEST_POSSIBLE_WAIT).mul_f64(1.0 + jitter / 4.0);
        Some(jittered.min(self.longest_wait))
    }
}

impl Default for Retry {
    fn default() -> Self {
        Self::times(3)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_waits_100_200_and_400_ms_then_gives_up() {
        let waits = (1..=4).map(|n| Retry::default().wait_after(n, 0.0).map(|w| w.as_millis()));
        assert_eq!(waits.collect::<Vec<_>>(), [Some(100), Some(200), Some(400), None]);
        assert_eq!(Retry::default().wait_after(1, 1.0), Some(Duration::from_millis(125)));
    }

    #[test]
    fn forever_is_never_more_than_30_s_apart() {
        assert_eq!(Retry::forever().wait_after(u32::MAX, 1.0), Some(Duration::from_secs(30)));
    }
}
