//! Tells how a long job is going: not at all if it is short, and ever more rarely as it goes on.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::{Duration, Instant};

use rea_sync::{IndexState, IndexStatus};

const FIRST_REPORT: Duration = Duration::from_secs(2);
const RAREST_REPORTS: Duration = Duration::from_secs(30);

pub struct Progress {
    interval: Duration,
    since: Instant,
    left_then: u64,
}

impl Progress {
    pub fn new(left: u64) -> Self {
        Self { interval: FIRST_REPORT, since: Instant::now(), left_then: left }
    }

    pub fn update(&mut self, index: &str, left: u64) {
        if self.since.elapsed() < self.interval {
            return;
        }
        let rate = self.left_then.saturating_sub(left) as f64 / self.since.elapsed().as_secs_f64();
        let outlook = if rate > 0.0 {
            format!(", {rate:.0} a second, about {:.0} s left", left as f64 / rate)
        } else {
            String::new()
        };
        tracing::info!("index `{index}`: {left} documents to go{outlook}");
        *self = Self { interval: (self.interval * 3 / 2).min(RAREST_REPORTS), ..Self::new(left) };
    }
}

/// Reports on each index for as long as it is loading, or well behind. It never ends.
pub async fn watch<F: Future<Output = Vec<IndexStatus>>>(status: impl Fn() -> F) -> Infallible {
    let mut by_index = BTreeMap::new();
    loop {
        tokio::time::sleep(Duration::from_secs(1)).await;
        for index in status().await {
            if index.state == IndexState::Loading || index.lag_seconds >= 1.0 {
                by_index
                    .entry(index.name.clone())
                    .or_insert(Progress::new(index.backlog))
                    .update(&index.name, index.backlog);
            } else if by_index.remove(&index.name).is_some() {
                tracing::info!(
                    "index `{}` has caught up, with {} documents",
                    index.name,
                    index.documents
                );
            }
        }
    }
}
