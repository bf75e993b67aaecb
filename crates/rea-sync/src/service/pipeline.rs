//! One source with its indexes, wired up on the bus. Whatever breaks its footing (a new schema, a
//! gap in the changes, a failing disk) is met in one way: stop, look at everything again, start.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures::future::{join_all, try_join_all};
use rea_bus::{Bus, Subscription};
use rea_log::Commit;
use tokio::sync::{oneshot, watch};

use super::writing::Writing;
use super::{StartOptions, followed};
use crate::build::Building;
use crate::config::SourceConfig;
use crate::error::{Error, Result};
use crate::index::{Index, Stage};
use crate::journal::{Journal, POSITIONS, encode};
use crate::plan::Plan;
use crate::resolve::Resolution;
use crate::select::Selector;
use crate::sink::Field;
use crate::source::{self, Barriers, Feed, IndexAccess, Source, capture};

/// How often a source that cannot be followed is looked at again.
const LOOK_AGAIN: Duration = Duration::from_secs(1);
/// An index that is left behind must be loaded again. So the others wait this long for one whose
/// trouble may pass, such as a locked table.
const WAIT_FOR_ALL: Duration = Duration::from_secs(5);
/// As `LOOK_AGAIN`, for indexes that cannot run while others of their source do.
const LOOK_AT_THE_REST: Duration = Duration::from_secs(5);

pub(super) struct Pipeline {
    pub source: SourceConfig,
    pub deployment: String,
    pub indexes: Vec<Arc<Index>>,
    pub bus: Bus,
    pub journal: Journal,
    pub barriers: Barriers,
    /// What its feed last said.
    pub retained_bytes: Mutex<Option<u64>>,
}

struct Running {
    feed: Box<dyn Feed>,
    stages: Vec<(Arc<Resolution>, Writing)>,
    subscriptions: Vec<Subscription>,
}

type Prepared = Result<(Arc<Plan>, IndexAccess)>;

impl Pipeline {
    /// The outcome of the first attempt is left to the caller to log.
    pub async fn supervise(
        self: Arc<Self>,
        options: StartOptions,
        attempted: oneshot::Sender<()>,
        mut stopping: watch::Receiver<bool>,
    ) {
        let (mut attempted, mut force) = (Some(attempted), options.force);
        let mut failing_since = None;
        while !*stopping.borrow() {
            let request = self.barriers.latest_request();
            let waits_for_all =
                failing_since.get_or_insert_with(Instant::now).elapsed() < WAIT_FOR_ALL;
            let (running, problems) = tokio::select! {
                attempted = self.attempt(force, waits_for_all) => attempted,
                _ = stopping.wait_for(|stopping| *stopping) => return,
            };
            let may_pass =
                problems.iter().any(|problem| matches!(problem, Some(Error::Transient(_))));
            self.note(problems, attempted.is_none());
            attempted.take().map(|attempted| attempted.send(()));
            if let Some(running) = running {
                (force, failing_since) = (false, None);
                match self.run(running, &mut stopping).await {
                    Ok(()) => continue,
                    Err(error @ Error::Blocked(_)) => {
                        return self.stay_blocked(error, &mut stopping).await;
                    }
                    Err(error) => self.note(vec![Some(error); self.indexes.len()], true),
                }
            } else if !may_pass {
                // Those who wait are told what is wrong, rather than kept waiting.
                self.barriers.pass(request);
            }
            tokio::select! {
                () = tokio::time::sleep(LOOK_AGAIN) => {}
                () = self.barriers.request_after(request), if !may_pass => {}
                _ = stopping.wait_for(|stopping| *stopping) => return,
            }
        }
    }

    /// What broke a running pipeline and needs a person could be made worse by opening it again.
    async fn stay_blocked(&self, error: Error, stopping: &mut watch::Receiver<bool>) {
        self.note(vec![Some(error); self.indexes.len()], true);
        self.barriers.pass(u64::MAX);
        let _ = stopping.wait_for(|stopping| *stopping).await;
    }

    fn note(&self, problems: Vec<Option<Error>>, logs: bool) {
        for (index, problem) in self.indexes.iter().zip(problems) {
            if logs {
                let _ = index.report(Stage::Start, problem.map_or(Ok(()), Err));
            } else {
                index.record(Stage::Start, problem.as_ref());
            }
        }
    }

    /// Starts the indexes that can run. Also returns, for each index, why it cannot.
    async fn attempt(
        &self,
        force: bool,
        waits_for_all: bool,
    ) -> (Option<Running>, Vec<Option<Error>>) {
        let source = match source::connect(&self.source, &self.deployment).await {
            Ok(source) => source,
            Err(error) => return (None, vec![Some(error); self.indexes.len()]),
        };
        let mut prepared = Vec::new();
        for index in &self.indexes {
            prepared.push(prepare(&*source, index).await);
        }
        let mut problems: Vec<_> =
            prepared.iter().map(|prepared| prepared.as_ref().err().cloned()).collect();
        let passing =
            problems.iter().flatten().find(|problem| matches!(problem, Error::Transient(_)));
        let started = match passing.filter(|_| waits_for_all) {
            Some(error) => Err(error.clone()),
            None if prepared.iter().all(Result::is_err) => return (None, problems),
            None => self.start(&*source, prepared, force).await,
        };
        if let Err(error) = &started {
            problems.iter_mut().filter(|p| p.is_none()).for_each(|p| *p = Some(error.clone()));
        }
        (started.ok(), problems)
    }

    async fn start(
        &self,
        source: &dyn Source,
        prepared: Vec<Prepared>,
        force: bool,
    ) -> Result<Running> {
        let (journal, name) = (&self.journal, &self.source.name);
        // Commits that the last run left on their way must land before anything is read.
        journal.log.commit(Commit::default()).await?;
        let watched = Plan::watched(prepared.iter().flatten().map(|(plan, _)| &**plan));
        let following = source.follow(&watched, journal.get(POSITIONS, name).await?).await?;

        let mut commit = Commit::default();
        commit.put(POSITIONS, name, encode(&following.position));
        let (mut stages, mut selected) = (Vec::new(), Vec::new());
        for (index, prepared) in self.indexes.iter().zip(prepared) {
            let Ok((plan, IndexAccess { resolver, builder, advice, footing })) = prepared else {
                followed::note_left_behind(journal, index.name(), &mut commit).await?;
                continue;
            };
            let is_continuous = following.is_continuous;
            followed::resume(journal, index, &plan, footing, is_continuous, &mut commit).await?;
            advice.iter().for_each(|advice| tracing::warn!("index `{}`: {advice}", index.name()));
            selected.push((index.clone(), plan.clone()));
            let building = Building {
                index: index.clone(),
                builder,
                journal: journal.clone(),
                running: Default::default(),
            };
            let writing =
                Writing { building: Arc::new(building), fields: Field::all_of(&plan.root), force };
            stages.push((
                Arc::new(Resolution {
                    index: index.clone(),
                    plan,
                    resolver,
                    journal: journal.clone(),
                    force,
                    running: Default::default(),
                }),
                writing,
            ));
        }
        journal.log.commit(commit).await?;

        let selector =
            Selector { source: name.clone(), indexes: selected, journal: journal.clone() };
        let mut subscriptions = vec![selector.subscribe(&self.bus)?];
        for (resolution, Writing { building, .. }) in &stages {
            subscriptions
                .extend([resolution.subscribe(&self.bus)?, building.subscribe(&self.bus)?]);
        }
        Ok(Running { feed: following.feed, stages, subscriptions })
    }

    /// A feed watches only its own tables, so it would miss the grant or the migration that mends
    /// an index which was left behind.
    async fn until_another_can_run(&self) {
        loop {
            tokio::time::sleep(LOOK_AT_THE_REST).await;
            let Ok(source) = source::connect(&self.source, &self.deployment).await else {
                continue;
            };
            for index in &self.indexes {
                let is_behind = index.health.borrow().start_problem().is_some();
                if is_behind && prepare(&*source, index).await.is_ok() {
                    return;
                }
            }
        }
    }

    /// Returns, with nothing of it left running, when it is time to stop or to start anew.
    async fn run(&self, running: Running, stopping: &mut watch::Receiver<bool>) -> Result<()> {
        let Running { mut feed, stages, subscriptions } = running;
        let (bus, barriers) = (&self.bus, &self.barriers);
        let ending = watch::Sender::new(false);
        let finding = async {
            let resolving =
                try_join_all(stages.iter().map(|(resolution, _)| resolution.run(bus, barriers)));
            let outcome = tokio::select! {
                ended = capture(&mut *feed, &self.source.name, bus, barriers, &self.retained_bytes) => ended,
                () = self.until_another_can_run(), if stages.len() < self.indexes.len() => Ok(()),
                failed = resolving => failed.map(drop),
                _ = stopping.wait_for(|stopping| *stopping) => Ok(()),
            };
            ending.send_replace(true);
            outcome
        };
        let writing = join_all(stages.iter().map(|(_, writing)| writing.run(bus, &ending)));
        let (outcome, _) = tokio::join!(finding, writing);
        join_all(subscriptions.into_iter().map(Subscription::abort)).await;
        self.indexes.iter().for_each(|index| index.clear_running_stages());
        if *stopping.borrow() {
            feed.finish().await;
        }
        outcome
    }
}

async fn prepare(source: &dyn Source, index: &Index) -> Prepared {
    let plan = Arc::new(Plan::new(&index.config, source.catalog())?);
    let access = source.open_index(plan.clone()).await?;
    source.require_watched(&Plan::watched([&*plan]))?;
    Ok((plan, access))
}
