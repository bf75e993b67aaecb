//! The running service: one pipeline for each source, all on one bus and one log.

mod crew;
mod lead;
pub(crate) mod owners;
mod parked;
mod pipeline;
mod stages;
mod status;
mod writing;

use std::sync::Arc;
use std::time::Duration;

use futures::future::try_join_all;
use tokio::sync::{Mutex, watch};

use crate::config::Config;
use crate::data_dir::DataDir;
use crate::error::{Error, Result};
use crate::fleet::{Dispatcher, WorkerStatus, no_kafka};
use crate::index::{
    Content, Context, Generation, Index, PushError, RebuildEnd, RebuildOptions, Room, Verification,
    VerifyOptions,
};
use crate::journal::unpublished;
use crate::sink::IndexReader;
use crate::supply::{Functions, Record};
use crew::{Crew, Current};
pub use lead::Lead;
pub use parked::{Parked, ParkedDocuments};
pub use status::{IndexState, IndexStatus, OtherGeneration, RebuildState, RebuildStatus};

/// A start that takes longer, as when a new slot waits for an open transaction, goes on unseen.
const FIRST_ATTEMPT: Duration = Duration::from_secs(10);
const LOOK_AT_LOG: Duration = Duration::from_millis(250);

/// How to start a [`Service`].
#[derive(Debug, Clone, Copy, Default)]
pub struct StartOptions {
    /// Lets this start delete much of an index though no logged deletes stand behind that, go on
    /// with an engine's index that was filled from a database at another address, switch to
    /// the rebuild for an edit whatever its checks say, and take back every alert.
    pub force: bool,
    /// Leaves the reading and writing of documents to [`Worker`](crate::Worker)s, for the indexes that
    /// they can share. It needs a log in Kafka.
    pub uses_workers: bool,
}

/// Loads what is missing from each index, then follows changes. It needs a tokio runtime.
///
/// Dropping it, like killing the process, loses nothing: the next start goes on from the log.
pub struct Service {
    current: watch::Receiver<Arc<Current>>,
    crew: Mutex<Crew>,
    context: Arc<Context>,
    lead: Lead,
}

impl Service {
    /// Starts it. An index that cannot run waits alone; only if none can is that an error.
    pub async fn start(config: &Config, data_dir: DataDir, options: StartOptions) -> Result<Self> {
        Self::start_with(config, Lead::take(config, data_dir).await?, options, Functions::default())
            .await
    }

    /// As [`start`](Self::start), for a process that has stood by, or that builds some indexes' documents itself.
    /// One that has stood by goes on though no index can run yet, as nobody else may be left to.
    pub async fn start_with(
        config: &Config,
        lead: Lead,
        options: StartOptions,
        functions: Functions,
    ) -> Result<Self> {
        let dispatcher = || Dispatcher::start(config, config.kafka.as_ref().ok_or_else(no_kafka)?);
        let context = Context::new(
            lead.journal.clone(),
            functions,
            options.uses_workers.then(dispatcher).transpose()?,
        );
        let mut crew = Crew::new(context.clone(), config);
        let first_attempts = crew.apply(config, options).await?;
        // A pipeline that ends without a word has recorded no problem, and shows as stuck in `status`.
        let _ = tokio::time::timeout(FIRST_ATTEMPT, try_join_all(first_attempts)).await;
        let service = Self { current: crew.current(), crew: Mutex::new(crew), context, lead };
        let indexes = service.named(&[])?;

        // An edit's problem comes before that of the definition which it replaces.
        let generations = indexes.iter().flat_map(|index| index.lineup().all().into_iter().rev());
        let problems = Vec::from_iter(generations.map(|generation| {
            let problem = generation.health.borrow().start_problem().cloned();
            problem.map(|problem| (generation, problem))
        }));
        if let Some(mut all) = problems
            .iter()
            .cloned()
            .collect::<Option<Vec<_>>>()
            .filter(|all| !all.is_empty() && !service.lead.has_stood_by)
        {
            service.stop().await;
            return Err(all.swap_remove(0).1);
        }
        for (generation, problem) in problems.into_iter().flatten() {
            generation.warn(format_args!("{problem}"));
        }
        Ok(service)
    }

    /// The configuration that is in force.
    pub fn config(&self) -> Arc<Config> {
        self.current.borrow().config.clone()
    }

    /// Goes on under an edited configuration. Indexes that it leaves as they were keep running, and
    /// those that it leaves out keep their data. It must not be cancelled.
    ///
    /// After [`Error::Invalid`] nothing has changed; after any other error, call it again.
    pub async fn reconfigure(&self, config: &Config) -> Result<()> {
        let mut crew = self.crew.lock().await;
        self.config().require_compatible(config)?;
        crew.apply(config, StartOptions::default()).await.map(drop)
    }

    /// Returns when another process has taken over a log in Kafka, or that cannot be followed, with the
    /// cause. Nothing more is stored from then on, so [`stop`](Self::stop) it.
    pub async fn lost(&self) -> Error {
        self.lead.journal.log.lost().await.into()
    }

    /// The workers that it hears from, if it uses any.
    pub fn workers(&self) -> Option<Vec<WorkerStatus>> {
        self.context.dispatcher.as_ref().map(Dispatcher::workers)
    }

    /// Stores records for an index that has `push` or `pull`, all or none, and returns once they are
    /// durable. One id's records apply in the order in which they were accepted. Dumped ones need an
    /// open load, and with `load`, that one. If this is cancelled, they may have been stored.
    pub async fn push(
        &self,
        index: &str,
        records: &[Record<'_>],
        load: Option<u32>,
    ) -> Result<(), PushError> {
        self.index(index)?.push(records, load).await
    }

    /// Waits until an index's `memory` has room for a request of this size, or of any if it is not known.
    pub async fn room(
        &self,
        index: &str,
        bytes: Option<u64>,
        content: Content,
    ) -> Result<Room, PushError> {
        self.index(index)?.room(bytes, content).await
    }

    /// Has these documents built again, and returns once that request is durable.
    pub async fn touch(&self, index: &str, ids: &[String]) -> Result<(), PushError> {
        self.index(index)?.touch(ids).await
    }

    /// Begins a generation for dumped records, in place of any rebuild or earlier load. It also gets
    /// every live change from now on. Returns the load's number.
    pub async fn begin_load(&self, index: &str) -> Result<u32> {
        self.index(index)?.begin_load().await
    }

    /// Ends the open load, which must be `load` if that is given. Readers go to it as to any rebuild.
    pub async fn finish_load(&self, index: &str, load: Option<u32>, force: bool) -> Result<Switch> {
        let index = self.index(index)?;
        Ok(Switch { from: index.finish_load(load, force).await?, index })
    }

    /// Stops all work on an index, across restarts too, and returns once it has. Its changes and
    /// records are kept, within its `backlog`, and it can still be searched.
    pub async fn pause(&self, index: &str) -> Result<()> {
        self.index(index)?.set_paused(true).await
    }

    /// Undoes [`pause`](Self::pause).
    pub async fn resume(&self, index: &str) -> Result<()> {
        self.index(index)?.set_paused(false).await
    }

    /// Each index's state. Unlike [`status`](Self::status), this asks no sink.
    pub fn states(&self) -> Vec<(String, IndexState)> {
        let state =
            |index: &Arc<Index>| (index.name().into(), IndexState::of(&index.lineup().serving));
        self.current.borrow().indexes.iter().map(state).collect()
    }

    /// The indexes that have work, or are being verified. Unlike [`status`](Self::status), this
    /// costs next to nothing.
    pub fn busy(&self) -> Vec<String> {
        let is_busy = |index: &&Arc<Index>| {
            let has_work =
                |it: &Arc<Generation>| index.journal().log.total(&it.topics.all()).bytes > 0;
            let lineup = index.lineup();
            !lineup.roster.is_paused && lineup.all().iter().any(has_work)
                || index.verifying.progress().is_some()
        };
        self.current
            .borrow()
            .indexes
            .iter()
            .filter(is_busy)
            .map(|index| index.name().into())
            .collect()
    }

    /// Returns once all that was committed before the call is searchable in these indexes, or in
    /// all if none is named. Later writes do not prolong it. A rebuild does only if it is for an edit.
    ///
    /// It does not wait for parked documents. Nor does it for an index that needs a person, and
    /// then the answer is `false`: see [`status`](Self::status). Cancelling it changes nothing.
    pub async fn wait(&self, indexes: &[String]) -> Result<bool> {
        let indexes = self.named(indexes)?;
        let waits = indexes.iter().map(|index| index.caught_up(false));
        Ok(!try_join_all(waits).await?.contains(&false))
    }

    /// As [`wait`](Self::wait) for all indexes, and also for every rebuild, every standby, the
    /// deletion of generations that are due, and the publishing of row changes.
    pub async fn finish(&self) -> Result<bool> {
        let finish = async |index: &Arc<Index>| {
            let caught_up = index.caught_up(true).await?;
            // The upkeep has logged why it could not.
            let _ = index.delete_retired().await;
            Ok::<_, Error>(caught_up)
        };
        if try_join_all(self.named(&[])?.iter().map(finish)).await?.contains(&false) {
            return Ok(false);
        }
        let journal = &self.lead.journal;
        for source in self.config().used_sources().filter(|source| source.publishing.is_some()) {
            journal.drained(&[&unpublished(&source.name)], journal.new_origin()).await?;
        }
        Ok(true)
    }

    /// Begins to fill another generation, which readers go to once it has passed its checks. If a
    /// rebuild runs, this adds to its options. It goes on whether or not the result is waited for.
    pub async fn rebuild(&self, index: &str, options: RebuildOptions) -> Result<Switch> {
        let index = self.index(index)?;
        Ok(Switch { from: index.begin_rebuild(options).await?, index })
    }

    /// Begins to take readers back to the generation that they left, if that is still current.
    /// `force` does so though it has parked documents.
    pub async fn rollback(&self, index: &str, force: bool) -> Result<Switch> {
        let index = self.index(index)?;
        Ok(Switch { from: index.begin_rollback(force).await?, index })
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
        try_join_all(self.named(indexes)?.iter().map(|index| IndexStatus::of(index))).await
    }

    /// An index, for searching and reading.
    pub fn reader(&self, index: &str) -> Result<Arc<dyn IndexReader>> {
        Ok(self.index(index)?.equipment().reader.clone())
    }

    /// An index's parked documents.
    pub fn parked(&self, index: &str) -> Result<ParkedDocuments> {
        let index = self.index(index)?;
        Ok(ParkedDocuments::new(
            index.journal(),
            &index.equipment().config,
            Some(&index.lineup().roster),
        ))
    }

    /// Lets the writes that are under way finish, and stops. The rest is in the log.
    pub async fn stop(&self) {
        let (log, mut crew) = (&self.lead.journal.log, self.crew.lock().await);
        let mut stopped = std::pin::pin!(crew.stop());
        // While Kafka is away, commits wait until the log is given up.
        let has_stopped = loop {
            let has_stopped = tokio::time::timeout(LOOK_AT_LOG, &mut stopped).await.is_ok();
            if has_stopped || log.trouble().is_some() {
                break has_stopped;
            }
        };
        self.lead.release().await;
        if !has_stopped {
            stopped.await;
        }
    }

    fn index(&self, name: &str) -> Result<Arc<Index>> {
        Ok(self.named(&[name.into()])?.swap_remove(0))
    }

    fn named(&self, names: &[String]) -> Result<Vec<Arc<Index>>> {
        let current = self.current.borrow();
        let Current { config, indexes } = &**current;
        names.iter().try_for_each(|name| config.require_index(name))?;
        let is_named =
            |index: &&Arc<Index>| names.is_empty() || names.iter().any(|name| name == index.name());
        Ok(indexes.iter().filter(is_named).cloned().collect())
    }
}

/// A rebuild or a rollback that has begun.
pub struct Switch {
    index: Arc<Index>,
    from: u32,
}

impl Switch {
    /// Waits for its end, or for what needs a person. Cancelling this changes nothing.
    pub async fn ended(self) -> Result<RebuildEnd> {
        self.index.rebuilt(self.from).await
    }
}
