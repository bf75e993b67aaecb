//! The documents that could not be built or written: listing them, trying them again, forgetting them.

use rea_log::Commit;
use serde::{Deserialize, Serialize};

use crate::config::Config;
use crate::data_dir::DataDir;
use crate::error::{Error, Result};
use crate::journal::{Journal, Topics, append_ids};
use crate::resolve::{Task, append_tasks};

const IDS_PER_COMMIT: u32 = 4_096;

/// A document that is set aside until one of its rows changes, it is replayed, or the service restarts.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Parked {
    /// The document's id.
    pub id: String,
    /// Why it could not be built or written.
    pub reason: String,
}

/// One index's parked documents. Where a call takes ids, `None` stands for all.
pub struct ParkedDocuments {
    journal: Journal,
    index: String,
    topics: Topics,
}

impl ParkedDocuments {
    /// For when no service runs; otherwise see [`Service::parked`](super::Service::parked).
    pub async fn open(config: &Config, data_dir: &DataDir, index: &str) -> Result<Self> {
        config.require_index(index)?;
        Ok(Self::new(&Journal::open(&data_dir.log()).await?, index))
    }

    pub(super) fn new(journal: &Journal, index: &str) -> Self {
        Self { journal: journal.clone(), index: index.into(), topics: Topics::of(index) }
    }

    /// Up to `limit` of them whose ids follow `after`, in byte order.
    pub async fn list(&self, after: Option<&str>, limit: u32) -> Result<Vec<Parked>> {
        let found = self.journal.log.list(&self.topics.parked, after, limit).await?;
        let parked = |(id, reason): (_, Vec<u8>)| Parked {
            id,
            reason: String::from_utf8_lossy(&reason).into(),
        };
        Ok(found.into_iter().map(parked).collect())
    }

    /// Has them read and written again, which a wait then covers. Returns how many they are.
    pub async fn replay(&self, ids: Option<&[String]>) -> Result<u64> {
        let count = self.count(ids).await?;
        let (mut commit, origin) = (Commit::default(), self.journal.new_origin());
        match ids {
            Some(ids) => append_ids(&mut commit, &self.topics.live_ids, origin, ids),
            None => append_tasks(&mut commit, &self.topics.loads.pending, origin, &[Task::UNPARK]),
        }
        self.journal.log.commit(commit).await?;
        Ok(count)
    }

    /// Forgets them; the index keeps what it holds under their ids. Returns how many they were.
    pub async fn forget(&self, ids: Option<&[String]>) -> Result<u64> {
        let count = self.count(ids).await?;
        if let Some(ids) = ids {
            return self.remove(ids).await.map(|()| count);
        }
        let mut after = None;
        loop {
            let page = self.list(after.as_deref(), IDS_PER_COMMIT).await?;
            let mut ids: Vec<_> = page.into_iter().map(|parked| parked.id).collect();
            self.remove(&ids).await?;
            let Some(last) = ids.pop() else { return Ok(count) };
            after = Some(last);
        }
    }

    async fn remove(&self, ids: &[String]) -> Result<()> {
        let mut commit = Commit::default();
        ids.iter().for_each(|id| commit.remove(&self.topics.parked, id));
        Ok(self.journal.log.commit(commit).await?)
    }

    /// Fails if one of `ids` is not parked.
    async fn count(&self, ids: Option<&[String]>) -> Result<u64> {
        let (log, space) = (&self.journal.log, &self.topics.parked);
        let Some(ids) = ids else { return Ok(log.count(space).await?) };
        let ids = std::collections::BTreeSet::from_iter(ids);
        for id in &ids {
            if log.get(space, id).await?.is_none() {
                return Err(Error::Invalid(format!(
                    "index `{0}` has no parked document {id:?}; see `rea dead list {0}`",
                    self.index
                )));
            }
        }
        Ok(ids.len() as u64)
    }
}
