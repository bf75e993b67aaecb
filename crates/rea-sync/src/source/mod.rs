//! The first stage: a database, and the feed of its changed rows.

mod capture;
mod sqlite;

use std::sync::Arc;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use crate::build::Builder;
use crate::config::{Location, SourceConfig};
use crate::error::Result;
use crate::plan::{Catalog, Plan, Watched};
use crate::resolve::Resolver;
use crate::value::Value;
pub(crate) use capture::{Barriers, Captured, capture};

pub(crate) async fn connect(config: &SourceConfig, deployment: &str) -> Result<Arc<dyn Source>> {
    match &config.location {
        Location::Sqlite(path) => Ok(sqlite::connect(path, deployment).await?),
    }
}

/// A database under one version of its schema. When that changes, calls fail; connect anew.
#[async_trait]
pub(crate) trait Source: Send + Sync {
    fn catalog(&self) -> &Catalog;

    /// Checks the plan's own SQL, and prepares its queries.
    async fn open_index(&self, plan: Arc<Plan>) -> Result<IndexAccess>;

    /// Fails, naming the fix, if a change to these columns' tables could go unseen.
    fn require_watched(&self, watched: &Watched) -> Result<()>;

    /// What would make the database a better neighbour to rea, or rea to it.
    fn advice(&self) -> Vec<String>;

    /// The statements that make `require_watched` hold. None if it does.
    fn setup_script(&self, watched: &Watched, keep_journal_mode: bool) -> Result<Vec<String>>;

    /// The statements that remove all that setup added for this deployment.
    fn teardown_script(&self) -> Result<Vec<String>>;

    async fn apply(&self, script: Vec<String>) -> Result<()>;

    /// Claims the feed for this process, and starts it after `saved`.
    async fn follow(&self, saved: Option<Position>) -> Result<Following>;
}

pub(crate) struct IndexAccess {
    pub resolver: Arc<dyn Resolver>,
    pub builder: Arc<dyn Builder>,
    /// What would make these queries quicker.
    pub advice: Vec<String>,
}

pub(crate) struct Following {
    pub feed: Box<dyn Feed>,
    pub position: Position,
    /// Whether the feed holds every change since the saved position. If not, the indexes must be
    /// compared with the tables.
    pub is_continuous: bool,
}

#[async_trait]
pub(crate) trait Feed: Send {
    /// The next committed changes, perhaps none. `None` if the feed must be started anew.
    async fn next(&mut self) -> Result<Option<Page>>;

    /// Says that the last page is safely stored, so the database may forget it.
    fn confirm(&mut self);

    /// Returns when it is worth asking again after an empty page. It may be cancelled.
    async fn pause(&mut self);

    /// Tidies up before the service stops.
    async fn finish(self: Box<Self>);
}

pub(crate) struct Page {
    pub changes: Vec<RowChange>,
    /// Where to resume after these.
    pub position: Position,
    /// The offset of the newest change that was committed when the page was read.
    pub newest_offset: u64,
}

/// A place in a feed. Stored in the log.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Position {
    /// Grows with each change.
    pub offset: u64,
    /// By this the source tells whether the offset still means the same.
    pub proof: Vec<i64>,
}

/// A row that was inserted, updated or deleted. It carries the watched columns only.
#[derive(Debug, Clone)]
pub(crate) struct RowChange {
    pub shape: Arc<Shape>,
    pub before: Option<Vec<Value>>,
    pub after: Option<Vec<Value>>,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Shape {
    pub table: String,
    pub columns: Vec<String>,
}
