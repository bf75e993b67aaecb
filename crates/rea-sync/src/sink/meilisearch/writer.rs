//! Writes one task at a time, and follows each to its end.
//!
//! Meilisearch has no versions: tasks apply in the order in which they arrive. So a request that
//! arrives late cannot be kept out. It shows as a task that this writer did not make, and the index
//! is then loaded again.

use async_trait::async_trait;
use reqwest::{Method, StatusCode};
use serde_json::json;
use tokio::sync::Mutex;

use super::{Description, Index, keys, tasks};
use crate::sink::engine::{Fault, Result, Sent, Writer, envelope};
use crate::sink::{SinkError, Write};

/// A task has a large fixed cost.
const PREFERRED_BYTES: usize = 4 << 20;

pub(super) struct TaskWriter {
    index: Index,
    copy: Description,
    identity: String,
    /// Held until a task has ended. The engine would merge two that wait, and fail both for one's fault.
    turn: Mutex<()>,
    /// Held until a request is answered, so that its task is never taken for a stranger's.
    account: Mutex<Account>,
}

struct Account {
    /// Tasks up to this one are accounted for.
    through: Option<u64>,
    /// The one task that was made since.
    own: Option<u64>,
    /// Whether a request got no answer. Its task is harmless if it comes before the next write.
    is_in_doubt: bool,
}

impl TaskWriter {
    pub fn new(
        index: Index,
        copy: Description,
        identity: String,
        newest_task: Option<u64>,
    ) -> Self {
        let account = Account { through: newest_task, own: None, is_in_doubt: false };
        Self { index, copy, identity, turn: Mutex::new(()), account: Mutex::new(account) }
    }

    /// Fails unless the index is the same one, and holds only what this writer knows of.
    async fn audit(&self, account: &mut Account) -> Result<()> {
        let Index { client, name } = &self.index;
        let (found, newest) =
            tokio::try_join!(self.index.describe(), tasks::newest_writes(&self.index))?;
        if found.as_ref() != Some(&self.copy) {
            return Err(client.lost(name));
        }
        let is_unknown = |uid: &&u64| Some(**uid) > account.through && Some(**uid) != account.own;
        for &uid in newest.iter().filter(is_unknown) {
            if Some(uid) < account.own || !std::mem::take(&mut account.is_in_doubt) {
                return Err(SinkError::Disturbed(client.about(format!(
                    "task {uid} wrote to `{name}`, and was either a late request or not rea's"
                ))));
            }
        }
        account.through = account.through.max(newest.first().copied());
        account.own = None;
        Ok(())
    }

    async fn run_task(
        &self,
        path: &str,
        content_type: &'static str,
        body: Vec<u8>,
    ) -> Result<Sent> {
        let client = &self.index.client;
        let mut account = self.account.lock().await;
        // Adding documents would create the index, were it gone.
        self.audit(&mut account).await?;
        account.is_in_doubt = true;
        let answer = client.send(Method::POST, &self.index.path(path), content_type, body).await?;
        account.is_in_doubt = !answer.status.is_client_error();
        let fault = match answer.status {
            StatusCode::PAYLOAD_TOO_LARGE => return Ok(Sent::TooLarge),
            StatusCode::BAD_REQUEST if is_a_documents(&answer.fault()) => Some(answer.fault()),
            _ => {
                let uid = tasks::uid(&answer)?;
                (account.own, account.is_in_doubt) = (Some(uid), false);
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
impl Writer for TaskWriter {
    fn identity(&self) -> String {
        self.identity.clone()
    }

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
            sent = self.run_task(&path, "application/x-ndjson", documents).await?;
        }
        if !deleted.is_empty() && matches!(sent, Sent::Judged(_)) {
            let body = json!(deleted).to_string().into();
            sent = self.run_task("/documents/delete-batch", "application/json", body).await?;
        }
        Ok(sent)
    }

    /// What a task has applied is searchable.
    async fn refresh(&self) -> Result<()> {
        self.probe().await
    }

    async fn probe(&self) -> Result<()> {
        self.audit(&mut *self.account.lock().await).await
    }

    fn preferred_bytes(&self) -> usize {
        PREFERRED_BYTES
    }
}
