//! Durable topics in a SQLite file. A row holds all the pieces that were published together.

use std::collections::{BTreeMap, HashMap};
use std::fs::{File, TryLockError};
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use async_trait::async_trait;
use rea_bus::SubscribeError;
use tokio::sync::{OwnedMutexGuard, mpsc, oneshot};

use super::DurableError;
use super::backend::{Backend, Following, Handouts};
use super::frame::is_full;
use super::subscription::persist;
use crate::relay::Cursor;
use crate::{Amount, Commit, Entry, Log, LogError, Record, encode, lock};

/// Of rows, frames and places. Raise it, with a migration here, when one of them changes.
const FORMAT: u32 = 1;
/// A row is read whole, and reclaimed whole.
const ROW_BYTES: usize = 256 << 10;
/// SQLite makes several system calls for each page, and rows are large.
const PAGE_BYTES: u64 = 16 << 10;
const LOOK_AGAIN: Duration = Duration::from_millis(100);
const LETS_GO_WITHIN: Duration = Duration::from_secs(1);

pub(super) struct LogFile {
    log: Log,
    topic_bytes: u64,
    topics: tokio::sync::Mutex<HashMap<String, Weak<FileTopic>>>,
    _locked: File,
}

/// A row's number, and how many of its pieces are handled. All rows before it are.
type Place = (u64, usize);

struct Append {
    pieces: Vec<Record>,
    stored: oneshot::Sender<Result<(), LogError>>,
}

struct FileTopic {
    file: Arc<LogFile>,
    name: String,
    /// In the log: a topic, and two spaces.
    events: String,
    stored_places: String,
    letters: String,
    appends: mpsc::UnboundedSender<Append>,
    /// Of the appends that are on their way.
    coming_bytes: Arc<AtomicU64>,
    is_full: AtomicBool,
    /// By subscription. It is held until a change is stored.
    places: tokio::sync::Mutex<BTreeMap<String, Place>>,
    /// By subscription. Its reader holds it.
    live: Mutex<HashMap<String, Arc<tokio::sync::Mutex<()>>>>,
}

impl LogFile {
    pub fn open(path: &Path, topic_bytes: u64) -> Result<Self, LogError> {
        let failed = |error| LogError::unavailable(path, error);
        let locked = File::options()
            .create(true)
            .append(true)
            .open(path.with_added_extension("lock"))
            .map_err(failed)?;
        match locked.try_lock() {
            Ok(()) => {}
            Err(TryLockError::Error(error)) => return Err(failed(error)),
            Err(TryLockError::WouldBlock) => {
                return Err(LogError::Taken(format!(
                    "{} is open in another store; clone that one, or use Kafka to share topics between processes",
                    path.display()
                )));
            }
        }
        Ok(Self {
            log: Log::open_with_pages(path, PAGE_BYTES)?,
            topic_bytes,
            topics: Default::default(),
            _locked: locked,
        })
    }

    async fn require_format(&self) -> Result<(), LogError> {
        let Some(stored) = self.log.get("format", "topics").await? else {
            let mut commit = Commit::default();
            commit.put("format", "topics", encode(&FORMAT));
            return self.log.commit(commit).await;
        };
        match self.decode(&stored)? {
            FORMAT => Ok(()),
            found => Err(self.log.newer_format(found)),
        }
    }

    fn decode<T: serde::de::DeserializeOwned>(&self, bytes: &[u8]) -> Result<T, LogError> {
        postcard::from_bytes(bytes).map_err(|error| self.log.damaged(error))
    }

    pub async fn topic(self: &Arc<Self>, name: &str) -> Result<Arc<dyn Backend>, LogError> {
        let mut topics = self.topics.lock().await;
        if let Some(open) = topics.get(name).and_then(Weak::upgrade) {
            return Ok(open);
        }
        self.require_format().await?;
        let [events, stored_places, letters] =
            ["events", "places", "letters"].map(|kind| format!("{kind}/{name}"));
        let places = self.log.list(&stored_places, None, u32::MAX).await?.into_iter();
        let places = places.map(|(subscription, place)| Ok((subscription, self.decode(&place)?)));
        let ((appends, queue), coming_bytes) =
            (mpsc::unbounded_channel(), Arc::<AtomicU64>::default());
        let topic = Arc::new(FileTopic {
            file: self.clone(),
            name: name.into(),
            events: events.clone(),
            stored_places,
            letters,
            appends,
            coming_bytes: coming_bytes.clone(),
            is_full: AtomicBool::new(false),
            places: places.collect::<Result<BTreeMap<_, _>, LogError>>()?.into(),
            live: Mutex::default(),
        });
        tokio::spawn(keep_storing(self.log.clone(), events, queue, coming_bytes));
        topics.insert(name.into(), Arc::downgrade(&topic));
        Ok(topic)
    }
}

fn bytes_of(pieces: &[Record]) -> u64 {
    pieces.iter().map(|piece| piece.body.len() as u64).sum()
}

/// What arrives during one commit makes the next.
async fn keep_storing(
    log: Log,
    topic: String,
    mut queue: mpsc::UnboundedReceiver<Append>,
    coming_bytes: Arc<AtomicU64>,
) {
    let mut group = Vec::new();
    while queue.recv_many(&mut group, usize::MAX).await > 0 {
        let mut pieces = Vec::<Record>::new();
        for piece in group.iter_mut().flat_map(|append| append.pieces.drain(..)) {
            match pieces.last_mut().filter(|last| !is_full(last) && !is_full(&piece)) {
                Some(last) => {
                    last.items += piece.items;
                    last.body.extend(piece.body);
                }
                None => pieces.push(piece),
            }
        }
        let (mut commit, mut row_bytes) = (Commit::default(), 0);
        let ends_a_row = |piece: &Record| {
            row_bytes += piece.body.len();
            row_bytes >= ROW_BYTES && std::mem::take(&mut row_bytes) > 0
        };
        for row in pieces.split_inclusive(ends_a_row) {
            let items = row.iter().map(|piece| piece.items).sum();
            commit.append(&topic, Record { origin: 0, items, body: encode(&row) });
        }
        let outcome = log.commit(commit).await;
        coming_bytes.fetch_sub(bytes_of(&pieces), SeqCst);
        // A publisher may have stopped waiting.
        group.drain(..).for_each(|append| _ = append.stored.send(outcome.clone()));
    }
}

impl FileTopic {
    fn log(&self) -> &Log {
        &self.file.log
    }

    fn has_room(&self) -> bool {
        self.coming_bytes.load(SeqCst) + self.log().total(&[&self.events, &self.letters]).bytes
            < self.file.topic_bytes
    }

    async fn full(&self) -> DurableError {
        let (places, letters) = (self.places.lock().await, self.log().total(&[&self.letters]));
        let cause = match places.iter().min_by_key(|(_, place)| **place) {
            _ if letters.bytes > self.file.topic_bytes / 2 => {
                format!("it has {} dead letters; replay or drop them", letters.items)
            }
            Some((last, _)) => {
                format!("subscription `{last}` is behind; let it catch up, or `unsubscribe` it")
            }
            None => "nothing has subscribed to it yet".into(),
        };
        DurableError::Full { topic: self.name.clone(), cause }
    }

    async fn until_room(&self, waits: bool) -> Result<(), DurableError> {
        if self.has_room() {
            return Ok(());
        } else if !waits {
            return Err(self.full().await);
        } else if !self.is_full.swap(true, SeqCst) {
            let full = self.full().await;
            tracing::warn!("publishers wait: {full}");
        }
        let mut changes = self.log().watch(&[&self.events, &self.letters]);
        // What is on its way counts twice for a moment, and no change of the log ends that.
        while !self.has_room() {
            drop(tokio::time::timeout(LOOK_AGAIN, Log::changed(&mut changes)).await);
        }
        Ok(())
    }

    /// Sets or removes a subscription's place, and reclaims the rows that all have passed.
    async fn change_place(
        &self,
        subscription: &str,
        change: impl FnOnce(Option<Place>) -> Option<Place>,
    ) -> Result<Option<Place>, LogError> {
        let (mut places, mut commit) = (self.places.lock().await, Commit::default());
        let place = change(places.get(subscription).copied());
        match place {
            Some(place) => {
                commit.put(&self.stored_places, subscription, encode(&place));
                places.insert(subscription.into(), place)
            }
            None => {
                commit.remove(&self.stored_places, subscription);
                places.remove(subscription)
            }
        };
        if let Some(&(row @ 1.., _)) = places.values().min() {
            commit.acknowledge(&self.events, row - 1);
        }
        self.log().commit(commit).await?;
        if self.log().total(&[&self.events, &self.letters]).bytes < self.file.topic_bytes / 2 {
            self.is_full.store(false, SeqCst);
        }
        Ok(place)
    }

    /// One that was just dropped lets go a moment later.
    async fn claim(&self, subscription: &str) -> Result<OwnedMutexGuard<()>, DurableError> {
        let name = lock(&self.live).entry(subscription.into()).or_default().clone();
        let claimed = tokio::time::timeout(LETS_GO_WITHIN, name.lock_owned()).await;
        claimed
            .map_err(|_| SubscribeError::NameInUse(format!("{}/{subscription}", self.name)).into())
    }
}

#[async_trait]
impl Backend for FileTopic {
    async fn append(&self, pieces: Vec<Record>, waits: bool) -> Result<(), DurableError> {
        self.until_room(waits).await?;
        self.coming_bytes.fetch_add(bytes_of(&pieces), SeqCst);
        let (stored, answer) = oneshot::channel();
        // If the task is gone, the reply is dropped, which the wait below reports.
        drop(self.appends.send(Append { pieces, stored }));
        let ended = |_| {
            LogError::Conflict(format!("the runtime that opened topic `{}` has ended", self.name))
        };
        Ok(answer.await.map_err(ended)??)
    }

    async fn follow(
        self: Arc<Self>,
        subscription: &str,
    ) -> Result<Box<dyn Following>, DurableError> {
        let _claim = self.claim(subscription).await?;
        let (read, handled, handouts) = Default::default();
        let reader = FileReader {
            topic: self,
            subscription: subscription.into(),
            read,
            handled,
            handouts,
            _claim,
        };
        let place = reader.topic.change_place(subscription, |known| known.or(Some((0, 0)))).await?;
        *lock(&reader.read) = place.unwrap_or_default();
        Ok(Box::new(reader))
    }

    async fn forget(&self, subscription: &str) -> Result<(), DurableError> {
        let _claim = self.claim(subscription).await?;
        Ok(self.change_place(subscription, |_| None).await.map(drop)?)
    }

    async fn change_letters(
        &self,
        subscription: &str,
        changes: &[(String, Option<Vec<u8>>)],
    ) -> Result<(), LogError> {
        let mut commit = Commit::default();
        for (key, letter) in changes {
            let key = format!("{subscription}/{key}");
            match letter {
                Some(letter) => commit.put(&self.letters, &key, letter.clone()),
                None => commit.remove(&self.letters, &key),
            }
        }
        self.log().commit(commit).await
    }

    async fn letters(
        &self,
        subscription: &str,
        most: u32,
    ) -> Result<Vec<(String, Vec<u8>)>, LogError> {
        let prefix = format!("{subscription}/");
        let found = self.log().list(&self.letters, Some(&prefix), most).await?.into_iter();
        Ok(found
            .map_while(|(key, letter)| Some((key.strip_prefix(&prefix)?.into(), letter)))
            .collect())
    }
}

struct FileReader {
    topic: Arc<FileTopic>,
    subscription: String,
    read: Mutex<Place>,
    handled: Mutex<Option<Place>>,
    handouts: Handouts<Place>,
    _claim: OwnedMutexGuard<()>,
}

#[async_trait]
impl Cursor for FileReader {
    async fn next(&self, _: u64, enough: Amount) -> Result<Vec<Entry>, LogError> {
        let (topic, (first, skipped), mut entries) = (&self.topic, *lock(&self.read), Vec::new());
        for Entry { number, record } in
            topic.log().next(&topic.events, first.saturating_sub(1), enough).await?
        {
            let pieces: Vec<Record> = topic.file.decode(&record.body)?;
            let (count, skipped) = (pieces.len(), if number == first { skipped } else { 0 });
            for (piece, done) in pieces.into_iter().zip(1..).skip(skipped) {
                let place = if done == count { (number + 1, 0) } else { (number, done) };
                entries.push(self.handouts.add(piece, place));
            }
            *lock(&self.read) = (number + 1, 0);
        }
        Ok(entries)
    }

    async fn acknowledge(&self, through: u64) -> Result<(), LogError> {
        // Kept, for the next call to store if this one is cancelled.
        let place = self.handouts.acknowledge(through).pop().or(*lock(&self.handled));
        *lock(&self.handled) = place;
        if place.is_some() {
            persist(|| self.topic.change_place(&self.subscription, move |_| place)).await;
        }
        Ok(())
    }
}

#[async_trait]
impl Following for FileReader {
    async fn finish(&self) -> Result<(), LogError> {
        Ok(())
    }
}
