//! The running service: one pipeline for each source, all on one bus and one log.

mod parked;
mod pipeline;
mod stages;
mod status;
mod writing;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures::future::try_join_all;
use rea_bus::Bus;
use tokio::sync::{Mutex, oneshot, watch};
use tokio::task::JoinSet;

use crate::config::Config;
use crate::data_dir::DataDir;
use crate::error::Result;
use crate::index::{
    Context, Index, RebuildEnd, RebuildOptions, Verification, VerifyOptions, followed,
};
use crate::journal::Journal;
use crate::sink::IndexReader;
pub use parked::{Parked, ParkedDocuments};
use pipeline::Pipeline;
pub use status::{IndexState, IndexStatus, OtherGeneration, RebuildState, RebuildStatus};

/// By then every pipeline has stopped, so there is nothing left to drain.
const BUS_SHUTDOWN: Duration = Duration::from_secs(1);
/// A start that takes longer, as when a new slot waits for an open transaction, goes on unseen.
const FIRST_ATTEMPT: Duration = Duration::from_secs(10);

/// How to start a [`Service`].
#[derive(Debug, Clone, Copy, Default)]
pub struct StartOptions {
    /// Lets this start delete much of an index though no logged deletes stand behind that, go on
    /// with an engine's index that was filled from a database at another address, and switch to
    /// the rebuild for an edit whatever its checks say.
    pub force: bool,
}

/// Loads what is missing from each index, then follows changes. It needs a tokio runtime.
///
/// Dropping it, like killing the process, loses nothing: the next start goes on from the log.
pub struct Service {
    config: Config,
    bus: Bus,
    indexes: Vec<Arc<Index>>,
    stopping: watch::Sender<bool>,
    pipelines: Mutex<JoinSet<()>>,
    upkeep: Mutex<JoinSet<Infallible>>,
    _data_dir: DataDir,
}

impl Service {
    /// Starts it. An index that cannot run waits alone; only if none can is that an error.
    pub async fn start(config: &Config, data_dir: DataDir, options: StartOptions) -> Result<Self> {
        let journal = Journal::open(&data_dir.log()).await?;
        let sources = config.sources.iter().map(|source| (source.name.clone(), Arc::default()));
        let context = Arc::new(Context { journal: journal.clone(), sources: sources.collect() });
        let open = |index| Index::open(config, index, &context, options.force);
        let indexes = try_join_all(config.indexes.iter().map(open)).await?;
        followed::note_removed(&journal, &indexes).await?;
        let (bus, stopping) = (Bus::new(), watch::Sender::new(false));

        let (mut pipelines, mut first_attempts) = (JoinSet::new(), Vec::new());
        for source in &config.sources {
            let is_followed = |index: &Arc<Index>| {
                index.config.definition.source == source.name
                    || !index.generations_of(&source.name).is_empty()
            };
            let pipeline = Arc::new(Pipeline {
                source: source.clone(),
                upstream: context.sources[&source.name].clone(),
                deployment: config.name.clone(),
                indexes: indexes.iter().filter(|index| is_followed(index)).cloned().collect(),
                bus: bus.clone(),
                journal: journal.clone(),
            });
            if !pipeline.indexes.is_empty() {
                let (attempted, first_attempt) = oneshot::channel();
                pipelines.spawn(pipeline.supervise(options, attempted, stopping.subscribe()));
                first_attempts.push(first_attempt);
            }
        }
        // A pipeline that ends without a word has recorded no problem, and shows as stuck in `status`.
        let _ = tokio::time::timeout(FIRST_ATTEMPT, try_join_all(first_attempts)).await;

        // An edit's problem comes before that of the definition which it replaces.
        let generations = indexes.iter().flat_map(|index| index.lineup().all().into_iter().rev());
        let problems = Vec::from_iter(generations.map(|generation| {
            let problem = generation.health.borrow().start_problem().cloned();
            problem.map(|problem| (generation, problem))
        }));
        let upkeep = Mutex::new(indexes.iter().cloned().map(Index::keep_up).collect());
        let (config, pipelines) = (config.clone(), Mutex::new(pipelines));
        let service =
            Self { config, bus, indexes, stopping, pipelines, upkeep, _data_dir: data_dir };
        if let Some(mut all) = problems.iter().cloned().collect::<Option<Vec<_>>>() {
            service.stop().await;
            return Err(all.swap_remove(0).1);
        }
        for (generation, problem) in problems.into_iter().flatten() {
            tracing::warn!("{generation}: {problem}");
        }
        Ok(service)
    }

    /// Returns once all that was committed before the call is searchable in these indexes, or in
    /// all if none is named. Later writes do not prolong it. A rebuild does only if it is for an edit.
    ///
    /// It does not wait for parked documents. Nor does it for an index that needs a person, and
    /// then the answer is `false`: see [`status`](Self::status). Cancelling it changes nothing.
    pub async fn wait(&self, indexes: &[String]) -> Result<bool> {
        let waits = self.named(indexes)?.into_iter().map(|index| index.caught_up(false));
        Ok(!try_join_all(waits).await?.contains(&false))
    }

    /// As [`wait`](Self::wait) for all indexes, and also for every rebuild, every standby, and the
    /// deletion of generations that are due.
    pub async fn finish(&self) -> Result<bool> {
        let finish = async |index: &Arc<Index>| {
            let caught_up = index.caught_up(true).await?;
            // The upkeep has logged why it could not.
            let _ = index.delete_retired().await;
            Ok(caught_up)
        };
        try_join_all(self.indexes.iter().map(finish)).await.map(|all| !all.contains(&false))
    }

    /// Begins to fill another generation, which readers go to once it has passed its checks. If a
    /// rebuild runs, this adds to its options. It goes on whether or not the result is waited for.
    pub async fn rebuild(&self, index: &str, options: RebuildOptions) -> Result<Switch<'_>> {
        let index = self.index(index)?;
        Ok(Switch { index, from: index.begin_rebuild(options).await? })
    }

    /// Begins to take readers back to the generation that they left, if that is still current.
    /// `force` does so though it has parked documents.
    pub async fn rollback(&self, index: &str, force: bool) -> Result<Switch<'_>> {
        let index = self.index(index)?;
        Ok(Switch { index, from: index.begin_rollback(force).await? })
    }

    /// Ends a rebuild or a rollback that has not switched, and deletes a generation that was new.
    pub async fn cancel_rebuild(&self, index: &str) -> Result<()> {
        self.index(index)?.cancel_rebuild().await
    }

    /// Compares every document with its rows, by content. One runs at a time for each index.
    /// Cancelling it keeps the repairs that it has begun.
    pub async fn verify(&self, index: &str, options: VerifyOptions) -> Result<Verification> {
        self.index(index)?.verify(options).await
    }

    /// How these indexes are doing, or all if none is named.
    pub async fn status(&self, indexes: &[String]) -> Result<Vec<IndexStatus>> {
        try_join_all(self.named(indexes)?.into_iter().map(|index| IndexStatus::of(index))).await
    }

    /// An index, for searching and reading.
    pub fn reader(&self, index: &str) -> Result<Arc<dyn IndexReader>> {
        Ok(self.index(index)?.reader.clone())
    }

    /// An index's parked documents.
    pub fn parked(&self, index: &str) -> Result<ParkedDocuments> {
        let index = self.index(index)?;
        Ok(ParkedDocuments::new(index.journal(), index.name(), Some(&index.lineup().roster)))
    }

    /// Lets the writes that are under way finish, and stops. The rest is in the log.
    pub async fn stop(&self) {
        self.stopping.send_replace(true);
        let mut pipelines = self.pipelines.lock().await;
        while pipelines.join_next().await.is_some() {}
        // Only now, since ending a switch half-way would let the generation that it holds go on.
        self.upkeep.lock().await.shutdown().await;
        self.bus.shutdown(BUS_SHUTDOWN).await;
    }

    fn index(&self, name: &str) -> Result<&Index> {
        Ok(self.named(&[name.into()])?[0])
    }

    fn named(&self, names: &[String]) -> Result<Vec<&Arc<Index>>> {
        names.iter().try_for_each(|name| self.config.require_index(name))?;
        Ok(self
            .indexes
            .iter()
            .filter(|index| names.is_empty() || names.contains(&index.config.name))
            .collect())
    }
}

/// A rebuild or a rollback that has begun.
pub struct Switch<'a> {
    index: &'a Index,
    from: u32,
}

impl Switch<'_> {
    /// Waits for its end, or for what needs a person. Cancelling this changes nothing.
    pub async fn ended(self) -> Result<RebuildEnd> {
        self.index.rebuilt(self.from).await
    }
}
