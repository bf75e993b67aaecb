//! The first stage: a database, and the feed of its changed rows.

mod capture;
mod expression;
mod feed;
mod mysql;
mod nowhere;
mod pace;
mod postgres;
mod server;
mod sqlite;
mod tokens;

use std::sync::Arc;

use async_trait::async_trait;

use crate::build::Builder;
use crate::config::{Location, SourceConfig};
use crate::error::{Error, Result};
use crate::plan::{Catalog, JoinId, Plan, Watch, Watched};
use crate::resolve::{Found, Resolver};
use crate::value::Values;
pub(crate) use capture::{Barriers, Captured, capture, topic};
pub(crate) use feed::{Change, Feed, Following, Page, Position, RowChange, Shape};
pub(crate) use tokens::{Dialect, Parameterized};

/// The source of indexes that follow no database.
pub(crate) fn nowhere() -> Arc<dyn Source> {
    Arc::new(nowhere::Nowhere::default())
}

pub(crate) async fn connect(config: &SourceConfig, deployment: &str) -> Result<Arc<dyn Source>> {
    match &config.location {
        Location::Sqlite(path) => Ok(sqlite::connect(path, deployment).await?),
        Location::Postgres(servers) => postgres::connect(servers, deployment).await,
        Location::Mysql(servers) => mysql::connect(servers, deployment).await,
    }
}

/// A database under one version of its schema. When that changes, calls fail; connect anew.
#[async_trait]
pub(crate) trait Source: Send + Sync {
    fn catalog(&self) -> &Catalog;

    fn dialect(&self) -> Dialect;

    /// Checks the rules' queries.
    async fn open_watch(&self, watch: Arc<Watch>) -> Result<WatchAccess>;

    /// Checks the plan's own SQL, and prepares its queries.
    async fn open_index(&self, plan: Arc<Plan>) -> Result<IndexAccess>;

    /// Each thing by which a change to these tables, or a row of them, could go unseen: a missing
    /// right, a server setting, a setup not yet run. Each names the statement or command that fixes it.
    fn obstacles(&self, watched: &Watched) -> Vec<Error>;

    /// What would make the database a better neighbour to rea, or rea to it.
    fn advice(&self) -> Vec<String>;

    /// The statements that add what rea needs to the schema. None if it is all there.
    fn setup_script(&self, _: &Watched, _keep_journal_mode: bool) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    /// The statements that remove all that setup added for this deployment.
    fn teardown_script(&self) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    async fn apply(&self, script: Vec<String>) -> Result<()> {
        debug_assert!(script.is_empty(), "it needs nothing in the schema");
        Ok(())
    }

    /// Claims the feed for this process, and starts it after `saved`. Its changes carry the
    /// watched columns of the watched tables.
    async fn follow(&self, watched: &Watched, saved: Option<Position>) -> Result<Following>;

    /// The changes to these tables from now on, for showing. They carry every column that the log
    /// holds, as `Value::Json`, or as `Value::Null` where an image lacks it. No running service notices.
    async fn tail(&self, watched: &Watched) -> Result<Box<dyn Feed>>;
}

impl dyn Source + '_ {
    pub fn require_watched(&self, watched: &Watched) -> Result<()> {
        self.obstacles(watched).into_iter().next().map_or(Ok(()), Err)
    }
}

pub(crate) struct IndexAccess {
    pub resolver: Arc<dyn Resolver>,
    pub builder: Arc<dyn Builder>,
    /// What would make these queries quicker.
    pub advice: Vec<String>,
    /// All in the schema, beyond the plan, that can alter documents with no row change in the log:
    /// which table has the name, its partitions, its columns' types. When it differs from the
    /// last run's, the index is compared with its tables.
    pub footing: Vec<u8>,
}

pub(crate) struct WatchAccess {
    pub watcher: Arc<dyn Watcher>,
    /// As in [`IndexAccess`], of the columns that ids are found by.
    pub footing: Vec<u8>,
}

/// A source's part in an index whose owner builds the documents.
#[async_trait]
pub(crate) trait Watcher: Send + Sync {
    /// As [`Resolver::parents`], by a rule's `keys_query`. [`Error::Invalid`](crate::Error::Invalid) is
    /// the fault of a link's values, so trying the same again cannot help.
    async fn keys(
        &self,
        rule: JoinId,
        links: Vec<Values>,
        after: Option<Values>,
        limit: usize,
    ) -> Result<Vec<Found>>;

    /// Waits until the source shows every commit of which the feed has told. Returns how far a
    /// replica must have got to show them too, if it can have replicas.
    async fn visible_position(&self) -> Result<Option<String>> {
        Ok(None)
    }
}
