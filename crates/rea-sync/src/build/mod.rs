//! The fourth stage: dirty ids go over the bus, and their documents are read afresh and written.
//!
//! The bus merges repeats of an id and lets one write of it be in flight, and the read happens
//! inside that turn. So an old read can never overwrite a newer one, in a full load or otherwise.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use rea_bus::{Bus, Event, Key, Overflow, Subscription};
use rea_log::{Commit, Record};

use crate::error::{Error, Result};
use crate::index::{Index, RETRY, Stage};
use crate::journal::Journal;
use crate::sink::{Rejected, Write};

pub(crate) const MAX_DOCUMENT_BYTES: usize = 64 << 20;
/// Ids to one commit of the sink. A commit has a fixed cost that a load must spread over many.
pub(crate) const BATCH_IDS: usize = 16_384;
/// One batch is read from the source while another is committed.
const BATCHES_AT_ONCE: usize = 2;
const LIVE_IN_FLIGHT: u32 = BATCH_IDS as u32;
const BULK_IN_FLIGHT: u32 = ((BATCHES_AT_ONCE + 1) * BATCH_IDS) as u32;

const LIVE_PRIORITY: u8 = 1;
const BULK_PRIORITY: u8 = 0;

#[async_trait]
pub(crate) trait Builder: Send + Sync {
    /// Reads the documents of the first few of `ids`, at least one, as they are now.
    ///
    /// An error is never a reason to delete: only a row that is not there is.
    async fn build(&self, ids: &[String]) -> Result<Built>;
}

/// Each id that was dealt with is in one of the two.
pub(crate) struct Built {
    pub writes: Vec<Write>,
    pub failed: Vec<Rejected>,
}

/// The event's key is the document's id.
#[derive(Clone)]
struct Dirty;

pub(crate) struct Building {
    pub index: Arc<Index>,
    pub builder: Arc<dyn Builder>,
    pub journal: Journal,
}

impl Building {
    fn topic(&self) -> String {
        format!("dirty.{}", self.index.name())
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
            async move { this.index.report(Stage::Build, this.write(ids).await) }
        };
        // The buffer holds both relays' fill, so a load never keeps a live id out of it.
        let capacity = (LIVE_IN_FLIGHT + BULK_IN_FLIGHT) as usize;
        let builder = bus.subscribe(&self.topic()).name(format!("build.{}", self.index.name()));
        let builder = builder
            .buffer(capacity, Overflow::LatestPerKey)
            .concurrency(BATCHES_AT_ONCE)
            .retry(RETRY);
        Ok(builder.handle_batch_async(BATCH_IDS, Duration::ZERO, write)?)
    }

    /// Feeds the index's ids from the log to the bus. It ends only on an error.
    pub async fn run(&self, bus: &Bus) -> Result<Infallible> {
        let topics = &self.index.topics;
        let live = self.relay(bus, &topics.live_ids, LIVE_IN_FLIGHT, LIVE_PRIORITY);
        let bulk = self.relay(bus, &topics.bulk_ids, BULK_IN_FLIGHT, BULK_PRIORITY);
        Ok(tokio::try_join!(live, bulk)?.0)
    }

    async fn relay(
        &self,
        bus: &Bus,
        from: &str,
        in_flight: u32,
        priority: u8,
    ) -> Result<Infallible> {
        let topic = &self.topic();
        let publish = |record: Record| async move {
            let mut events = Vec::with_capacity(record.items as usize);
            for id in self.journal.decode::<Vec<String>>(&record.body)? {
                events.push(
                    bus.event(topic, Dirty).key(id).priority(priority).publish_tracked().await?,
                );
            }
            Ok::<_, Error>(events)
        };
        self.journal.log.relay(from, in_flight, publish).await
    }

    async fn write(&self, ids: Vec<String>) -> Result<()> {
        let mut batch = self.index.sink.batch();
        let (mut rest, mut parked) = (&ids[..], Vec::new());
        while !rest.is_empty() {
            let Built { writes, failed } = self.builder.build(rest).await?;
            rest = &rest[writes.len() + failed.len()..];
            parked.extend(failed);
            if !writes.is_empty() {
                parked.extend(batch.write(writes).await?);
            }
        }
        batch.commit().await?;
        self.update_parked(&ids, parked).await
    }

    /// Parks what failed and clears what did not. The sink keeps a parked document's last version.
    async fn update_parked(&self, ids: &[String], parked: Vec<Rejected>) -> Result<()> {
        let (log, space) = (&self.journal.log, &self.index.topics.parked);
        let mut commit = Commit::default();
        if !log.list(space, None, 1).await?.is_empty() {
            ids.iter().for_each(|id| commit.remove(space, id));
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
