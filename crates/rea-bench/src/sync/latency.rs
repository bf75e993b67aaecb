//! How long after its commit a change can be read, at a steady rate of changes.

use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use tokio::sync::mpsc;

pub const CHANGES_PER_SECOND: u32 = 200;
pub const TIMED_CHANGES: u32 = 15 * CHANGES_PER_SECOND;
const PATIENCE: Duration = Duration::from_secs(120);

/// Milliseconds for each change. `commit` runs on a thread of its own, and is given the change's
/// number. Only the oldest change not yet found is asked for, so a slow contestant is asked no more
/// often than a quick one.
pub async fn measure<Change: Send + Sync + 'static>(
    changes: impl Iterator<Item = u32> + Send + 'static,
    mut commit: impl FnMut(u32) -> anyhow::Result<Change> + Send + 'static,
    is_readable: impl AsyncFn(&Change) -> anyhow::Result<bool>,
) -> anyhow::Result<Vec<f64>> {
    let (committed, mut to_find) = mpsc::unbounded_channel();
    let writer = std::thread::spawn(move || {
        let began = Instant::now();
        for change in changes {
            let due = Duration::from_secs(1) * change / CHANGES_PER_SECOND;
            std::thread::sleep(due.saturating_sub(began.elapsed()));
            committed.send((commit(change)?, Instant::now()))?;
        }
        anyhow::Ok(())
    });
    let mut millis = Vec::new();
    while let Some((change, at)) = to_find.recv().await {
        while !is_readable(&change).await? {
            ensure!(at.elapsed() < PATIENCE, "a change never became readable");
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        millis.push(at.elapsed().as_secs_f64() * 1e3);
    }
    writer.join().ok().context("the writer panicked")??;
    Ok(millis)
}
