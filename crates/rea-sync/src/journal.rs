//! What the service keeps in the log, under which names, and in which encoding.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use rea_log::{Commit, Log, Record};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::{Error, Result};

/// Covers every stored type (`Task`, `Value`, `Position`, `Roster`, `Followed`, lists of ids), all in
/// postcard's encoding. Raise it, with a migration here, when one of them changes.
const FORMAT: u32 = 1;

/// A relay takes a record only once it has room for all of it.
pub(crate) const IDS_PER_RECORD: usize = 1_024;

/// By source: its `Position`.
pub(crate) const POSITIONS: &str = "positions";
/// By index: its `Roster`.
pub(crate) const ROSTERS: &str = "rosters";
/// By index: its last `Verification`.
pub(crate) const VERIFICATIONS: &str = "verifications";
/// By generation: what it was last built from.
pub(crate) const FOLLOWED: &str = "followed";

/// No index's name has a dot.
pub(crate) fn generation_key(index: &str, number: u32) -> String {
    format!("{index}.{number}")
}

#[derive(Clone)]
pub(crate) struct Journal {
    pub log: Log,
    last_origin: Arc<AtomicU64>,
}

/// One generation's topics. Nothing else writes to them, so none waits for another.
pub(crate) struct Topics {
    /// The link values of changed rows.
    pub links: Queue,
    /// Links that turned out to lead to many documents.
    pub fan_outs: Queue,
    /// Full loads, and the search for documents whose rows are gone.
    pub loads: Queue,
    pub live_ids: String,
    pub bulk_ids: String,
    /// A space: the reason for each parked id.
    pub parked: String,
}

/// Tasks wait in `pending`. Those that have begun are the one entry of `current`.
pub(crate) struct Queue {
    pub pending: String,
    pub current: String,
}

impl Queue {
    pub fn both(&self) -> [&str; 2] {
        [&self.pending, &self.current]
    }
}

impl Topics {
    pub fn of(key: &str) -> Self {
        let queue = |name| Queue {
            pending: format!("{key}.{name}"),
            current: format!("{key}.{name}.current"),
        };
        Self {
            links: queue("links"),
            fan_outs: queue("fan-outs"),
            loads: queue("loads"),
            live_ids: format!("{key}.ids.live"),
            bulk_ids: format!("{key}.ids.bulk"),
            parked: format!("{key}.parked"),
        }
    }

    pub fn tasks(&self) -> Vec<&str> {
        [self.links.both(), self.fan_outs.both(), self.loads.both()].concat()
    }

    pub fn live(&self) -> Vec<&str> {
        [&self.links.both()[..], &[&self.live_ids]].concat()
    }

    /// The work of loads, and the ids of fan-outs.
    pub fn bulk(&self) -> Vec<&str> {
        [&self.loads.both()[..], &[&self.bulk_ids]].concat()
    }

    pub fn all(&self) -> Vec<&str> {
        [self.tasks(), vec![&self.live_ids, &self.bulk_ids]].concat()
    }
}

pub(crate) fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("the stored types have no way to fail")
}

pub(crate) fn append_ids(commit: &mut Commit, topic: &str, origin: u64, ids: &[String]) {
    for ids in ids.chunks(IDS_PER_RECORD) {
        commit.append(topic, Record { origin, items: ids.len() as u64, body: encode(&ids) });
    }
}

/// The time since 1970.
pub(crate) fn now() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

fn clock() -> u64 {
    now().as_micros() as u64
}

/// How long ago work with this origin began.
pub(crate) fn age(origin: u64) -> Duration {
    Duration::from_micros(clock().saturating_sub(origin))
}

impl Journal {
    pub async fn open(path: &Path) -> Result<Self> {
        let log = Log::open(path)?;
        let last_origin = Arc::new(AtomicU64::new(log.newest_origin().await?.unwrap_or(0)));
        let journal = Self { log, last_origin };
        match journal.get::<u32>("format", "sync").await? {
            Some(FORMAT) => {}
            Some(found) => {
                return Err(Error::Blocked(format!(
                    "{} holds state of format {found}, newer than this rea's; upgrade rea",
                    path.display()
                )));
            }
            None => {
                let mut commit = Commit::default();
                commit.put("format", "sync", encode(&FORMAT));
                journal.log.commit(commit).await?;
            }
        }
        Ok(journal)
    }

    /// A value from a log that a service may have open. `None` also if there is no log of this format.
    pub async fn peek<T: DeserializeOwned>(
        path: &Path,
        space: &str,
        key: &str,
    ) -> Result<Option<T>> {
        if !path.exists() {
            return Ok(None);
        }
        let journal = Self { log: Log::open(path)?, last_origin: Arc::default() };
        match journal.get::<u32>("format", "sync").await? {
            Some(FORMAT) => journal.get(space, key).await,
            _ => Ok(None),
        }
    }

    /// The time in microseconds, but above every earlier origin even if the clock is set back.
    pub fn new_origin(&self) -> u64 {
        self.last_origin.fetch_max(clock(), Relaxed);
        self.last_origin.fetch_add(1, Relaxed) + 1
    }

    /// Waits until no work that is in these topics now, or comes of that, is left in them.
    pub async fn drained(&self, topics: &[&str], until: u64) -> Result<()> {
        Ok(self
            .log
            .wait_for(topics, |backlog| backlog.oldest_origin.is_none_or(|oldest| oldest > until))
            .await?)
    }

    /// Removes every key of a space, in commits of bounded size.
    pub async fn clear_space(&self, space: &str) -> Result<()> {
        const KEYS_PER_COMMIT: u32 = 4_096;
        let mut after = None;
        loop {
            let mut page = self.log.list(space, after.as_deref(), KEYS_PER_COMMIT).await?;
            let mut commit = Commit::default();
            page.iter().for_each(|(key, _)| commit.remove(space, key));
            let Some((last, _)) = page.pop() else { return Ok(()) };
            self.log.commit(commit).await?;
            after = Some(last);
        }
    }

    pub async fn get<T: DeserializeOwned>(&self, space: &str, key: &str) -> Result<Option<T>> {
        self.log.get(space, key).await?.map(|bytes| self.decode(&bytes)).transpose()
    }

    pub fn decode<T: DeserializeOwned>(&self, bytes: &[u8]) -> Result<T> {
        Ok(postcard::from_bytes(bytes).map_err(|error| self.log.damaged(error))?)
    }
}
