//! PostgreSQL, followed by logical replication: a publication names the tables, and a slot keeps
//! the log until rea has stored what it says.

mod connection;
mod expression;
mod feed;
mod form;
mod inspect;
mod pgoutput;
mod query;
mod reader;
mod schema;
mod setup;
mod slot;
mod socket;
mod visibility;
mod walsender;

use std::sync::Arc;

use async_trait::async_trait;

use super::{Detail, Dialect, Feed, Following, IndexAccess, Position, Source, WatchAccess, server};
use crate::config::Servers;
use crate::error::{Error, Result};
use crate::plan::{Catalog, Plan, Watch, Watched};
use connection::Connection;
use reader::{Pool, Reader};
use schema::{Relation, Schema};
use visibility::{Commits, Visibility};

struct Postgres {
    database: Arc<Database>,
}

/// What the feed and the readers share.
struct Database {
    servers: Servers,
    /// To the primary.
    admin: Connection,
    pool: Pool,
    schema: Schema,
    visibility: Visibility,
}

pub(super) async fn connect(servers: &Servers, deployment: &str) -> Result<Arc<dyn Source>> {
    let admin = Connection::open(&servers.primary).await?;
    let schema = Schema::read(&admin, deployment).await?;
    // A load must see what is committed now, as the feed may say nothing of it.
    let visibility = Visibility::from(schema.server.flushed_lsn);
    let (servers, pool) = (servers.clone(), Pool::default());
    Ok(Arc::new(Postgres {
        database: Arc::new(Database { servers, admin, pool, schema, visibility }),
    }))
}

#[async_trait]
impl Source for Postgres {
    fn catalog(&self) -> &Catalog {
        &self.database.schema.catalog
    }

    fn dialect(&self) -> Dialect {
        Dialect::Postgres
    }

    async fn open_watch(&self, watch: Arc<Watch>) -> Result<WatchAccess> {
        let watched = watch.watched();
        let reader = Arc::new(Reader::new(&self.database, &watched));
        server::open_watch(reader, watch, self.database.schema.footing(&watched)).await
    }

    async fn open_index(&self, plan: Arc<Plan>) -> Result<IndexAccess> {
        let functions = expression::check(&plan.root, &self.database).await?;
        let reader = Arc::new(Reader::new(&self.database, &plan.used));
        server::open_index(
            &reader,
            &plan,
            [self.database.schema.footing(&plan.used), functions].concat(),
        )
        .await
    }

    fn obstacles(&self, watched: &Watched) -> Vec<Error> {
        let schema = &self.database.schema;
        let mut found = inspect::obstacles(schema, watched);
        found.extend(setup::lacking(schema, watched));
        found.into_iter().map(Error::Blocked).collect()
    }

    fn advice(&self) -> Vec<String> {
        let Servers { primary, replica } = &self.database.servers;
        let addresses = [primary].into_iter().chain(replica).filter_map(|address| address.advice());
        addresses.chain(inspect::advice(&self.database.schema)).collect()
    }

    fn setup_script(&self, watched: &Watched, _: bool) -> Result<Vec<String>> {
        match inspect::obstacles(&self.database.schema, watched).into_iter().next() {
            Some(obstacle) => Err(Error::Blocked(obstacle)),
            None => setup::setup(&self.database.schema, watched).map_err(Error::Blocked),
        }
    }

    fn teardown_script(&self) -> Result<Vec<String>> {
        setup::teardown(&self.database.schema).map_err(Error::Blocked)
    }

    async fn apply(&self, script: Vec<String>) -> Result<()> {
        setup::apply(&self.database.servers.primary, &script).await
    }

    async fn follow(
        &self,
        watched: &Watched,
        saved: Option<Position>,
        shows: bool,
    ) -> Result<Following> {
        feed::follow(self.database.clone(), watched, saved, Detail::of_following(shows)).await
    }

    async fn evict(&self) -> Result<()> {
        let Database { admin, schema, .. } = &*self.database;
        let query = "SELECT pg_terminate_backend(active_pid) FROM pg_replication_slots WHERE slot_name = $1";
        admin.rows(query, &[&schema.slot_name]).await.map(drop)
    }

    fn told(&self) -> Position {
        Position::new(&self.database.visibility.pending())
    }

    fn heed(&self, told: &Position) {
        told.read().into_iter().for_each(|commits| self.database.visibility.add_repeated(commits));
    }

    /// Only those that still hold their locks can be unseen; any other number may be no transaction at all.
    async fn heed_all(&self, xids: &[u32]) -> Result<()> {
        let query = "SELECT CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() ELSE pg_current_wal_flush_lsn() END - '0/0'; \
                     SELECT transactionid FROM pg_locks WHERE locktype = 'transactionid' AND granted";
        let found = self.database.admin.texts(query).await?;
        let mut numbers = found.iter().filter_map(|row| row.get(0)?.parse::<u64>().ok());
        let lsn = numbers.next().unwrap_or(0);
        let xids = numbers.map(|xid| xid as u32).filter(|xid| xids.contains(xid)).collect();
        self.database.visibility.add_repeated(Commits { lsn, xids });
        Ok(())
    }

    fn incarnation(&self) -> String {
        self.database.schema.server.started.clone()
    }

    fn obstacles_to_messages(&self, watched: &Watched) -> Vec<Error> {
        let of_table = |(name, carried)| {
            let lacks_links =
                |table: &&Relation| table.kind != "p" && !setup::identifies(table, carried);
            self.database.schema.family(name).into_iter().find(lacks_links).map(|table| {
                Error::Blocked(format!(
                    "messages cannot hold the old values of the link columns of `{name}`; run: ALTER TABLE {} REPLICA IDENTITY FULL;",
                    table.sql_name
                ))
            })
        };
        watched
            .iter()
            .map(|(name, carried)| (name.as_str(), carried))
            .filter_map(of_table)
            .collect()
    }

    async fn tail(&self, watched: &Watched) -> Result<Box<dyn Feed>> {
        feed::tail(self.database.clone(), watched).await
    }
}
