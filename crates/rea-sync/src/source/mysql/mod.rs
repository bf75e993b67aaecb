//! MySQL and MariaDB, followed by their binary logs.

mod binlog;
mod charset;
mod connection;
mod feed;
mod form;
mod gtid;
mod json;
mod key;
mod query;
mod rights;
mod schema;
mod settings;
mod visibility;
mod watchman;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use async_trait::async_trait;

use super::{Detail, Dialect, Feed, Following, IndexAccess, Position, Source, WatchAccess, server};
use crate::config::{MAX_CONNECTIONS, Servers};
use crate::error::{Error, Result};
use crate::plan::{Cascades, Catalog, Plan, Watch, Watched};
use crate::tenant::SHARED_CONNECTIONS;
use connection::Pool;
use gtid::Gtids;
use query::Queries;
use schema::{Calls, Schema};
use settings::{Settings, Status};
use visibility::{Coordinates, Told};

/// Apart from those that read documents, so that busy indexes cannot hold up the feed.
const FEED_SESSIONS: usize = 2;
/// With the binlog's and the watchman's.
const ALL_SESSIONS: usize = SHARED_CONNECTIONS + FEED_SESSIONS + 2;

/// What the feed and the queries share.
struct Database {
    settings: Settings,
    schema: Schema,
    told: Told,
    primary: Pool,
    /// Of the indexes that have been opened, which all are before the feed starts.
    calls: Mutex<Calls>,
}

impl Database {
    async fn binlog_end(&self) -> Result<Coordinates> {
        let mut lease = self.primary.live().await?;
        let end = Status::read(&mut lease.session).await?.unwrap_or_default().end;
        self.primary.give_back(lease);
        Ok(end)
    }
}

struct Mysql {
    database: Arc<Database>,
    queries: Arc<Queries>,
    catalog: Catalog,
    servers: Servers,
    deployment: String,
}

pub(super) async fn connect(servers: &Servers, deployment: &str) -> Result<Arc<dyn Source>> {
    let primary = Pool::new(&servers.primary, FEED_SESSIONS);
    let mut lease = primary.live().await?;
    let committed = Gtids::committed(&mut lease.session).await?;
    let settings = Settings::read(&mut lease.session).await?;
    let told = Told::new(&lease.session);
    // Without GTIDs nothing can be waited for, and `check` must get as far as saying so.
    if settings.has_gtids() {
        told.add(&committed, settings.binlog_end());
    }
    let schema = Schema::read(&mut lease.session, &settings.naming, None).await?;
    primary.give_back(lease);

    let catalog = schema.catalog();
    let database = Arc::new(Database { settings, schema, told, primary, calls: Mutex::default() });

    let pool = Pool::new(servers.reading(), MAX_CONNECTIONS as usize).giving_way();
    let queries = Arc::new(Queries {
        database: database.clone(),
        pool,
        uses_replica: servers.replica.is_some(),
    });
    Ok(Arc::new(Mysql {
        database,
        queries,
        catalog,
        servers: servers.clone(),
        deployment: deployment.into(),
    }))
}

#[async_trait]
impl Source for Mysql {
    fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    fn dialect(&self) -> Dialect {
        Dialect::Mysql
    }

    async fn open_watch(&self, watch: Arc<Watch>) -> Result<WatchAccess> {
        let watched = watch.watched();
        self.database.require_whole_tables(&watched).await?;
        let footing = self.database.schema.footing(&watched, &Calls::new());
        server::open_watch(self.queries.clone(), watch, footing).await
    }

    async fn open_index(&self, plan: Arc<Plan>) -> Result<IndexAccess> {
        let schema = &self.database.schema;
        self.database.require_whole_tables(&plan.watched()).await?;
        self.queries.check_columns(&plan)?;
        let calls = self.queries.check_expressions(&plan.root).await?;
        let mut access =
            server::open_index(&self.queries, &plan, schema.footing(&plan.used, &calls)).await?;
        crate::lock(&self.database.calls).extend(calls);
        access
            .advice
            .extend(plan.joins.iter().filter_map(|join| query::unindexed_join(schema, join)));
        Ok(access)
    }

    fn obstacles(&self, watched: &Watched) -> Vec<Error> {
        let elsewhere = if self.servers.replica.is_some() { SHARED_CONNECTIONS } else { 0 };
        self.database.settings.obstacles(&self.database.schema, watched, ALL_SESSIONS - elsewhere)
    }

    fn advice(&self) -> Vec<String> {
        let addresses = self.servers.replica.iter().chain([&self.servers.primary]);
        addresses
            .filter_map(|address| address.advice())
            .chain(self.database.settings.advice())
            .collect()
    }

    async fn follow(
        &self,
        watched: &Watched,
        saved: Option<Position>,
        shows: bool,
    ) -> Result<Following> {
        feed::follow(&self.database, watched, &self.deployment, saved, Detail::of_following(shows))
            .await
    }

    async fn evict(&self) -> Result<()> {
        watchman::evict(
            &self.database.primary.address,
            &self.database.schema.naming.database,
            &self.deployment,
        )
        .await
    }

    fn told(&self) -> Position {
        Position::new(&self.database.told.all())
    }

    fn heed(&self, told: &Position) {
        if let Some(Some((gtids, coordinates))) = told.read() {
            self.database.told.add(&gtids, coordinates);
        }
    }

    async fn heed_all(&self, _: &[u32]) -> Result<()> {
        let Database { settings, primary, told, .. } = &*self.database;
        if settings.has_gtids() {
            let mut lease = primary.live().await?;
            let logged = Gtids::logged(&mut lease.session).await?;
            primary.give_back(lease);
            told.add(&logged, self.database.binlog_end().await?);
        }
        Ok(())
    }

    fn obstacles_to_messages(&self, _: &Watched) -> Vec<Error> {
        let problem = "without GTIDs rea cannot tell when a replica has a commit; turn them on, or remove `read_url`";
        let is_blind = self.servers.replica.is_some() && !self.database.settings.has_gtids();
        Vec::from_iter(is_blind.then(|| Error::Blocked(problem.into())))
    }

    fn cascades(&self, watched: &Watched) -> BTreeMap<String, Cascades> {
        let schema = &self.database.schema;
        schema
            .tables_around(watched)
            .into_iter()
            .map(|(name, _)| (name.into(), schema.cascades(name, watched)))
            .collect()
    }

    async fn tail(&self, watched: &Watched) -> Result<Box<dyn Feed>> {
        feed::tail(&self.database, watched).await
    }
}
