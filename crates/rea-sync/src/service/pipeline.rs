//! One source with the generations that follow it, wired up on the bus. Whatever breaks its footing
//! (a new schema, a gap in the changes, a failing disk) is met in one way: stop, look at everything
//! again, start. Generations come and go without that, so a rebuild delays nobody's changes.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use rea_bus::{Bus, Subscription};
use rea_log::Commit;
use tokio::sync::{oneshot, watch};
use tokio::task::JoinSet;

use super::StartOptions;
use super::crew::Current;
use super::stages::{Member, Prepared, Stages};
use crate::changes;
use crate::error::{Error, Result};
use crate::index::{Generation, Index, Stage, Upstream, followed};
use crate::journal::{Journal, POSITIONS, encode};
use crate::plan::{Outline, Watched};
use crate::select::Selector;
use crate::source::{self, Feed, Source, capture};

/// How often a source that cannot be followed is looked at again.
const LOOK_AGAIN: Duration = Duration::from_secs(1);
/// An index that is left behind must be loaded again. So the others wait this long for one whose
/// trouble may pass, such as a locked table.
const WAIT_FOR_ALL: Duration = Duration::from_secs(5);
/// As `LOOK_AGAIN`, for indexes that cannot run while others of their source do.
const LOOK_AT_THE_REST: Duration = Duration::from_secs(5);
const LOOK_AT_UNUSED: Duration = Duration::from_secs(60);

pub(super) struct Pipeline {
    /// The source's.
    pub name: String,
    pub upstream: Arc<Upstream>,
    pub deployment: String,
    pub current: watch::Receiver<Arc<Current>>,
    pub bus: Bus,
    pub journal: Journal,
    /// Whether a process that has lost the log to this one may still hold the feed.
    pub may_evict: AtomicBool,
}

struct Running {
    source: Arc<dyn Source>,
    feed: Box<dyn Feed>,
    watched: Watched,
    selector: Arc<Selector>,
    selecting: Subscription,
    stages: Vec<Stages>,
}

enum Admission {
    Runs(Box<Stages>),
    WaitsAlone,
    AfterANewStart,
}

impl Pipeline {
    /// The outcome of the first attempt is left to the caller to log.
    pub async fn supervise(
        self,
        options: StartOptions,
        attempted: oneshot::Sender<()>,
        mut stopping: watch::Receiver<bool>,
    ) {
        let (mut attempted, mut force) = (Some(attempted), options.force);
        let (mut failing_since, barriers) = (None, &self.upstream.barriers);
        while !*stopping.borrow() {
            let mut joined = self.upstream.joined.subscribe();
            let (request, members) = (barriers.latest_request(), self.members());
            let is_idle = members.is_empty();
            failing_since = failing_since.filter(|_| !is_idle);
            let waits_for_all =
                !is_idle && failing_since.get_or_insert_with(Instant::now).elapsed() < WAIT_FOR_ALL;
            let (running, problems) = tokio::select! {
                attempted = self.attempt(&members, force, waits_for_all) => attempted,
                _ = stopping.wait_for(|stopping| *stopping) => return,
            };
            let may_pass =
                problems.iter().any(|problem| matches!(problem, Some(Error::Transient(_))));
            for (member, problem) in members.iter().zip(problems) {
                note(&member.generation, problem, attempted.is_none());
            }
            let known =
                Vec::from_iter(members.into_iter().map(|it| Arc::downgrade(&it.generation)));
            attempted.take().map(|attempted| attempted.send(()));
            if let Some(running) = running {
                (force, failing_since) = (false, None);
                match self.run(running, known, &mut stopping).await {
                    Ok(()) => continue,
                    Err(error @ Error::Blocked(_)) => {
                        return self.stay_blocked(error, &mut stopping).await;
                    }
                    Err(error) => self.note_all(&error),
                }
            } else if !may_pass {
                // Those who wait are told what is wrong, rather than kept waiting.
                barriers.pass(request);
            }
            tokio::select! {
                () = tokio::time::sleep(if is_idle { LOOK_AT_UNUSED } else { LOOK_AGAIN }) => {}
                _ = joined.changed() => {}
                () = barriers.request_after(request), if !may_pass => {}
                _ = stopping.wait_for(|stopping| *stopping) => return,
            }
        }
    }

    fn members(&self) -> Vec<Member> {
        let of_index = |index: &Arc<Index>| {
            let (own, index) = (index.generations_of(&self.upstream), index.clone());
            own.into_iter().map(move |(generation, _worker)| Member {
                index: index.clone(),
                generation,
                _worker,
            })
        };
        let current = self.current.borrow().clone();
        current.indexes.iter().flat_map(of_index).collect()
    }

    async fn connect(&self) -> Result<Arc<dyn Source>> {
        match &self.upstream.config {
            Some(config) => {
                source::connect_with(config, &self.deployment, Some(&self.journal)).await
            }
            None => Ok(source::nowhere()),
        }
    }

    fn note_all(&self, error: &Error) {
        self.members().iter().for_each(|it| note(&it.generation, Some(error.clone()), true));
    }

    /// What broke a running pipeline and needs a person could be made worse by opening it again.
    async fn stay_blocked(&self, error: Error, stopping: &mut watch::Receiver<bool>) {
        let mut joined = self.upstream.joined.subscribe();
        loop {
            self.note_all(&error);
            self.upstream.barriers.pass(u64::MAX);
            tokio::select! {
                _ = joined.changed() => {}
                _ = stopping.wait_for(|stopping| *stopping) => return,
            }
        }
    }

    /// A slot that nobody reads has its server keep WAL for ever, so one that has outlived its indexes is still read.
    async fn read_unused(&self) -> Option<Running> {
        self.upstream.has_a_slot().then_some(())?;
        self.journal.log.get(POSITIONS, &self.name).await.ok()??;
        self.start(self.connect().await.ok()?, &[], Vec::new(), false).await.ok()
    }

    /// Starts the members that can run. Also returns, for each, why it cannot.
    async fn attempt(
        &self,
        members: &[Member],
        force: bool,
        waits_for_all: bool,
    ) -> (Option<Running>, Vec<Option<Error>>) {
        if members.is_empty() {
            return (self.read_unused().await, Vec::new());
        }
        let source = match self.connect().await {
            Ok(source) => source,
            Err(error) => return (None, vec![Some(error); members.len()]),
        };
        let mut prepared = Vec::new();
        for member in members {
            prepared.push(member.prepare(&source).await);
        }
        let mut problems: Vec<_> =
            prepared.iter().map(|prepared| prepared.as_ref().err().cloned()).collect();
        let passing =
            problems.iter().flatten().find(|problem| matches!(problem, Error::Transient(_)));
        let started = match passing.filter(|_| waits_for_all) {
            Some(error) => Err(error.clone()),
            None if prepared.iter().all(Result::is_err) => return (None, problems),
            None => self.start(source, members, prepared, force).await,
        };
        if let Err(error) = &started {
            problems.iter_mut().filter(|p| p.is_none()).for_each(|p| *p = Some(error.clone()));
        }
        (started.ok(), problems)
    }

    async fn start(
        &self,
        source: Arc<dyn Source>,
        members: &[Member],
        prepared: Vec<Result<Prepared>>,
        force: bool,
    ) -> Result<Running> {
        let (journal, name) = (&self.journal, &self.name);
        // Commits that the last run left on their way must land before anything is read.
        journal.log.commit(Commit::default()).await?;
        let watched = Outline::watched(prepared.iter().flatten().map(|prepared| &prepared.outline));
        if self.may_evict.swap(false, Relaxed) {
            // If this fails, the database drops that connection by itself, only later.
            let _ = source.evict().await;
        }
        let publishing = self.upstream.config.as_ref().filter(|config| config.publishing.is_some());
        let saved = journal.get(POSITIONS, name).await?;
        let mut following = source.follow(&watched, saved, publishing.is_some()).await?;
        if let Some(config) = publishing {
            following = changes::published(following, config, source.clone(), journal)?;
        }

        let (mut commit, mut stages) = (Commit::default(), Vec::new());
        commit.put(POSITIONS, name, encode(&following.position));
        for (member, prepared) in members.iter().zip(prepared) {
            match prepared {
                Ok(prepared) => {
                    stages
                        .push(prepared.resume(following.is_continuous, force, &mut commit).await?);
                }
                Err(_) => {
                    followed::note_left_behind(journal, &member.generation.key, &mut commit).await?
                }
            }
        }
        journal.log.commit(commit).await?;

        let generations = Vec::from_iter(stages.iter().map(Stages::selected)).into();
        let selector =
            Arc::new(Selector { source: name.clone(), generations, journal: journal.clone() });
        let selecting = selector.subscribe(&self.bus)?;
        Ok(Running { source, feed: following.feed, watched, selector, selecting, stages })
    }

    /// A feed watches only its own tables, so it would miss the grant or the migration that mends
    /// a generation which was left behind.
    async fn until_another_can_run(&self) {
        loop {
            tokio::time::sleep(LOOK_AT_THE_REST).await;
            let mut behind = self.members();
            behind.retain(|member| member.generation.health.borrow().start_problem().is_some());
            if behind.is_empty() {
                continue;
            }
            let Ok(source) = self.connect().await else {
                continue;
            };
            for member in behind {
                if member.prepare(&source).await.is_ok() {
                    return;
                }
            }
        }
    }

    /// Takes a generation into a running pipeline, in the place of any that it replaces.
    async fn admit(
        &self,
        member: &Member,
        source: &Arc<dyn Source>,
        watched: &Watched,
        selector: &Selector,
    ) -> Result<Admission> {
        let (generation, mut commit) = (&member.generation, Commit::default());
        let prepared = match member.prepare(source).await {
            Ok(prepared) => Ok(prepared),
            // The schema may be newer than this pipeline has read.
            Err(_) => match async { member.prepare(&self.connect().await?).await }.await {
                Err(problem) if problem.needs_a_person() => Err(problem),
                _ => return Ok(Admission::AfterANewStart),
            },
        };
        let needed = Outline::watched(prepared.iter().map(|prepared| &prepared.outline));
        if !needed
            .iter()
            .all(|(table, columns)| watched.get(table).is_some_and(|it| columns.is_subset(it)))
        {
            return Ok(Admission::AfterANewStart);
        }
        // No change is selected until it has taken over.
        let mut selected = selector.generations.write().await;
        let is_continuous = selected.iter().any(|it| it.generation.key == generation.key);
        let admission = match prepared {
            Ok(prepared) => {
                Admission::Runs(prepared.resume(is_continuous, false, &mut commit).await?.into())
            }
            Err(problem) => {
                drop(generation.turn.lock().await);
                followed::note_left_behind(&self.journal, &generation.key, &mut commit).await?;
                note(generation, Some(problem), true);
                Admission::WaitsAlone
            }
        };
        self.journal.log.commit(commit).await?;
        selected.retain(|it| it.generation.key != generation.key);
        if let Admission::Runs(stages) = &admission {
            selected.push(stages.selected());
        }
        Ok(admission)
    }

    /// Returns, with nothing of it left running, when it is time to stop or to start anew.
    async fn run(
        &self,
        running: Running,
        mut known: Vec<Weak<Generation>>,
        stopping: &mut watch::Receiver<bool>,
    ) -> Result<()> {
        let Running { source, mut feed, watched, selector, selecting, stages } = running;
        let (ending, mut tasks) = (watch::Sender::new(false), JoinSet::new());
        let spawn = |stages: Stages, tasks: &mut JoinSet<_>| {
            let (bus, ending) = (self.bus.clone(), ending.clone());
            tasks.spawn(async move { stages.run(&bus, &ending).await });
        };
        stages.into_iter().for_each(|stages| spawn(stages, &mut tasks));
        let tending = async {
            let mut joined = self.upstream.joined.subscribe();
            loop {
                known.retain(|generation| generation.strong_count() > 0);
                let members = self.members();
                let is_member = |key: &str| members.iter().any(|it| it.generation.key == key);
                selector.generations.write().await.retain(|it| is_member(&it.generation.key));
                let is_unused =
                    members.is_empty() && tasks.is_empty() && self.upstream.has_a_slot();
                for member in members {
                    let generation = Arc::downgrade(&member.generation);
                    if known.iter().all(|known| !known.ptr_eq(&generation)) {
                        match self.admit(&member, &source, &watched, &selector).await? {
                            Admission::Runs(stages) => spawn(*stages, &mut tasks),
                            Admission::WaitsAlone => {}
                            Admission::AfterANewStart => return Ok(()),
                        }
                        known.push(generation);
                    }
                }
                tokio::select! {
                    _ = joined.changed() => {}
                    ended = tasks.join_next(), if !is_unused => match ended {
                        None => return Ok(()),
                        Some(ended) => ended.map_err(|panic| Error::Transient(panic.to_string()))??,
                    }
                }
            }
        };
        let Upstream { barriers, retained_bytes, .. } = &*self.upstream;
        let outcome = tokio::select! {
            ended = capture(&mut *feed, &self.name, &self.bus, barriers, retained_bytes) => ended,
            () = self.until_another_can_run() => Ok(()),
            ended = tending => ended,
            _ = stopping.wait_for(|stopping| *stopping) => Ok(()),
        };
        selecting.abort().await;
        ending.send_replace(true);
        while tasks.join_next().await.is_some() {}
        known.iter().filter_map(Weak::upgrade).for_each(|it| it.clear_running_stages());
        if *stopping.borrow() {
            feed.finish().await;
        }
        outcome
    }
}

fn note(generation: &Generation, problem: Option<Error>, logs: bool) {
    if logs {
        let _ = generation.report(Stage::Start, problem.map_or(Ok(()), Err));
    } else {
        generation.record(Stage::Start, problem.as_ref());
    }
}
