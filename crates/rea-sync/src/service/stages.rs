//! The stages of one generation, from the log's tasks to its sink.

use std::sync::Arc;

use futures::future::OptionFuture;
use rea_bus::{Bus, Subscription};
use rea_log::Commit;
use tokio::sync::{OwnedMutexGuard, watch};

use super::writing::Writing;
use crate::access;
use crate::build::{Building, Chunked, Workers};
use crate::error::Result;
use crate::fleet::database_digest;
use crate::index::{Generation, Index, Origin, followed};
use crate::plan::Outline;
use crate::reconcile::{Comparison, Condition};
use crate::resolve::Resolution;
use crate::select::Selected;
use crate::sink::engine::short_digest;
use crate::source::{IndexAccess, Source, Watcher};
use crate::supply::Recall;

/// A generation that a pipeline has taken on. It is not deleted while this lives.
#[derive(Clone)]
pub(super) struct Member {
    pub index: Arc<Index>,
    pub generation: Arc<Generation>,
    pub _worker: watch::Receiver<()>,
}

/// A member, bound to its source's schema.
pub(super) struct Prepared {
    member: Member,
    pub outline: Outline,
    access: IndexAccess,
    watcher: Option<Arc<dyn Watcher>>,
    workers: Option<Workers>,
    cleanup: Option<Condition>,
    turn: OwnedMutexGuard<()>,
}

pub(super) struct Stages {
    member: Member,
    resolution: Arc<Resolution>,
    writing: Writing,
    watcher: Option<Arc<dyn Watcher>>,
    _turn: OwnedMutexGuard<()>,
}

impl Member {
    /// It waits for the stages of any generation that this one replaces.
    pub async fn prepare(&self, source: &Arc<dyn Source>) -> Result<Prepared> {
        let Generation { config, definition, equipment, turn, .. } = &*self.generation;
        let outline = Outline::new(definition, config, &**source)?;
        let (mut access, watcher) =
            access::open(&outline, &**source, equipment, &self.generation.source.connections)
                .await?;
        if self.generation.origin() == Origin::Pushed {
            access.builder = Arc::new(Chunked::new(Recall(self.generation.clone()), true));
        }
        source.require_watched(&Outline::watched([&outline]))?;
        // Only one with the file's definition is ever refilled.
        let cleanup = if *definition == config.definition {
            Condition::of(config, outline.fields())?
        } else {
            None
        };
        // One from before an edit may have had another kind of source.
        let database =
            self.generation.source.config.as_ref().filter(|it| it.location.is_a_server());
        let database = database.filter(|_| self.generation.origin() == Origin::Tables);
        let workers = equipment.route.clone().zip(database).map(|(route, database)| Workers {
            route,
            source: source.clone(),
            database: database_digest(database),
            footing: short_digest(&access.footing),
        });
        let turn = turn.clone().lock_owned().await;
        Ok(Prepared { member: self.clone(), outline, access, watcher, workers, cleanup, turn })
    }
}

impl Prepared {
    /// `commit` must be stored before the stages run.
    pub async fn resume(
        self,
        is_continuous: bool,
        force: bool,
        commit: &mut Commit,
    ) -> Result<Stages> {
        let Self { member, outline, access, watcher, workers, cleanup, turn } = self;
        let IndexAccess { resolver, builder, advice, footing } = access;
        let Member { index, generation, .. } = &member;
        followed::resume(generation, &outline, footing, is_continuous, commit).await?;
        advice.iter().for_each(|advice| generation.warn(format_args!("{advice}")));
        let comparison = Arc::new(Comparison {
            resolver: resolver.clone(),
            builder: builder.clone(),
            reader: generation.reader.clone(),
            is_filtered: matches!(&outline, Outline::Tables(plan) if plan.root.filter.is_some()),
        });
        let building = Building::new(generation, builder, workers);
        let lanes = building.lane_count() as u64;
        let writing = Writing { index: index.clone(), building, fields: outline.fields(), force };
        let resolution = Arc::new(Resolution {
            generation: generation.clone(),
            outline,
            index: index.clone(),
            resolver,
            comparison,
            cleanup,
            journal: generation.journal.clone(),
            force,
            lanes,
            running: Default::default(),
        });
        Ok(Stages { member, resolution, writing, watcher, _turn: turn })
    }
}

impl Stages {
    /// What the selector needs. It must have that before the stages run, for a load to miss nothing.
    pub fn selected(&self) -> Selected {
        let Member { generation, _worker, .. } = self.member.clone();
        Selected { generation, outline: self.resolution.outline.clone(), _worker }
    }

    /// Returns, with nothing of it left running, at `ending`, on an error, or when it has ended.
    pub async fn run(self, bus: &Bus, ending: &watch::Sender<bool>) -> Result<()> {
        let generation = &self.member.generation;
        let ended = || async {
            let mut ending = ending.subscribe();
            tokio::select! {
                () = generation.until(|duty| duty.has_ended) => {}
                _ = ending.wait_for(|ending| *ending) => {}
            }
        };
        let mut outcome = Ok(());
        while outcome.is_ok() {
            tokio::select! {
                biased;
                () = ended() => break,
                () = generation.until(|duty| !duty.is_paused) => {}
            }
            let _active = generation.active.subscribe();
            let stop = async {
                tokio::select! {
                    () = ended() => {}
                    () = generation.until(|duty| duty.is_paused) => {}
                }
            };
            if !generation.duty.borrow().is_paused {
                outcome = self.run_until(bus, stop).await;
                generation.clear_running_stages();
            }
        }
        if generation.duty.borrow().has_ended {
            generation.sink.close();
        }
        outcome
    }

    async fn run_until(&self, bus: &Bus, stop: impl Future<Output = ()>) -> Result<()> {
        let (Self { resolution, writing, watcher, .. }, generation) =
            (self, &self.member.generation);
        let mut subscriptions = writing.building.subscribe(bus)?;
        subscriptions.push(resolution.subscribe(bus)?);
        generation.comparison.send_replace(Some(resolution.comparison.clone()));
        let ending = watch::Sender::new(false);
        let resolving = async {
            let owner = generation.equipment.puller.as_ref().zip(watcher.as_ref());
            let retrying =
                owner.map(|(puller, watcher)| writing.building.keep_retrying(puller, &**watcher));
            let outcome = tokio::select! {
                failed = resolution.run(bus) => failed.map(drop),
                Some(never) = OptionFuture::from(retrying) => match never {},
                () = stop => Ok(()),
            };
            generation.comparison.send_replace(None);
            ending.send_replace(true);
            outcome
        };
        let (outcome, ()) = tokio::join!(resolving, writing.run(bus, &ending));
        futures::future::join_all(subscriptions.into_iter().map(Subscription::abort)).await;
        outcome
    }
}
