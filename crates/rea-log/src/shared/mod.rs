//! A log that is kept in Kafka, so that another process can take it over.
//!
//! One process *leads*. Each group of its commits is written to a topic of one partition, the
//! *journal*, and applied to its file only when it is read back from there. Those that stand by
//! apply the same records, so every file is a copy that may be lost. Who leads is settled by the
//! journal's order alone (`line`), which is why this needs neither transactions nor a clock.
//! A `snapshot` now and then lets the journal be trimmed.

mod follower;
mod leader;
mod line;
mod snapshot;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{mpsc, watch};
use tokio::time::Instant;

use crate::kafka::Cluster;
use crate::writer::Request;
use crate::{Commit, Log, LogError};
use follower::Follower;

/// A leader writes at least this often.
const BEAT: Duration = Duration::from_secs(1);
/// One that has not for this long may be replaced.
const SILENCE: Duration = Duration::from_secs(6);
/// A space, with one key in a file that is only a copy: the `log` of its `Mark`.
const IS_A_COPY: &str = "_copy";

/// Where a shared log is.
#[derive(Clone)]
pub struct Shared {
    /// The cluster.
    pub cluster: Arc<dyn Cluster>,
    /// Its topics are `<prefix>.journal` and `<prefix>.snapshots`.
    pub prefix: String,
    /// This process's copy. Only one process may use the file; the caller sees to that.
    pub path: PathBuf,
    /// What other processes call this one.
    pub name: String,
    /// The journal is trimmed when it has grown by this many bytes, or by twice the log's size if that is more.
    pub trim_bytes: u64,
}

impl Shared {
    fn journal(&self) -> String {
        format!("{}.journal", self.prefix)
    }

    fn snapshots(&self) -> String {
        format!("{}.snapshots", self.prefix)
    }

    fn beside(&self, extension: &str) -> PathBuf {
        self.path.with_added_extension(extension)
    }

    fn has_lost_records(&self) -> LogError {
        LogError::Conflict(format!(
            "the topics `{}` and `{}` have lost records; stop every process, delete both, and start the one \
             that led last, whose copy then becomes the log",
            self.journal(),
            self.snapshots()
        ))
    }

    /// Returns once this process leads the log. Until then it keeps its copy current, and whenever it
    /// finds that another process leads, it asks `stands_by` with that one's name whether to go on.
    ///
    /// If the topics are empty, the file as it is becomes the log. Cancelling this changes nothing.
    pub async fn lead(&self, stands_by: impl Fn(&str) -> bool) -> Result<Log, LogError> {
        for topic in [self.journal(), self.snapshots()] {
            let for_ever =
                [("retention.ms", "-1"), ("retention.bytes", "-1"), ("cleanup.policy", "delete")];
            self.cluster.ensure_topic(&topic, 1, &for_ever).await?;
        }
        loop {
            if let Some(follower) = Follower::begin(self).await?
                && let Some(follower) = follower.until_leading(&stands_by).await?
            {
                return leader::start(follower).await;
            }
        }
    }
}

/// A log's side of its leader's task.
pub(crate) struct Lead {
    requests: mpsc::UnboundedSender<Request>,
    standing: watch::Sender<Standing>,
    resigns: watch::Sender<bool>,
    has_displaced: bool,
}

struct Standing {
    /// When the last write began that proved it to lead.
    confirmed: Instant,
    trouble: Option<LogError>,
    end: Option<LogError>,
}

impl Lead {
    pub fn submit(&self, request: Request) {
        drop(self.requests.send(request));
    }

    pub fn end(&self) -> Option<LogError> {
        self.standing.borrow().end.clone()
    }
}

impl Commit {
    fn mark_as_a_copy(&mut self, of: u64) {
        self.put(IS_A_COPY, "", crate::encode(&of));
    }
}

impl Log {
    /// Opens a file for this process alone. If it was a copy of a [`Shared`] log, it is one no more.
    pub async fn open_alone(path: &Path) -> Result<Self, LogError> {
        let log = Self::open(path)?;
        if log.copied_log().await?.is_some() {
            let mut commit = Commit::default();
            commit.clear(IS_A_COPY);
            log.commit(commit).await?;
        }
        Ok(log)
    }

    async fn copied_log(&self) -> Result<Option<u64>, LogError> {
        Ok(self.get(IS_A_COPY, "").await?.and_then(|id| postcard::from_bytes(&id).ok()))
    }

    /// Returns when this process no longer leads a shared log, with the reason. Every commit fails
    /// from then on; those that were under way may have been made.
    pub async fn lost(&self) -> LogError {
        let Some(lead) = &self.lead else { return std::future::pending().await };
        let _ = lead.standing.subscribe().wait_for(|standing| standing.end.is_some()).await;
        lead.end().expect("the sender is `lead`'s, so the wait cannot fail")
    }

    /// Whether it took a shared log from a process that had fallen silent, and so may still hold connections.
    pub fn has_displaced_another(&self) -> bool {
        self.lead.as_ref().is_some_and(|lead| lead.has_displaced)
    }

    /// Fails unless this process still leads. It asks Kafka only if it has been out of touch.
    pub async fn require_lead(&self) -> Result<(), LogError> {
        let is_sure = |lead: &Arc<Lead>| {
            let standing = lead.standing.borrow();
            standing.end.is_none() && standing.confirmed.elapsed() < SILENCE / 2
        };
        if self.lead.as_ref().is_none_or(is_sure) {
            Ok(())
        } else {
            self.commit(Commit::default()).await
        }
    }

    /// Why a shared log's commits are waiting, if they are.
    pub fn trouble(&self) -> Option<LogError> {
        self.lead.as_ref()?.standing.borrow().trouble.clone()
    }

    /// Lets another process take a shared log over at once.
    pub async fn resign(&self) {
        if let Some(lead) = &self.lead {
            lead.resigns.send_replace(true);
            drop(tokio::time::timeout(2 * BEAT, self.lost()).await);
        }
    }
}
