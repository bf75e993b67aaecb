//! How an index is doing.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Parked, ParkedDocuments};
use crate::error::{Error, Result};
use crate::index::{Index, Stage};
use crate::journal::{Journal, age};

const PARKED_SHOWN: u32 = 20;
const COUNT_PATIENCE: Duration = Duration::from_secs(2);

/// One index at one moment.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct IndexStatus {
    /// The index.
    pub name: String,
    /// What it is doing.
    pub state: IndexState,
    /// How many documents can be found in it; while its sink does not answer, the last known number.
    pub documents: u64,
    /// How many documents and links are known to need work. A large fan-out shows only in part.
    pub backlog: u64,
    /// How long the oldest unfinished work has waited, in seconds.
    pub lag_seconds: f64,
    /// How much log its source keeps for rea, if that is PostgreSQL.
    pub retained_bytes: Option<u64>,
    /// How many documents could not be built or written.
    pub parked: u64,
    /// The first few of those.
    pub parked_documents: Vec<Parked>,
    /// What is wrong now or, if nothing is, what last went wrong since the start.
    pub last_error: Option<String>,
}

/// What an index is doing.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum IndexState {
    /// It has every change that has been read.
    Ready,
    /// It is applying changes.
    Syncing,
    /// It is going through all of its rows, and applying changes meanwhile.
    Loading,
    /// Something fails that may pass, and is being retried.
    Retrying,
    /// It waits for a person.
    Blocked,
    /// Its definition does not fit the database.
    Misconfigured,
}

impl IndexState {
    /// Whether nothing is wrong with it now.
    pub fn is_working(self) -> bool {
        matches!(self, Self::Ready | Self::Syncing | Self::Loading)
    }
}

impl IndexStatus {
    pub(super) async fn of(
        index: &Index,
        journal: &Journal,
        retained_bytes: Option<u64>,
    ) -> Result<Self> {
        let (log, topics) = (&journal.log, &index.topics);
        let is_open = index.is_open();
        let is_loading =
            !is_open || log.backlog(&topics.loads.both()).await?.oldest_origin.is_some();
        let backlog = log.backlog(&topics.all()).await?;
        let parked_documents =
            ParkedDocuments::new(journal, index.name()).list(None, PARKED_SHOWN).await?;
        let count_error = recount(index).await.err().filter(|_| is_open);
        let (problem, last_error) = {
            let health = index.health.borrow();
            (health.problem().or(count_error.as_ref()).cloned(), health.last_error.clone())
        };
        Ok(Self {
            name: index.name().into(),
            state: match problem {
                Some(Error::Invalid(_)) => IndexState::Misconfigured,
                Some(Error::Blocked(_)) => IndexState::Blocked,
                Some(Error::Transient(_)) => IndexState::Retrying,
                None if is_loading => IndexState::Loading,
                None if backlog.oldest_origin.is_some() => IndexState::Syncing,
                None => IndexState::Ready,
            },
            documents: index.last_count.load(Relaxed),
            backlog: backlog.items,
            lag_seconds: backlog
                .oldest_origin
                .map_or(0.0, |origin| age(origin).as_millis() as f64 / 1e3),
            retained_bytes,
            parked: log.count(&topics.parked).await?,
            parked_documents,
            last_error: problem.map(|problem| problem.to_string()).or(last_error),
        })
    }
}

/// A sink that is silent is left to the index's own task to report.
async fn recount(index: &Index) -> Result<()> {
    if !index.health.borrow().is_failing(Stage::Sink)
        && let Ok(count) = tokio::time::timeout(COUNT_PATIENCE, index.reader.count()).await
    {
        index.last_count.store(count?, Relaxed);
    }
    Ok(())
}
