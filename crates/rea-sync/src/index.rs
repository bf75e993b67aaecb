//! One index of a running service: what its stages share, and how it is doing.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use rea_bus::Retry;
use tokio::sync::watch;

use crate::config::IndexConfig;
use crate::error::{Error, Result};
use crate::journal::Topics;
use crate::sink::{IndexReader, Sink};
use crate::source::Barriers;

/// An outage is never a reason to give up on a change.
pub(crate) const RETRY: Retry =
    Retry::forever().backoff(Duration::from_millis(100), Duration::from_secs(5));

pub(crate) struct Index {
    pub config: IndexConfig,
    pub topics: Topics,
    pub sink: Arc<dyn Sink>,
    pub reader: Arc<dyn IndexReader>,
    pub health: watch::Sender<Health>,
    /// Passed once the sink has been looked at, and any load that this calls for is in the log; or
    /// once `health` says why that needs a person.
    pub probes: Barriers,
    /// Counts the times that work already done, or logged, was replaced by a load with a later origin.
    pub setbacks: AtomicU64,
    /// What the sink last said, for when it does not answer.
    pub last_count: AtomicU64,
    is_open: AtomicBool,
}

/// The parts that can fail, each on its own.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Stage {
    Start,
    Sink,
    Sweep,
    Select,
    Resolve,
    Build,
    Commit,
}

#[derive(Default)]
pub(crate) struct Health {
    problems: std::collections::BTreeMap<Stage, Error>,
    pub last_error: Option<String>,
}

impl Health {
    /// What is wrong now; what needs a person comes first.
    pub fn problem(&self) -> Option<&Error> {
        self.problems.values().min_by_key(|error| matches!(error, Error::Transient(_)))
    }

    /// Why the index is not running at all.
    pub fn start_problem(&self) -> Option<&Error> {
        self.problems.get(&Stage::Start)
    }

    pub fn is_failing(&self, stage: Stage) -> bool {
        self.problems.contains_key(&stage)
    }

    pub fn needs_a_person(&self) -> bool {
        self.problem().is_some_and(Error::needs_a_person)
    }
}

impl Index {
    pub fn new(config: &IndexConfig, sink: Arc<dyn Sink>, reader: Arc<dyn IndexReader>) -> Self {
        let (health, probes, setbacks, last_count, is_open) = Default::default();
        let (topics, config) = (Topics::of(&config.name), config.clone());
        Self { config, topics, sink, reader, health, probes, setbacks, last_count, is_open }
    }

    /// Whether its sink has a session, so that the log holds all the work that it needs.
    pub fn is_open(&self) -> bool {
        self.is_open.load(SeqCst)
    }

    pub fn set_open(&self, is_open: bool) {
        self.is_open.store(is_open, SeqCst);
    }

    pub fn name(&self) -> &str {
        &self.config.name
    }

    /// Notes how a stage's last attempt went. Returns whether that is news.
    pub fn record(&self, stage: Stage, error: Option<&Error>) -> bool {
        self.health.send_if_modified(|health| {
            let Some(error) = error else { return health.problems.remove(&stage).is_some() };
            health.last_error = Some(error.to_string());
            health.problems.insert(stage, error.clone()).as_ref() != Some(error)
        })
    }

    /// As `record`, and logs news, so that an outage takes two lines however long it lasts.
    pub fn report<T>(&self, stage: Stage, outcome: Result<T>) -> Result<T> {
        let error = outcome.as_ref().err();
        match (self.record(stage, error), error) {
            (true, Some(error)) => tracing::warn!("index `{}`: {error}", self.name()),
            (true, None) => tracing::info!("index `{}` is working again", self.name()),
            (false, _) => {}
        }
        outcome
    }

    /// Forgets the problems of stages that have stopped.
    pub fn clear_running_stages(&self) {
        self.health.send_modify(|health| health.problems.retain(|stage, _| *stage == Stage::Start));
    }
}
