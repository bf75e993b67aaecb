//! The rights and server settings that rea needs, each with the statement that provides it.

use super::connection::Connection;
use super::schema::{Relation, Schema};
use crate::error::{Error, Result};
use crate::plan::Watched;

const OLDEST_VERSION: i32 = 150_000;
const MUCH_WAL_BYTES: u64 = 1 << 30;

const FACTS: &str = "
    SELECT current_setting('server_version_num')::int AS version, current_schema()::text AS schema,
        quote_ident(current_user) AS sql_user, pg_is_in_recovery() AS is_standby,
        (SELECT bool_or(CASE WHEN rolname = current_user THEN rolsuper OR rolreplication
                ELSE pg_has_role(oid, 'member') END)
         FROM pg_roles WHERE rolname IN (current_user, 'rds_replication')) AS may_replicate,
        current_setting('wal_level') = 'logical' AS is_logical,
        current_setting('max_replication_slots')::int AS max_slots,
        (SELECT count(*)::int FROM pg_replication_slots) AS slots,
        current_setting('max_wal_senders')::int AS max_senders,
        current_setting('max_slot_wal_keep_size', true) = '-1' AS keeps_all_wal,
        current_setting('synchronous_standby_names') LIKE '%*%' AS awaits_any_standby,
        (SELECT system_identifier FROM pg_control_system()) AS system,
        pg_postmaster_start_time()::text AS started,
        CASE WHEN NOT pg_is_in_recovery() THEN pg_current_wal_flush_lsn() END AS flushed,
        CASE WHEN NOT pg_is_in_recovery() THEN left(pg_walfile_name(pg_current_wal_lsn()), 8) END AS timeline";

pub(super) struct ServerFacts {
    pub version: i32,
    pub default_schema: Option<String>,
    /// The same on a primary and its standbys.
    pub system: i64,
    /// Differs after a failover or a restore to a point in time.
    pub timeline: String,
    /// Tells this very server from a standby that was promoted.
    pub started: String,
    pub flushed_lsn: u64,
    row: tokio_postgres::Row,
}

impl ServerFacts {
    pub async fn read(admin: &Connection) -> Result<Self> {
        let row = admin.rows(FACTS, &[]).await?.remove(0);
        let (version, address) = (row.get("version"), &admin.address);
        if version < OLDEST_VERSION {
            return Err(Error::Blocked(format!(
                "PostgreSQL at {address} is version {}; upgrade it to 15 or later",
                version / 10_000
            )));
        }
        if row.get("is_standby") {
            return Err(Error::Blocked(format!(
                "PostgreSQL at {address} is a standby; put the primary in `url`, and this in `read_url`"
            )));
        }
        Ok(Self {
            version,
            default_schema: row.get("schema"),
            system: row.get("system"),
            timeline: row.get("timeline"),
            started: row.get("started"),
            flushed_lsn: row.get::<_, tokio_postgres::types::PgLsn>("flushed").into(),
            row,
        })
    }

    /// Whether the log can hold the values of stored generated columns.
    pub fn logs_generated(&self) -> bool {
        self.version >= 180_000
    }
}

/// Those that `rea setup` cannot remove.
pub(super) fn obstacles(schema: &Schema, watched: &Watched) -> Vec<String> {
    let (facts, mut found) = (&schema.server.row, Vec::new());
    let user: &str = facts.get("sql_user");
    let mut require = |is_met: bool, problem: &str, setting: String| {
        let fix = format!("run: ALTER SYSTEM SET {setting}; and restart PostgreSQL");
        found.extend((!is_met).then(|| format!("{problem}; {fix}")));
    };
    require(facts.get("is_logical"), "the log holds no row changes", "wal_level = logical".into());
    let (max_slots, slots): (i32, i32) = (facts.get("max_slots"), facts.get("slots"));
    let more_slots = format!("max_replication_slots = {}", max_slots + 4);
    require(schema.slot.is_some() || slots < max_slots, "no replication slot is free", more_slots);
    let has_senders = facts.get::<_, i32>("max_senders") > 0;
    require(has_senders, "the server allows no replication", "max_wal_senders = 10".into());
    if !facts.get::<_, bool>("may_replicate") {
        found
            .push(format!("user {user} may not read the log; run: ALTER ROLE {user} REPLICATION;"));
    }
    for (name, carried) in watched {
        let table = schema.table(name);
        found.extend(missing_rights(table, user));
        found.extend(schema.family(name).into_iter().filter_map(never_logged));
        let is_logged = |column: &&String| match &*table.column(column).generated {
            "" => true,
            kind => kind == "s" && schema.server.logs_generated(),
        };
        found.extend(carried.iter().filter(|column| !is_logged(column)).map(|column| {
            format!(
                "`{column}` of `{name}` is a generated column, which this server does not log, so it \
                 cannot be a key or a link; use the columns that it is made from"
            )
        }));
        // A partition that is made later has no identity, and a published table without one refuses updates.
        if table.kind == "p" && table.key.is_empty() {
            found.push(format!(
                "partitioned table `{name}` has no primary key, or a deferrable one, so following it \
                 could make the application's updates fail; give it a plain one"
            ));
        }
    }
    found
}

fn missing_rights(table: &Relation, user: &str) -> impl Iterator<Item = String> {
    let Relation { name, sql_name, sql_schema, .. } = table;
    let needs = [
        (
            table.may_enter,
            "may not use the schema",
            format!("GRANT USAGE ON SCHEMA {sql_schema} TO {user}"),
        ),
        (
            table.may_select,
            "may not read the rows",
            format!("GRANT SELECT ON {sql_name} TO {user}"),
        ),
        (
            !table.hides_rows,
            "is kept by row-level security from some rows",
            format!("ALTER ROLE {user} BYPASSRLS"),
        ),
    ];
    let unmet = needs.into_iter().filter(|(is_met, ..)| !is_met);
    unmet.map(move |(_, lack, fix)| format!("user {user} {lack} of `{name}`; run: {fix};"))
}

fn never_logged(Relation { name, sql_name, kind, is_logged, .. }: &Relation) -> Option<String> {
    match &**kind {
        "f" => Some(format!(
            "partition `{name}` is a foreign table, whose changes are not logged here; detach it"
        )),
        _ if !is_logged => {
            Some(format!("table `{name}` is unlogged; run: ALTER TABLE {sql_name} SET LOGGED;"))
        }
        _ => None,
    }
}

pub(super) fn advice(schema: &Schema) -> impl Iterator<Item = String> {
    let all = [
        (
            "keeps_all_wal",
            "while rea is stopped its slot keeps WAL without limit, which can fill the disk; past a limit \
             rea compares the index with the tables instead. Run: ALTER SYSTEM SET max_slot_wal_keep_size \
             = '10GB'; SELECT pg_reload_conf();",
        ),
        (
            "awaits_any_standby",
            "synchronous_standby_names has `*`, so rea counts as a standby and commits may wait for it; \
             name the real standbys there",
        ),
    ];
    let retained = schema.slot.as_ref().and_then(|slot| slot.retained_bytes);
    let retained = retained.filter(|bytes| *bytes > MUCH_WAL_BYTES).map(|bytes| {
        format!(
            "rea's slot keeps {} MiB of WAL; start `rea run`, or run `rea teardown`",
            bytes >> 20
        )
    });
    let given = all.into_iter().filter(|(fact, _)| schema.server.row.get(fact));
    given.map(|(_, advice)| advice.into()).chain(retained)
}
