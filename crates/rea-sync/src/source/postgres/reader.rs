//! Runs one index's queries, on the replica if there is one.

use std::ops::Range;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use futures::TryStreamExt;
use postgres_protocol::escape::{escape_identifier, escape_literal};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_postgres::types::PgLsn;
use tokio_postgres::{SimpleQueryMessage, SimpleQueryRow};

use super::Database;
use super::connection::{Connection, PATIENCE, explain, within};
use super::form::{Type, input};
use super::query::{Query, aliased};
use super::visibility::{Commits, Snapshot};
use crate::build::Row;
use crate::config::MAX_CONNECTIONS;
use crate::error::{Error, Result};
use crate::lock;
use crate::plan::{KeysQuery, Rule, Side, Watched};
use crate::source::server::{Paging, Problem, Select, Server, Visit};
use crate::source::tokens::operand;
use crate::value::{Value, Values};

/// Long enough to read a large table that lacks an index.
const QUERY_PATIENCE: Duration = Duration::from_secs(600);
const VISIBLE_WITHIN: Duration = Duration::from_secs(5);
const MAX_COUNTED_ROWS: u32 = 1_000_000;
/// Classes of SQLSTATE: a bad value, a value too large, a domain's check, or a function's own error.
const DATAS_FAULT: [&str; 8] = ["21", "22", "23", "2F", "38", "39", "54", "P0"];
/// These come of a changed schema, but also of a value that a function takes for a name or a query.
const EITHERS_FAULT: [&str; 4] = ["0A", "3F", "42", "XX000"];

pub(super) struct Pool {
    idle: Mutex<Vec<Connection>>,
    room: Arc<Semaphore>,
}

impl Default for Pool {
    fn default() -> Self {
        Self { idle: Mutex::default(), room: Arc::new(Semaphore::new(MAX_CONNECTIONS as usize)) }
    }
}

pub(super) struct Lease {
    connection: Connection,
    _room: OwnedSemaphorePermit,
}

pub(super) struct Reader {
    database: Arc<Database>,
    /// Gives how far a replica has replayed, and then begins and gives the snapshot.
    begin: String,
}

impl Reader {
    pub fn new(database: &Arc<Database>, used: &Watched) -> Self {
        let tables = used.keys().map(|table| &*database.schema.table(table).sql_name);
        // The locks come before the snapshot: to an older one, a table that was rewritten looks empty.
        let begin = format!(
            "BEGIN; SELECT CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() - '0/0' END; COMMIT; \
             BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; LOCK {} IN ACCESS SHARE MODE; \
             SELECT pg_current_snapshot(), pg_postmaster_start_time()",
            Vec::from_iter(tables).join(", ")
        );
        Self { database: database.clone(), begin }
    }

    async fn lease(&self) -> Result<Lease> {
        let Database { pool, servers, schema, .. } = &*self.database;
        let _room = pool.room.clone().acquire_owned().await.expect("it is never closed");
        let mut idle = std::iter::from_fn(|| lock(&pool.idle).pop());
        if let Some(connection) = idle.find(|connection| !connection.client.is_closed()) {
            return Ok(Lease { connection, _room });
        }
        let connection = Connection::open(servers.reading()).await?;
        let found = connection.texts("SELECT system_identifier FROM pg_control_system()").await?;
        if found[0].get(0) != Some(&schema.server.system.to_string())
            || connection.address.database != servers.primary.database
        {
            return Err(self.no_replica());
        }
        Ok(Lease { connection, _room })
    }

    fn no_replica(&self) -> Error {
        match &self.database.servers {
            crate::config::Servers { primary, replica: Some(replica) } => Error::Blocked(format!(
                "{replica} is no streaming replica of {primary}; correct `read_url`"
            )),
            servers => Error::Transient(format!("PostgreSQL at {} has restarted", servers.primary)),
        }
    }

    /// Begins a transaction, and returns whether it sees these commits.
    async fn begin(&self, connection: &Connection, commits: &Commits) -> Result<bool> {
        let found = connection.texts(&self.begin).await?;
        if let Some(replayed) = found[0].get(0) {
            return Ok(replayed.parse().is_ok_and(|replayed: u64| replayed >= commits.lsn));
        }
        let is_primary = found[1].get(1) == Some(&self.database.schema.server.started);
        let snapshot = found[1].get(0).and_then(Snapshot::parse).filter(|_| is_primary);
        let snapshot = snapshot.ok_or_else(|| self.no_replica())?;
        self.database.visibility.forget_shown(&snapshot);
        Ok(commits.xids.iter().all(|xid| snapshot.shows(*xid)))
    }

    /// The types of a query's columns. `unfit` words the error for one that the server finds fault with.
    async fn describe(&self, sql: &str, unfit: impl FnOnce(&str) -> Error) -> Result<Vec<u32>> {
        let admin = &self.database.admin;
        match within(PATIENCE, &admin.address, admin.client.prepare(sql)).await? {
            Ok(prepared) => {
                Ok(prepared.columns().iter().map(|column| column.type_().oid()).collect())
            }
            Err(error) => Err(match error.as_db_error() {
                Some(said)
                    if ["42", "22", "0A"].contains(&&said.code().code()[..2])
                        && said.code().code() != "42501" =>
                {
                    unfit(said.message())
                }
                _ => explain(&admin.address, &error),
            }),
        }
    }

    /// The SQL for a value of one of a rule's columns.
    fn parameter(&self, rule: &Rule, nth: usize, literal: &str) -> String {
        format!(
            "{literal}::{}",
            self.database.schema.table(&rule.table).column(&rule.link[nth]).of_type.cast
        )
    }
}

#[async_trait]
impl Server for Reader {
    type Query = Query;
    type Snapshot = Lease;
    type IdType = Type;

    async fn compile(&self, select: Select<'_>) -> Result<Query> {
        let (schema, mut types) = (&self.database.schema, Vec::new());
        let unfit = |problem: &str| {
            Error::Invalid(format!(
                "table `{}` cannot be read as defined: {problem}; correct its joins and `order_by`",
                select.table
            ))
        };
        if let Some(node) = select.node.filter(|node| !node.computed.is_empty()) {
            let computed = Vec::from_iter(node.computed.iter().map(|(_, sql)| operand(&sql.text)));
            let sql = format!(
                "SELECT {} FROM {}",
                computed.join(", "),
                aliased(schema.table(select.table))
            );
            let oids = self.describe(&sql, unfit).await?;
            types.extend(oids.into_iter().map(|oid| schema.resolve(oid, -1).0));
        }
        let query = Query::new(schema, &select, types);
        self.describe(&query.sql(&[], None), unfit).await?;
        Ok(query)
    }

    async fn snapshot(&self) -> Result<Lease> {
        let (commits, lease) = (self.database.visibility.pending(), self.lease().await?);
        let began = Instant::now();
        while !self.begin(&lease.connection, &commits).await? {
            lease.connection.texts("ROLLBACK").await?;
            if began.elapsed() > VISIBLE_WITHIN {
                return Err(Error::Transient(format!(
                    "a commit is not yet visible at {}, as a replica is behind or a synchronous \
                     standby does not answer; waiting for it",
                    lease.connection.address
                )));
            }
            tokio::time::sleep(began.elapsed() / 4).await;
        }
        Ok(lease)
    }

    async fn run(
        &self,
        Lease { connection, .. }: &mut Lease,
        query: &Query,
        wanted: &[(usize, Values)],
        paging: Option<Paging<'_>>,
        visit: Visit<'_>,
    ) -> Result<(), Problem> {
        let (client, address) = (&connection.client, &connection.address);
        let read = async {
            let mut messages = pin!(client.simple_query_raw(&query.sql(wanted, paging)).await?);
            while let Some(message) = messages.try_next().await? {
                if let SimpleQueryMessage::Row(row) = &message {
                    let tag =
                        row.get(0).and_then(|tag| tag.parse().ok()).expect("tags are numbers");
                    if let Err(fault) = visit(&Found { row, tag, query }) {
                        return Ok(Err(Problem::Data(fault)));
                    }
                }
            }
            Ok(Ok(()))
        };
        let error: tokio_postgres::Error = match within(QUERY_PATIENCE, address, read).await? {
            Ok(outcome) => return outcome,
            Err(error) => error,
        };
        let code = error.code().map_or("", |code| code.code());
        let is_in = |classes: &[&str]| classes.iter().any(|class| code.starts_with(class));
        let works_on_no_rows = || async {
            connection.texts(&format!("ROLLBACK; {}", query.sql(&[], None))).await.is_ok()
        };
        match error.as_db_error() {
            Some(said)
                if is_in(&DATAS_FAULT)
                    || query.has_users_sql && is_in(&EITHERS_FAULT) && works_on_no_rows().await =>
            {
                Err(Problem::Data(said.message().into()))
            }
            _ => Err(explain(address, &error).into()),
        }
    }

    async fn check_rule(&self, rule: &Rule) -> Result<Option<Type>> {
        let Some(query) = &rule.query else { return Ok(None) };
        let (null, unfit) =
            (|nth| self.parameter(rule, nth, "NULL"), |problem: &str| query.error(problem).into());
        query.require_one_column(self.describe(&query.sql(null), unfit).await?.len())?;
        let oids = self.describe(&query.page(null, None, 1), unfit).await?;
        Ok(Some(self.database.schema.resolve(oids[0], -1).0))
    }

    async fn find_keys(
        &self,
        Lease { connection, .. }: &mut Lease,
        rule: &Rule,
        (query, ids): (&KeysQuery, &Type),
        link: &Values,
        after: Option<&Value>,
        limit: usize,
    ) -> Result<Vec<Value>> {
        let literal = |value: &Value| escape_literal(&input(value));
        let sql = query.page(
            |nth| self.parameter(rule, nth, &literal(&link[nth])),
            after.map(literal).as_deref(),
            limit,
        );
        let answer =
            within(QUERY_PATIENCE, &connection.address, connection.client.simple_query(&sql))
                .await?;
        let id = |message| match message {
            SimpleQueryMessage::Row(row) => Some(ids.value(row.try_get(0).unwrap_or_default())),
            _ => None,
        };
        let found = answer
            .map_err(|error| match error.as_db_error() {
                Some(said)
                    if DATAS_FAULT.iter().any(|class| said.code().code().starts_with(class)) =>
                {
                    query.fails_on_a_row(said.message()).into()
                }
                _ => explain(&connection.address, &error),
            })?
            .into_iter()
            .filter_map(id);
        Ok(found
            .collect::<Result<_, _>>()
            .map_err(|problem| query.error(&format!("an id {problem}")))?)
    }

    fn position(&self) -> String {
        PgLsn::from(self.database.visibility.pending().lsn).to_string()
    }

    async fn release(&self, Lease { connection, _room }: Lease) {
        if connection.texts("ROLLBACK").await.is_ok() {
            lock(&self.database.pool.idle).push(connection);
        }
    }

    fn key_value(&self, table: &str, column: &str, part: &str) -> Option<Value> {
        self.database.schema.table(table).column(column).of_type.key_value(part)
    }

    /// A large table is left to the planner's estimate.
    async fn count(&self, table: &str) -> Result<u64> {
        let (name, lease) = (&self.database.schema.table(table).sql_name, self.snapshot().await?);
        let sql = format!(
            "SELECT CASE WHEN counted < {MAX_COUNTED_ROWS} THEN counted ELSE greatest(counted, reltuples::int8) END \
             FROM pg_class, (SELECT count(*) FROM (SELECT FROM {name} LIMIT {MAX_COUNTED_ROWS}) r) c (counted) \
             WHERE oid = {}::regclass",
            escape_literal(name)
        );
        let found = lease.connection.texts(&sql).await?;
        self.release(lease).await;
        Ok(found.first().and_then(|row| row.get(0)?.parse().ok()).unwrap_or(0))
    }

    fn missing_index(&self, Side { table, columns }: &Side) -> Option<String> {
        let table = self.database.schema.table(table);
        let names = Vec::from_iter(columns.iter().map(|column| escape_identifier(column)));
        let concurrently = if table.kind == "p" { "" } else { " CONCURRENTLY" };
        (!table.indexed.iter().any(|first| columns.contains(first))).then(|| {
            format!("CREATE INDEX{concurrently} ON {} ({})", table.sql_name, names.join(", "))
        })
    }
}

struct Found<'a> {
    row: &'a SimpleQueryRow,
    tag: usize,
    query: &'a Query,
}

impl Found<'_> {
    fn text(&self, output: usize) -> Result<Option<&str>, &'static str> {
        self.row.try_get(1 + output).map_err(|_| "is not valid UTF-8")
    }
}

impl Row for Found<'_> {
    fn tag(&self) -> usize {
        self.tag
    }

    fn values(&self, range: Range<usize>) -> Result<Values, String> {
        range.map(|nth| Ok(self.query.values[nth].value(self.text(nth)?)?)).collect()
    }

    fn write_field(&self, nth: usize, json: &mut Vec<u8>) -> Result<(), String> {
        Ok(self.query.fields[nth].write(self.text(self.query.values.len() + nth)?, json)?)
    }
}
