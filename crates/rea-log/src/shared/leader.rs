//! The task that takes a leader's commits through the journal, one group at a time.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};

use super::follower::Follower;
use super::line::{Line, Says, encode};
use super::{BEAT, Lead, Standing, snapshot};
use crate::kafka::{MAX_RECORD_BYTES, Message, Outgoing};
use crate::writer::Request;
use crate::{Commit, Log, LogError};

const PART_BYTES: usize = MAX_RECORD_BYTES - 1_000;
/// Lines that have not come back by then are sent again.
const SEND_AGAIN: Duration = Duration::from_secs(2);
/// After this long with no line coming back, Kafka is said to be away.
const OVERDUE: Duration = Duration::from_secs(5);

struct Leading {
    follower: Follower,
    standing: watch::Sender<Standing>,
    resigning: watch::Receiver<bool>,
    /// At most one. It gives what the snapshot has made needless.
    snapshots: JoinSet<Result<snapshot::Needless, LogError>>,
}

pub(super) async fn start(follower: Follower) -> Result<Log, LogError> {
    let (requests, queue) = mpsc::unbounded_channel();
    let standing =
        watch::Sender::new(Standing { confirmed: Instant::now(), trouble: None, end: None });
    let (resigns, resigning) = watch::channel(false);
    let (mut log, has_displaced) = (follower.copy.clone(), follower.has_displaced);
    let mut leading =
        Leading { follower, standing: standing.clone(), resigning, snapshots: JoinSet::new() };
    leading.seed().await?;
    log.lead = Some(Arc::new(Lead { requests, standing, resigns, has_displaced }));
    tokio::spawn(leading.run(queue));
    Ok(log)
}

/// Dropping the last `Log` asks for that too.
async fn asked_to_resign(resigning: &mut watch::Receiver<bool>) {
    drop(resigning.wait_for(|resigns| *resigns).await);
}

impl Leading {
    /// Makes this file the log, if there is none yet.
    async fn seed(&mut self) -> Result<(), LogError> {
        if self.follower.has_snapshot {
            return Ok(());
        }
        self.follower.mark.log =
            self.follower.copy.copied_log().await?.unwrap_or_else(|| fastrand::u64(..));
        self.begin_snapshot()?;
        loop {
            tokio::select! {
                Some(stored) = self.snapshots.join_next() => break drop(stored.expect("it is not aborted")?),
                () = sleep(BEAT) => self.commit(Vec::new()).await?,
            }
        }
        // Another may have taken over meanwhile, and stored its own file.
        self.commit(Vec::new()).await?;
        self.follower.has_snapshot = true;
        let mut commit = Commit::default();
        commit.mark_as_a_copy(self.follower.mark.log);
        self.commit(vec![commit]).await
    }

    async fn run(mut self, mut queue: mpsc::UnboundedReceiver<Request>) {
        let mut replies = Vec::new();
        let end = loop {
            let (mut group, due) = (Vec::new(), self.standing.borrow().confirmed + BEAT);
            let outcome = tokio::select! {
                () = asked_to_resign(&mut self.resigning) => self.write(vec![Says::Resign]).await,
                1.. = queue.recv_many(&mut group, usize::MAX) => {
                    let commits;
                    (commits, replies) = group.into_iter().unzip();
                    self.commit(commits).await
                }
                () = sleep_until(due) => self.commit(Vec::new()).await,
                message = self.follower.reader.next() => self.apply(message).await,
                Some(stored) = self.snapshots.join_next() => self.trim(stored.expect("it is not aborted")).await,
            };
            if let Err(end) = outcome.and_then(|()| self.snapshot_if_due()) {
                break end;
            }
            // A caller may have stopped waiting.
            replies.drain(..).for_each(|reply| _ = reply.send(Ok(())));
        };
        // Before the replies are dropped, as their callers then look here.
        self.standing.send_modify(|standing| standing.end = Some(end));
    }

    async fn apply(&mut self, message: Result<Message, LogError>) -> Result<(), LogError> {
        self.follower.apply(message?).await?;
        match &self.follower.reign().leader {
            _ if self.follower.leads() => Ok(()),
            Some(other) => {
                Err(LogError::Taken(format!("{} has taken over the log in Kafka", other.name)))
            }
            None => Err(LogError::Taken("this process has given up the log in Kafka".into())),
        }
    }

    async fn commit(&mut self, commits: Vec<Commit>) -> Result<(), LogError> {
        let group = crate::encode(&Vec::from_iter(commits.into_iter().flat_map(|commit| commit.0)));
        let last = group.len().div_ceil(PART_BYTES) - 1;
        let parts = group.chunks(PART_BYTES).enumerate();
        self.write(parts.map(|(nth, bytes)| Says::Part { bytes, is_last: nth == last }).collect())
            .await
    }

    /// Returns once they have come back. It never gives up while it leads, as they might yet count.
    async fn write(&mut self, all: Vec<Says<'_>>) -> Result<(), LogError> {
        let ((term, first), began) = (self.follower.reign().place(), Instant::now());
        let lines = all
            .into_iter()
            .zip(first..)
            .map(|(says, count)| encode(&Line { after: (term, count), says }));
        let lines = Vec::from_iter(lines);
        let lines = Vec::from_iter(lines.iter().map(|line| Outgoing::to(0, line)));
        let (cluster, journal) =
            (self.follower.shared.cluster.clone(), self.follower.shared.journal());
        let back = |follower: &Follower| (follower.reign().count - first) as usize;
        let mut heard = began;
        while let Some(unsent @ [_, ..]) = lines.get(back(&self.follower)..) {
            let mut sending = std::pin::pin!(async {
                let sent = cluster.send(&journal, unsent).await;
                sleep(SEND_AGAIN).await;
                sent
            });
            while back(&self.follower) < lines.len() {
                let is_overdue = self.standing.borrow().trouble.is_some();
                tokio::select! {
                    biased;
                    message = self.follower.reader.next() => self.apply(message).await?,
                    sent = &mut sending => {
                        sent.unwrap_or_else(|error| self.note_trouble(error));
                        break;
                    }
                    // Whoever resigns cannot wait for ever.
                    () = asked_to_resign(&mut self.resigning), if is_overdue => return Err(cluster.error("it does not answer")),
                    () = sleep_until(heard + OVERDUE) => self.note_trouble(cluster.error("it does not answer")),
                }
                heard = Instant::now();
            }
        }
        self.standing.send_if_modified(|standing| {
            standing
                .trouble
                .take()
                .inspect(|_| tracing::info!("the log in Kafka is working again"));
            standing.confirmed = began;
            false
        });
        Ok(())
    }

    fn note_trouble(&self, error: LogError) {
        self.standing.send_modify(|standing| {
            if standing.trouble.replace(error.clone()).is_none() {
                tracing::warn!("the log waits for {error}");
            }
        });
    }

    fn snapshot_if_due(&mut self) -> Result<(), LogError> {
        let Follower { shared, copy, grown_bytes, .. } = &self.follower;
        let is_due = *grown_bytes > shared.trim_bytes && *grown_bytes > 2 * copy.bytes();
        if is_due && self.snapshots.is_empty() { self.begin_snapshot() } else { Ok(()) }
    }

    fn begin_snapshot(&mut self) -> Result<(), LogError> {
        let Follower { shared, mark, grown_bytes, .. } = &mut self.follower;
        *grown_bytes = 0;
        self.snapshots.spawn(snapshot::store(shared.clone(), mark.clone())?);
        Ok(())
    }

    async fn trim(&mut self, stored: Result<snapshot::Needless, LogError>) -> Result<(), LogError> {
        // One that had been replaced by now would delete its successor's snapshot.
        self.commit(Vec::new()).await?;
        let cluster = self.follower.shared.cluster.clone();
        tokio::spawn(async move {
            let trimmed = async {
                for place in stored? {
                    cluster.trim(&place).await?;
                }
                Ok::<_, LogError>(())
            };
            trimmed.await.unwrap_or_else(|error| {
                tracing::warn!("the journal is not trimmed this time: {error}")
            });
        });
        Ok(())
    }
}
