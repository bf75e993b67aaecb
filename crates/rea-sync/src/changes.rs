//! A source's row changes as they come, for people and other programs to read.

use indexmap::IndexMap;
use serde::Serialize;
use serde_json::value::RawValue;

use crate::config::{Config, Location, SourceConfig};
use crate::error::{Error, Result, suggest};
use crate::plan::{Plan, Unlogged};
use crate::source::{self, Change, Feed};
use crate::value::Value;

/// Follows the tables that a source's indexes are made of. A running service does not notice it.
pub struct Changes {
    config: Config,
    source: SourceConfig,
    feed: Box<dyn Feed>,
}

/// One change to one table.
#[derive(Debug, Serialize)]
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
#[derive(Debug, Serialize)]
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
            feed: tail(config, source).await?,
            config: config.clone(),
            source: source.clone(),
        })
    }

    /// Waits for some changes.
    pub async fn next(&mut self) -> Result<Vec<RowChange>> {
        loop {
            let Some(page) = self.feed.next().await? else {
                tracing::warn!("the schema has changed; changes made just now may be left out");
                self.feed = tail(&self.config, &self.source).await?;
                continue;
            };
            self.feed.confirm();
            let shown =
                Vec::from_iter(page.changes.into_iter().filter_map(|change| self.show(change)));
            if !shown.is_empty() {
                return Ok(shown);
            }
            self.feed.pause().await;
        }
    }

    fn show(&self, change: Change) -> Option<RowChange> {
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
        let database = match &self.source.location {
            Location::Sqlite(path) => path.file_stem().unwrap_or_default().to_string_lossy().into(),
            Location::Postgres(servers) | Location::Mysql(servers) => {
                servers.primary.database.clone()
            }
        };
        let timestamp = committed_ms.unwrap_or_else(|| jiff::Timestamp::now().as_millisecond());
        let trace_id = fastrand::i64(1..).to_string();
        Some(RowChange { database, table, kind, timestamp, trace_id, content, changed })
    }
}

async fn tail(config: &Config, source: &SourceConfig) -> Result<Box<dyn Feed>> {
    let connection = source::connect(source, &config.name).await?;
    let plans = config.indexes_of(source).map(|index| Plan::new(&index.definition, connection.catalog()));
    let watched = Plan::watched(&plans.collect::<Result<Vec<_>, _>>()?);
    connection.require_watched(&watched)?;
    connection.tail(&watched).await
}
