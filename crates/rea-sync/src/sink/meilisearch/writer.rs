//! Writes one task at a time, and follows each to its end.
//!
//! Meilisearch has no versions: tasks apply in the order in which they arrive. So a request that
//! arrives late cannot be kept out. It shows as a task that this writer did not make, and the index
//! is then loaded again. So it is if the engine lacks a task that it had, as after a restore.
//!
//! The account of tasks is in the bookmark before each request, and before writes count as durable.
//! So the next process knows which tasks there must be, and the one more that there may be.

use async_trait::async_trait;
use reqwest::{Method, StatusCode};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::sync::Mutex;

use super::place::Place;
use super::tasks::{Shape, Task};
use super::{Description, Index, keys, tasks};
use crate::sink::Write;
use crate::sink::engine::{Bookmark, Fault, Result, Sender, Sent, Writer, envelope};

/// A task has a large fixed cost.
const PREFERRED_BYTES: usize = 4 << 20;

pub(super) struct TaskWriter {
    place: Place,
    copy: Description,
    is_outdated: bool,
    bookmark: Bookmark,
    /// Held until a task has ended. The engine would merge two that wait, and fail both for one's fault.
    turn: Mutex<()>,
    /// Held until a request is answered, so that its task is never taken for a stranger's.
    account: Mutex<Account>,
}

#[derive(Serialize, Deserialize)]
struct Account {
    /// Tasks up to this one are accounted for.
    through: Option<u64>,
    /// The one task that was made since.
    own: Option<u64>,
    /// A request that got no answer. Its task is harmless if it comes before the next write.
    in_doubt: Option<Shape>,
}

impl TaskWriter {
    pub async fn open(
        place: Place,
        copy: Description,
        is_outdated: bool,
        bookmark: Bookmark,
    ) -> Result<Self> {
        // What a killed process sent must count when the index is compared with its tables.
        let newest = {
            let index = place.hold().await;
            let newest = tasks::newest_writes(&index).await?.first().map(|task| task.uid);
            if let Some(task) = newest {
                tasks::follow(&index.client, task).await?;
            }
            newest
        };
        // Without a bookmark a load is owed, so earlier tasks do not matter.
        let fresh = Account { through: newest, own: None, in_doubt: None };
        let account = Mutex::new(bookmark.read(&copy.created_at).await?.unwrap_or(fresh));
        let writer = Self { place, copy, is_outdated, bookmark, turn: Mutex::new(()), account };
        writer.probe().await?;
        Ok(writer)
    }

    /// Fails unless the index is the same one, and holds only what this writer knows of.
    async fn audit(&self, index: &Index, account: &mut Account) -> Result<()> {
        let Index { client, name } = index;
        let (found, newest) = tokio::try_join!(index.describe(), tasks::newest_writes(index))?;
        if found.as_ref() != Some(&self.copy) {
            return Err(client.lost(name));
        }
        let (last, known) = (newest.first().map(|task| task.uid), account.through.max(account.own));
        if let Some(uid) = known.filter(|_| last < known) {
            return Err(client.disturbed(format!(
                "task {uid}, which wrote to `{name}`, is gone: the engine was restored from a backup, \
                 or its tasks were deleted"
            )));
        }
        let is_unknown =
            |task: &&Task| Some(task.uid) > account.through && Some(task.uid) != account.own;
        let mut in_doubt = account.in_doubt;
        for task in newest.iter().filter(is_unknown) {
            if Some(task.uid) < account.own || !in_doubt.take().is_some_and(|it| task.has(it)) {
                return Err(client.disturbed(format!(
                    "task {} wrote to `{name}`, and was either a late request or not rea's",
                    task.uid
                )));
            }
        }
        (account.through, account.in_doubt) = (last, in_doubt);
        account.own = None;
        Ok(())
    }

    async fn run_task(
        &self,
        shape: Shape,
        path: &str,
        content_type: &'static str,
        body: Vec<u8>,
    ) -> Result<Sent> {
        let index = self.place.hold().await;
        let client = &index.client;
        let mut account = self.account.lock().await;
        // Adding documents would create the index, were it gone.
        self.audit(&index, &mut account).await?;
        account.in_doubt = Some(shape);
        self.bookmark.keep(&self.copy.created_at, &*account).await?;
        let answer = client.send(Method::POST, &index.path(path), content_type, body).await?;
        account.in_doubt.take_if(|_| answer.status.is_client_error());
        let fault = match answer.status {
            StatusCode::PAYLOAD_TOO_LARGE => return Ok(Sent::TooLarge),
            StatusCode::BAD_REQUEST if is_a_documents(&answer.fault()) => Some(answer.fault()),
            _ => {
                let uid = tasks::uid(&answer)?;
                (account.own, account.in_doubt) = (Some(uid), None);
                drop(account);
                tasks::follow(client, uid).await?
            }
        };
        match fault {
            None => Ok(Sent::Judged(Vec::new())),
            Some(fault) if is_a_documents(&fault) => {
                Ok(Sent::Spoiled(format!("{}: {}", fault.code, fault.reason)))
            }
            Some(fault) => {
                Err(client.unavailable(format!("a write was not applied: {}", fault.reason)))
            }
        }
    }
}

fn is_a_documents(Fault { code, .. }: &Fault) -> bool {
    ["document", "vector", "fields_limit", "malformed_payload"]
        .iter()
        .any(|word| code.contains(word))
}

#[async_trait]
impl Sender for TaskWriter {
    async fn send(&self, writes: &[Write]) -> Result<Sent> {
        let primary_key = self.copy.primary_key.as_deref().unwrap_or_default();
        let (mut documents, mut deleted) = (Vec::new(), Vec::new());
        for Write { id, json } in writes {
            match json {
                Some(json) => envelope::wrap(&mut documents, keys::notes(primary_key, id), json),
                None => deleted.push(keys::key(id)),
            }
        }
        let _turn = self.turn.lock().await;
        let mut sent = Sent::Judged(Vec::new());
        if !documents.is_empty() {
            // With the key named, an index that is deleted just now comes back as ours, to be set up.
            let path = format!("/documents?primaryKey={primary_key}");
            let shape = Shape::Adds(writes.len() - deleted.len());
            sent = self.run_task(shape, &path, "application/x-ndjson", documents).await?;
        }
        if !deleted.is_empty() && matches!(sent, Sent::Judged(_)) {
            let (shape, body) = (Shape::Deletes(deleted.len()), json!(deleted).to_string().into());
            sent =
                self.run_task(shape, "/documents/delete-batch", "application/json", body).await?;
        }
        Ok(sent)
    }
}

#[async_trait]
impl Writer for TaskWriter {
    fn identity(&self) -> String {
        self.copy.created_at.clone()
    }

    fn is_outdated(&self) -> bool {
        self.is_outdated
    }

    /// What a task has applied is searchable.
    async fn refresh(&self) -> Result<()> {
        self.probe().await.map(drop)
    }

    async fn probe(&self) -> Result<bool> {
        let index = self.place.hold().await;
        let mut account = self.account.lock().await;
        self.audit(&index, &mut account).await?;
        self.bookmark.keep(&self.copy.created_at, &*account).await?;
        Ok(self.place.is_served(&index))
    }

    fn preferred_bytes(&self) -> usize {
        PREFERRED_BYTES
    }
}
