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
use crate::journal::{Journal, encode, unpublished};
use crate::plan::{Table, Unlogged};
use crate::source::{Change, Feed, Following, Page, Source};

/// Beyond it the source waits, and its database keeps the changes.
const MAX_BACKLOG_BYTES: u64 = 1 << 30;
const SENT_AT_ONCE: Amount = Amount { items: 16_384, bytes: 8 << 20 };
const TRY_AGAIN: Duration = Duration::from_secs(1);

/// Keys and values, as they are stored in the log. One without a key goes to every partition.
type Records<'a> = Vec<(Option<&'a str>, &'a str)>;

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

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Published<'a> {
    #[serde(flatten)]
    change: &'a RowChange,
    /// The columns that an update has left as they were, and that the log leaves out.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    unchanged: Vec<&'a str>,
    /// Whether it has only its key, as it was too large for a record.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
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
    let (cluster, topic) = (publishing.kafka.connect()?, unpublished(&config.name));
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
    loop {
        journal.log.wait_for(&[topic], |backlog| backlog.oldest_origin.is_some()).await?;
        let (entries, mut outgoing, mut commit) =
            (journal.log.read(topic, 0, SENT_AT_ONCE).await?, Vec::new(), Commit::default());
        let partitions = cluster.ensure_topic(&to.topic, to.kafka.new_partitions(), &[]).await?;
        for entry in &entries {
            for (key, value) in journal.decode::<Records<'_>>(&entry.record.body)? {
                let value = value.as_bytes();
                match key.map(str::as_bytes) {
                    key @ Some(_) => {
                        outgoing.push(Outgoing { partition: None, key, value: Some(value) })
                    }
                    None => outgoing
                        .extend((0..partitions).map(|partition| Outgoing::to(partition, value))),
                }
            }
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

fn json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("it is JSON already")
}

/// Kafka keeps order only within a partition. So a change of key is a delete under the old key and an
/// insert under the new, and a TRUNCATE is in every partition.
fn add_records(mut change: RowChange, table: &Table, records: &mut Vec<(Option<String>, String)>) {
    if change.kind == "TRUNCATE" {
        return records.push((None, json(&change)));
    }
    let lacking = table
        .columns
        .iter()
        .map(|column| &*column.name)
        .filter(|name| !change.content.contains_key(*name));
    let unchanged = Vec::from_iter(lacking.filter(|_| change.kind == "UPDATE"));
    if table.key.iter().any(|column| change.changed.contains_key(column)) {
        let olds = std::mem::take(&mut change.changed)
            .into_iter()
            .map(|(column, values)| (column, values.before));
        let mut old = RowChange { kind: "DELETE", ..change.clone() };
        old.content.extend(olds);
        add_records(old, table, records);
        change.kind = "INSERT";
    }
    let key =
        table.key.iter().filter_map(|column| Some((&**column, &**change.content.get(column)?)));
    let key = json(&Key { table: &change.table, key: key.collect() });
    let mut value = json(&Published { change: &change, unchanged, is_cut: false });
    if key.len() + value.len() > MAX_RECORD_BYTES {
        change.content.retain(|column, _| table.key.contains(column));
        change.changed.clear();
        value = json(&Published { change: &change, unchanged: Vec::new(), is_cut: true });
    }
    records.push((Some(key), value));
}

#[async_trait]
impl Feed for PublishingFeed {
    async fn next(&mut self) -> Result<Option<Page>> {
        let Some(mut page) = self.inner.next().await? else { return Ok(None) };
        let (mut kept, mut records) = (Vec::new(), Vec::new());
        for change in page.changes {
            let shown = match change {
                Change::Row(ref row) if row.is_shown => Some(change),
                Change::Unlogged {
                    cause: Unlogged::Truncated | Unlogged::PartlyTruncated, ..
                } => Some(kept.push_mut(change).clone()),
                _ => {
                    kept.push(change);
                    None
                }
            };
            if let Some(shown) = shown.and_then(|shown| Changes::show(&self.config, shown)) {
                let table = self
                    .source
                    .catalog()
                    .table(&shown.table)
                    .expect("only watched tables are shown");
                add_records(shown, table, &mut records);
            }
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

    async fn finish(self: Box<Self>) {
        self.inner.finish().await;
    }
}
