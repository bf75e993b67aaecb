//! The server's settings and the account's rights, and which of them would let a change go unseen.

use std::collections::BTreeMap;

use mysql_async::Row;

use super::connection::{Flavor, PATIENCE, Session, allow_connections, code, quote};
use super::schema::{Naming, Schema};
use super::visibility::Coordinates;
use crate::error::{Error, Result};
use crate::plan::Watched;

const VARIABLES: &str = "SHOW GLOBAL VARIABLES WHERE variable_name IN ('log_bin', 'binlog_format', \
    'binlog_row_image', 'binlog_row_metadata', 'gtid_mode', 'log_slave_updates', 'log_replica_updates', \
    'binlog_expire_logs_seconds', 'binlog_expire_logs_auto_purge', 'lower_case_table_names', 'server_uuid', 'server_id')";
const DAY_SECONDS: u64 = 86_400;

pub(super) struct Settings {
    pub flavor: Flavor,
    pub naming: Naming,
    /// As `GRANT` takes it.
    pub account: String,
    variables: BTreeMap<String, String>,
    may_replicate: bool,
    /// The account's own limit, or else the server's for every account. 0 is none.
    max_connections: usize,
    /// `None` if the account may not see it.
    status: Option<Status>,
    is_replica: bool,
}

/// Where the binlog ends, and which databases it takes or leaves.
#[derive(Default)]
pub(super) struct Status {
    pub end: Coordinates,
    only: String,
    except: String,
}

impl Status {
    pub async fn read(session: &mut Session) -> Result<Option<Self>> {
        let is_renamed =
            session.flavor == Flavor::Mysql && session.connection.server_version() >= (8, 2, 0);
        let query = if is_renamed { "SHOW BINARY LOG STATUS" } else { "SHOW MASTER STATUS" };
        let status = |row: &Row| {
            let text = |nth| row.get_opt::<String, _>(nth).and_then(Result::ok).unwrap_or_default();
            Self {
                end: Coordinates::new(&text(0), text(1).parse().unwrap_or(0)).unwrap_or_default(),
                only: text(2),
                except: text(3),
            }
        };
        Ok(if_allowed(session, query)
            .await?
            .map(|rows| rows.first().map(status).unwrap_or_default()))
    }
}

async fn if_allowed(session: &mut Session, query: &str) -> Result<Option<Vec<Row>>> {
    match session.try_rows(PATIENCE, query).await {
        Err(failure) if failure.code() == Some(code::RIGHT_NEEDED) => Ok(None),
        outcome => outcome.map(Some).map_err(|failure| failure.at(&session.address)),
    }
}

impl Settings {
    pub async fn read(session: &mut Session) -> Result<Self> {
        let variables = BTreeMap::from_iter(session.rows::<(String, String)>(VARIABLES).await?);
        let (database, account, max_connections): (String, String, i64) =
            session.value("SELECT DATABASE(), CURRENT_USER(), @@max_user_connections").await?;
        let (user, host) = account.rsplit_once('@').unwrap_or((&account, "%"));
        let gives_replication = |grant: &String| {
            let rights = grant.split_once(" ON *.* TO ").map_or("", |(rights, _)| rights);
            rights.contains("ALL PRIVILEGES")
                || rights.split(", ").any(|right| right.ends_with("REPLICATION SLAVE"))
        };
        let is_replica = match session.flavor {
            Flavor::Mysql => if_allowed(session, "SHOW REPLICA STATUS")
                .await?
                .is_some_and(|rows| !rows.is_empty()),
            Flavor::Mariadb => {
                let running = session
                    .rows::<(String, u64)>("SHOW GLOBAL STATUS LIKE 'Slaves\\_running'")
                    .await?;
                running.iter().any(|(_, count)| *count > 0)
            }
        };
        let ignores_case =
            variables.get("lower_case_table_names").is_some_and(|value| value != "0");
        Ok(Self {
            flavor: session.flavor,
            naming: Naming { database, ignores_case },
            account: format!("{}@{}", quote(user), quote(host)),
            may_replicate: session.rows("SHOW GRANTS").await?.iter().any(gives_replication),
            status: Status::read(session).await?,
            // MariaDB's -1 admits only administrators, who have no limit.
            max_connections: max_connections.try_into().unwrap_or(0),
            variables,
            is_replica,
        })
    }

    fn get(&self, name: &str) -> &str {
        self.variables.get(name).map_or("", String::as_str)
    }

    /// What tells this server from the others of its group.
    pub fn identity(&self) -> &str {
        self.get(if self.flavor == Flavor::Mysql { "server_uuid" } else { "server_id" })
    }

    pub fn has_gtids(&self) -> bool {
        self.flavor == Flavor::Mariadb || self.get("gtid_mode") == "ON"
    }

    pub fn binlog_end(&self) -> Coordinates {
        self.status.as_ref().map(|status| status.end).unwrap_or_default()
    }

    fn set(&self, name: &str, value: &str) -> String {
        match self.flavor {
            Flavor::Mysql => format!("run: SET PERSIST {name} = {value};"),
            Flavor::Mariadb => {
                format!("put it in the server's option file, and run: SET GLOBAL {name} = {value};")
            }
        }
    }

    pub fn grant(&self, right: &str, on: &str) -> String {
        format!("run: GRANT {right} ON {on} TO {};", self.account)
    }

    pub fn obstacles(&self, schema: &Schema, watched: &Watched, connections: usize) -> Vec<Error> {
        let problems =
            self.of_server(connections).into_iter().chain(self.of_tables(schema, watched));
        problems.map(Error::Blocked).collect()
    }

    fn of_server(&self, connections: usize) -> Vec<String> {
        let mut found = Vec::new();
        let restart =
            |option: &str| format!("put `{option}` in the server's option file, and restart it");
        if self.get("log_bin") != "ON" {
            found.push(format!("the server keeps no binary log; {}", restart("log_bin = binlog")));
        }
        for (name, needed, harm) in [
            ("binlog_format", "ROW", "the binlog does not say which rows change"),
            ("binlog_row_image", "FULL", "the binlog leaves out old values"),
            ("binlog_row_metadata", "FULL", "the binlog does not name columns"),
        ] {
            if self.get(name) != needed {
                found.push(format!(
                    "{name} is {}, so {harm}; {}",
                    self.get(name),
                    self.set(name, &format!("'{needed}'"))
                ));
            }
        }
        if !self.has_gtids() {
            let modes = ["OFF", "OFF_PERMISSIVE", "ON_PERMISSIVE", "ON"].into_iter();
            let steps = modes.skip_while(|mode| *mode != self.get("gtid_mode")).skip(1);
            let steps: String =
                steps.map(|mode| format!(" SET PERSIST gtid_mode = {mode};")).collect();
            found.push(format!(
                "gtid_mode is {}, so transactions have no ids to resume from; take each step on all servers that \
                 replicate before the next, and {}{steps}",
                self.get("gtid_mode"),
                self.set("enforce_gtid_consistency", "ON")
            ));
        }
        let passes_on =
            if self.flavor == Flavor::Mysql { "log_replica_updates" } else { "log_slave_updates" };
        if self.is_replica && self.get(passes_on) == "OFF" {
            found.push(format!(
                "the server is a replica that does not log what it applies; use its primary as `url`, or {}",
                restart(&format!("{passes_on} = ON"))
            ));
        }
        if (1..connections).contains(&self.max_connections) {
            found.push(format!(
                "the account may have {} connections, and rea needs {connections}; {}",
                self.max_connections,
                allow_connections(&self.account)
            ));
        }
        if !self.may_replicate {
            found.push(format!(
                "the account may not read the binlog; {}",
                self.grant("REPLICATION SLAVE", "*.*")
            ));
        }
        if self.status.is_none() {
            found.push(format!(
                "the account may not see the binlog's status; {}",
                self.grant("REPLICATION CLIENT", "*.*")
            ));
        }
        found
    }

    fn of_tables(&self, schema: &Schema, watched: &Watched) -> Vec<String> {
        let mut found = Vec::new();
        let lists =
            |list: &str, database| list.split(',').any(|name| self.naming.is_same(name, database));
        for (name, table) in schema.tables_around(watched) {
            if let Some(Status { only, except, .. }) = &self.status
                && if only.is_empty() {
                    lists(except, &table.database)
                } else {
                    !lists(only, &table.database)
                }
            {
                found.push(format!(
                    "the binlog leaves out the database `{}`; correct `binlog_do_db` or `binlog_ignore_db` in the \
                     server's option file, and restart it",
                    table.database
                ));
            }
            if table.columns.iter().any(|column| column.declared.contains("mariadb-5.3")) {
                found.push(format!(
                    "`{name}` stores times in an old format; run: ALTER TABLE {} FORCE;",
                    table.sql()
                ));
            }
            for reference in &table.references {
                if reference.acts() && !schema.tables.contains_key(&reference.key.table) {
                    let (database, target) = &reference.target;
                    let fix =
                        self.grant("SELECT", &format!("{}.{}", quote(database), quote(target)));
                    found.push(format!("changes to `{target}` cascade to `{name}`, and the account cannot see that table; {fix}"));
                }
            }
        }
        found
    }

    /// `None` if the server purges nothing by its age.
    pub fn binlog_kept_seconds(&self) -> Option<u64> {
        let seconds = self.get("binlog_expire_logs_seconds").parse().ok()?;
        (seconds > 0 && self.get("binlog_expire_logs_auto_purge") != "OFF").then_some(seconds)
    }

    /// The fix that keeps it this long, in whole weeks.
    pub fn keep_binlog_for(&self, seconds: u64) -> String {
        self.set(
            "binlog_expire_logs_seconds",
            &seconds.next_multiple_of(7 * DAY_SECONDS).to_string(),
        )
    }

    pub fn advice(&self) -> Option<String> {
        let seconds = self.binlog_kept_seconds()?;
        (seconds < DAY_SECONDS).then(|| {
            let fix = self.keep_binlog_for(DAY_SECONDS);
            format!("the binlog is kept for {seconds} s, and a longer stop means loading every document again; {fix}")
        })
    }
}
