//! Where the binlog is read from, and the pages that are made of it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tokio::time::Instant;

use super::Database;
use super::binlog::{Batch, Fault, File, PAGE_CHANGES, Place, Reader, Stream};
use super::connection::Flavor;
use super::gtid::Gtids;
use super::watchman::Watchman;
use crate::error::{Error, Result};
use crate::plan::Watched;
use crate::source::{Detail, Feed, Following, Page, Position};

const QUEUED_BATCHES: usize = 4;
/// How often the position is saved while only other tables change. It must not fall behind a purge.
const IDLE_SAVE: Duration = Duration::from_secs(1);

pub(super) async fn follow(
    database: &Arc<Database>,
    watched: &Watched,
    deployment: &str,
    saved: Option<Position>,
    detail: Detail,
) -> Result<Following> {
    let name = &database.schema.naming.database;
    let watchman = Watchman::post(&database.primary.address, name, Some(deployment)).await?;
    let saved = saved.and_then(|saved| saved.read::<Place>());
    let was_unreadable = saved.as_ref().is_some_and(|place| place.file == File::UNREADABLE);
    let resumed = match saved.filter(|_| !was_unreadable) {
        Some(place) => resume(database, &watchman, place).await?,
        None => None,
    };
    let is_continuous = resumed.is_some();
    let (stream, place) = match resumed {
        Some(resumed) => resumed,
        None if was_unreadable => begin_past_damage(database, &watchman).await?,
        None => begin(database, &watchman).await.map_err(|fault| refusal(database, fault))?,
    };
    let position = Position::new(&place);
    let feed = BinlogFeed::start(database, watchman, stream, place, watched, detail).await?;
    Ok(Following { feed, position, is_continuous })
}

pub(super) async fn tail(database: &Arc<Database>, watched: &Watched) -> Result<Box<dyn Feed>> {
    let watchman = Watchman::post(&database.primary.address, "", None).await?;
    let (stream, place) =
        begin(database, &watchman).await.map_err(|fault| refusal(database, fault))?;
    BinlogFeed::start(database, watchman, stream, place, watched, Detail::Rows).await
}

/// `None` if the binlog does not go on from there.
async fn resume(
    database: &Database,
    watchman: &Watchman,
    place: Place,
) -> Result<Option<(Stream, Place)>> {
    let (address, committed) = (&database.primary.address, watchman.committed().await?);
    // MySQL makes this check itself, and counts the commits that are still under way.
    let is_ahead = database.settings.flavor == Flavor::Mariadb && !committed.covers(&place.gtids);
    let cause = if place.server != database.settings.identity() {
        "it is another server than before".into()
    } else if is_ahead {
        "it lacks transactions that were read from it".into()
    } else {
        match Stream::open(address, database.settings.flavor, &place.gtids).await {
            Ok(stream) if stream.file.can_follow(place.file) => return Ok(Some((stream, place))),
            Ok(_) => "it was reset".into(),
            Err(Fault::Unreadable(cause)) => cause,
            Err(Fault::Failed(error)) => return Err(error),
        }
    };
    tracing::warn!(
        "the binlog of {address} does not go on where rea stopped, so the indexes are compared with their tables: {cause}"
    );
    Ok(None)
}

async fn begin(database: &Database, watchman: &Watchman) -> Result<(Stream, Place), Fault> {
    let (address, gtids) = (&database.primary.address, watchman.committed().await?);
    let stream = Stream::open(address, database.settings.flavor, &gtids).await?;
    let (server, file) = (database.settings.identity().into(), stream.file);
    Ok((stream, Place { server, gtids, file, prepared: Default::default() }))
}

fn refusal(database: &Database, fault: Fault) -> Error {
    match fault {
        Fault::Failed(error) => error,
        Fault::Unreadable(cause) => Error::Transient(format!(
            "{} will not send its binlog: {cause}",
            database.primary.address
        )),
    }
}

/// Fails here, before any work is begun, if the server cannot get past the damage either.
async fn begin_past_damage(database: &Database, watchman: &Watchman) -> Result<(Stream, Place)> {
    let (address, end) = (&database.primary.address, database.binlog_end().await?);
    let begun = async {
        let (mut stream, place) = begin(database, watchman).await?;
        stream.reach_start(end).await.map(|()| (stream, place))
    };
    let begun = begun.await.map_err(|fault| match fault {
        Fault::Failed(error) => error,
        Fault::Unreadable(cause) => Error::Blocked(format!(
            "the newest file of the binlog of {address} cannot be read: {cause}; to start another, run: \
             FLUSH BINARY LOGS;"
        )),
    })?;
    tracing::warn!(
        "rea goes on from the end of the binlog of {address}, so the indexes are compared with their tables"
    );
    Ok(begun)
}

struct BinlogFeed {
    batches: mpsc::Receiver<Result<Batch>>,
    /// Taken from the queue, and not yet in a page.
    arrived: Option<Result<Batch>>,
    reader: JoinHandle<()>,
    watchman: Arc<Watchman>,
    /// After the last whole transaction in a page.
    place: Place,
    /// When `place` must be saved, unless it has been.
    save_at: Option<Instant>,
    /// Whether pages have held changes that lie beyond the saved position.
    has_told: bool,
    /// The offset is the number of these that have been reached.
    targets: VecDeque<Gtids>,
    offset: u64,
    is_outdated: bool,
}

impl BinlogFeed {
    async fn start(
        database: &Arc<Database>,
        watchman: Watchman,
        stream: Stream,
        place: Place,
        watched: &Watched,
        detail: Detail,
    ) -> Result<Box<dyn Feed>> {
        // All before the place counts as told, and the binlog's end is not before it.
        database.told.add(&place.gtids, database.binlog_end().await?);

        let (watchman, (sender, batches)) = (Arc::new(watchman), mpsc::channel(QUEUED_BATCHES));
        let reader = Reader::new(database, stream, place.clone(), watched, detail, sender.clone());
        let patrolling = watchman.clone();
        let reader = tokio::spawn(async move {
            let ended = tokio::select! {
                ended = reader.run() => ended.err(),
                failed = patrolling.patrol() => failed.err(),
            };
            if let Some(error) = ended {
                let _ = sender.send(Err(error)).await;
            }
        });
        Ok(Box::new(Self {
            batches,
            arrived: None,
            reader,
            watchman,
            place,
            save_at: None,
            has_told: false,
            targets: VecDeque::new(),
            offset: 0,
            is_outdated: false,
        }))
    }

    fn take_batch(&mut self) -> Option<Result<Batch>> {
        self.arrived.take().or_else(|| match self.batches.try_recv() {
            Err(mpsc::error::TryRecvError::Disconnected) => {
                Some(Err(Error::Transient("the reader of the binlog has stopped".into())))
            }
            batch => batch.ok(),
        })
    }
}

#[async_trait]
impl Feed for BinlogFeed {
    async fn next(&mut self) -> Result<Option<Page>> {
        if self.is_outdated {
            return Ok(None);
        }
        let (mut changes, mut has_read) = (Vec::new(), false);
        while changes.len() < PAGE_CHANGES && !self.is_outdated {
            let mut batch = match self.take_batch() {
                Some(Err(error)) if has_read => {
                    self.arrived = Some(Err(error));
                    break;
                }
                Some(batch) => batch?,
                None => break,
            };
            self.has_told |= !batch.changes.is_empty();
            changes.append(&mut batch.changes);
            (self.is_outdated, has_read) = (batch.is_last, true);
            if let Some(place) = batch.place {
                self.place = place;
                self.save_at.get_or_insert_with(|| Instant::now() + IDLE_SAVE);
            }
        }
        let offset = self.offset;
        while !self.is_outdated
            && self.targets.front().is_some_and(|target| self.place.gtids.covers(target))
        {
            self.targets.pop_front();
            self.offset += 1;
        }
        let is_urgent = self.has_told || self.is_outdated || self.offset > offset;
        let saves = self.save_at.take_if(|due| is_urgent || *due <= Instant::now()).is_some();
        self.has_told &= !saves;
        Ok(Some(Page {
            changes,
            position: saves.then(|| Position::new(&self.place)),
            offset: self.offset,
        }))
    }

    async fn newest_offset(&mut self) -> Result<u64> {
        self.targets.push_back(self.watchman.committed().await?);
        Ok(self.offset + self.targets.len() as u64)
    }

    /// The server keeps its binlog by age, whoever has read it.
    fn confirm(&mut self) {}

    async fn pause(&mut self) {
        if self.arrived.is_none() && !self.is_outdated {
            self.arrived = match self.save_at {
                Some(due) => tokio::time::timeout_at(due, self.batches.recv()).await.ok().flatten(),
                None => self.batches.recv().await,
            };
        }
    }

    async fn finish(self: Box<Self>) {}
}

impl Drop for BinlogFeed {
    fn drop(&mut self) {
        self.reader.abort();
    }
}
