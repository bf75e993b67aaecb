//! The documents that could not be built or written: listing them, trying them again, forgetting them.

use std::collections::{BTreeMap, BTreeSet};

use rea_log::Commit;
use serde::{Deserialize, Serialize};

use crate::config::Config;
use crate::data_dir::DataDir;
use crate::error::{Error, Result};
use crate::index::Roster;
use crate::journal::{Journal, ROSTERS, Topics, append_ids, generation_key};
use crate::resolve::append_unpark;

/// Behind a longer backlog all are replayed, which takes no room.
const MAX_REPLAYED_BYTES: u64 = 100_000;

/// A document that is set aside until one of its rows changes, it is replayed, or the service restarts.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Parked {
    /// The document's id.
    pub id: String,
    /// Why it could not be built or written.
    pub reason: String,
}

/// One index's parked documents: those of the generation that readers use, and of one that they
/// are to go to. Where a call takes ids, `None` stands for all.
pub struct ParkedDocuments {
    journal: Journal,
    index: String,
    /// Every generation, the serving one first. Replays and drops go to all.
    generations: Vec<(u32, Topics)>,
    /// How many of those are listed.
    shown: usize,
}

impl ParkedDocuments {
    /// For when no service runs; otherwise see [`Service::parked`](super::Service::parked).
    pub async fn open(config: &Config, data_dir: &DataDir, index: &str) -> Result<Self> {
        config.require_index(index)?;
        let journal = Journal::open(&data_dir.log()).await?;
        Ok(Self::new(&journal, index, journal.get(ROSTERS, index).await?.as_ref()))
    }

    pub(super) fn new(journal: &Journal, index: &str, roster: Option<&Roster>) -> Self {
        let numbers = roster.into_iter().flat_map(Roster::members).map(|member| member.number);
        Self {
            journal: journal.clone(),
            index: index.into(),
            generations: numbers.map(|n| (n, Topics::of(&generation_key(index, n)))).collect(),
            shown: 1 + usize::from(roster.and_then(Roster::rebuild).is_some()),
        }
    }

    pub(super) fn of_serving(self) -> Self {
        Self { shown: 1, ..self }
    }

    fn shown(&self) -> impl Iterator<Item = &(u32, Topics)> {
        self.generations.iter().take(self.shown)
    }

    /// Up to `limit` of them whose ids follow `after`, in byte order.
    pub async fn list(&self, after: Option<&str>, limit: u32) -> Result<Vec<Parked>> {
        let mut found = BTreeMap::new();
        for (nth, (number, topics)) in self.shown().enumerate() {
            let whose = if nth == 0 { String::new() } else { format!("in generation {number}: ") };
            for (id, reason) in self.journal.log.list(&topics.parked, after, limit).await? {
                found
                    .entry(id)
                    .or_insert_with(|| format!("{whose}{}", String::from_utf8_lossy(&reason)));
            }
        }
        Ok(found
            .into_iter()
            .take(limit as usize)
            .map(|(id, reason)| Parked { id, reason })
            .collect())
    }

    /// Has them read and written again, which a wait then covers. Returns how many they are.
    pub async fn replay(&self, ids: Option<&[String]>) -> Result<u64> {
        let count = self.count(ids).await?;
        let (mut commit, origin) = (Commit::default(), self.journal.new_origin());
        for (_, topics) in &self.generations {
            let has_room = self.journal.log.total(&[&topics.live_ids]).bytes < MAX_REPLAYED_BYTES;
            match ids.filter(|_| has_room).map(BTreeSet::from_iter) {
                Some(ids) => append_ids(
                    &mut commit,
                    &topics.live_ids,
                    origin,
                    &Vec::from_iter(ids.into_iter().cloned()),
                ),
                None => append_unpark(&self.journal, topics, &mut commit).await?,
            }
        }
        self.journal.log.commit(commit).await?;
        Ok(count)
    }

    /// Forgets them; the index keeps what it holds under their ids. Returns how many they were.
    pub async fn forget(&self, ids: Option<&[String]>) -> Result<u64> {
        let (count, mut commit) = (self.count(ids).await?, Commit::default());
        for space in self.generations.iter().flat_map(|(_, topics)| [&topics.parked, &topics.held])
        {
            match ids {
                Some(ids) => ids.iter().for_each(|id| commit.remove(space, id)),
                None => commit.clear(space),
            }
        }
        self.journal.log.commit(commit).await?;
        Ok(count)
    }

    /// Fails if one of `ids` is not parked.
    async fn count(&self, ids: Option<&[String]>) -> Result<u64> {
        const PAGE: u32 = 4_096;
        let Some(ids) = ids.map(BTreeSet::from_iter) else {
            let (mut count, mut after) = (0, None);
            loop {
                let mut page = self.list(after.as_deref(), PAGE).await?;
                count += page.len() as u64;
                let Some(Parked { id, .. }) = page.pop() else { return Ok(count) };
                after = Some(id);
            }
        };
        for id in &ids {
            let mut is_parked = false;
            for (_, topics) in self.shown() {
                is_parked |= self.journal.log.get(&topics.parked, id).await?.is_some();
            }
            if !is_parked {
                return Err(Error::Invalid(format!(
                    "index `{0}` has no parked document {id:?}; see `rea dead list {0}`",
                    self.index
                )));
            }
        }
        Ok(ids.len() as u64)
    }
}
