//! The log's public face.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, mpsc};

use tokio::sync::{oneshot, watch};

use crate::shared::Lead;
use crate::store::{PAGE, Store};
use crate::writer::{self, Request, Totals, Watchers};
use crate::{Commit, Entry, LogError, lock};

/// An open log. Clones share it. Only one process may commit to a file; the caller sees to that.
#[derive(Clone)]
pub struct Log {
    file: Arc<OpenFile>,
    /// Of a log that is kept in Kafka, of which the file is a copy.
    pub(crate) lead: Option<Arc<Lead>>,
}

struct OpenFile {
    path: PathBuf,
    requests: mpsc::Sender<Request>,
    reader: Mutex<Store>,
    watchers: Arc<Watchers>,
    totals: Arc<Totals>,
}

/// How much there is, or may be, of entries or of keys.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Amount {
    /// The entries' items, or the number of keys.
    pub items: u64,
    /// Their size.
    pub bytes: u64,
}

impl Amount {
    /// This many items, of any size.
    pub const fn items(items: u64) -> Self {
        Self { items, bytes: u64::MAX }
    }
}

/// What is not yet acknowledged in some topics.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Backlog {
    /// The sum of the entries' items.
    pub items: u64,
    /// About what they take on disk.
    pub bytes: u64,
    /// The lowest of their origins, or `None` if there are no entries.
    pub oldest_origin: Option<u64>,
}

impl Log {
    /// Opens the file, or creates it.
    pub fn open(path: &Path) -> Result<Self, LogError> {
        Self::open_with_pages(path, PAGE)
    }

    pub(crate) fn open_with_pages(path: &Path, page_bytes: u64) -> Result<Self, LogError> {
        let (store, reader) = (Store::open_with_pages(path, page_bytes)?, Store::open(path)?);
        let (requests, queue) = mpsc::channel();
        let watchers = Arc::<Watchers>::default();
        let totals = store.totals().map_err(|error| LogError::from_sqlite(path, &error))?;
        let totals = Arc::new(Mutex::new(totals));
        let (own_path, own_watchers, own_totals) =
            (path.to_owned(), watchers.clone(), totals.clone());
        std::thread::Builder::new()
            .name("rea-log".into())
            .spawn(move || writer::write(store, &own_path, &queue, &own_watchers, &own_totals))
            .map_err(|error| LogError::unavailable(path, error))?;
        let file = Arc::new(OpenFile {
            path: path.into(),
            requests,
            reader: Mutex::new(reader),
            watchers,
            totals,
        });
        Ok(Self { file, lead: None })
    }

    /// Returns once the changes are on disk, and all that were submitted before them.
    ///
    /// Cancelling it after its first poll does not take the commit back.
    pub async fn commit(&self, commit: Commit) -> Result<(), LogError> {
        let (reply, answer) = oneshot::channel();
        // If the writer is gone, the reply is dropped, which the wait below reports.
        match &self.lead {
            Some(lead) => lead.submit((commit, reply)),
            None => drop(self.file.requests.send((commit, reply))),
        }
        answer.await.unwrap_or_else(|_| {
            let ended = self.lead.as_ref().and_then(|lead| lead.end());
            Err(ended.unwrap_or_else(|| LogError::unavailable(&self.file.path, "its writer ended")))
        })
    }

    /// A topic's entries after the one numbered `after`, in order, until either measure is `enough`.
    pub async fn read(
        &self,
        topic: &str,
        after: u64,
        enough: Amount,
    ) -> Result<Vec<Entry>, LogError> {
        let topic = topic.to_owned();
        self.query(move |store| store.read(&topic, after, enough)).await
    }

    /// As `read`, but it waits until there is an entry.
    pub(crate) async fn next(
        &self,
        topic: &str,
        after: u64,
        enough: Amount,
    ) -> Result<Vec<Entry>, LogError> {
        let mut changes = self.watch(&[topic]);
        loop {
            let entries = self.read(topic, after, enough).await?;
            if !entries.is_empty() {
                return Ok(entries);
            }
            Self::changed(&mut changes).await;
        }
    }

    /// What these topics hold, at one moment.
    pub async fn backlog(&self, topics: &[&str]) -> Result<Backlog, LogError> {
        let topics: Vec<_> = topics.iter().map(ToString::to_string).collect();
        self.query(move |store| store.backlog(&topics)).await
    }

    /// Waits until the backlog of these topics is one that `is_reached` accepts.
    pub async fn wait_for(
        &self,
        topics: &[&str],
        is_reached: impl Fn(Backlog) -> bool,
    ) -> Result<(), LogError> {
        let mut changes = self.watch(topics);
        while !is_reached(self.backlog(topics).await?) {
            Self::changed(&mut changes).await;
        }
        Ok(())
    }

    /// The highest origin in any topic.
    pub async fn newest_origin(&self) -> Result<Option<u64>, LogError> {
        self.query(Store::newest_origin).await
    }

    /// The value of a key.
    pub async fn get(&self, space: &str, key: &str) -> Result<Option<Vec<u8>>, LogError> {
        let (space, key) = (space.to_owned(), key.to_owned());
        self.query(move |store| store.get(&space, &key)).await
    }

    /// The value of each key.
    pub async fn get_many(
        &self,
        space: &str,
        keys: &[String],
    ) -> Result<Vec<Option<Vec<u8>>>, LogError> {
        if self.total(&[space]).items == 0 {
            return Ok(vec![None; keys.len()]);
        }
        let (space, keys) = (space.to_owned(), keys.to_vec());
        self.query(move |store| keys.iter().map(|key| store.get(&space, key)).collect()).await
    }

    /// Up to `limit` keys that follow `after`, in byte order, with their values.
    pub async fn list(
        &self,
        space: &str,
        after: Option<&str>,
        limit: u32,
    ) -> Result<Vec<(String, Vec<u8>)>, LogError> {
        let (space, after) = (space.to_owned(), after.map(str::to_owned));
        self.query(move |store| store.list(&space, after.as_deref(), limit, true)).await
    }

    /// As [`list`](Self::list), without the values.
    pub async fn keys(
        &self,
        space: &str,
        after: Option<&str>,
        limit: u32,
    ) -> Result<Vec<String>, LogError> {
        let (space, after) = (space.to_owned(), after.map(str::to_owned));
        let listed =
            self.query(move |store| store.list(&space, after.as_deref(), limit, false)).await?;
        Ok(listed.into_iter().map(|(key, _)| key).collect())
    }

    /// What these topics and spaces take together, as of the last commit. It does not touch the disk.
    pub fn total(&self, names: &[&str]) -> Amount {
        let totals = lock(&self.file.totals);
        let add = |sum: Amount, more: &Amount| Amount {
            items: sum.items + more.items,
            bytes: sum.bytes + more.bytes,
        };
        names.iter().filter_map(|name| totals.get(*name)).fold(Amount::default(), add)
    }

    /// What all topics and spaces take.
    pub(crate) fn bytes(&self) -> u64 {
        lock(&self.file.totals).values().map(|total| total.bytes).sum()
    }

    /// The error for a body or a value that the caller cannot decode.
    pub fn damaged(&self, cause: impl ToString) -> LogError {
        LogError::Damaged { path: self.file.path.clone(), cause: cause.to_string() }
    }

    pub(crate) fn newer_format(&self, found: u32) -> LogError {
        LogError::NewerFormat { path: self.file.path.clone(), found }
    }

    pub(crate) fn watch(&self, topics: &[&str]) -> watch::Receiver<()> {
        self.file.watchers.watch(topics.iter().copied())
    }

    pub(crate) async fn changed(changes: &mut watch::Receiver<()>) {
        if changes.changed().await.is_err() {
            // It watches no topic.
            std::future::pending().await
        }
    }

    async fn query<R: Send + 'static>(
        &self,
        query: impl FnOnce(&Store) -> rusqlite::Result<R> + Send + 'static,
    ) -> Result<R, LogError> {
        let file = self.file.clone();
        let answer = tokio::task::spawn_blocking(move || query(&lock(&file.reader)));
        let answer = answer.await.map_err(|error| LogError::unavailable(&self.file.path, error))?;
        answer.map_err(|error| LogError::from_sqlite(&self.file.path, &error))
    }
}
