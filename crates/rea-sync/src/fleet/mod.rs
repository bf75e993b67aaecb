//! Several processes on one Kafka. One *captures*: it leads the log, and runs every stage but the
//! reading and writing of documents. That it hands to *workers*, as jobs.
//!
//! The bus of the capturing process still gives each id one turn at a time, and an id leaves the log
//! only when a worker has answered for it. So a worker holds nothing, and all that waits, switches or
//! compares works as in one process. A job is made for one worker and never done twice: if that falls
//! silent, its permit to write is withdrawn, and the ids take another turn.

mod dispatcher;
mod members;
mod protocol;
mod worker;
mod workshop;

use std::path::Path;
use std::sync::Mutex;
use std::time::Duration;

use rea_log::kafka::Kafka;
use rea_log::{Log, LogError, Shared};
use tokio::sync::Notify;

use crate::config::{Config, IndexConfig, SourceConfig};
use crate::error::Result;
use crate::lock;
use crate::sink::engine::short_digest;
pub(crate) use dispatcher::{Dispatcher, Route};
pub use members::WorkerStatus;
pub(crate) use protocol::{Answer, Order};
pub use worker::Worker;
pub(crate) use worker::no_kafka;

const TRIM_BYTES: u64 = 16 << 20;
const TRY_AGAIN: Duration = Duration::from_secs(1);

/// Of all of a deployment's topics.
fn prefix(config: &Config) -> String {
    format!("rea.{}", config.name)
}

/// What other processes call this one.
fn own_name() -> String {
    format!("process {} on {}", std::process::id(), gethostname::gethostname().display())
}

/// Other indexes are built from what only the capturing process has: a file, pushed records, an
/// owner's rate limit, or rows that are kept in the log.
pub(crate) fn is_read_from_a_server(config: &Config, index: &IndexConfig) -> bool {
    let source = config.sources.iter().find(|source| source.name == index.source());
    index.pull.is_none() && source.is_some_and(|source| source.location.is_a_server())
}

/// A worker that read another database would write wrong documents.
pub(crate) fn database_digest(source: &SourceConfig) -> String {
    short_digest(source.location.identity())
}

/// Keeps a line from being logged twice in a row.
#[derive(Default)]
struct News(Mutex<String>);

impl News {
    fn is_new(&self, line: &str) -> bool {
        std::mem::replace(&mut *lock(&self.0), line.into()) != line
    }

    async fn warn_and_wait(&self, problem: impl ToString) {
        let problem = problem.to_string();
        if self.is_new(&problem) {
            tracing::warn!("{problem}; trying again");
        }
        tokio::time::sleep(TRY_AGAIN).await;
    }
}

/// With a `standby` it waits for another process and for Kafka, and notifies that when it does.
pub(crate) async fn lead(
    config: &Config,
    kafka: &Kafka,
    path: &Path,
    standby: Option<&Notify>,
) -> Result<Log> {
    let (cluster, news) = (kafka.connect()?, News::default());
    let shared = Shared {
        cluster,
        prefix: prefix(config),
        path: path.into(),
        name: own_name(),
        trim_bytes: TRIM_BYTES,
    };
    let stands_by = || standby.inspect(|standby| standby.notify_one()).is_some();
    let goes_on = |leader: &str| {
        if standby.is_some() && news.is_new(leader) {
            tracing::info!("standing by, as {leader} captures");
        }
        stands_by()
    };
    loop {
        match shared.lead(goes_on).await {
            Err(error @ (LogError::Kafka { .. } | LogError::Taken(_))) if stands_by() => {
                news.warn_and_wait(error).await
            }
            Err(LogError::Taken(by)) => {
                return Err(crate::Error::Blocked(format!(
                    "{by}; run this command there, with its data_dir"
                )));
            }
            led => return Ok(led?),
        }
    }
}

pub(crate) fn journal_topic(config: &Config) -> String {
    format!("{}.journal", prefix(config))
}
