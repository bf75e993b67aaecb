//! How an index is doing.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Parked, ParkedDocuments};
use crate::error::{Error, Result};
use crate::index::{Generation, Index, Lineup, Obstacle, Progress, Stage, Verification, Way};
use crate::journal::{ALERTS, age, now, unpublished};
use crate::lock;

const PARKED_SHOWN: u32 = 20;
const COUNT_PATIENCE: Duration = Duration::from_secs(2);

/// One index at one moment.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct IndexStatus {
    /// The index.
    pub name: String,
    /// Its tenant.
    pub tenant: Option<String>,
    /// What it is doing.
    pub state: IndexState,
    /// How many documents can be found in it; while its sink does not answer, the last known number.
    pub documents: u64,
    /// How many documents and links are known to need work. A large fan-out shows only in part.
    pub backlog: u64,
    /// What the work and the parked documents of all its generations take in the log.
    pub backlog_bytes: u64,
    /// What they may take.
    pub backlog_budget_bytes: u64,
    /// How long the oldest unfinished work has waited, in seconds.
    pub lag_seconds: f64,
    /// How much log its source keeps for rea, if that is PostgreSQL.
    pub retained_bytes: Option<u64>,
    /// How many of its source's row changes wait to be published, if it publishes them.
    pub unpublished: Option<u64>,
    /// How many documents could not be built or written.
    pub parked: u64,
    /// The first few of those.
    pub parked_documents: Vec<Parked>,
    /// What is wrong now or, if nothing is, what last went wrong since the start.
    pub last_error: Option<String>,
    /// Why it may be wrong, though it has no source to be mended from.
    pub alert: Option<String>,
    /// The generation that readers use, which all of the above is about.
    pub generation: u32,
    /// Whether that differs from the file, because a rebuild was cancelled or rolled back.
    pub differs_from_file: bool,
    /// A rebuild or rollback that has not switched yet.
    pub rebuild: Option<RebuildStatus>,
    /// The standby, or the generation that readers have left.
    pub other: Option<OtherGeneration>,
    /// A verification that runs.
    pub verifying: Option<Progress>,
    /// The last one that has ended.
    pub verification: Option<Verification>,
}

/// The generation that readers are to go to.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RebuildStatus {
    /// Its number.
    pub generation: u32,
    /// What it is doing.
    pub state: RebuildState,
    /// Whether readers are going back to it.
    pub is_rollback: bool,
    /// How far its load has got.
    #[serde(flatten)]
    pub progress: Progress,
    /// The most documents that it may load in a second.
    pub rate_limit: Option<u32>,
    /// How many of its documents could not be built or written.
    pub parked: u64,
    /// What keeps it from the switch.
    pub problem: Option<String>,
}

/// What a rebuild is doing.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum RebuildState {
    /// It is loading, or catching up.
    Filling,
    /// It waits for a client to finish its load.
    Receiving,
    /// It is full, and a check holds the switch back.
    Held,
    /// Something fails that may pass, and is being retried.
    Retrying,
    /// It waits for a person.
    Blocked,
    /// Its definition does not fit the database.
    Misconfigured,
}

/// A generation that is written, and not read.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct OtherGeneration {
    /// Its number.
    pub generation: u32,
    /// What it is doing.
    pub state: IndexState,
    /// Whether `rollback` can go to it.
    pub can_roll_back: bool,
    /// When it is deleted; `None` for a standby.
    pub seconds_left: Option<f64>,
    /// What is wrong with it now.
    pub problem: Option<String>,
}

/// What an index is doing.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum IndexState {
    /// It has every change that has been read.
    Ready,
    /// It is applying changes.
    Syncing,
    /// It is going through all of its rows, and applying changes meanwhile.
    Loading,
    /// Someone has paused it.
    Paused,
    /// Something fails that may pass, and is being retried.
    Retrying,
    /// It waits for a person.
    Blocked,
    /// Its definition does not fit the database.
    Misconfigured,
}

impl IndexState {
    pub(super) fn of(generation: &Generation) -> Self {
        state(generation, problem(generation).as_ref())
    }

    /// Whether nothing is wrong with it now.
    pub fn is_working(self) -> bool {
        matches!(self, Self::Ready | Self::Syncing | Self::Loading | Self::Paused)
    }
}

impl IndexStatus {
    pub(super) async fn of(index: &Index) -> Result<Self> {
        let lineup = index.lineup();
        let (serving, log) = (&lineup.serving, &index.journal().log);
        let is_open = serving.is_open();
        let backlog = log.backlog(&serving.topics.all()).await?;
        let parked = ParkedDocuments::new(index.journal(), &serving.config, Some(&lineup.roster));
        let count_error = recount(index, serving).await.err().filter(|_| is_open);
        let (problem, last_error) =
            (problem(serving).or(count_error), serving.health.borrow().last_error.clone());
        let bytes = |it: &Arc<Generation>| {
            log.total(&[it.topics.all(), it.topics.spaces().into()].concat()).bytes
        };
        let publishing =
            serving.source.config.as_ref().filter(|source| source.publishing.is_some());
        let retained_bytes = *lock(&serving.source.retained_bytes);
        Ok(Self {
            name: index.name().into(),
            tenant: serving.config.budget.as_ref().map(|budget| budget.tenant.clone()),
            backlog_bytes: lineup.all().iter().map(bytes).sum(),
            backlog_budget_bytes: serving.config.share.disk,
            alert: index.journal().get(ALERTS, &serving.key).await?,
            state: state(serving, problem.as_ref()),
            documents: index.last_count.load(Relaxed),
            backlog: backlog.items,
            lag_seconds: backlog
                .oldest_origin
                .map_or(0.0, |origin| age(origin).as_millis() as f64 / 1e3),
            retained_bytes,
            unpublished: publishing.map(|source| log.total(&[&unpublished(&source.name)]).items),
            parked: serving.parked() + parked.unread_messages(),
            parked_documents: parked.of_serving().list(None, PARKED_SHOWN).await?,
            last_error: problem
                .filter(|_| !lineup.roster.is_paused)
                .map(|it| it.to_string())
                .or(last_error),
            generation: serving.number,
            differs_from_file: lineup.has_declined(),
            rebuild: RebuildStatus::of(index, &lineup),
            other: OtherGeneration::of(&lineup),
            verifying: index.verifying.progress(),
            verification: index.last_verification().await?,
        })
    }
}

impl RebuildStatus {
    fn of(index: &Index, lineup: &Lineup) -> Option<Self> {
        let (next, rebuild) = lineup.next().zip(lineup.roster.rebuild())?;
        let own = next.health.borrow().problem().cloned().map(Obstacle::Failed);
        let (state, problem) = match own.or(index.rebuilding.obstacle()) {
            Some(Obstacle::Held(_)) | None if rebuild.way == (Way::Load { is_finished: false }) => {
                (RebuildState::Receiving, None)
            }
            None => (RebuildState::Filling, None),
            Some(Obstacle::Held(reason)) => (RebuildState::Held, Some(reason)),
            Some(Obstacle::Failed(Error::Transient(cause))) => {
                (RebuildState::Retrying, Some(cause))
            }
            Some(Obstacle::Failed(Error::Blocked(cause))) => (RebuildState::Blocked, Some(cause)),
            Some(Obstacle::Failed(Error::Invalid(cause))) => {
                (RebuildState::Misconfigured, Some(cause))
            }
        };
        Some(Self {
            generation: next.number,
            state,
            is_rollback: rebuild.way == Way::Rollback,
            progress: index.rebuilding.progress(),
            rate_limit: rebuild.options.rate.filter(|rate| *rate > 0),
            parked: next.parked(),
            problem,
        })
    }
}

impl OtherGeneration {
    fn of(lineup: &Lineup) -> Option<Self> {
        let other = lineup.other.as_ref().filter(|_| lineup.next().is_none())?;
        let problem = other.health.borrow().problem().cloned();
        let has_served = lineup.roster.other.as_ref().is_some_and(|other| other.left.is_some());
        Some(Self {
            generation: other.number,
            state: state(other, problem.as_ref()),
            can_roll_back: has_served && !problem.as_ref().is_some_and(Error::needs_a_person),
            seconds_left: lineup
                .grace_ends()
                .map(|ends| ends.saturating_sub(now()).as_secs_f64().round()),
            problem: problem.map(|problem| problem.to_string()),
        })
    }
}

fn problem(generation: &Generation) -> Option<Error> {
    let waits_for_kafka = generation.journal.log.trouble().map(Error::from);
    waits_for_kafka.or_else(|| generation.health.borrow().problem().cloned())
}

fn state(generation: &Generation, problem: Option<&Error>) -> IndexState {
    let Generation { journal, topics, .. } = generation;
    let has_work = |topics: &[&str]| journal.log.total(topics).bytes > 0;
    match problem {
        _ if generation.duty.borrow().is_paused => IndexState::Paused,
        Some(Error::Invalid(_)) => IndexState::Misconfigured,
        Some(Error::Blocked(_)) => IndexState::Blocked,
        Some(Error::Transient(_)) => IndexState::Retrying,
        None if !generation.is_open() || has_work(&topics.loads.both()) => IndexState::Loading,
        None if has_work(&topics.all()) => IndexState::Syncing,
        None => IndexState::Ready,
    }
}

/// A sink that is silent is left to the generation's own task to report.
async fn recount(index: &Index, serving: &Generation) -> Result<()> {
    if !serving.health.borrow().is_failing(Stage::Sink)
        && let Ok(count) =
            tokio::time::timeout(COUNT_PATIENCE, serving.equipment.reader.count()).await
    {
        index.last_count.store(count?, Relaxed);
    }
    Ok(())
}
