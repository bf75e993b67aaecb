//! The tasks of a running service, and how they follow an edited file.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures::future::{join_all, try_join_all};
use rea_bus::Bus;
use tokio::sync::{oneshot, watch};
use tokio::task::JoinSet;

use super::pipeline::Pipeline;
use super::{StartOptions, owners};
use crate::config::{Config, IndexConfig, NO_SOURCE};
use crate::error::{Error, Result};
use crate::index::{Context, Index, Upstream, followed};
use crate::lock;

/// By then every pipeline has stopped, so there is nothing left to drain.
const BUS_SHUTDOWN: Duration = Duration::from_secs(1);

/// The file that is in force, and its indexes in its order.
pub(super) struct Current {
    pub config: Arc<Config>,
    pub indexes: Vec<Arc<Index>>,
}

/// Dropping it ends its tasks.
pub(super) struct Crew {
    context: Arc<Context>,
    bus: Bus,
    current: watch::Sender<Arc<Current>>,
    /// By source, each with what stops it.
    pipelines: BTreeMap<String, (JoinSet<()>, watch::Sender<bool>)>,
    /// By index.
    upkeep: BTreeMap<String, JoinSet<Infallible>>,
    has_stopped: bool,
}

impl Crew {
    /// It runs nothing until `apply`.
    pub fn new(context: Arc<Context>, config: &Config) -> Self {
        let current = watch::Sender::new(Arc::new(Current {
            config: Arc::new(config.clone()),
            indexes: Vec::new(),
        }));
        let (pipelines, upkeep) = Default::default();
        Self { context, bus: Bus::new(), current, pipelines, upkeep, has_stopped: false }
    }

    pub fn current(&self) -> watch::Receiver<Arc<Current>> {
        self.current.subscribe()
    }

    /// Returns, for each pipeline that it has started, what tells of its first attempt.
    pub async fn apply(
        &mut self,
        config: &Config,
        options: StartOptions,
    ) -> Result<Vec<oneshot::Receiver<()>>> {
        let (before, context) = (self.current.borrow().clone(), self.context.clone());
        if self.has_stopped {
            return Err(Error::Blocked("the service has stopped".into()));
        }
        let sources =
            config.sources.iter().map(|source| (source.name.clone(), Some(source.clone())));
        let upstream = |(name, source): (String, _)| {
            let known = context.source(&name).filter(|known| known.config == source);
            (name, known.unwrap_or_else(|| Upstream::new(source)))
        };
        let sources = BTreeMap::from_iter(sources.chain([(NO_SOURCE.into(), None)]).map(upstream));
        let is_kept = |name: &str| {
            context.source(name).map(|it| Arc::as_ptr(&it)) == sources.get(name).map(Arc::as_ptr)
        };
        let running =
            |index: &IndexConfig| before.indexes.iter().find(|it| it.name() == index.name);
        // All that can be wrong with the file shows here, before anything is changed.
        let equip = |index: &IndexConfig| {
            let is_same = running(index).is_some_and(|it| {
                *it.equipment().config == *index
                    && it.lineup().all().iter().all(|it| is_kept(it.source_name()))
            });
            (!is_same).then(|| context.equip(config, index)).transpose()
        };
        let equipment = config.indexes.iter().map(equip).collect::<Result<Vec<_>>>()?;
        owners::require_same(&context.journal, config).await?;
        owners::note(&context.journal, config).await?;

        let pipelines = std::mem::take(&mut self.pipelines).into_iter();
        let replaced: BTreeMap<_, _>;
        (self.pipelines, replaced) = pipelines.partition(|(name, _)| is_kept(name));
        stop_all(replaced.into_values()).await;
        let earlier = std::mem::replace(&mut *lock(&context.sources), sources.clone());
        for (name, _) in
            earlier.iter().filter(|(name, it)| it.has_a_slot() && !sources.contains_key(*name))
        {
            tracing::warn!(
                "source `{name}` is no longer in the file, and PostgreSQL keeps WAL for its slot; run \
                 `rea teardown` with a file that has that source alone"
            );
        }
        let is_removed = |index: &&Arc<Index>| config.require_index(index.name()).is_err();
        let removed = Vec::from_iter(before.indexes.iter().filter(is_removed));
        join_all(removed.iter().map(|index| index.close())).await;
        self.upkeep.retain(|name, _| config.require_index(name).is_ok());

        let open = async |(index, equipment): (_, &Option<_>)| match (running(index), equipment) {
            (Some(index), None) => Ok(index.clone()),
            (Some(index), Some(equipment)) => {
                index.reconfigure(equipment).await.map(|()| index.clone())
            }
            (None, equipment) => {
                Index::open(equipment.as_ref().expect("it is new"), &context, options.force).await
            }
        };
        let indexes = try_join_all(config.indexes.iter().zip(&equipment).map(open)).await?;
        followed::note_removed(&context, &indexes).await?;
        context.index_count.store(indexes.len() as u32, Relaxed);
        for index in &indexes {
            let upkeep = || JoinSet::from_iter([index.clone().keep_up()]);
            self.upkeep.entry(index.name().into()).or_insert_with(upkeep);
        }
        self.current.send_replace(Arc::new(Current { config: Arc::new(config.clone()), indexes }));

        let mut first_attempts = Vec::new();
        for (name, upstream) in sources {
            upstream.joined.send_replace(());
            self.pipelines.entry(name.clone()).or_insert_with(|| {
                let (deployment, journal) = (config.name.clone(), context.journal.clone());
                let (current, bus) = (self.current.subscribe(), self.bus.clone());
                let may_evict =
                    (before.indexes.is_empty() && journal.log.has_displaced_another()).into();
                let pipeline =
                    Pipeline { name, upstream, deployment, current, bus, journal, may_evict };
                let ((attempted, first_attempt), stopping) =
                    (oneshot::channel(), watch::Sender::new(false));
                first_attempts.push(first_attempt);
                (
                    JoinSet::from_iter([pipeline.supervise(
                        options,
                        attempted,
                        stopping.subscribe(),
                    )]),
                    stopping,
                )
            });
        }
        Ok(first_attempts)
    }

    pub async fn stop(&mut self) {
        self.has_stopped = true;
        stop_all(std::mem::take(&mut self.pipelines).into_values()).await;
        // Only now, since ending a switch half-way would let the generation that it holds go on.
        join_all(self.upkeep.values_mut().map(JoinSet::shutdown)).await;
        self.bus.shutdown(BUS_SHUTDOWN).await;
    }
}

async fn stop_all(pipelines: impl Iterator<Item = (JoinSet<()>, watch::Sender<bool>)>) {
    let stop = async |(mut task, stopping): (JoinSet<()>, watch::Sender<bool>)| {
        stopping.send_replace(true);
        task.join_next().await;
    };
    join_all(pipelines.map(stop)).await;
}
