//! Taking the log, before a service starts on it.

use tokio::sync::Notify;

use super::ParkedDocuments;
use crate::config::Config;
use crate::data_dir::DataDir;
use crate::error::Result;
use crate::journal::{Journal, ROSTERS};

/// The log, which one process has at a time, and with it the right to run the service.
pub struct Lead {
    pub(super) journal: Journal,
    pub(super) has_stood_by: bool,
    _data_dir: DataDir,
}

impl Lead {
    /// Waits for as long as another process has a log in Kafka, or Kafka is away, and then notifies `waiting`.
    /// Cancelling it changes nothing.
    pub async fn stand_by(config: &Config, data_dir: DataDir, waiting: &Notify) -> Result<Self> {
        Ok(Self {
            journal: Journal::open(config, &data_dir, Some(waiting)).await?,
            has_stood_by: true,
            _data_dir: data_dir,
        })
    }

    /// As [`stand_by`](Self::stand_by), but it fails rather than wait.
    pub async fn take(config: &Config, data_dir: DataDir) -> Result<Self> {
        Ok(Self {
            journal: Journal::open(config, &data_dir, None).await?,
            has_stood_by: false,
            _data_dir: data_dir,
        })
    }

    /// An index's parked documents, for when no service runs.
    pub async fn parked(&self, config: &Config, index: &str) -> Result<ParkedDocuments> {
        let roster = self.journal.get(ROSTERS, index).await?;
        Ok(ParkedDocuments::new(&self.journal, config.index(index)?, roster.as_ref()))
    }

    /// Lets another process have it at once. Without this, one waits some seconds for a log in Kafka.
    pub async fn release(&self) {
        self.journal.log.resign().await;
    }
}
