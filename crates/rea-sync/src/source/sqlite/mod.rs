//! SQLite. Its hooks see only their own connection, so changes are captured by triggers, which
//! write to a table that is read here.

mod builder;
mod claim;
mod collision;
mod database;
mod expression;
mod feed;
mod json;
mod lookup;
mod resolver;
mod schema;
mod sql;
mod triggers;
mod watcher;

use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;

use super::{Detail, Dialect, Feed, Following, IndexAccess, Position, Source, WatchAccess};
use crate::build::{ChunkReader, Chunked};
use crate::error::{Error, Result};
use crate::plan::{Catalog, Plan, Watch, Watched};
use builder::SqliteBuilder;
use claim::Claim;
use database::Database;
use resolver::SqliteResolver;
use triggers::Triggers;
use watcher::SqliteWatcher;

pub(super) struct Sqlite {
    database: Arc<Database>,
    deployment: String,
}

pub(super) async fn connect(path: &Path, deployment: &str) -> Result<Arc<Sqlite>> {
    Ok(Arc::new(Sqlite { database: Database::open(path).await?, deployment: deployment.into() }))
}

impl Sqlite {
    fn triggers(&self) -> Triggers<'_> {
        Triggers::new(&self.database.schema, &self.deployment)
    }
}

#[async_trait]
impl Source for Sqlite {
    fn catalog(&self) -> &Catalog {
        &self.database.schema.catalog
    }

    fn dialect(&self) -> Dialect {
        Dialect::Sqlite
    }

    async fn open_watch(&self, watch: Arc<Watch>) -> Result<WatchAccess> {
        let watcher = Arc::new(SqliteWatcher::open(&self.database, watch).await?);
        Ok(WatchAccess { watcher, footing: Vec::new() })
    }

    async fn open_index(&self, plan: Arc<Plan>) -> Result<IndexAccess> {
        expression::check(&plan.root, self.catalog())?;
        let (builder, resolver) =
            (SqliteBuilder::new(&self.database, &plan), SqliteResolver::new(&self.database, &plan));
        let is_indexed = builder.lookups().all(|lookup| lookup.advice().is_none());
        let lookups = builder.lookups().chain(resolver.lookups());
        let mut advice: Vec<_> = lookups.filter_map(|lookup| lookup.advice()).collect();
        advice.sort();
        advice.dedup();
        // Every query runs on no rows, so that one which cannot work is not blamed on a document.
        builder.read(&[]).await?.map_err(|problem| {
            Error::Invalid(format!(
                "table `{}` and its relations cannot be read: {problem}; leave out the columns or relations that cause it",
                plan.root.table
            ))
        })?;
        let (resolver, builder) = (Arc::new(resolver), Arc::new(Chunked::new(builder, is_indexed)));
        // The feed counts any change of schema as a gap.
        Ok(IndexAccess { resolver, builder, advice, footing: Vec::new() })
    }

    fn obstacles(&self, watched: &Watched) -> Vec<Error> {
        self.triggers().require(watched, &self.database.path).err().into_iter().collect()
    }

    fn incarnation(&self) -> String {
        self.database.schema.version.to_string()
    }

    fn advice(&self) -> Vec<String> {
        let wal = format!(
            "{} is not in WAL mode, so rea's reads can make the application's writes wait; `rea setup` switches it",
            self.database.path.display(),
        );
        (!self.database.schema.is_wal).then_some(wal).into_iter().collect()
    }

    fn setup_script(&self, watched: &Watched, keep_journal_mode: bool) -> Result<Vec<String>> {
        let wants_wal = !keep_journal_mode && !self.database.schema.is_wal;
        let wal = "-- In WAL mode readers, such as rea, never make a writer wait.\n-- From now on, stop rea before replacing this file with a copy.\nPRAGMA journal_mode = WAL";
        let triggers = transaction(self.triggers().setup(watched)?);
        Ok(wants_wal.then(|| wal.to_owned()).into_iter().chain(triggers).collect())
    }

    fn teardown_script(&self) -> Result<Vec<String>> {
        Ok(transaction(self.triggers().teardown()?))
    }

    async fn apply(&self, script: Vec<String>) -> Result<()> {
        self.database.execute(script.join(";\n")).await?;
        // Removes the file that a killed service may have left. A running one keeps its own.
        drop(Claim::take(&self.database.path, &self.deployment));
        Ok(())
    }

    async fn follow(&self, _: &Watched, saved: Option<Position>, shows: bool) -> Result<Following> {
        let claim = Claim::take(&self.database.path, &self.deployment)?;
        feed::follow(
            self.database.clone(),
            self.triggers().table,
            Some(claim),
            saved,
            Detail::of_following(shows),
        )
        .await
    }

    /// The change table holds keys and links only.
    async fn tail(&self, _: &Watched) -> Result<Box<dyn Feed>> {
        Ok(feed::follow(self.database.clone(), self.triggers().table, None, None, Detail::Rows)
            .await?
            .feed)
    }
}

fn transaction(statements: Vec<String>) -> Vec<String> {
    if statements.is_empty() {
        return statements;
    }
    [vec!["BEGIN IMMEDIATE".into()], statements, vec!["COMMIT".into()]].concat()
}
