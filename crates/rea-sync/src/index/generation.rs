//! One generation of an index in a running service: what its stages share, and how it is doing.

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rea_bus::Retry;
use rea_log::Commit;
use tokio::sync::watch;
use tokio::time::Instant;

use super::roster::Member;
use super::{Context, Equipment, Upstream};
use crate::config::{Definition, IndexConfig};
use crate::error::{Error, Result};
use crate::journal::{ALERTS, Journal, Topics, encode, generation_key};
use crate::reconcile::Comparison;
use crate::sink::{IndexReader, Sink};
use crate::source::Barriers;

/// An outage is never a reason to give up on a change.
pub(crate) const RETRY: Retry =
    Retry::forever().backoff(Duration::from_millis(100), Duration::from_secs(5));
/// How long a wait allows an owner for the documents that it has not given so far.
const RETRY_WITHIN: Duration = Duration::from_secs(2);

pub(crate) struct Generation {
    pub equipment: Arc<Equipment>,
    pub config: Arc<IndexConfig>,
    pub number: u32,
    /// The file's, or one from before an edit.
    pub definition: Definition,
    /// Names it in the log and on the bus.
    pub key: String,
    pub topics: Topics,
    pub journal: Journal,
    pub source: Arc<Upstream>,
    pub duty: watch::Sender<Duty>,
    pub sink: Arc<dyn Sink>,
    pub reader: Arc<dyn IndexReader>,
    pub health: watch::Sender<Health>,
    /// Passed once the sink has been looked at, and any load that this calls for is in the log; or
    /// once `health` says why that needs a person.
    pub probes: Barriers,
    /// Passed once its owner has been asked again for the documents that it has not given.
    pub retries: Barriers,
    /// Set from when a full backlog asks for a reconcile until one may have begun.
    pub has_reconcile_pending: AtomicBool,
    /// Held by its stages. It is handed on to the one that replaces it at an edit of the file.
    pub turn: Arc<tokio::sync::Mutex<()>>,
    /// Its stages hold a receiver, unless they are paused.
    pub active: watch::Sender<()>,
    /// Whoever goes through the whole index at full speed holds a receiver.
    pub busy: watch::Sender<()>,
    /// Counts the times that work already done, or logged, was replaced by a load with a later origin.
    pub setbacks: AtomicU64,
    /// Counts the loads for missed changes. They undo nothing, so an earlier wait need not cover them.
    pub gaps: AtomicU64,
    /// How many ids of loads and fan-outs this process has dealt with.
    pub bulk_done: AtomicU64,
    /// Whether its sink has said that it would get another mapping now.
    pub is_outdated: AtomicBool,
    /// Set while its stages run.
    pub comparison: watch::Sender<Option<Arc<Comparison>>>,
    /// Ids that are taken out of this set as they are built.
    pub untouched: Mutex<HashSet<String>>,
    /// Whoever may write to its topics or its sink holds a receiver. It is handed on too.
    pub workers: watch::Sender<()>,
    /// Each job that a worker has holds a receiver.
    pub delegated: watch::Sender<()>,
    /// Whoever cannot wait for the sink to rest between commits holds a receiver.
    hurried: watch::Sender<()>,
    hurry_begun: tokio::sync::Notify,
    is_open: AtomicBool,
}

/// What its index wants of it.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(crate) struct Duty {
    pub is_serving: bool,
    pub is_refilled: bool,
    /// It is filled with the documents that readers see, as they were only pushed.
    pub is_copied: bool,
    pub is_dumped_into: bool,
    pub is_paused: bool,
    /// It is retired, replaced, or no longer in the file.
    pub has_ended: bool,
    /// Its part of its index's `backlog`.
    pub disk_bytes: u64,
    /// For loads and fan-outs, in documents a second.
    pub rate: Option<u32>,
    pub hold: Hold,
}

impl Duty {
    /// Whether it is being filled with documents that were read outside their ids' turns.
    pub fn is_filled_out_of_turn(&self) -> bool {
        self.is_copied || self.is_dumped_into
    }
}

/// Where its documents come from.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Origin {
    Tables,
    Pulled,
    Pushed,
}

/// While it is held, documents that have been read are not written.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(crate) enum Hold {
    #[default]
    Free,
    Until(Instant),
    Held,
}

/// The parts that can fail, each on its own.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Stage {
    Start,
    Pause,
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
}

impl Generation {
    /// `earlier` is the one that it replaces at an edit of the file.
    pub fn new(
        equipment: &Arc<Equipment>,
        Member { number, definition }: &Member,
        context: &Context,
        earlier: Option<&Self>,
    ) -> Arc<Self> {
        let config = &equipment.config;
        // The file's own knows its lines.
        let definition =
            if *definition == config.definition { &config.definition } else { definition };
        let (key, source) =
            (generation_key(&config.name, *number), context.source(definition.source(config)));
        let (sink, reader) = equipment.shelf.clone().generation(*number);
        let (duty, health, probes, retries, setbacks, bulk_done, is_outdated) = Default::default();
        let (comparison, untouched, hurried, hurry_begun, is_open) = Default::default();
        let (has_reconcile_pending, active, busy, gaps, delegated) = Default::default();
        let (turn, workers) =
            earlier.map(|it| (it.turn.clone(), it.workers.clone())).unwrap_or_default();
        let generation = Self {
            equipment: equipment.clone(),
            config: config.clone(),
            number: *number,
            definition: definition.clone(),
            topics: Topics::of(&key),
            key,
            journal: context.journal.clone(),
            source: source.clone().unwrap_or_else(|| Upstream::new(None)),
            duty,
            sink,
            reader,
            health,
            probes,
            retries,
            has_reconcile_pending,
            turn,
            active,
            busy,
            setbacks,
            gaps,
            bulk_done,
            is_outdated,
            comparison,
            untouched,
            workers,
            delegated,
            hurried,
            hurry_begun,
            is_open,
        };
        if source.is_none() {
            let problem = format!(
                "its earlier source `{}` is no longer in the file",
                generation.source_name()
            );
            generation.record(Stage::Start, Some(&Error::Blocked(problem)));
            generation.source.barriers.pass(u64::MAX);
        }
        Arc::new(generation)
    }

    /// Its stages stop, and what it is held for stays so.
    pub fn end(&self) {
        self.duty.send_modify(|duty| duty.has_ended = true);
        self.source.joined.send_replace(());
    }

    pub fn source_name(&self) -> &str {
        self.definition.source(&self.config)
    }

    pub fn origin(&self) -> Origin {
        match (&self.definition, &self.config.pull) {
            (Definition::Tables { .. }, _) => Origin::Tables,
            (Definition::Supplied, Some(_)) => Origin::Pulled,
            (Definition::Supplied, None) => Origin::Pushed,
        }
    }

    /// Whether something other than the index itself knows which documents there are.
    pub fn can_list(&self) -> bool {
        self.origin() == Origin::Tables
            || self.equipment.puller.as_ref().is_some_and(|it| it.lists())
    }

    /// What its live changes take in the log, and what they may: half of its part.
    pub fn live_bytes(&self) -> (u64, u64) {
        self.bytes(&[self.topics.live(), self.topics.fan_outs.both().into()].concat(), 2)
    }

    /// The same for loads: a quarter.
    pub fn bulk_bytes(&self) -> (u64, u64) {
        self.bytes(&self.topics.bulk(), 4)
    }

    /// The same for parked documents and marks: a quarter.
    pub fn aside_bytes(&self) -> (u64, u64) {
        self.bytes(&self.topics.spaces(), 4)
    }

    fn bytes(&self, names: &[&str], parts: u64) -> (u64, u64) {
        (self.journal.log.total(names).bytes, self.duty.borrow().disk_bytes / parts)
    }

    /// It grows whenever a load is found to be owed.
    pub fn loads_owed(&self) -> u64 {
        self.setbacks.load(SeqCst) + self.gaps.load(SeqCst)
    }

    pub fn parked(&self) -> u64 {
        self.journal.log.total(&[&self.topics.parked]).items
    }

    /// It stands until a full load replaces the generation.
    pub async fn raise_alert(&self, cause: &str) -> Result<()> {
        let alert =
            format!("{cause}; send a full load, or accept it as it is with `rea run --force`");
        self.warn(format_args!("{alert}"));
        let mut commit = Commit::default();
        commit.put(ALERTS, &self.key, encode(&alert));
        Ok(self.journal.log.commit(commit).await?)
    }

    pub fn warn(&self, line: std::fmt::Arguments<'_>) {
        self.equipment.tenant.warn(format_args!("{self}: {line}"));
    }

    pub fn info(&self, line: std::fmt::Arguments<'_>) {
        self.equipment.tenant.info(format_args!("{self}: {line}"));
    }

    /// Returns once all that was committed before the call is searchable in it, or with what needs
    /// a person. Later writes do not prolong it.
    pub async fn caught_up(&self) -> Result<Result<()>> {
        let paused = |health: &Health| health.problems.get(&Stage::Pause).cloned();
        tokio::select! {
            biased;
            problem = self.problem(paused) => return Ok(Err(problem)),
            // This also has a pipeline that is held up look again, so `health` is fresh.
            () = self.source.barriers.wait() => {}
        }
        let cannot_start = |health: &Health| {
            paused(health)
                .or_else(|| health.start_problem().filter(|e| e.needs_a_person()).cloned())
        };
        if self.origin() == Origin::Pulled && self.parked() > 0 && self.is_open() {
            let _ = tokio::time::timeout(RETRY_WITHIN, self.retries.wait()).await;
        }
        loop {
            let setbacks = self.setbacks.load(SeqCst);
            tokio::select! {
                biased;
                problem = self.problem(cannot_start) => return Ok(Err(problem)),
                () = self.probes.wait() => {}
            }
            if let Err(problem) = self.drained().await? {
                return Ok(Err(problem));
            }
            if self.setbacks.load(SeqCst) == setbacks {
                return Ok(Ok(()));
            }
        }
    }

    /// Waits for the work that the log holds for it now, or returns what needs a person.
    pub async fn drained(&self) -> Result<Result<()>> {
        let stuck = |health: &Health| health.problem().filter(|e| e.needs_a_person()).cloned();
        let (topics, now) = (self.topics.all(), self.journal.new_origin());
        tokio::select! {
            biased;
            problem = self.problem(stuck) => Ok(Err(problem)),
            drained = self.journal.drained(&topics, now) => drained.map(Ok),
        }
    }

    async fn problem(&self, find: impl Fn(&Health) -> Option<Error>) -> Error {
        let mut found = None;
        let mut health = self.health.subscribe();
        let is_found = |health: &Health| {
            found = find(health);
            found.is_some()
        };
        let _ = health.wait_for(is_found).await;
        found.expect("the sender is `self`'s, so the wait cannot fail")
    }

    pub async fn until_failing(&self) {
        self.problem(|health| health.problem().cloned()).await;
    }

    pub async fn until(&self, holds: impl Fn(&Duty) -> bool) {
        let _ = self.duty.subscribe().wait_for(holds).await;
    }

    pub async fn until_free(&self) {
        loop {
            let hold = self.duty.borrow().hold;
            let changed = self.until(|duty| duty.hold != hold);
            match hold {
                Hold::Free => return,
                Hold::Held => changed.await,
                Hold::Until(end) if end <= Instant::now() => return,
                Hold::Until(end) => drop(tokio::time::timeout_at(end, changed).await),
            }
        }
    }

    /// A worker reads later than this, so a hold is whole only once each result has been dropped.
    pub async fn until_free_to_delegate(&self) -> watch::Receiver<()> {
        loop {
            self.until_free().await;
            let delegated = self.delegated.subscribe();
            if self.duty.borrow().hold != Hold::Held {
                return delegated;
            }
        }
    }

    /// While the result lives, its sink does not rest between commits.
    pub fn hurry(&self) -> watch::Receiver<()> {
        let hurry = self.hurried.subscribe();
        self.hurry_begun.notify_waiters();
        hurry
    }

    pub async fn until_hurried(&self) {
        let begun = self.hurry_begun.notified();
        if self.hurried.is_closed() {
            begun.await;
        }
    }

    /// Whether its sink has a session, so that the log holds all the work that it needs.
    pub fn is_open(&self) -> bool {
        self.is_open.load(SeqCst)
    }

    pub fn set_open(&self, is_open: bool) {
        self.is_open.store(is_open, SeqCst);
    }

    /// Notes how a stage's last attempt went. Returns whether that is news.
    pub fn record(&self, stage: Stage, error: Option<&Error>) -> bool {
        self.health.send_if_modified(|health| {
            let Some(error) = error else { return health.problems.remove(&stage).is_some() };
            if stage != Stage::Pause {
                health.last_error = Some(error.to_string());
            }
            health.problems.insert(stage, error.clone()).as_ref() != Some(error)
        })
    }

    /// As `record`, and logs news, so that an outage takes two lines however long it lasts.
    pub fn report<T>(&self, stage: Stage, outcome: Result<T>) -> Result<T> {
        let error = outcome.as_ref().err();
        match (self.record(stage, error), error) {
            (true, Some(error)) => self.warn(format_args!("{error}")),
            (true, None) => self.equipment.tenant.info(format_args!("{self} is working again")),
            (false, _) => {}
        }
        outcome
    }

    /// Forgets the problems of stages that have stopped.
    pub fn clear_running_stages(&self) {
        self.health.send_modify(|health| {
            health.problems.retain(|stage, _| matches!(stage, Stage::Start | Stage::Pause))
        });
    }
}

impl std::fmt::Display for Generation {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        if !self.duty.borrow().is_serving {
            write!(f, "generation {} of ", self.number)?;
        }
        write!(f, "index `{}`", self.config.name)
    }
}
