//! Meilisearch answers a change with a task, and only the task's end says whether it was applied.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Index;
use crate::sink::engine::{Answer, Client, Fault, Result};

const SHORTEST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
/// Looking adds about this share to a task's time.
const PAUSES_PER_WAIT: u32 = 16;

#[derive(Deserialize)]
pub(super) struct Task {
    #[serde(alias = "taskUid")]
    pub uid: u64,
    status: String,
    #[serde(default)]
    error: Value,
    #[serde(default)]
    details: Value,
}

/// What a request asks for, as far as its task shows that.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Shape {
    Adds(usize),
    Deletes(usize),
}

impl Task {
    pub fn has(&self, shape: Shape) -> bool {
        match shape {
            Shape::Adds(count) => self.details["receivedDocuments"] == count,
            Shape::Deletes(count) => self.details["providedIds"] == count,
        }
    }
}

/// The task that a request became.
pub(super) fn uid(answer: &Answer<'_>) -> Result<u64> {
    Ok(answer.read::<Task>()?.uid)
}

/// Waits for a task's end, however long that takes. Returns why it was not applied, if it was not.
pub(super) async fn follow(client: &Client, uid: u64) -> Result<Option<Fault>> {
    let began = Instant::now();
    loop {
        let task: Task = client.get(&format!("tasks/{uid}")).await?.read()?;
        match task.status.as_str() {
            "succeeded" => return Ok(None),
            "enqueued" | "processing" => {}
            "failed" => return Ok(Some(client.fault(&task.error))),
            other => {
                return Ok(Some(Fault {
                    code: other.into(),
                    reason: format!("its task was {other}"),
                }));
            }
        }
        let pause = began.elapsed() / PAUSES_PER_WAIT;
        tokio::time::sleep(pause.clamp(SHORTEST_PAUSE, LONGEST_PAUSE)).await;
    }
}

/// The last few tasks that write the index's documents, newest first.
pub(super) async fn newest_writes(Index { client, name }: &Index) -> Result<Vec<Task>> {
    #[derive(Deserialize)]
    struct Tasks {
        results: Vec<Task>,
    }
    let path =
        format!("tasks?indexUids={name}&types=documentAdditionOrUpdate,documentDeletion&limit=3");
    let Tasks { results } = client.get(&path).await?.read()?;
    Ok(results)
}
