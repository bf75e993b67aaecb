//! Whether the SQL that users write depends on its row alone, and whether the server takes it.

use mysql_async::prelude::Queryable;

use super::super::connection::{Failure, PATIENCE, Session, code, literal, within};
use super::super::schema::Table;
use super::Queries;
use crate::config::Text;
use crate::error::{Result, suggest};
use crate::plan::Node;
use crate::source::expression::{CHANGES_BY_ITSELF, Expression, expressions};
use crate::source::server::Server;
use crate::source::tokens::{Dialect, Kind, flatten, operand};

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
    is_of_its_class && !matches!(error.code, code::NO_TABLE | 1226 | 1461)
        || matches!(
            error.code,
            MISPLACED_AGGREGATE | 1210 | 1267 | 1270 | 1271 | 1273 | 1525 | 4078 | 4079
        )
}

impl Queries {
    pub async fn check_expressions(&self, root: &Node) -> Result<()> {
        if let Some(sql) = with_live_comment(root) {
            return Err(sql
                .error("the server would run the comment in this SQL; write it plainly")
                .into());
        }
        let mut lease = self.snapshot().await?;
        for expression in expressions(root, Dialect::Mysql)? {
            if changes_by_itself(&expression) {
                return Err(expression.error(CHANGES_BY_ITSELF).into());
            }
            let table = &self.database.schema.tables[expression.table];
            if let Some(problem) = objection(&mut lease.session, &expression, table).await? {
                return Err(expression.error(problem).into());
            }
        }
        self.release(lease).await;
        Ok(())
    }
}

/// What `/*! */` holds is SQL to the server, and would escape every check.
fn with_live_comment(node: &Node) -> Option<&Text> {
    let mut written =
        node.computed.iter().map(|(_, sql)| sql).chain(&node.filter).chain(&node.order_by);
    let own = written.find(|sql| sql.text.contains("/*!") || sql.text.contains("/*M!"));
    own.or_else(|| node.relations.iter().find_map(|relation| with_live_comment(&relation.node)))
}

fn changes_by_itself(expression: &Expression<'_>) -> bool {
    let tokens = flatten(&expression.tokens);
    let reads_state = tokens.windows(2).any(|pair| {
        let is_bare_call = pair[1].kind == Kind::Parentheses(Vec::new());
        pair[0].is("unix_timestamp") && is_bare_call || pair[0].is("value") && pair[1].is("for")
    });
    let is_changing = |name: &String| CHANGING_FUNCTIONS.split(' ').any(|known| known == name);
    reads_state
        || expression.has_any(&Vec::from_iter(CHANGING_WORDS.split(' ')))
        || expression.functions().iter().any(is_changing)
}

async fn objection(
    session: &mut Session,
    expression: &Expression<'_>,
    table: &Table,
) -> Result<Option<String>> {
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
