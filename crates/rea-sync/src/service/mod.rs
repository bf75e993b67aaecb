//! The running service: one pipeline for each source, all on one bus and one log.

mod followed;
mod parked;
mod pipeline;
mod status;
mod writing;

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use futures::future::try_join_all;
use rea_bus::Bus;
use tokio::sync::{Mutex, oneshot, watch};
use tokio::task::JoinSet;

use crate::config::{Config, IndexConfig};
use crate::data_dir::DataDir;
use crate::error::{Error, Result};
use crate::index::{Health, Index};
use crate::journal::Journal;
use crate::lock;
use crate::sink::IndexReader;
use crate::sink::embedded::EmbeddedSink;
use crate::sink::engine::{self, EngineSink};
pub use parked::{Parked, ParkedDocuments};
use pipeline::Pipeline;
pub use status::{IndexState, IndexStatus};

/// By then every pipeline has stopped, so there is nothing left to drain.
const BUS_SHUTDOWN: Duration = Duration::from_secs(1);
/// A start that takes longer, as when a new slot waits for an open transaction, goes on unseen.
const FIRST_ATTEMPT: Duration = Duration::from_secs(10);

/// How to start a [`Service`].
#[derive(Debug, Clone, Copy, Default)]
pub struct StartOptions {
    /// Lets this start delete much of an index though no logged deletes stand behind that,
    /// and go on with an engine's index that was filled from a database at another address.
    pub force: bool,
}

/// Loads what is missing from each index, then follows changes. It needs a tokio runtime.
///
/// Dropping it, like killing the process, loses nothing: the next start goes on from the log.
pub struct Service {
    config: Config,
    bus: Bus,
    journal: Journal,
    pipelines: Vec<Arc<Pipeline>>,
    indexes: Vec<Arc<Index>>,
    stopping: watch::Sender<bool>,
    tasks: Mutex<JoinSet<()>>,
    _data_dir: DataDir,
}

impl Service {
    /// Starts it. An index that cannot run waits alone; only if none can is that an error.
    pub async fn start(config: &Config, data_dir: DataDir, options: StartOptions) -> Result<Self> {
        let journal = Journal::open(&data_dir.log()).await?;
        followed::note_removed(&journal, config).await?;
        let indexes = config
            .indexes
            .iter()
            .map(|index| open_index(config, index, &data_dir))
            .collect::<Result<Vec<_>>>()?;
        let (bus, stopping) = (Bus::new(), watch::Sender::new(false));

        let (mut pipelines, mut tasks, mut first_attempts) =
            (Vec::new(), JoinSet::new(), Vec::new());
        for source in config.used_sources() {
            let pipeline = Arc::new(Pipeline {
                source: source.clone(),
                deployment: config.name.clone(),
                indexes: indexes
                    .iter()
                    .filter(|index| index.config.source == source.name)
                    .cloned()
                    .collect(),
                bus: bus.clone(),
                journal: journal.clone(),
                barriers: Default::default(),
                retained_bytes: Default::default(),
            });
            let (attempted, first_attempt) = oneshot::channel();
            tasks.spawn(pipeline.clone().supervise(options, attempted, stopping.subscribe()));
            first_attempts.push(first_attempt);
            pipelines.push(pipeline);
        }
        // A pipeline that ends without a word has recorded no problem, and shows as stuck in `status`.
        let _ = tokio::time::timeout(FIRST_ATTEMPT, try_join_all(first_attempts)).await;

        let tasks = Mutex::new(tasks);
        let service = Self {
            config: config.clone(),
            bus,
            journal,
            pipelines,
            indexes,
            stopping,
            tasks,
            _data_dir: data_dir,
        };
        let problems: Vec<_> = service
            .indexes
            .iter()
            .map(|index| index.health.borrow().start_problem().cloned())
            .collect();
        if let Some(mut all) = problems.iter().cloned().collect::<Option<Vec<_>>>() {
            service.stop().await;
            return Err(all.swap_remove(0));
        }
        for (index, problem) in service.indexes.iter().zip(problems) {
            problem.inspect(|problem| tracing::warn!("index `{}`: {problem}", index.name()));
        }
        Ok(service)
    }

    /// Returns once all that was committed before the call is searchable in these indexes, or in
    /// all if none is named. Later writes do not prolong it.
    ///
    /// It does not wait for parked documents. Nor does it for an index that needs a person, and
    /// then the answer is `false`: see [`status`](Self::status). Cancelling it changes nothing.
    pub async fn wait(&self, indexes: &[String]) -> Result<bool> {
        let wait = async |index: &Arc<Index>| {
            // This also has a pipeline that is held up look again, so `health` is fresh.
            self.pipeline_of(index).barriers.wait().await;
            self.drained(index).await
        };
        Ok(!try_join_all(self.named(indexes)?.into_iter().map(wait)).await?.contains(&false))
    }

    /// Waits for the work that the log holds for an index now, and for any load that its sink calls for.
    async fn drained(&self, index: &Index) -> Result<bool> {
        let (mut health, topics) = (index.health.subscribe(), index.topics.all());
        let cannot_start =
            |health: &Health| health.start_problem().is_some_and(Error::needs_a_person);
        loop {
            let setbacks = index.setbacks.load(SeqCst);
            tokio::select! {
                biased;
                _ = health.wait_for(cannot_start) => return Ok(false),
                () = index.probes.wait() => {}
            }
            tokio::select! {
                biased;
                _ = health.wait_for(Health::needs_a_person) => return Ok(false),
                drained = self.journal.drained(&topics, self.journal.new_origin()) => drained?,
            }
            if index.setbacks.load(SeqCst) == setbacks {
                return Ok(true);
            }
        }
    }

    /// How these indexes are doing, or all if none is named.
    pub async fn status(&self, indexes: &[String]) -> Result<Vec<IndexStatus>> {
        let status = async |index: &Arc<Index>| {
            let retained_bytes = *lock(&self.pipeline_of(index).retained_bytes);
            IndexStatus::of(index, &self.journal, retained_bytes).await
        };
        try_join_all(self.named(indexes)?.into_iter().map(status)).await
    }

    /// An index, for searching and reading.
    pub fn reader(&self, index: &str) -> Result<Arc<dyn IndexReader>> {
        Ok(self.named(&[index.into()])?[0].reader.clone())
    }

    /// An index's parked documents.
    pub fn parked(&self, index: &str) -> Result<ParkedDocuments> {
        self.config.require_index(index)?;
        Ok(ParkedDocuments::new(&self.journal, index))
    }

    /// Lets the writes that are under way finish, and stops. The rest is in the log.
    pub async fn stop(&self) {
        self.stopping.send_replace(true);
        let mut tasks = self.tasks.lock().await;
        while tasks.join_next().await.is_some() {}
        self.bus.shutdown(BUS_SHUTDOWN).await;
    }

    fn pipeline_of(&self, index: &Index) -> &Pipeline {
        let found =
            self.pipelines.iter().find(|pipeline| pipeline.source.name == index.config.source);
        found.expect("each index's source has one")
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

/// An engine is not asked anything yet.
fn open_index(config: &Config, index: &IndexConfig, data_dir: &DataDir) -> Result<Arc<Index>> {
    let Some(placement) = &index.placement else {
        let sink = Arc::new(EmbeddedSink::open(&data_dir.index(&index.name))?);
        return Ok(Arc::new(Index::new(index, sink.clone(), Arc::new(sink.reader()))));
    };
    let engine = engine::connect(config, index, placement)?;
    Ok(Arc::new(Index::new(index, Arc::new(EngineSink::new(engine.clone())), engine.reader())))
}
