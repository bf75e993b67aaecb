//! Tells how a long job is going: not at all if it is short, and ever more rarely as it goes on.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::{Duration, Instant};

use rea_sync::{IndexState, IndexStatus, Progress, RebuildState};

const FIRST_REPORT: Duration = Duration::from_secs(2);
const RAREST_REPORTS: Duration = Duration::from_secs(30);

/// When to report next.
struct Cadence {
    interval: Duration,
    since: Instant,
}

impl Cadence {
    fn new() -> Self {
        Self { interval: FIRST_REPORT, since: Instant::now() }
    }

    /// The time since the last report, if another is due.
    fn take_turn(&mut self) -> Option<Duration> {
        let elapsed = Some(self.since.elapsed()).filter(|elapsed| *elapsed >= self.interval)?;
        *self =
            Self { interval: (self.interval * 3 / 2).min(RAREST_REPORTS), since: Instant::now() };
        Some(elapsed)
    }
}

/// For a job that knows only how much is left.
pub struct Countdown {
    cadence: Cadence,
    left_then: u64,
}

impl Countdown {
    pub fn new(left: u64) -> Self {
        Self { cadence: Cadence::new(), left_then: left }
    }

    pub fn update(&mut self, index: &str, left: u64) {
        let Some(elapsed) = self.cadence.take_turn() else { return };
        let done = std::mem::replace(&mut self.left_then, left).saturating_sub(left);
        let per_second = done as f64 / elapsed.as_secs_f64();
        let seconds_left = (done > 0).then(|| left as f64 / per_second);
        tracing::info!(
            "index `{index}`: {}",
            outlook(&Progress { done, left, per_second, seconds_left })
        );
    }
}

/// For a job that counts what it has done, and may know how much there is.
pub struct Tally {
    pub done: u64,
    total: Option<u64>,
    cadence: Cadence,
    began: Instant,
}

impl Tally {
    pub fn new(total: Option<u64>) -> Self {
        Self { done: 0, total, cadence: Cadence::new(), began: Instant::now() }
    }

    pub fn add(&mut self, index: &str, count: u64) {
        self.done += count;
        let Some(_) = self.cadence.take_turn() else { return };
        let (done, per_second) = (self.done, self.done as f64 / self.began.elapsed().as_secs_f64());
        let how = match self.total.map(|total| total.saturating_sub(done)) {
            Some(left @ 1..) => outlook(&Progress {
                done,
                left,
                per_second,
                seconds_left: Some(left as f64 / per_second),
            }),
            _ => format!("{done} documents so far, {per_second:.0} a second"),
        };
        tracing::info!("index `{index}`: {how}");
    }
}

pub fn outlook(Progress { left, per_second, seconds_left, .. }: &Progress) -> String {
    if *left == 0 {
        return "catching up with the last changes".into();
    }
    let pace = seconds_left
        .map(|seconds| format!(", {per_second:.0} a second, about {} left", roughly(seconds)));
    format!("{left} documents to go{}", pace.unwrap_or_default())
}

pub fn roughly(seconds: f64) -> String {
    match seconds {
        ..120.0 => format!("{seconds:.0} s"),
        ..7_200.0 => format!("{:.0} min", seconds / 60.0),
        _ => format!("{:.1} h", seconds / 3_600.0),
    }
}

/// Reports on each index for as long as it is loading, well behind, being rebuilt or being
/// verified. It never ends.
pub async fn watch<F: Future<Output = Vec<IndexStatus>>>(status: impl Fn() -> F) -> Infallible {
    let (mut behind, mut jobs) = (BTreeMap::new(), BTreeMap::new());
    loop {
        tokio::time::sleep(Duration::from_secs(1)).await;
        for index in status().await {
            let name = &index.name;
            if !index.state.is_working() || index.state == IndexState::Paused {
                behind.remove(name);
            } else if index.state == IndexState::Loading || index.lag_seconds >= 1.0 {
                behind
                    .entry(name.clone())
                    .or_insert(Countdown::new(index.backlog))
                    .update(name, index.backlog);
            } else if behind.remove(name).is_some() {
                tracing::info!("index `{name}` has caught up, with {} documents", index.documents);
            }
            let rebuild = index.rebuild.filter(|rebuild| rebuild.state == RebuildState::Filling);
            for (job, progress) in
                [("rebuilding", rebuild.map(|it| it.progress)), ("verifying", index.verifying)]
            {
                let Some(progress) = progress else {
                    jobs.remove(&(name.clone(), job));
                    continue;
                };
                if jobs
                    .entry((name.clone(), job))
                    .or_insert_with(Cadence::new)
                    .take_turn()
                    .is_some()
                {
                    tracing::info!("index `{name}`: {job}, {}", outlook(&progress));
                }
            }
        }
    }
}
