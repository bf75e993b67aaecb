//! When to let changes collect before reading the next page.
//!
//! However small a page is, it costs flushes of the log, a query for each table and a request to
//! the sink. Read as they come, a flood of small transactions would spend most of the machine on
//! that, and take it from the database and the engine. A trickle is never held back.

use std::time::{Duration, Instant};

/// A higher rate than this is a flood, once it has used up the allowance.
const CALM_CHANGES_PER_SECOND: f64 = 1_000.0;
const MAX_ALLOWANCE: f64 = 250.0;
/// A page this large is cheap enough for each change. It is less than any feed's full page, so
/// there is no rest while the feed is behind.
const LARGE_PAGE: usize = 2_000;
const REST: Duration = Duration::from_millis(40);

pub(super) struct Pace {
    /// How many more changes are no flood, as of `counted_at`.
    allowance: f64,
    counted_at: Instant,
}

impl Pace {
    pub fn new(now: Instant) -> Self {
        Self { allowance: MAX_ALLOWANCE, counted_at: now }
    }

    /// How long to wait after a page of this many changes, if at all.
    pub fn rest_after(&mut self, changes: usize, now: Instant) -> Option<Duration> {
        let passed = now - std::mem::replace(&mut self.counted_at, now);
        let allowance = self.allowance + passed.as_secs_f64() * CALM_CHANGES_PER_SECOND;
        let left = allowance.min(MAX_ALLOWANCE) - changes as f64;
        self.allowance = left.max(0.0);
        (left < 0.0 && changes < LARGE_PAGE).then_some(REST)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The pages' sizes, for a second of changes at this rate and a millisecond to store each page.
    fn pages(pace: &mut Pace, now: &mut Instant, per_millisecond: usize) -> Vec<usize> {
        let (end, mut pages) = (*now + Duration::from_secs(1), Vec::new());
        let mut rest = Duration::ZERO;
        while *now < end {
            let passed = Duration::from_millis(1) + rest;
            let changes = per_millisecond * passed.as_millis() as usize;
            *now += passed;
            rest = pace.rest_after(changes, *now).unwrap_or_default();
            pages.push(changes);
        }
        pages
    }

    #[test]
    fn only_a_flood_is_gathered_and_only_while_it_lasts() {
        let mut now = Instant::now();
        let mut pace = Pace::new(now);
        assert_eq!(pages(&mut pace, &mut now, 1).len(), 1_000);
        let flood = pages(&mut pace, &mut now, 10);
        assert!(flood.len() < 60 && flood.last() == Some(&410), "{flood:?}");
        assert_eq!(pace.rest_after(8, now + REST), None);
    }

    #[test]
    fn a_feed_that_is_behind_or_has_nothing_never_rests() {
        let now = Instant::now();
        let mut pace = Pace::new(now);
        assert_eq!([4_096, 4_096, 0].map(|changes| pace.rest_after(changes, now)), [None; 3]);
    }
}
