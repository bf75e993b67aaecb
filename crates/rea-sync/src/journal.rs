//! What the service keeps in the log, under which names, and in which encoding.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use rea_log::{Commit, Log, Record};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

use crate::config::Config;
use crate::data_dir::DataDir;
use crate::error::{Error, Result};
use crate::fleet;

/// Covers every stored type (`Task`, `Value`, `Position`, `Roster`, `Followed`, `Owner`, `Work`),
/// all in postcard's encoding. Raise it, with a migration here, when one of them changes.
const FORMAT: u32 = 1;

/// A relay takes a record only once it has room for all of it.
pub(crate) const IDS_PER_RECORD: usize = 1_024;
const BYTES_PER_RECORD: usize = 256 << 10;

/// By source: its `Position`.
pub(crate) const POSITIONS: &str = "positions";
/// By index: its `Roster`.
pub(crate) const ROSTERS: &str = "rosters";
/// By index: its `Owner`.
pub(crate) const OWNERS: &str = "owners";
/// By index: its last `Verification`.
pub(crate) const VERIFICATIONS: &str = "verifications";
/// By generation: what it was last built from.
pub(crate) const FOLLOWED: &str = "followed";
/// By generation: why it may be wrong, though it has no source to be mended from.
pub(crate) const ALERTS: &str = "alerts";

/// No index's name has a dot.
pub(crate) fn generation_key(index: &str, number: u32) -> String {
    format!("{index}.{number}")
}

/// A topic: a source's row changes that are yet to be published.
pub(crate) fn unpublished(source: &str) -> String {
    format!("{source}/published")
}

/// A space: why each message that a source has passed over could not be read.
pub(crate) fn unread_messages(source: &str) -> String {
    format!("{source}/unread")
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
    /// A space: the parked documents themselves, if they were pushed.
    pub held: String,
    /// A space: the ids that a copy or a client's load must spare.
    pub marked: String,
}

/// An entry of a topic of ids.
#[derive(Serialize, Deserialize)]
pub(crate) enum Work<'a> {
    Ids(#[serde(borrow)] Vec<&'a str>),
    /// Each id with its JSON, unless it is deleted.
    Documents(#[serde(borrow)] Vec<(&'a str, Option<&'a str>)>),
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
            held: format!("{key}.held"),
            marked: format!("{key}.marked"),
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

    pub fn spaces(&self) -> [&str; 3] {
        [&self.parked, &self.held, &self.marked]
    }

    pub fn all(&self) -> Vec<&str> {
        [self.tasks(), vec![&self.live_ids, &self.bulk_ids]].concat()
    }
}

pub(crate) fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_vec(value).expect("the stored types have no way to fail")
}

pub(crate) fn append_ids(commit: &mut Commit, topic: &str, origin: u64, ids: &[String]) {
    for ids in ids.chunks(IDS_PER_RECORD) {
        let body = encode(&Work::Ids(ids.iter().map(String::as_str).collect()));
        commit.append(topic, Record { origin, items: ids.len() as u64, body });
    }
}

pub(crate) fn append_documents(
    commit: &mut Commit,
    topic: &str,
    origin: u64,
    mut documents: &[(&str, Option<&str>)],
) {
    while !documents.is_empty() {
        let mut bytes = 0;
        let fitting = documents.iter().take(IDS_PER_RECORD).take_while(|(id, json)| {
            let has_room = bytes < BYTES_PER_RECORD;
            bytes += id.len() + json.map_or(0, str::len);
            has_room
        });
        let these = documents.split_off(..fitting.count()).expect("they were counted");
        commit.append(
            topic,
            Record {
                origin,
                items: these.len() as u64,
                body: encode(&Work::Documents(these.into())),
            },
        );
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
    /// While another process has a log in Kafka, this waits if it has a `standby` to notify, and otherwise fails.
    pub async fn open(
        config: &Config,
        data_dir: &DataDir,
        standby: Option<&Notify>,
    ) -> Result<Self> {
        let path = &data_dir.log();
        let log = match &config.kafka {
            Some(kafka) => fleet::lead(config, kafka, path, standby).await?,
            None => Log::open_alone(path).await?,
        };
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

    pub async fn get<T: DeserializeOwned>(&self, space: &str, key: &str) -> Result<Option<T>> {
        self.log.get(space, key).await?.map(|bytes| self.decode(&bytes)).transpose()
    }

    pub fn decode<'a, T: Deserialize<'a>>(&self, bytes: &'a [u8]) -> Result<T> {
        Ok(postcard::from_bytes(bytes).map_err(|error| self.log.damaged(error))?)
    }
}
