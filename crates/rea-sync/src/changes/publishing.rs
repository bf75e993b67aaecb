//! Row changes on their way to a Kafka topic, for other consumers.
//!
//! They are stored in the log before the source's position can be, and leave it once Kafka has them.
//! So each arrives at least once, and a topic that is away delays no index until it has had its share
//! of the disk.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use indexmap::IndexMap;
use rea_log::kafka::{Cluster, MAX_RECORD_BYTES, Outgoing};
use rea_log::{Amount, Commit, Record};
use serde::Serialize;
use serde_json::value::RawValue;
use tokio::task::JoinSet;

use super::{Changes, RowChange};
use crate::config::{Publishing, SourceConfig};
use crate::error::Result;
use crate::journal::{Journal, encode};
use crate::plan::Unlogged;
use crate::source::{Change, Feed, Following, Page, Source};

/// Beyond it the source waits, and its database keeps the changes.
const MAX_BACKLOG_BYTES: u64 = 1 << 30;
const SENT_AT_ONCE: Amount = Amount { items: 16_384, bytes: 8 << 20 };
const TRY_AGAIN: Duration = Duration::from_secs(1);

/// Keys and values, as they are stored in the log.
type Records<'a> = Vec<(&'a str, &'a str)>;

struct PublishingFeed {
    inner: Box<dyn Feed>,
    config: SourceConfig,
    source: Arc<dyn Source>,
    journal: Journal,
    /// In the log.
    topic: String,
    _sending: JoinSet<Infallible>,
}

/// The same for all changes of a row, so they keep their order.
#[derive(Serialize)]
struct Key<'a> {
    table: &'a str,
    key: IndexMap<&'a str, &'a RawValue>,
}

/// In the place of a change that is too large for a record.
#[derive(Serialize)]
struct Cut<'a> {
    #[serde(flatten)]
    change: &'a RowChange,
    #[serde(rename = "isCut")]
    is_cut: bool,
}

/// `following` must also show its changes.
pub(crate) fn published(
    following: Following,
    config: &SourceConfig,
    source: Arc<dyn Source>,
    journal: &Journal,
) -> Result<Following> {
    let Some(publishing) = config.publishing.clone() else { return Ok(following) };
    if !following.is_continuous {
        tracing::warn!(
            "topic `{}` gets the changes of source `{}` from now on, and no earlier ones",
            publishing.topic,
            config.name
        );
    }
    let (cluster, topic) = (publishing.kafka.connect()?, format!("{}/published", config.name));
    let _sending =
        JoinSet::from_iter([keep_sending(cluster, publishing, journal.clone(), topic.clone())]);
    let feed = PublishingFeed {
        inner: following.feed,
        config: config.clone(),
        source,
        journal: journal.clone(),
        topic,
        _sending,
    };
    Ok(Following { feed: Box::new(feed), ..following })
}

async fn keep_sending(
    cluster: Arc<dyn Cluster>,
    to: Publishing,
    journal: Journal,
    topic: String,
) -> Infallible {
    let mut is_failing = false;
    loop {
        let Err(error) = send(&*cluster, &to, &journal, &topic, &mut is_failing).await;
        if !std::mem::replace(&mut is_failing, true) {
            tracing::warn!("changes wait in the log to be published: {error}");
        }
        tokio::time::sleep(TRY_AGAIN).await;
    }
}

async fn send(
    cluster: &dyn Cluster,
    to: &Publishing,
    journal: &Journal,
    topic: &str,
    is_failing: &mut bool,
) -> Result<Infallible> {
    cluster.ensure_topic(&to.topic, to.kafka.new_partitions(), &[]).await?;
    loop {
        journal.log.wait_for(&[topic], |backlog| backlog.oldest_origin.is_some()).await?;
        let (entries, mut outgoing, mut commit) =
            (journal.log.read(topic, 0, SENT_AT_ONCE).await?, Vec::new(), Commit::default());
        for entry in &entries {
            outgoing.extend(journal.decode::<Records<'_>>(&entry.record.body)?.into_iter().map(
                |(key, value)| Outgoing {
                    partition: None,
                    key: Some(key.as_bytes()),
                    value: Some(value.as_bytes()),
                },
            ));
            commit.acknowledge(topic, entry.number);
        }
        journal.log.require_lead().await?;
        cluster.send(&to.topic, &outgoing).await?;
        journal.log.commit(commit).await?;
        if std::mem::take(is_failing) {
            tracing::info!("changes are published to topic `{}` again", to.topic);
        }
    }
}

impl PublishingFeed {
    fn record(&self, mut change: RowChange) -> (String, String) {
        let json = |result: serde_json::Result<String>| result.expect("it is JSON already");
        let columns =
            self.source.catalog().table(&change.table).map_or(&[][..], |table| &table.key);
        let key =
            columns.iter().filter_map(|column| Some((&**column, &**change.content.get(column)?)));
        let key = json(serde_json::to_string(&Key { table: &change.table, key: key.collect() }));
        let whole = json(serde_json::to_string(&change));
        if key.len() + whole.len() <= MAX_RECORD_BYTES {
            return (key, whole);
        }
        change.content.retain(|column, _| columns.contains(column));
        change.changed.retain(|column, _| columns.contains(column));
        (key, json(serde_json::to_string(&Cut { change: &change, is_cut: true })))
    }
}

#[async_trait]
impl Feed for PublishingFeed {
    async fn next(&mut self) -> Result<Option<Page>> {
        let Some(mut page) = self.inner.next().await? else { return Ok(None) };
        let (mut kept, mut records) = (Vec::new(), Vec::new());
        for change in page.changes {
            let shown = match change {
                Change::Row(ref row) if row.is_shown => Some(change),
                Change::Unlogged { cause: Unlogged::Truncated, .. } => {
                    Some(kept.push_mut(change).clone())
                }
                _ => {
                    kept.push(change);
                    None
                }
            };
            records.extend(
                shown
                    .and_then(|shown| Changes::show(&self.config, shown))
                    .map(|shown| self.record(shown)),
            );
        }
        page.changes = kept;
        if !records.is_empty() {
            let (log, mut commit) = (self.journal.log.clone(), Commit::default());
            log.wait_for(&[&self.topic], |backlog| backlog.bytes < MAX_BACKLOG_BYTES).await?;
            let body = encode(&records);
            commit.append(
                &self.topic,
                Record { origin: self.journal.new_origin(), items: records.len() as u64, body },
            );
            log.commit(commit).await?;
        }
        Ok(Some(page))
    }

    async fn newest_offset(&mut self) -> Result<u64> {
        self.inner.newest_offset().await
    }

    fn confirm(&mut self) {
        self.inner.confirm();
    }

    async fn pause(&mut self) {
        self.inner.pause().await;
    }

    fn retained_bytes(&self) -> Option<u64> {
        self.inner.retained_bytes()
    }

    /// So that `rea run --once` publishes what it has read.
    async fn finish(self: Box<Self>) {
        let topics = [&*self.topic];
        let sent = self.journal.log.wait_for(&topics, |backlog| backlog.oldest_origin.is_none());
        let _ = tokio::time::timeout(5 * TRY_AGAIN, sent).await;
        self.inner.finish().await;
    }
}
