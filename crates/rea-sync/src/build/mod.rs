//! The fourth stage: dirty ids go over the bus, and their documents are read afresh and written.
//!
//! The bus merges repeats of an id and lets one write of it be in flight, and the read happens
//! inside that turn. So an old read can never overwrite a newer one, in a full load or otherwise.

mod assembly;
mod chunks;

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use rea_bus::{Bus, Event, Key, Overflow, Subscription, Tracked};
use rea_log::{Commit, Destination, Record};
use tokio::sync::watch;

use crate::config::EngineKind;
use crate::error::{Error, Result};
use crate::index::{Index, RETRY, Stage};
use crate::journal::{IDS_PER_RECORD, Journal};
use crate::sink::{Rejected, Session, SinkError, Write};
pub(crate) use assembly::{Assembly, Layout, Part, Row};
pub(crate) use chunks::{ChunkReader, Chunked};

/// For the embedded index, for Meilisearch, and where each query reads some whole table.
const LARGE_BATCH_IDS: usize = 4_096;
/// OpenSearch gains nothing from larger requests, and they would be most of rea's memory.
const SMALL_BATCH_IDS: usize = 768;
const BATCHES_AT_ONCE: usize = 2;
/// A commit of the sink has a large fixed cost, which a load spreads over this long.
const BULK_LINGER: Duration = Duration::from_secs(3);

#[async_trait]
pub(crate) trait Builder: Send + Sync {
    /// Reads the documents of the first few of `ids`, at least one, as they are now.
    ///
    /// An error is never a reason to delete: only a row that is not there is.
    async fn build(&self, ids: &[String]) -> Result<Built>;

    /// Whether a few ids cost about as little as their share of many.
    fn is_indexed(&self) -> bool;
}

/// Each id that was dealt with is in one of the two.
pub(crate) struct Built {
    pub writes: Vec<Write>,
    pub failed: Vec<Rejected>,
}

/// How far a batch has got.
#[derive(Default)]
struct Progress {
    /// Its first ids, this many, are written or parked, but for `unwritten`.
    reached: usize,
    unwritten: HashSet<String>,
    parked: Vec<Rejected>,
}

/// The event's key is the document's id.
#[derive(Clone)]
struct Dirty;

pub(crate) struct Building {
    pub index: Arc<Index>,
    pub builder: Arc<dyn Builder>,
    pub journal: Journal,
    /// Whoever relays its ids holds the one receiver.
    pub running: watch::Sender<()>,
}

impl Building {
    fn topic(&self) -> String {
        format!("dirty.{}", self.index.name())
    }

    fn batch_ids(&self) -> usize {
        let kind = self.index.config.placement.as_ref().map(|placement| placement.sink.kind);
        let is_small = kind == Some(EngineKind::OpenSearch) && self.builder.is_indexed();
        if is_small { SMALL_BATCH_IDS } else { LARGE_BATCH_IDS }
    }

    /// Enough that a full batch is ready whenever one ends.
    fn ids_in_flight(&self) -> usize {
        (BATCHES_AT_ONCE + 1) * self.batch_ids() + IDS_PER_RECORD
    }

    pub fn subscribe(self: &Arc<Self>, bus: &Bus) -> Result<Subscription> {
        let this = self.clone();
        let write = move |dirty: Vec<Event<Dirty>>| {
            let ids: Vec<_> = dirty
                .iter()
                .filter_map(|event| event.key().and_then(Key::as_str))
                .map(String::from)
                .collect();
            let this = this.clone();
            async move {
                // A pipeline that ends must not wait for a silent engine. The ids are still in the log.
                tokio::select! {
                    verdicts = this.write(&ids) => verdicts,
                    () = this.running.closed() => Err(Error::Transient("its index has stopped".into())),
                }
            }
        };
        // The buffer holds both relays' fill, so a load never keeps a live id out of it.
        let capacity = 2 * self.ids_in_flight();
        let builder = bus.subscribe(&self.topic()).name(format!("build.{}", self.index.name()));
        let builder = builder
            .buffer(capacity, Overflow::LatestPerKey)
            .concurrency(BATCHES_AT_ONCE)
            .retry(RETRY);
        Ok(builder.handle_batch_async(self.batch_ids(), Duration::ZERO, write)?)
    }

    /// Feeds the index's ids from the log to the bus until `ended`, and keeps what is done by then.
    pub async fn relay<F: Future<Output = ()>>(
        &self,
        bus: &Bus,
        session: &Arc<dyn Session>,
        ended: impl Fn() -> F,
    ) -> Result<()> {
        let (log, topics) = (&self.journal.log, &self.index.topics);
        let live = Relay { building: self, bus, session, priority: 1, linger: Duration::ZERO };
        let bulk = Relay { priority: 0, linger: BULK_LINGER, ..live };
        tokio::try_join!(
            log.relay(&topics.live_ids, &live, ended()),
            log.relay(&topics.bulk_ids, &bulk, ended())
        )
        .map(drop)
    }

    /// A verdict for each id, so that the bus retries only those that an overloaded sink left out.
    async fn write(&self, ids: &[String]) -> Result<Vec<Result<()>>> {
        let mut progress = Progress::default();
        let outcome = self.write_in_order(ids, &mut progress).await;
        let Progress { reached, unwritten, parked } = progress;
        let is_done = |place: usize| place < reached && !unwritten.contains(&ids[place]);
        let done = (0..reached).filter(|place| is_done(*place)).map(|place| &ids[place]);
        if let Err(error) = self.update_parked(done, parked).await {
            return self.index.report(Stage::Build, Err(error));
        }
        let outcome = self.index.report(Stage::Build, outcome);
        Ok((0..ids.len())
            .map(|place| if is_done(place) { Ok(()) } else { outcome.clone() })
            .collect())
    }

    async fn write_in_order(&self, ids: &[String], progress: &mut Progress) -> Result<()> {
        let session = self.index.sink.session().await?;
        while progress.reached < ids.len() {
            let rest = &ids[progress.reached..];
            let Built { writes, failed } = self.build(rest, session.preferred_bytes()).await?;
            let count = writes.len() + failed.len();
            let written = if writes.is_empty() {
                Ok(Vec::new())
            } else {
                session.clone().write(writes).await
            };
            let (rejected, outcome) = match written {
                Ok(rejected) => (rejected, Ok(())),
                Err(SinkError::Partial { cause, unwritten, rejected }) => {
                    progress.unwritten.extend(unwritten);
                    (rejected, Err(Error::Transient(cause)))
                }
                Err(error) => return Err(error.into()),
            };
            progress.reached += count;
            progress.parked.extend(failed.into_iter().chain(rejected));
            outcome?;
        }
        Ok(())
    }

    /// The first few of `ids`: at least one, and `enough_bytes` if there are as many.
    async fn build(&self, ids: &[String], enough_bytes: usize) -> Result<Built> {
        let (mut all, mut bytes) = (Built { writes: Vec::new(), failed: Vec::new() }, 0);
        while let rest @ [_, ..] = &ids[all.writes.len() + all.failed.len()..] {
            let Built { writes, failed } = self.builder.build(rest).await?;
            bytes += writes.iter().map(Write::request_bytes).sum::<usize>();
            all.writes.extend(writes);
            all.failed.extend(failed);
            if bytes >= enough_bytes {
                break;
            }
        }
        Ok(all)
    }

    /// Parks what failed and clears what did not. The sink keeps a parked document's last version.
    async fn update_parked(
        &self,
        ids: impl Iterator<Item = &String>,
        parked: Vec<Rejected>,
    ) -> Result<()> {
        let (log, space) = (&self.journal.log, &self.index.topics.parked);
        let mut commit = Commit::default();
        if !log.list(space, None, 1).await?.is_empty() {
            ids.for_each(|id| commit.remove(space, id));
        }
        if let Some(Rejected { id, reason }) = parked.first() {
            let others = if parked.len() > 1 {
                format!(" (and {} more)", parked.len() - 1)
            } else {
                String::new()
            };
            tracing::warn!(
                "index `{}`: document {id:?} is parked{others}: {reason}",
                self.index.name()
            );
        }
        parked
            .into_iter()
            .for_each(|Rejected { id, reason }| commit.put(space, &id, reason.into_bytes()));
        if !commit.is_empty() {
            log.commit(commit).await?;
        }
        Ok(())
    }
}

struct Relay<'a> {
    building: &'a Building,
    bus: &'a Bus,
    session: &'a Arc<dyn Session>,
    priority: u8,
    linger: Duration,
}

impl Destination for Relay<'_> {
    type Error = Error;

    fn max_items(&self) -> u32 {
        self.building.ids_in_flight() as u32
    }

    fn linger(&self) -> Duration {
        self.linger
    }

    async fn publish(&self, record: Record) -> Result<Vec<Tracked>> {
        let (topic, mut events) =
            (self.building.topic(), Vec::with_capacity(record.items as usize));
        for id in self.building.journal.decode::<Vec<String>>(&record.body)? {
            let dirty = self.bus.event(&topic, Dirty).key(id).priority(self.priority);
            events.push(dirty.publish_tracked().await?);
        }
        Ok(events)
    }

    async fn settle(&self) -> Result<()> {
        self.session.clone().commit().await?;
        self.building.index.report(Stage::Commit, Ok(()))
    }
}
