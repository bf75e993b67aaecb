//! The documents that could not be built or written: listing them, trying them again, forgetting them.

use std::collections::{BTreeMap, BTreeSet};

use rea_log::Commit;
use serde::{Deserialize, Serialize};

use crate::config::IndexConfig;
use crate::error::{Error, Result};
use crate::index::Roster;
use crate::journal::{Journal, Topics, append_ids, generation_key, unread_messages};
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
    /// The space of the messages that its source could not read. They are listed as documents are.
    unread: String,
    /// Every generation, the serving one first. Replays and drops go to all.
    generations: Vec<(u32, Topics)>,
    /// How many of those are listed.
    shown: usize,
}

impl ParkedDocuments {
    pub(super) fn new(journal: &Journal, config: &IndexConfig, roster: Option<&Roster>) -> Self {
        let index = &config.name;
        let numbers = roster.into_iter().flat_map(Roster::members).map(|member| member.number);
        Self {
            journal: journal.clone(),
            index: index.into(),
            unread: unread_messages(config.source()),
            generations: numbers.map(|n| (n, Topics::of(&generation_key(index, n)))).collect(),
            shown: 1 + usize::from(roster.and_then(Roster::rebuild).is_some()),
        }
    }

    pub(super) fn of_serving(self) -> Self {
        Self { shown: 1, ..self }
    }

    pub(super) fn unread_messages(&self) -> u64 {
        self.journal.log.total(&[&self.unread]).items
    }

    /// The spaces that are listed, each with what is said before its reasons.
    fn shown(&self) -> Vec<(&str, String)> {
        let generations =
            self.generations.iter().take(self.shown).enumerate().map(|(nth, (number, topics))| {
                (
                    &*topics.parked,
                    if nth == 0 { String::new() } else { format!("in generation {number}: ") },
                )
            });
        generations.chain([(&*self.unread, String::new())]).collect()
    }

    /// Up to `limit` of them whose ids follow `after`, in byte order.
    pub async fn list(&self, after: Option<&str>, limit: u32) -> Result<Vec<Parked>> {
        let mut found = BTreeMap::new();
        for (space, whose) in self.shown() {
            for (id, reason) in self.journal.log.list(space, after, limit).await? {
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
        if self
            .journal
            .log
            .get_many(&self.unread, ids.unwrap_or_default())
            .await?
            .iter()
            .any(Option::is_some)
        {
            return Err(Error::Invalid(
                "a message cannot be replayed, as later ones have been applied; drop it".into(),
            ));
        }
        let count = self.count(ids).await?.saturating_sub(if ids.is_none() {
            self.unread_messages()
        } else {
            0
        });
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
        let spaces = self.generations.iter().flat_map(|(_, topics)| [&topics.parked, &topics.held]);
        for space in spaces.chain([&self.unread]) {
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
            for (space, _) in self.shown() {
                is_parked |= self.journal.log.get(space, id).await?.is_some();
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
