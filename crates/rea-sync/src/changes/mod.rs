//! A source's row changes as they come, for people and other programs to read.

mod publishing;

use std::time::{Duration, Instant};

use indexmap::IndexMap;
use rea_bus::Bus;
use serde::Serialize;
use serde_json::value::RawValue;

use crate::config::{Config, IndexConfig, SourceConfig};
use crate::error::{Error, Result, suggest};
use crate::plan::{Outline, Unlogged};
use crate::source::{self, Change, Feed};
use crate::value::Value;
pub(crate) use publishing::published;

const SHORTEST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(8);

/// Follows the tables that a source's indexes are made of. A running service does not notice it.
pub struct Changes {
    config: Config,
    source: SourceConfig,
    /// `None` between two connections.
    feed: Option<Box<dyn Feed>>,
    connected: Instant,
    /// Before the next attempt to connect. It grows until a connection lasts.
    pause: Duration,
}

/// One change to one table.
#[derive(Debug, Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct RowChange {
    /// The database's name.
    pub database: String,
    /// The table, as `rea.toml` would name it.
    pub table: String,
    /// `INSERT`, `UPDATE`, `DELETE` or `TRUNCATE`.
    #[serde(rename = "type")]
    pub kind: &'static str,
    /// Of the commit, in milliseconds since 1970; or of the reading, if the log does not say.
    pub timestamp: i64,
    /// A number that is this change's own, as text.
    pub trace_id: String,
    /// The new row, or the one that was deleted: those of its columns that the log holds.
    pub content: IndexMap<String, Box<RawValue>>,
    /// The columns that an update has changed.
    pub changed: IndexMap<String, Difference>,
}

/// A column's two values.
#[derive(Debug, Clone, Serialize)]
pub struct Difference {
    /// The old one.
    pub before: Box<RawValue>,
    /// The new one.
    pub after: Box<RawValue>,
}

impl Changes {
    /// Every change that is committed after this returns will be read.
    pub async fn open(config: &Config, source: &str) -> Result<Self> {
        let known = || config.used_sources();
        let found = known().find(|known| known.name.eq_ignore_ascii_case(source));
        let source = found.ok_or_else(|| {
            let fix = suggest(source, known().map(|known| known.name.as_str()));
            Error::Invalid(format!("no index has the source `{source}`; {fix}"))
        })?;
        Ok(Self {
            feed: Some(tail(config, source).await?),
            connected: Instant::now(),
            pause: SHORTEST_PAUSE,
            config: config.clone(),
            source: source.clone(),
        })
    }

    /// Waits for some changes. After a failure that may pass it connects again, for as long as that
    /// takes, and warns that changes may have been missed.
    pub async fn next(&mut self) -> Result<Vec<RowChange>> {
        loop {
            match self.read().await {
                Err(Error::Transient(cause)) => self.reconnect(cause).await?,
                outcome => return outcome,
            }
        }
    }

    /// Publishes each change on `bus` as a [`RowChange`], with the topic `change.<source>.<table>`.
    /// In that, any character of the table's name that is no letter or digit is `_`.
    ///
    /// It ends only on an error. A slow subscriber holds up these changes, and no index.
    pub async fn publish_on(mut self, bus: Bus) -> Result<std::convert::Infallible> {
        loop {
            for change in self.next().await? {
                bus.publish(&source::topic(&self.source.name, &change.table), change).await?;
            }
        }
    }

    async fn read(&mut self) -> Result<Vec<RowChange>> {
        loop {
            let feed = match &mut self.feed {
                Some(feed) => feed,
                None => self.feed.insert(tail(&self.config, &self.source).await?),
            };
            let Some(page) = feed.next().await? else {
                tracing::warn!("the schema has changed; changes made just now may be left out");
                self.feed = None;
                continue;
            };
            feed.confirm();
            let show = |change| Self::show(&self.source, change);
            let shown = Vec::from_iter(page.changes.into_iter().filter_map(show));
            if !shown.is_empty() {
                return Ok(shown);
            }
            feed.pause().await;
        }
    }

    async fn reconnect(&mut self, mut cause: String) -> Result<()> {
        self.feed = None;
        if self.connected.elapsed() > LONGEST_PAUSE {
            self.pause = SHORTEST_PAUSE;
        }
        tracing::warn!("{cause}; connecting again");
        while self.feed.is_none() {
            tokio::time::sleep(self.pause).await;
            self.pause = LONGEST_PAUSE.min(self.pause * 2);
            match tail(&self.config, &self.source).await {
                Ok(feed) => self.feed = Some(feed),
                Err(Error::Transient(same)) if same == cause => {}
                Err(Error::Transient(other)) => {
                    cause = other;
                    tracing::warn!("{cause}; still trying");
                }
                Err(error) => return Err(error),
            }
        }
        self.connected = Instant::now();
        let name = &self.source.name;
        tracing::warn!("following `{name}` again; changes made meanwhile may have been missed");
        Ok(())
    }

    fn show(source: &SourceConfig, change: Change) -> Option<RowChange> {
        let (table, mut content, mut changed) =
            (change.table().into(), IndexMap::new(), IndexMap::new());
        let (kind, committed_ms) = match change {
            Change::Unlogged { cause: Unlogged::Truncated, committed_ms, .. } => {
                ("TRUNCATE", committed_ms)
            }
            Change::Unlogged { .. } => {
                tracing::warn!(
                    "rows of `{table}` may have changed, and the log does not say which"
                );
                return None;
            }
            Change::Row(row) => {
                for (nth, column) in row.shape.columns.iter().enumerate() {
                    let json = |image: &Option<Vec<Value>>| match &image.as_ref()?[nth] {
                        Value::Json(json) => RawValue::from_string(json.clone()).ok(),
                        _ => None,
                    };
                    let (before, after) = (json(&row.before), json(&row.after));
                    let shown = if row.after.is_some() { &after } else { &before };
                    content.extend(shown.clone().map(|shown| (column.clone(), shown)));
                    let both =
                        before.zip(after).filter(|(before, after)| before.get() != after.get());
                    changed.extend(
                        both.map(|(before, after)| (column.clone(), Difference { before, after })),
                    );
                }
                match (row.before, row.after) {
                    (None, _) => ("INSERT", row.committed_ms),
                    (_, None) => ("DELETE", row.committed_ms),
                    _ => ("UPDATE", row.committed_ms),
                }
            }
        };
        let database = source.location.database();
        let timestamp = committed_ms.unwrap_or_else(|| jiff::Timestamp::now().as_millisecond());
        let trace_id = fastrand::i64(1..).to_string();
        Some(RowChange { database, table, kind, timestamp, trace_id, content, changed })
    }
}

async fn tail(config: &Config, source: &SourceConfig) -> Result<Box<dyn Feed>> {
    let connection = source::connect(source, &config.name).await?;
    let outline = |index: &IndexConfig| Outline::new(&index.definition, index, &*connection);
    let watched =
        Outline::watched(&config.indexes_of(source).map(outline).collect::<Result<Vec<_>, _>>()?);
    connection.require_watched(&watched)?;
    connection.tail(&watched).await
}
