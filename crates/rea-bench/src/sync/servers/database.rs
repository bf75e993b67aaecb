//! A database of the benchmark's own, on PostgreSQL or MySQL.

use std::time::Duration;

use anyhow::Context;
use mysql_async::prelude::Queryable;
use reqwest::Url;
use rusqlite::types::ValueRef;
use tokio_postgres::{NoTls, SimpleQueryMessage};

use super::{service_variable, unique_name, until};
use crate::sync::catalog::{Catalog, RENAME_TRACK, SCHEMA, TABLES};

const ROWS_PER_INSERT: usize = 5_000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Dialect {
    Postgres,
    Mysql,
}

/// A server, or one database on it.
pub struct Database {
    pub dialect: Dialect,
    pub url: Url,
}

pub enum Session {
    /// With `RENAME_TRACK`, once it has been used.
    Postgres(tokio_postgres::Client, Option<tokio_postgres::Statement>),
    Mysql(mysql_async::Conn),
}

impl Database {
    pub fn server(dialect: Dialect) -> anyhow::Result<Self> {
        let service = if dialect == Dialect::Postgres { "postgres" } else { "mysql" };
        Ok(Self { dialect, url: service_variable(service, "URL")?.parse()? })
    }

    pub fn name(&self) -> &str {
        self.url.path().trim_start_matches('/')
    }

    pub async fn describe(&self) -> anyhow::Result<String> {
        let (name, query) = match self.dialect {
            Dialect::Postgres => ("PostgreSQL", "SHOW server_version"),
            Dialect::Mysql => ("MySQL", "SELECT version()"),
        };
        let version = self.connect().await?.run(query).await?.concat();
        Ok(format!("{name} {}", version.split(' ').next().unwrap_or_default()))
    }

    pub async fn connect(&self) -> anyhow::Result<Session> {
        if self.dialect == Dialect::Mysql {
            let options = mysql_async::OptsBuilder::from_opts(self.url.as_str());
            return Ok(Session::Mysql(mysql_async::Conn::new(options.prefer_socket(false)).await?));
        }
        let (client, connection) = tokio_postgres::connect(self.url.as_str(), NoTls).await?;
        tokio::spawn(connection);
        Ok(Session::Postgres(client, None))
    }

    /// Lends `work` a new database that holds the catalog, and drops it with its slots afterwards.
    pub async fn with_copy_of<T>(
        &self,
        catalog: &Catalog,
        work: impl AsyncFnOnce(&Self) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        let (name, mut admin) = (unique_name(), self.connect().await?);
        admin.run(&format!("CREATE DATABASE {name}")).await?;
        let copy = Self { dialect: self.dialect, url: self.url.join(&name)? };
        let outcome = async {
            copy.fill(catalog).await?;
            work(&copy).await
        };
        let outcome = outcome.await;
        let force = if self.dialect == Dialect::Postgres { "WITH (FORCE)" } else { "" };
        let drop = format!("DROP DATABASE {name} {force}");
        // A slot stays active, and keeps its database, for a moment after its reader is killed.
        let is_dropped = async || Ok(admin.run(&drop).await.is_ok());
        until(&format!("{name} is dropped"), Duration::from_millis(50), is_dropped).await?;
        outcome
    }

    async fn fill(&self, catalog: &Catalog) -> anyhow::Result<()> {
        let (mut session, source) = (self.connect().await?, catalog.connect()?);
        // Afterwards no upkeep is left to fall into a timed phase.
        let (unchecked, upkeep) = match self.dialect {
            Dialect::Postgres => (
                "SET session_replication_role = replica",
                ["VACUUM ANALYZE".into(), "CHECKPOINT".into()],
            ),
            Dialect::Mysql => {
                let tables = TABLES.join(", ");
                let flush = format!("FLUSH TABLES {tables} FOR EXPORT; UNLOCK TABLES");
                ("SET foreign_key_checks = 0", [format!("ANALYZE TABLE {tables}"), flush])
            }
        };
        session.run(SCHEMA.trim()).await?;
        session.run(unchecked).await?;
        for table in TABLES {
            let mut select = source.prepare(&format!("SELECT * FROM {table}"))?;
            let rows = select.query_and_then([], tuple)?.collect::<anyhow::Result<Vec<_>>>()?;
            for rows in rows.chunks(ROWS_PER_INSERT) {
                session.run(&format!("INSERT INTO {table} VALUES {}", rows.join(","))).await?;
            }
        }
        for statement in upkeep {
            session.run(&statement).await?;
        }
        Ok(())
    }
}

/// The catalog's text is letters and spaces, which need no escapes.
fn tuple(row: &rusqlite::Row<'_>) -> anyhow::Result<String> {
    let literal = |nth| match row.get_ref(nth)? {
        ValueRef::Integer(number) => Ok(number.to_string()),
        ValueRef::Real(number) => Ok(number.to_string()),
        other => Ok(format!("'{}'", other.as_str()?)),
    };
    let literals = (0..row.as_ref().column_count()).map(literal);
    Ok(format!("({})", literals.collect::<anyhow::Result<Vec<_>>>()?.join(",")))
}

impl Session {
    /// Returns each row's first value.
    pub async fn run(&mut self, sql: &str) -> anyhow::Result<Vec<String>> {
        let context = || format!("in: {sql:.200}");
        match self {
            Self::Postgres(client, _) => {
                let first = |message| match message {
                    SimpleQueryMessage::Row(row) => row.get(0).map(String::from),
                    _ => None,
                };
                let messages = client.simple_query(sql).await.with_context(context)?;
                Ok(messages.into_iter().filter_map(first).collect())
            }
            Self::Mysql(connection) => {
                let rows: Vec<mysql_async::Row> =
                    connection.query(sql).await.with_context(context)?;
                Ok(rows.iter().filter_map(|row| row.get(0)).collect())
            }
        }
    }

    /// One transaction, by a prepared statement.
    pub async fn rename_track(&mut self, track: u32, name: &str) -> anyhow::Result<()> {
        match self {
            Self::Postgres(client, prepared) => {
                let statement = match prepared {
                    Some(statement) => statement,
                    None => {
                        let sql = RENAME_TRACK.replacen('?', "$1", 1).replacen('?', "$2", 1);
                        prepared.insert(client.prepare(&sql).await?)
                    }
                };
                client.execute(statement, &[&name, &i32::try_from(track)?]).await?;
            }
            Self::Mysql(connection) => connection.exec_drop(RENAME_TRACK, (name, track)).await?,
        }
        Ok(())
    }
}
