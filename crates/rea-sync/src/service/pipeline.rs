//! One source with the generations that follow it, wired up on the bus. Whatever breaks its footing
//! (a new schema, a gap in the changes, a failing disk) is met in one way: stop, look at everything
//! again, start. Generations come and go without that, so a rebuild delays nobody's changes.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use rea_bus::{Bus, Subscription};
use rea_log::Commit;
use tokio::sync::{oneshot, watch};
use tokio::task::JoinSet;

use super::StartOptions;
use super::stages::{Member, Prepared, Stages};
use crate::config::SourceConfig;
use crate::error::{Error, Result};
use crate::index::{Generation, Index, Stage, Upstream, followed};
use crate::journal::{Journal, POSITIONS, encode};
use crate::plan::{Plan, Watched};
use crate::select::Selector;
use crate::source::{self, Feed, Source, capture};

/// How often a source that cannot be followed is looked at again.
const LOOK_AGAIN: Duration = Duration::from_secs(1);
/// An index that is left behind must be loaded again. So the others wait this long for one whose
/// trouble may pass, such as a locked table.
const WAIT_FOR_ALL: Duration = Duration::from_secs(5);
/// As `LOOK_AGAIN`, for indexes that cannot run while others of their source do.
const LOOK_AT_THE_REST: Duration = Duration::from_secs(5);

pub(super) struct Pipeline {
    pub source: SourceConfig,
    pub upstream: Arc<Upstream>,
    pub deployment: String,
    /// All of the service's: a generation from before an edit may have another source than its index.
    pub indexes: Vec<Arc<Index>>,
    pub bus: Bus,
    pub journal: Journal,
}

struct Running {
    source: Arc<dyn Source>,
    feed: Box<dyn Feed>,
    watched: Watched,
    selector: Arc<Selector>,
    selecting: Subscription,
    stages: Vec<Stages>,
}

impl Pipeline {
    /// The outcome of the first attempt is left to the caller to log.
    pub async fn supervise(
        self: Arc<Self>,
        options: StartOptions,
        attempted: oneshot::Sender<()>,
        mut stopping: watch::Receiver<bool>,
    ) {
        let (mut attempted, mut force) = (Some(attempted), options.force);
        let (mut failing_since, barriers) = (None, &self.upstream.barriers);
        while !*stopping.borrow() {
            let (request, members) = (barriers.latest_request(), self.members());
            let waits_for_all =
                failing_since.get_or_insert_with(Instant::now).elapsed() < WAIT_FOR_ALL;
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
                () = tokio::time::sleep(LOOK_AGAIN) => {}
                () = barriers.request_after(request), if !may_pass => {}
                _ = stopping.wait_for(|stopping| *stopping) => return,
            }
        }
    }

    fn members(&self) -> Vec<Member> {
        let of_index = |index: &Arc<Index>| {
            let (own, index) = (index.generations_of(&self.source.name), index.clone());
            own.into_iter().map(move |(generation, _worker)| Member {
                index: index.clone(),
                generation,
                _worker,
            })
        };
        self.indexes.iter().flat_map(of_index).collect()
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

    /// Starts the members that can run. Also returns, for each, why it cannot.
    async fn attempt(
        &self,
        members: &[Member],
        force: bool,
        waits_for_all: bool,
    ) -> (Option<Running>, Vec<Option<Error>>) {
        if members.is_empty() {
            return (None, Vec::new());
        }
        let source = match source::connect(&self.source, &self.deployment).await {
            Ok(source) => source,
            Err(error) => return (None, vec![Some(error); members.len()]),
        };
        let mut prepared = Vec::new();
        for member in members {
            prepared.push(member.prepare(&*source).await);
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
        let (journal, name) = (&self.journal, &self.source.name);
        // Commits that the last run left on their way must land before anything is read.
        journal.log.commit(Commit::default()).await?;
        let watched = Plan::watched(prepared.iter().flatten().map(|prepared| &*prepared.plan));
        let following = source.follow(&watched, journal.get(POSITIONS, name).await?).await?;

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

        let (generations, journal) = (Default::default(), journal.clone());
        let selector = Arc::new(Selector { source: name.clone(), generations, journal });
        for stages in &stages {
            stages.join(&selector).await;
        }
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
                return std::future::pending().await;
            }
            let Ok(source) = source::connect(&self.source, &self.deployment).await else {
                continue;
            };
            for member in behind {
                if member.prepare(&*source).await.is_ok() {
                    return;
                }
            }
        }
    }

    /// The stages of a generation that joins a running pipeline; `None` if that takes a new start.
    async fn admit(
        &self,
        member: &Member,
        source: &dyn Source,
        watched: &Watched,
    ) -> Option<Stages> {
        let prepared = member.prepare(source).await.ok()?;
        let is_watched = Plan::watched([&*prepared.plan]).iter().all(|(table, columns)| {
            watched.get(table).is_some_and(|watched| columns.is_subset(watched))
        });
        let mut commit = Commit::default();
        let stages = is_watched.then(|| prepared.resume(false, false, &mut commit))?.await.ok()?;
        self.journal.log.commit(commit).await.ok().map(|()| stages)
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
            let (bus, selector, ending) = (self.bus.clone(), selector.clone(), ending.clone());
            tasks.spawn(async move { stages.run(&bus, &selector, &ending).await });
        };
        stages.into_iter().for_each(|stages| spawn(stages, &mut tasks));
        let tending = async {
            let mut joined = self.upstream.joined.subscribe();
            loop {
                known.retain(|generation| generation.strong_count() > 0);
                for member in self.members() {
                    let generation = Arc::downgrade(&member.generation);
                    if known.iter().all(|known| !known.ptr_eq(&generation)) {
                        let Some(stages) = self.admit(&member, &*source, &watched).await else {
                            return Ok(());
                        };
                        stages.join(&selector).await;
                        spawn(stages, &mut tasks);
                        known.push(generation);
                    }
                }
                tokio::select! {
                    _ = joined.changed() => {}
                    ended = tasks.join_next() => match ended {
                        None => return Ok(()),
                        Some(ended) => ended.map_err(|panic| Error::Transient(panic.to_string()))??,
                    }
                }
            }
        };
        let Upstream { barriers, retained_bytes, .. } = &*self.upstream;
        let outcome = tokio::select! {
            ended = capture(&mut *feed, &self.source.name, &self.bus, barriers, retained_bytes) => ended,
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
