//! The first stage: a database, and the feed of its changed rows.

mod capture;
mod expression;
mod feed;
mod messages;
mod mysql;
mod nowhere;
mod pace;
mod postgres;
mod server;
mod sqlite;
mod tokens;

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;

use crate::build::Builder;
use crate::config::{Location, SourceConfig};
use crate::error::{Error, Result};
use crate::journal::Journal;
use crate::plan::{Cascades, Catalog, JoinId, Plan, Watch, Watched};
use crate::resolve::{Found, Resolver};
use crate::value::Values;
pub(crate) use capture::{Barriers, Captured, capture, topic};
pub(crate) use feed::{Change, Detail, Feed, Following, Page, Position, RowChange, Shape};
pub(crate) use tokens::{Dialect, Parameterized};

/// The source of indexes that follow no database.
pub(crate) fn nowhere() -> Arc<dyn Source> {
    Arc::new(nowhere::Nowhere::default())
}

/// For looking: what a source keeps in the log seems empty, and it cannot be followed.
pub(crate) async fn connect(config: &SourceConfig, deployment: &str) -> Result<Arc<dyn Source>> {
    connect_with(config, deployment, None).await
}

pub(crate) async fn connect_with(
    config: &SourceConfig,
    deployment: &str,
    journal: Option<&Journal>,
) -> Result<Arc<dyn Source>> {
    match &config.messages {
        Some(messages) => messages::connect(config, messages, deployment, journal).await,
        None => connect_to_database(config, deployment).await,
    }
}

/// Whatever tells of its changes.
pub(crate) async fn connect_to_database(
    config: &SourceConfig,
    deployment: &str,
) -> Result<Arc<dyn Source>> {
    match &config.location {
        Location::Sqlite(path) => Ok(sqlite::connect(path, deployment).await?),
        Location::Postgres(servers) => postgres::connect(servers, deployment).await,
        Location::Mysql(servers) => mysql::connect(servers, deployment).await,
        Location::Topics(_) => {
            Err(Error::Invalid(format!("source `{}` has no `url`", config.name)))
        }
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
    /// watched columns of the watched tables. If it `shows`, each also comes as `tail` gives it.
    async fn follow(
        &self,
        watched: &Watched,
        saved: Option<Position>,
        shows: bool,
    ) -> Result<Following>;

    /// Ends the connection by which another process has claimed the feed.
    async fn evict(&self) -> Result<()> {
        Ok(())
    }

    /// The commits of which the feed has told, for another process to `heed`.
    fn told(&self) -> Position {
        Position::new(&())
    }

    /// Has later reads wait until they see those commits.
    fn heed(&self, _told: &Position) {}

    /// Has later reads wait until they see all that is committed now, and these PostgreSQL
    /// transactions, of which another program has told.
    async fn heed_all(&self, _xids: &[u32]) -> Result<()> {
        Ok(())
    }

    /// What, beyond a footing, must be as it was for this connection to go on working.
    fn incarnation(&self) -> String {
        String::new()
    }

    /// As `obstacles`, if another program reads the log.
    fn obstacles_to_messages(&self, _: &Watched) -> Vec<Error> {
        Vec::new()
    }

    /// By table, what its changes do to the watched ones with no word in the log.
    fn cascades(&self, _: &Watched) -> BTreeMap<String, Cascades> {
        BTreeMap::new()
    }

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
