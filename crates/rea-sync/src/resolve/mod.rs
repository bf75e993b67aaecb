//! The third stage: links become documents' ids, a page at a time, back into the log.
//!
//! Each generation has three lanes, so that a small change never waits for a large job: links, large
//! fan-outs, and loads. A step takes a lane's tasks from the log, works off about a page, and
//! commits the ids together with the tasks that are left; so a crash costs one step at most.

mod step;
mod task;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use rea_bus::{Bus, Event, Subscription};
use tokio::sync::watch;

use crate::error::{Error, Result};
use crate::index::{Generation, Index, RETRY, Stage};
use crate::journal::{Journal, Queue};
use crate::plan::{JoinId, Outline};
use crate::reconcile::{Comparison, Condition};
use crate::sink::Ids;
use crate::value::{Value, Values, id_of};
pub(crate) use task::{Task, append_tasks, append_unpark};

/// A lane rests while this many of its ids are in the log. Meanwhile its pending tasks pile up, and
/// are merged; and the log holds little of a large job. Bulk ids stay until the sink's next commit.
const ENOUGH_LIVE_IDS: u64 = 32_768;
const ENOUGH_BULK_IDS: u64 = 262_144;
const BUILD_LANES_PER_FILL: u64 = 4;
const FEW_BULK_IDS: u64 = 1_024;
/// Between two rounds of loads and sweeps. Deletions that were held back are then counted again.
const LONGEST_REST: Duration = Duration::from_secs(30);

/// A source's answers about one index's keys. Each page is in the order of the links, and then of
/// the rows' cursors.
#[async_trait]
pub(crate) trait Resolver: Send + Sync {
    /// The rows on the near side of `join` that match these links, with their `columns_above`.
    async fn parents(
        &self,
        join: JoinId,
        links: Vec<Values>,
        after: Option<Values>,
        limit: usize,
    ) -> Result<Vec<Found>>;

    /// About `count` of all the ids there are, from where an earlier page has ended.
    async fn ids(&self, from: Option<Values>, count: usize) -> Result<Ids<Values>>;

    /// How many rows the root table has.
    async fn count(&self) -> Result<u64>;

    /// Those of `ids` that no row of the root table has, byte for byte.
    async fn missing(&self, ids: Vec<String>) -> Result<Vec<String>>;
}

pub(crate) struct Found {
    /// Which of the links it matched.
    pub matched: usize,
    /// Pass it as `after` to go on behind this row.
    pub cursor: Values,
    pub values: Values,
}

impl Found {
    /// One that is its own cursor.
    pub fn id(matched: usize, id: Value) -> Self {
        let values = Values::from([id]);
        Self { matched, cursor: values.clone(), values }
    }

    /// From a page of a table's keys, for which `count` were asked.
    pub fn listing(mut page: Vec<Self>, count: usize) -> Ids<Values> {
        let ids = Vec::from_iter(page.iter().map(|row| id_of(&row.values)));
        Ids { next: page.pop().filter(|_| ids.len() == count).map(|last| last.cursor), ids }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Lane {
    Links,
    FanOuts,
    Loads,
}

pub(crate) struct Resolution {
    pub generation: Arc<Generation>,
    pub outline: Outline,
    /// What a copy is made of.
    pub index: Arc<Index>,
    pub resolver: Arc<dyn Resolver>,
    pub comparison: Arc<Comparison>,
    /// `None` if a refill deletes nothing.
    pub cleanup: Option<Condition>,
    pub journal: Journal,
    /// Whether much of the index may be deleted with no logged deletes behind it.
    pub force: bool,
    /// Of the next stage. Many go through ids faster, and need more of them ready.
    pub lanes: u64,
    /// `run` holds its one receiver.
    pub running: watch::Sender<()>,
}

impl Resolution {
    fn topic(&self) -> String {
        format!("resolve.{}", self.generation.key)
    }

    /// A lane's tasks, and the topic that its ids go to.
    fn topics(&self, lane: Lane) -> (&Queue, &str) {
        let topics = &self.generation.topics;
        match lane {
            Lane::Links => (&topics.links, &topics.live_ids),
            Lane::FanOuts => (&topics.fan_outs, &topics.bulk_ids),
            Lane::Loads => (&topics.loads, &topics.bulk_ids),
        }
    }

    /// Steps run as a handler, so that the bus retries them.
    pub fn subscribe(self: &Arc<Self>, bus: &Bus) -> Result<Subscription> {
        let this = self.clone();
        let step = move |lane: Event<Lane>| {
            let this = this.clone();
            async move {
                // A step may be waiting for stages that have stopped. Dropping it loses nothing.
                tokio::select! {
                    outcome = this.step(lane.into_payload()) => this.generation.report(Stage::Resolve, outcome),
                    () = this.running.closed() => Ok(()),
                }
            }
        };
        Ok(bus
            .subscribe(&self.topic())
            .name(self.topic())
            .concurrency(3)
            .retry(RETRY)
            .handle_async(step)?)
    }

    /// Asks for a step whenever a lane has work. It ends only on an error.
    pub async fn run(&self, bus: &Bus) -> Result<Infallible> {
        let _running = self.running.subscribe();
        let run = |lane| self.run_lane(lane, bus);
        Ok(tokio::try_join!(run(Lane::Links), run(Lane::FanOuts), run(Lane::Loads))?.0)
    }

    /// Meanwhile the fan-outs of a row that keeps changing are merged, and its ids are queued once.
    async fn until_last_round_is_written(&self) -> Result<()> {
        let (topics, log) = (&self.generation.topics, &self.journal.log);
        let (ids, others) =
            ([&*topics.bulk_ids], [&*topics.fan_outs.current, &topics.loads.current]);
        tokio::select! {
            few = log.wait_for(&ids, |backlog| backlog.items < FEW_BULK_IDS) => Ok(few?),
            begun = log.wait_for(&others, |backlog| backlog.oldest_origin.is_some()) => Ok(begun?),
        }
    }

    async fn run_lane(&self, lane: Lane, bus: &Bus) -> Result<Infallible> {
        let ((queue, ids), log, topic) = (self.topics(lane), &self.journal.log, self.topic());
        let enough = if lane == Lane::Links { ENOUGH_LIVE_IDS } else { ENOUGH_BULK_IDS };
        let enough = enough * self.lanes.div_ceil(BUILD_LANES_PER_FILL);
        let mut may_be_behind = lane == Lane::Loads;
        let mut round_began = None;
        loop {
            log.wait_for(&queue.both(), |backlog| backlog.oldest_origin.is_some()).await?;
            if std::mem::take(&mut may_be_behind) {
                // Deletes that were logged go first, so that an audit does not take them for losses.
                let _hurry = self.generation.hurry();
                self.generation.source.barriers.wait().await;
                self.journal
                    .drained(&self.generation.topics.live(), self.journal.new_origin())
                    .await?;
            }
            let has_disk = |bytes| lane == Lane::Links || bytes < self.generation.bulk_bytes().1;
            log.wait_for(&[ids], |backlog| backlog.items < enough && has_disk(backlog.bytes))
                .await?;
            if lane == Lane::FanOuts {
                self.until_last_round_is_written().await?;
            }
            let began = *round_began.get_or_insert_with(Instant::now);
            let delivery = bus.event(&topic, lane).key(lane as u8).publish_tracked().await?.await;
            if !delivery.is_handled() {
                return Err(Error::Transient(format!(
                    "a step of {} was not taken",
                    self.generation
                )));
            }
            if lane != Lane::Loads || log.backlog(&[&queue.current]).await?.oldest_origin.is_some()
            {
                continue;
            }
            round_began = None;
            // An audit that holds back puts itself among the pending tasks again.
            may_be_behind = self.generation.health.borrow().is_failing(Stage::Sweep);
            // Cascades can ask for one round after another; resting leaves the database time for its users.
            let rest = if may_be_behind { LONGEST_REST } else { began.elapsed() / 2 };
            let is_refilled = self.generation.duty.borrow().is_refilled;
            let refill_begins = self.generation.until(|duty| duty.is_refilled && !is_refilled);
            let _ = tokio::time::timeout(rest.min(LONGEST_REST), refill_begins).await;
        }
    }
}
