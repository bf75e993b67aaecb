//! An ordinary session, and what its errors mean.

use std::error::Error as _;
use std::time::Duration;

use tokio::task::AbortHandle;
use tokio_postgres::config::SslMode;
use tokio_postgres::types::ToSql;
use tokio_postgres::{Client, Config, Row, SimpleQueryMessage, SimpleQueryRow};
use tokio_postgres_rustls::MakeRustlsConnect;

use crate::config::Address;
use crate::error::{Error, Result};
use crate::tls::TlsMode;

/// For connecting, and for any statement that reads no rows of the user's.
pub(super) const PATIENCE: Duration = Duration::from_secs(30);

/// Values are read as text, which these make the same in every session and in the log.
pub(super) const TEXT_FORMS: &str = "SET DateStyle = 'ISO, YMD'; SET TimeZone = 'UTC'; \
    SET IntervalStyle = iso_8601; SET bytea_output = hex; SET extra_float_digits = 3";

/// With `row_security` off, rows that a policy hides are an error, and never taken for deleted.
/// The lock timeout is below the usual `deadlock_timeout`, so that rea gives way to a migration.
/// The rest keeps a lookup of many keys on its index.
const READING: &str = "SET standard_conforming_strings = on; SET row_security = off; \
    SET lock_timeout = '500ms'; SET jit = off; SET max_parallel_workers_per_gather = 0; \
    SET random_page_cost = 1.1";

/// Without its schema, the `=` and `>` of a type such as `citext` would silently be those of text.
const OPERATORS: &str = "SELECT set_config('search_path', concat_ws(', ', nullif(current_setting('search_path'), ''), \
    string_agg(DISTINCT opcnamespace::regnamespace::text, ', ')), false) \
    FROM pg_opclass WHERE opcnamespace <> 'pg_catalog'::regnamespace";

pub(super) struct Connection {
    pub client: Client,
    pub address: Address,
    task: AbortHandle,
}

impl Connection {
    pub async fn open(address: &Address) -> Result<Self> {
        let mut config = Config::new();
        match &address.socket {
            Some(folder) => config.host(folder.to_string_lossy()),
            None => config.host(&address.host),
        };
        config.port(address.port).user(&address.user).dbname(&address.database);
        config.password(address.password.as_deref().unwrap_or_default()).application_name("rea");
        config.keepalives_idle(PATIENCE).tcp_user_timeout(2 * PATIENCE);
        config.ssl_mode(match address.tls.mode {
            TlsMode::Disable => SslMode::Disable,
            TlsMode::Prefer => SslMode::Prefer,
            _ => SslMode::Require,
        });
        let tls = MakeRustlsConnect::new(address.tls.client_config()?);
        let connected = within(PATIENCE, address, config.connect(tls)).await?;
        let (client, connection) = connected.map_err(|error| explain(address, &error))?;
        let task = tokio::spawn(connection).abort_handle();
        let this = Self { client, address: address.clone(), task };
        this.texts(&format!("{TEXT_FORMS}; {READING}; {OPERATORS}")).await?;
        Ok(this)
    }

    pub async fn rows(&self, query: &str, parameters: &[&(dyn ToSql + Sync)]) -> Result<Vec<Row>> {
        self.answer(self.client.query(query, parameters)).await
    }

    /// The rows of one or more statements, in one round trip.
    pub async fn texts(&self, statements: &str) -> Result<Vec<SimpleQueryRow>> {
        let row = |message| match message {
            SimpleQueryMessage::Row(row) => Some(row),
            _ => None,
        };
        Ok(self
            .answer(self.client.simple_query(statements))
            .await?
            .into_iter()
            .filter_map(row)
            .collect())
    }

    async fn answer<T>(
        &self,
        request: impl Future<Output = Result<T, tokio_postgres::Error>>,
    ) -> Result<T> {
        within(PATIENCE, &self.address, request)
            .await?
            .map_err(|error| explain(&self.address, &error))
    }
}

impl Drop for Connection {
    /// Its task would first wait for the answers that are due.
    fn drop(&mut self) {
        self.task.abort();
    }
}

pub(super) async fn within<T>(
    patience: Duration,
    address: &Address,
    work: impl Future<Output = T>,
) -> Result<T> {
    tokio::time::timeout(patience, work).await.map_err(|_| silent(address, patience))
}

pub(super) fn silent(address: &Address, waited: Duration) -> Error {
    Error::Transient(format!(
        "PostgreSQL at {address} has not answered for {} s; check the server and the network",
        waited.as_secs()
    ))
}

pub(super) fn unreachable(address: &Address, cause: impl std::fmt::Display) -> Error {
    let cause = cause.to_string();
    if cause.contains("certificate") || cause.contains("TLS") {
        return Error::Blocked(format!(
            "no trusted connection can be made to PostgreSQL at {address}: {cause}; correct \
             `sslmode` or `sslrootcert` in its URL"
        ));
    }
    Error::Transient(format!(
        "PostgreSQL at {address} cannot be reached: {cause}; check that it runs, and its URL"
    ))
}

pub(super) fn explain(address: &Address, error: &tokio_postgres::Error) -> Error {
    match (error.as_db_error(), error.source()) {
        (Some(said), _) => refused(address, said.code().code(), said.message()),
        (None, Some(cause)) => unreachable(address, format!("{error} ({cause})")),
        (None, None) => unreachable(address, error),
    }
}

/// An error that the server sent, with its SQLSTATE.
pub(super) fn refused(address: &Address, code: &str, message: &str) -> Error {
    let said = format!("PostgreSQL at {address} says: {message}");
    match code {
        "28P01" => Error::Blocked(format!("{said}; correct the user and password in its URL")),
        "28000" => Error::Blocked(format!("{said}; correct the user in its URL, or pg_hba.conf")),
        "3D000" => Error::Blocked(format!("{said}; correct the database in its URL")),
        "42501" => Error::Blocked(format!("{said}; `rea check` names the rights that are missing")),
        "55P03" => Error::Transient(format!("{said}; another session holds a lock on a table")),
        _ => Error::Transient(said),
    }
}
