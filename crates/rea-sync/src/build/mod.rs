//! The fourth stage: dirty ids go over the bus, and their documents are read afresh and written.
//!
//! The bus merges repeats of an id and lets one write of it be in flight, and the read happens
//! inside that turn. So an old read can never overwrite a newer one, in a full load or otherwise.

mod assembly;
mod chunks;
mod relay;

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use async_trait::async_trait;
use rea_bus::{Bus, Event, Key, Overflow, Subscription};
use rea_log::Commit;
use tokio::sync::watch;

use crate::config::EngineKind;
use crate::error::{Error, Result};
use crate::index::{Generation, RETRY, Stage};
use crate::journal::{IDS_PER_RECORD, Journal};
use crate::lock;
use crate::sink::{Rejected, SinkError, Write};
pub(crate) use assembly::{Assembly, Layout, Part, Row};
pub(crate) use chunks::{ChunkReader, Chunked};

/// For the embedded index, for Meilisearch, and where each query reads some whole table.
const LARGE_BATCH_IDS: usize = 4_096;
/// OpenSearch gains nothing from larger requests, and they would be most of rea's memory.
const SMALL_BATCH_IDS: usize = 768;
const BATCHES_AT_ONCE: usize = 2;
/// Loads and fan-outs have the priority 0.
const LIVE: u8 = 1;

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
    pub generation: Arc<Generation>,
    pub builder: Arc<dyn Builder>,
    pub journal: Journal,
    /// Whoever relays its ids holds the one receiver.
    pub running: watch::Sender<()>,
}

impl Building {
    fn topic(&self) -> String {
        format!("dirty.{}", self.generation.key)
    }

    fn batch_ids(&self) -> usize {
        let kind = self.generation.config.placement.as_ref().map(|placement| placement.sink.kind);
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
            let bulk = dirty.iter().filter(|event| event.priority() < LIVE).count();
            let this = this.clone();
            async move {
                // A pipeline that ends must not wait for a silent engine. The ids are still in the log.
                tokio::select! {
                    verdicts = this.write(&ids) => {
                        if verdicts.as_ref().is_ok_and(|verdicts| verdicts.iter().all(Result::is_ok)) {
                            this.generation.bulk_done.fetch_add(bulk as u64, Relaxed);
                        }
                        verdicts
                    }
                    () = this.running.closed() => Err(Error::Transient("its index has stopped".into())),
                }
            }
        };
        // The buffer holds both relays' fill, so a load never keeps a live id out of it.
        let capacity = 2 * self.ids_in_flight();
        let builder = bus.subscribe(&self.topic()).name(format!("build.{}", self.generation.key));
        let builder = builder
            .buffer(capacity, Overflow::LatestPerKey)
            .concurrency(BATCHES_AT_ONCE)
            .express(LIVE)
            .retry(RETRY);
        Ok(builder.handle_batch_async(self.batch_ids(), Duration::ZERO, write)?)
    }

    /// A verdict for each id, so that the bus retries only those that an overloaded sink left out.
    async fn write(&self, ids: &[String]) -> Result<Vec<Result<()>>> {
        self.note_touched(ids);
        let mut progress = Progress::default();
        let outcome = self.write_in_order(ids, &mut progress).await;
        let Progress { reached, unwritten, parked } = progress;
        let is_done = |place: usize| place < reached && !unwritten.contains(&ids[place]);
        let done = (0..reached).filter(|place| is_done(*place)).map(|place| &ids[place]);
        if let Err(error) = self.update_parked(done, parked).await {
            return self.generation.report(Stage::Build, Err(error));
        }
        let outcome = self.generation.report(Stage::Build, outcome);
        Ok((0..ids.len())
            .map(|place| if is_done(place) { Ok(()) } else { outcome.clone() })
            .collect())
    }

    fn note_touched(&self, ids: &[String]) {
        let mut untouched = lock(&self.generation.untouched);
        if !untouched.is_empty() {
            ids.iter().for_each(|id| _ = untouched.remove(id));
        }
    }

    async fn write_in_order(&self, ids: &[String], progress: &mut Progress) -> Result<()> {
        let session = self.generation.sink.session().await?;
        while progress.reached < ids.len() {
            let rest = &ids[progress.reached..];
            let Built { writes, failed } = self.build(rest, session.preferred_bytes()).await?;
            // After the read: what passes before a hold is no newer than the hold.
            self.generation.until_free().await;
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
        let (log, space) = (&self.journal.log, &self.generation.topics.parked);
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
            tracing::warn!("{}: document {id:?} is parked{others}: {reason}", self.generation);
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
