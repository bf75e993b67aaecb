//! How far a copy of an index has got, in its engine's own terms. It is kept in the log, so that an
//! engine that has gone back, or on, without rea is noticed across restarts too.

use std::fmt;

use rea_log::Commit;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Result;
use crate::journal::{Journal, encode};
use crate::sink::SinkError;

/// By generation: the name of a copy, and its engine's encoded place.
const BOOKMARKS: &str = "bookmarks";

/// The default keeps nothing.
#[derive(Clone, Default)]
pub(crate) struct Bookmark {
    journal: Option<Journal>,
    generation: String,
}

impl fmt::Debug for Bookmark {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Bookmark").field(&self.generation).finish()
    }
}

fn unavailable(error: impl ToString) -> SinkError {
    SinkError::Unavailable(error.to_string())
}

impl Bookmark {
    pub fn new(journal: &Journal, generation: &str) -> Self {
        Self { journal: Some(journal.clone()), generation: generation.into() }
    }

    /// The next session then takes the copy as it finds it, so `commit` must also call for a load.
    pub fn forget(generation: &str, commit: &mut Commit) {
        commit.remove(BOOKMARKS, generation);
    }

    /// Fails if the log has become another process's.
    pub async fn require_lead(&self) -> Result<()> {
        let Some(journal) = &self.journal else { return Ok(()) };
        journal.log.require_lead().await.map_err(unavailable)
    }

    /// `None` unless it was kept for this copy.
    pub async fn read<T: DeserializeOwned>(&self, copy: &str) -> Result<Option<T>> {
        let Some(journal) = &self.journal else { return Ok(None) };
        let kept = journal.get::<(String, Vec<u8>)>(BOOKMARKS, &self.generation).await;
        let kept = kept.map_err(unavailable)?.filter(|(kept_for, _)| kept_for == copy);
        kept.map(|(_, place)| journal.decode(&place).map_err(unavailable)).transpose()
    }

    /// Returns once it is durable. It commits nothing if that is so already.
    pub async fn keep(&self, copy: &str, place: &(impl Serialize + Sync)) -> Result<()> {
        let Some(Journal { log, .. }) = &self.journal else { return Ok(()) };
        let entry = encode(&(copy, encode(place)));
        if log.get(BOOKMARKS, &self.generation).await.map_err(unavailable)?.as_ref() == Some(&entry)
        {
            return Ok(());
        }
        let mut commit = Commit::default();
        commit.put(BOOKMARKS, &self.generation, entry);
        log.commit(commit).await.map_err(unavailable)
    }
}
