//! The fourth stage: dirty ids go over the bus, and their documents are read afresh and written.
//!
//! The bus merges repeats of an id and lets one write of it be in flight, and the read happens
//! inside that turn. So an old read can never overwrite a newer one, in a full load or otherwise.
//! A pushed document takes the same turn, with its content in the place of the read.

mod assembly;
mod chunks;
mod delegating;
mod dirty;
mod parking;
mod relay;

use std::collections::{HashMap, HashSet};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use futures::future::OptionFuture;
use rea_bus::{Bus, Event, Key, Overflow, Subscription};
use rea_log::Commit;
use tokio::sync::{Notify, watch};

use crate::config::EngineKind;
use crate::error::{Error, Result};
use crate::index::{Generation, Origin, RETRY, Stage};
use crate::journal::{IDS_PER_RECORD, Journal};
use crate::lock;
use crate::sink::{Rejected, Session, SinkError, Write};
use crate::supply::as_readers_see;
pub(crate) use assembly::{Assembly, Layout, Part, Row};
pub(crate) use chunks::{ChunkReader, Chunked};
pub(crate) use delegating::Workers;
use dirty::Dirty;
use parking::{Failed, no_room_to_park};

/// For the embedded index and for Meilisearch.
const LARGE_BATCH_IDS: usize = 4_096;
/// OpenSearch gains nothing from larger requests, and they would be most of rea's memory.
const SMALL_BATCH_IDS: usize = 768;
pub(crate) const BATCHES_AT_ONCE: usize = 2;
/// For this long after a live change, more are expected.
const LIVELY_FOR: Duration = Duration::from_secs(1);
/// Loads and fan-outs have the priority 0.
const LIVE: u8 = 1;
/// The value of a mark, until the sink has taken a document of its id.
const NOTHING_WRITTEN: &[u8] = &[1];

#[async_trait]
pub(crate) trait Builder: Send + Sync {
    /// Reads the documents of the first few of `ids`, at least one, as they are now.
    ///
    /// An error is never a reason to delete: only a row that is not there is.
    async fn build(&self, ids: &[String]) -> Result<Built>;

    /// With fewer ids than this to a call, it is slower for each.
    fn best_batch(&self) -> usize;
}

impl dyn Builder + '_ {
    /// The first few of `ids`: at least one, and `enough_bytes` if there are as many.
    pub async fn build_up_to(&self, ids: &[String], enough_bytes: usize) -> Result<Built> {
        let (mut all, mut bytes) = (Built::default(), 0);
        while let rest @ [_, ..] = &ids[all.writes.len() + all.failed.len()..] {
            let Built { writes, failed } = self.build(rest).await?;
            bytes += writes.iter().map(Write::request_bytes).sum::<usize>();
            all.writes.extend(writes);
            all.failed.extend(failed);
            if bytes >= enough_bytes {
                break;
            }
        }
        Ok(all)
    }

    /// Those of `ids` that have no document; and with `or_failing`, those of which that is not known.
    pub async fn absent(&self, mut ids: &[String], or_failing: bool) -> Result<Vec<String>> {
        let mut absent = Vec::new();
        while !ids.is_empty() {
            let Built { writes, failed } = self.build(ids).await?;
            ids = &ids[writes.len() + failed.len()..];
            absent.extend(writes.into_iter().filter(|it| it.json.is_none()).map(|it| it.id));
            absent.extend(failed.into_iter().filter(|_| or_failing).map(|it| it.id));
        }
        Ok(absent)
    }
}

/// Each id that was dealt with is in one of the two.
#[derive(Default)]
pub(crate) struct Built {
    pub writes: Vec<Write>,
    pub failed: Vec<Rejected>,
}

/// A batch's work, and how far it has got.
#[derive(Default)]
struct Batch {
    /// Those of `given`, and then those to be built.
    ids: Vec<String>,
    given: Vec<Write>,
    /// Whether it writes parked documents of which there is no other copy.
    releases_held: bool,
    /// The ids that the filling of its generation spares, though nothing has been written for them.
    newly_marked: HashSet<String>,
    /// Its first ids, this many, are written or have failed, but for `unwritten`.
    reached: usize,
    unwritten: HashSet<String>,
    failed: Vec<Failed>,
}

pub(crate) struct Building {
    pub generation: Arc<Generation>,
    builder: Arc<dyn Builder>,
    /// Who reads and writes in its place.
    workers: Option<Workers>,
    /// On the bus. Each has a subscription, and each id belongs to one.
    lanes: Vec<String>,
    journal: Journal,
    /// Whoever relays its ids holds the one receiver.
    pub running: watch::Sender<()>,
    has_parked: Notify,
    last_live: Mutex<Option<Instant>>,
    /// Beside live changes, other batches go one at a time to a sink that has few threads.
    bulk_turn: tokio::sync::Mutex<()>,
}

fn id_of(event: &Event<Dirty>) -> &str {
    event.key().and_then(Key::as_str).expect("the relay gives each its id")
}

impl Building {
    pub fn new(
        generation: &Arc<Generation>,
        builder: Arc<dyn Builder>,
        workers: Option<Workers>,
    ) -> Arc<Self> {
        let (running, has_parked, last_live, bulk_turn) = Default::default();
        let (generation, journal) = (generation.clone(), generation.journal.clone());
        let lanes = match &workers {
            Some(workers) => (0..workers.route.lanes())
                .map(|lane| format!("{}.{lane}", generation.key))
                .collect(),
            None => vec![generation.key.clone()],
        };
        let lanes = lanes.iter().map(|lane| format!("dirty.{lane}")).collect();
        Arc::new(Self {
            generation,
            builder,
            workers,
            lanes,
            journal,
            running,
            has_parked,
            last_live,
            bulk_turn,
        })
    }

    fn topic_of(&self, id: &str) -> &str {
        &self.lanes[self.workers.as_ref().map_or(0, |workers| workers.route.lane_of(id) as usize)]
    }

    pub fn lane_count(&self) -> usize {
        self.lanes.len()
    }

    fn is_pushed(&self) -> bool {
        self.generation.origin() == Origin::Pushed
    }

    fn is_opensearch(&self) -> bool {
        self.generation
            .config
            .placement
            .as_ref()
            .is_some_and(|it| it.sink.kind == EngineKind::OpenSearch)
    }

    fn is_lively(&self) -> bool {
        lock(&self.last_live).is_some_and(|at| at.elapsed() < LIVELY_FOR)
    }

    fn batch_ids(&self) -> usize {
        let for_the_sink = if self.is_opensearch() { SMALL_BATCH_IDS } else { LARGE_BATCH_IDS };
        for_the_sink.max(self.builder.best_batch())
    }

    /// Enough that a full batch is ready whenever one ends.
    fn ids_in_flight(&self) -> usize {
        self.lanes.len() * (BATCHES_AT_ONCE + 1) * self.batch_ids() + IDS_PER_RECORD
    }

    pub fn subscribe(self: &Arc<Self>, bus: &Bus) -> Result<Vec<Subscription>> {
        self.lanes.iter().map(|topic| self.subscribe_to(topic, bus)).collect()
    }

    fn subscribe_to(self: &Arc<Self>, topic: &str, bus: &Bus) -> Result<Subscription> {
        let (this, is_pushed) = (self.clone(), self.is_pushed());
        let write = move |events: Vec<Event<Dirty>>| {
            let this = this.clone();
            async move {
                // A pipeline that ends must not wait for a silent engine. The ids are still in the log.
                tokio::select! {
                    verdicts = this.write(&events) => verdicts,
                    () = this.running.closed() => Err(Error::Transient("its index has stopped".into())),
                }
            }
        };
        // The buffer holds both relays' fill, so a load never keeps a live id out of it.
        let capacity = 2 * self.ids_in_flight();
        let builder = bus
            .subscribe(topic)
            .name(topic.replacen("dirty", "build", 1))
            .buffer(capacity, Overflow::LatestPerKey)
            .merge(move |earlier: &Dirty, later| earlier.merge(later, is_pushed))
            .concurrency(BATCHES_AT_ONCE)
            .express(LIVE)
            .retry(RETRY);
        Ok(builder.handle_batch_async(self.batch_ids(), Duration::ZERO, write)?)
    }

    /// A verdict for each id, so that the bus retries only those that an overloaded sink left out.
    async fn write(&self, events: &[Event<Dirty>]) -> Result<Vec<Result<()>>> {
        let generation = &self.generation;
        let mut batch = match self.sort_out(events).await {
            Ok(batch) => batch,
            Err(error) => return generation.report(Stage::Build, Err(error)),
        };
        let is_live = events.iter().any(|event| event.priority() == LIVE);
        if is_live {
            *lock(&self.last_live) = Some(Instant::now());
        }
        let mut outcome = match &self.workers {
            Some(workers) => workers.write(generation, &mut batch, is_live).await,
            None => self.write_in_order(&mut batch, is_live).await,
        };
        let Batch { mut ids, reached, mut unwritten, failed, mut newly_marked, .. } = batch;
        unwritten.extend(ids.drain(reached..));
        failed.iter().for_each(|failed| _ = newly_marked.remove(&failed.rejected.id));
        if let Err(error) = self.mark_as_written(newly_marked.difference(&unwritten)).await {
            return generation.report(Stage::Build, Err(error));
        }
        match self.update_parked(ids.iter().filter(|id| !unwritten.contains(*id)), failed).await {
            Ok(unparked) if unparked.is_empty() => {}
            Ok(unparked) => {
                outcome = outcome.and(Err(no_room_to_park()));
                unwritten.extend(unparked);
            }
            Err(error) => return generation.report(Stage::Build, Err(error)),
        }
        let outcome = generation.report(Stage::Build, outcome);
        let is_done = |event: &Event<Dirty>| !unwritten.contains(id_of(event));
        let bulk = events.iter().filter(|event| event.priority() < LIVE && is_done(event));
        generation.bulk_done.fetch_add(bulk.count() as u64, Relaxed);
        Ok(events
            .iter()
            .map(|event| if is_done(event) { Ok(()) } else { outcome.clone() })
            .collect())
    }

    /// Leaves out what has nothing to write. While a generation is filled with documents that were
    /// read outside their turn, each id that has had a newer state is marked, and spared by those.
    async fn sort_out(&self, events: &[Event<Dirty>]) -> Result<Batch> {
        let (Generation { topics, untouched, .. }, log) = (&*self.generation, &self.journal.log);
        let (duty, is_pushed) = (*self.generation.duty.borrow(), self.is_pushed());
        let ids = Vec::from_iter(events.iter().map(|event| id_of(event).to_owned()));
        if let untouched = &mut *lock(untouched)
            && !untouched.is_empty()
        {
            ids.iter().for_each(|id| _ = untouched.remove(id));
        }
        let may_be_old = |event: &Event<Dirty>| match event.payload() {
            Dirty::Build => is_pushed,
            Dirty::Dumped(_) => true,
            Dirty::Given(_) => false,
        };
        let is_filled = duty.is_filled_out_of_turn();
        let looked_up = if is_filled || events.iter().any(may_be_old) { &ids[..] } else { &[] };
        let (marked, parked) = (
            log.get_many(&topics.marked, looked_up).await?,
            log.get_many(&topics.parked, looked_up).await?,
        );
        let (mut batch, mut to_build, mut marks) =
            (Batch::default(), Vec::new(), Commit::default());
        for (nth, (event, id)) in events.iter().zip(ids).enumerate() {
            let is_held =
                matches!(event.payload(), Dirty::Build) && is_pushed && parked[nth].is_some();
            let is_copy = matches!(event.payload(), Dirty::Build) && duty.is_copied;
            if !may_be_old(event) || is_held {
                // In a client's load, what is held is marked already, or is itself a dump.
                let is_marking = duty.is_copied || is_filled && !is_held;
                if is_marking && marked[nth].as_deref().is_none_or(|mark| mark == NOTHING_WRITTEN) {
                    marks.put(&topics.marked, &id, NOTHING_WRITTEN.into());
                    batch.newly_marked.insert(id.clone());
                }
            } else if marked[nth].is_some() || !is_copy && matches!(event.payload(), Dirty::Build) {
                continue;
            }
            batch.releases_held |= is_held;
            match event.payload() {
                Dirty::Build => to_build.push(id),
                Dirty::Given(body) | Dirty::Dumped(body) => {
                    batch.ids.push(id.clone());
                    batch.given.push(Write { id, json: body.as_deref().map(String::from) });
                }
            }
        }
        batch.ids.append(&mut to_build);
        if !marks.is_empty() {
            log.commit(marks).await?;
        }
        Ok(batch)
    }

    async fn write_in_order(&self, batch: &mut Batch, is_live: bool) -> Result<()> {
        let session = self.generation.sink.session().await?;
        while batch.reached < batch.ids.len() {
            let Built { writes, failed } = match std::mem::take(&mut batch.given) {
                given if given.is_empty() => {
                    self.builder
                        .build_up_to(&batch.ids[batch.reached..], session.preferred_bytes())
                        .await?
                }
                writes => Built { writes, failed: Vec::new() },
            };
            let takes_turns = !is_live && session.has_few_threads() && self.is_lively();
            let turn = OptionFuture::from(takes_turns.then(|| self.bulk_turn.lock())).await;
            // After the read: what passes before a hold is no newer than the hold.
            self.generation.until_free().await;
            self.journal.log.require_lead().await?;
            let count = writes.len() + failed.len();
            let kept = if self.is_pushed() { writes.clone() } else { Vec::new() };
            let written = if writes.is_empty() {
                Ok(Vec::new())
            } else {
                session.clone().write(writes).await
            };
            drop(turn);
            let (rejected, outcome) = match written {
                Ok(rejected) => (rejected, Ok(())),
                Err(SinkError::Partial { cause, unwritten, rejected }) => {
                    batch.unwritten.extend(unwritten);
                    (rejected, Err(Error::Transient(cause)))
                }
                Err(error) => return Err(error.into()),
            };
            let spared = rejected.iter().filter(|it| batch.newly_marked.contains(&it.id));
            self.keep_last_versions(&session, spared.map(|it| it.id.clone()).collect()).await?;
            if batch.releases_held {
                session.clone().commit().await?;
            }
            let kept = kept.into_iter().filter(|_| !rejected.is_empty());
            let mut kept: HashMap<_, _> = kept.map(|write| (write.id, write.json)).collect();
            batch.reached += count;
            let failed = failed.into_iter().chain(rejected);
            batch.failed.extend(
                failed.map(|rejected| Failed { held: kept.remove(&rejected.id), rejected }),
            );
            outcome?;
        }
        Ok(())
    }

    async fn mark_as_written(&self, ids: impl Iterator<Item = &String>) -> Result<()> {
        let mut commit = Commit::default();
        ids.for_each(|id| commit.put(&self.generation.topics.marked, id, Vec::new()));
        // After the switch the marks are cleared, and must stay so.
        if !commit.is_empty() && !self.generation.duty.borrow().is_serving {
            self.journal.log.commit(commit).await?;
        }
        Ok(())
    }

    /// A parked document keeps the version that readers see, in the generation that they go to as well.
    async fn keep_last_versions(&self, session: &Arc<dyn Session>, ids: Vec<String>) -> Result<()> {
        let writes = as_readers_see(&self.generation, &ids).await?;
        if !writes.is_empty() {
            session.clone().write(writes).await?;
        }
        Ok(())
    }
}
