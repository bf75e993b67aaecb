//! The stages of one generation, from the log's tasks to its sink.

use std::sync::Arc;

use rea_bus::{Bus, Subscription};
use rea_log::Commit;
use tokio::sync::watch;

use super::writing::Writing;
use crate::build::Building;
use crate::error::Result;
use crate::index::{Generation, Index, followed};
use crate::plan::Plan;
use crate::reconcile::{Comparison, Condition};
use crate::resolve::Resolution;
use crate::select::Selector;
use crate::sink::Field;
use crate::source::{IndexAccess, Source};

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
    pub plan: Arc<Plan>,
    access: IndexAccess,
    cleanup: Option<Condition>,
}

pub(super) struct Stages {
    member: Member,
    resolution: Arc<Resolution>,
    writing: Writing,
}

impl Member {
    pub async fn prepare(&self, source: &dyn Source) -> Result<Prepared> {
        let Generation { config, definition, .. } = &*self.generation;
        let plan = Arc::new(Plan::new(definition, source.catalog())?);
        let access = source.open_index(plan.clone()).await?;
        source.require_watched(&Plan::watched([&*plan]))?;
        // Only one with the file's definition is ever refilled.
        let cleanup =
            if *definition == config.definition { Condition::of(config, &plan)? } else { None };
        Ok(Prepared { member: self.clone(), plan, access, cleanup })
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
        let Self { member, plan, access, cleanup } = self;
        let IndexAccess { resolver, builder, advice, footing } = access;
        let (generation, journal) = (&member.generation, &member.generation.journal);
        followed::resume(generation, &plan, footing, is_continuous, commit).await?;
        advice.iter().for_each(|advice| tracing::warn!("{generation}: {advice}"));
        let comparison = Arc::new(Comparison {
            resolver: resolver.clone(),
            builder: builder.clone(),
            reader: generation.reader.clone(),
            is_filtered: plan.root.filter.is_some(),
        });
        let building = Arc::new(Building {
            generation: generation.clone(),
            builder,
            journal: journal.clone(),
            running: Default::default(),
        });
        let fields = Field::all_of(&plan.root);
        let writing = Writing { index: member.index.clone(), building, fields, force };
        let resolution = Arc::new(Resolution {
            generation: generation.clone(),
            plan,
            resolver,
            comparison,
            cleanup,
            journal: journal.clone(),
            force,
            running: Default::default(),
        });
        Ok(Stages { member, resolution, writing })
    }
}

impl Stages {
    /// From now on it gets every change. That must be so before its load begins.
    pub async fn join(&self, selector: &Selector) {
        let selected = (self.member.generation.clone(), self.resolution.plan.clone());
        selector.generations.write().await.push(selected);
    }

    /// Returns, with nothing of it left running, at `ending`, on an error, or when it is retired.
    pub async fn run(
        self,
        bus: &Bus,
        selector: &Selector,
        ending: &watch::Sender<bool>,
    ) -> Result<()> {
        let (Self { resolution, writing, .. }, generation) = (&self, &self.member.generation);
        let subscriptions = [resolution.subscribe(bus)?, writing.building.subscribe(bus)?];
        generation.comparison.send_replace(Some(resolution.comparison.clone()));
        let own_ending = watch::Sender::new(false);
        let resolving = async {
            let mut ending = ending.subscribe();
            let outcome = tokio::select! {
                failed = resolution.run(bus) => failed.map(drop),
                () = generation.until(|duty| duty.is_retired) => Ok(()),
                _ = ending.wait_for(|ending| *ending) => Ok(()),
            };
            generation.comparison.send_replace(None);
            own_ending.send_replace(true);
            outcome
        };
        let (outcome, ()) = tokio::join!(resolving, writing.run(bus, &own_ending));
        futures::future::join_all(subscriptions.map(Subscription::abort)).await;
        // Any other must go on being selected for until the source's position stands still.
        if generation.duty.borrow().is_retired {
            selector.generations.write().await.retain(|(it, _)| !Arc::ptr_eq(it, generation));
        }
        outcome
    }
}
