//! Whether the SQL that users write depends on its row alone, and whether the server takes it.

use mysql_async::prelude::Queryable;

use super::super::Database;
use super::super::connection::{Failure, Flavor, PATIENCE, Session, code, literal, within};
use super::super::schema::{Calls, Function, Table};
use super::Queries;
use crate::config::Text;
use crate::error::{Error, Result, suggest};
use crate::plan::{Node, Plan};
use crate::source::expression::{CHANGES_BY_ITSELF, Expression, expressions};
use crate::source::server::Server;
use crate::source::tokens::{Dialect, Kind, Token, flatten, operand};

const UNKNOWN_COLUMN: u16 = 1054;
const MISPLACED_AGGREGATE: u16 = 1111;

/// They need no parentheses.
const CHANGING_WORDS: &str = "select table over @ current_date current_time current_timestamp current_user \
    current_role localtime localtimestamp utc_date utc_time utc_timestamp";
const CHANGING_FUNCTIONS: &str = "now curdate curtime sysdate rand random_bytes uuid uuid_short uuid_v4 uuid_v7 \
    sys_guid user session_user system_user database schema version connection_id last_insert_id found_rows \
    row_count rownum sleep benchmark get_lock release_lock release_all_locks is_free_lock is_used_lock \
    load_file nextval lastval setval against master_pos_wait source_pos_wait master_gtid_wait \
    wait_for_executed_gtid_set binlog_gtid_pos ps_current_thread_id ps_thread_id";

/// Whether the statement itself is wrong, rather than the server's state.
pub(super) fn is_fault_of_sql(error: &mysql_async::ServerError) -> bool {
    let is_of_its_class =
        ["21", "22", "23", "42"].iter().any(|class| error.state.starts_with(class));
    // A replica may yet get the table, and a quota of queries is renewed. The others: a misplaced
    // aggregate, a bad argument, collations that clash or are unknown, a bad constant.
    is_of_its_class && !matches!(error.code, code::NO_TABLE | code::QUOTA_SPENT | 1461)
        || matches!(
            error.code,
            MISPLACED_AGGREGATE | 1210 | 1267 | 1270 | 1271 | 1273 | 1525 | 4078 | 4079
        )
}

impl Queries {
    /// MariaDB computes a virtual column at each read, and so lets it be anything.
    pub fn check_columns(&self, plan: &Plan) -> Result<()> {
        let Database { schema, settings, .. } = &*self.database;
        for (name, used) in plan.used.iter().filter(|_| settings.flavor == Flavor::Mariadb) {
            let changing = changing_columns(&schema.tables[name]);
            if let Some(column) = used.iter().find(|column| changing.contains(&column.as_str())) {
                return Err(Error::Invalid(format!(
                    "the virtual column `{column}` of `{name}` could change while its row does not, as with the \
                     current time; list `fields` without it, and use it in no SQL or join"
                )));
            }
        }
        Ok(())
    }

    /// Returns the calls of stored functions.
    pub async fn check_expressions(&self, root: &Node) -> Result<Calls> {
        if let Some(sql) = with_live_comment(root) {
            return Err(sql
                .error("the server would run the comment in this SQL; write it plainly")
                .into());
        }
        let (schema, mut calls) = (&self.database.schema, Calls::new());
        let mut lease = self.snapshot().await?;
        for expression in expressions(root, Dialect::Mysql)? {
            if changes_by_itself(&expression.tokens) {
                return Err(expression.error(CHANGES_BY_ITSELF).into());
            }
            if let Some(problem) =
                objection(&mut lease.session, &expression, &self.database).await?
            {
                return Err(expression.error(problem).into());
            }
            let called = called(&expression, &schema.naming.database);
            let stored = called.iter().filter_map(|called| schema.function(called));
            calls.extend(stored.map(|function| (expression.table.into(), function.clone())));
        }
        self.release(lease).await;
        Ok(calls)
    }
}

/// What `/*! */` holds is SQL to the server, and would escape every check.
fn with_live_comment(node: &Node) -> Option<&Text> {
    let mut written =
        node.computed.iter().map(|(_, sql)| sql).chain(&node.filter).chain(&node.order_by);
    let own = written.find(|sql| sql.text.contains("/*!") || sql.text.contains("/*M!"));
    own.or_else(|| node.relations.iter().find_map(|relation| with_live_comment(&relation.node)))
}

fn changes_by_itself(tokens: &[Token<'_>]) -> bool {
    let is_changing_pair = |pair: &[Token<'_>]| match (&pair[1].kind, pair[0].as_name()) {
        (Kind::Parentheses(arguments), Some(name)) => {
            CHANGING_FUNCTIONS.split(' ').any(|known| known.eq_ignore_ascii_case(name))
                || pair[0].is("unix_timestamp") && arguments.is_empty()
        }
        _ => pair[0].is("value") && pair[1].is("for"),
    };
    let is_changing = |token: &&Token<'_>| match &token.kind {
        Kind::Parentheses(inner) => inner.windows(2).any(is_changing_pair),
        _ => CHANGING_WORDS.split(' ').any(|word| token.is(word)),
    };
    tokens.windows(2).any(is_changing_pair) || flatten(tokens).iter().any(is_changing)
}

/// The virtual columns that change by themselves, or are made of one that does.
fn changing_columns(table: &Table) -> Vec<&str> {
    let mut found: Vec<&str> = Vec::new();
    // One may be made of a later one, so it takes rounds.
    loop {
        let mut open = table.columns.iter().filter(|c| c.is_virtual && !found.contains(&&*c.name));
        let next = open.find(|column| {
            let tokens = Dialect::Mysql.tokens(&column.generation).unwrap_or_default();
            let is_found = |token: &&Token<'_>| matches!(&token.kind, Kind::QuotedName(name) if found.contains(&&**name));
            changes_by_itself(&tokens) || flatten(&tokens).iter().any(is_found)
        });
        match next {
            Some(column) => found.push(&column.name),
            None => return found,
        }
    }
}

/// Each name before parentheses, as the stored function that it would be.
fn called(expression: &Expression<'_>, default_database: &str) -> Vec<Function> {
    let mut found = Vec::new();
    for tokens in expression.lists() {
        for at in (0..tokens.len()).filter(|at| matches!(tokens[*at].kind, Kind::Parentheses(_))) {
            let (database, name) = match &tokens[..at] {
                [.., database, dot, name] if dot.is(".") => (database.as_name(), name.as_name()),
                [.., name] => (Some(default_database), name.as_name()),
                [] => continue,
            };
            found.extend(database.zip(name).map(|(database, name)| Function {
                database: database.into(),
                name: name.to_lowercase(),
            }));
        }
    }
    found
}

async fn objection(
    session: &mut Session,
    expression: &Expression<'_>,
    Database { schema, settings, .. }: &Database,
) -> Result<Option<String>> {
    let table = &schema.tables[expression.table];
    if expression.has_any(&["?", ":"]) {
        return Ok(Some("it cannot take parameters; write the value".into()));
    }
    for function in expression.functions() {
        let query = format!(
            "SELECT routine_name FROM information_schema.routines WHERE routine_type = 'FUNCTION' AND routine_name = {} \
             AND routine_schema <> 'sys' AND (is_deterministic = 'NO' OR sql_data_access LIKE '%DATA')",
            literal(&function)
        );
        if !session.rows::<String>(&query).await?.is_empty() {
            return Ok(Some(format!(
                "the function `{function}` could give another value while the row stays the same; if it cannot, \
                 declare it DETERMINISTIC and NO SQL"
            )));
        }
    }
    // An aggregate is refused in a condition, and would silently make one row of many elsewhere.
    let probe = format!("SELECT 1 FROM {} WHERE {} IS NULL", table.sql(), operand(expression.sql));
    Ok(match within(PATIENCE, session.connection.prep(probe)).await {
        Ok(_) => None,
        Err(Failure::Refused(error)) => match error.code {
            // Compiling the queries names the right that is missing.
            code::TABLE_DENIED | code::COLUMN_DENIED => None,
            code::FUNCTION_DENIED => {
                let message = error.message.to_lowercase().replace('`', "'");
                let is_named = |Function { database, name }: &Function| {
                    message.contains(&format!("'{}.{name}'", database.to_lowercase()))
                };
                let called = called(expression, &schema.naming.database);
                // If not, it is the function that calls another, with the rights of its definer.
                let Some(function) = called.into_iter().find(is_named) else {
                    return Ok(Some(error.message));
                };
                return Err(Error::Blocked(format!(
                    "the function `{}` does not exist, or else the account may not call it; {}",
                    function.name,
                    settings.grant("EXECUTE", &format!("FUNCTION {}", function.sql()))
                )));
            }
            MISPLACED_AGGREGATE => Some(CHANGES_BY_ITSELF.into()),
            UNKNOWN_COLUMN => {
                let name = error.message.split('\'').nth(1).unwrap_or_default();
                Some(format!(
                    "no such column: {name}; {}",
                    suggest(name, table.columns.iter().map(|c| c.name.as_str()))
                ))
            }
            _ if is_fault_of_sql(&error) => Some(error.message),
            _ => return Err(Failure::Refused(error).at(&session.address)),
        },
        Err(failure) => return Err(failure.at(&session.address)),
    })
}
