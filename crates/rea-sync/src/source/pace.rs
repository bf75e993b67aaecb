//! Letting a flood of small transactions gather into large pages.
//!
//! However small a page is, it costs flushes of the log, a query for each table and a request to
//! the sink. Read as they come, a flood would spend most of the machine on that, and take it from
//! the database and the engine. A trickle is never held back.

use std::time::{Duration, Instant};

use super::{Feed, Page};
use crate::error::Result;

/// A higher rate than this is a flood, once it has used up the allowance.
const CALM_CHANGES_PER_SECOND: f64 = 1_000.0;
const MAX_ALLOWANCE: f64 = 250.0;
/// A page this large is cheap enough for each change. It is less than any feed's full page, so
/// nothing waits while the feed is behind.
const LARGE_PAGE: usize = 2_000;
/// A flood is over when a look brings nothing.
const LOOK_EVERY: Duration = Duration::from_millis(10);
const MAX_LOOKS: usize = 15;

pub(super) struct Pace {
    /// How many more changes are no flood, as of `counted_at`.
    allowance: f64,
    counted_at: Instant,
    /// Whether the feed has ended behind the last page.
    pub has_ended: bool,
}

impl Pace {
    pub fn new() -> Self {
        Self { allowance: MAX_ALLOWANCE, counted_at: Instant::now(), has_ended: false }
    }

    /// As `Feed::next`. Nothing is held back while someone `is_waiting`.
    pub async fn next(
        &mut self,
        feed: &mut dyn Feed,
        is_waiting: impl Fn() -> bool,
    ) -> Result<Option<Page>> {
        let Some(mut page) = feed.next().await? else { return Ok(None) };
        let mut arrived = page.changes.len();
        for _ in 0..MAX_LOOKS {
            if !self.is_flood(arrived, Instant::now())
                || page.changes.len() >= LARGE_PAGE
                || is_waiting()
            {
                break;
            }
            tokio::time::sleep(LOOK_EVERY).await;
            let Some(Page { changes, position, offset }) = feed.next().await? else {
                self.has_ended = true;
                break;
            };
            arrived = changes.len();
            page.changes.extend(changes);
            (page.position, page.offset) = (position.or(page.position), offset);
        }
        Ok(Some(page))
    }

    fn is_flood(&mut self, arrived: usize, now: Instant) -> bool {
        let passed = now - std::mem::replace(&mut self.counted_at, now);
        let allowance = self.allowance + passed.as_secs_f64() * CALM_CHANGES_PER_SECOND;
        let left = allowance.min(MAX_ALLOWANCE) - arrived as f64;
        self.allowance = left.max(0.0);
        left < 0.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_high_rate_is_a_flood_and_only_while_it_lasts() {
        let mut pace = Pace::new();
        let mut now = pace.counted_at;
        let mut look = |arrived| {
            now += LOOK_EVERY;
            pace.is_flood(arrived, now)
        };
        assert!(!(0..1_000).any(|_| look(9)));
        assert_eq!([100, 100, 100, 100, 0, 5].map(look), [false, false, true, true, false, false]);
    }
}
