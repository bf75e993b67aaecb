//! Checks the SQL that users write: it must be one expression, and depend on its row alone. A value
//! that can change while no row does would leave documents stale, and nothing would say so.

use rusqlite::Connection;
use rusqlite::config::DbConfig;

use super::database::message;
use super::sql::{self, Kind, Token};
use crate::config::{ConfigError, Text};
use crate::error::suggest;
use crate::plan::{Catalog, Node, Table};

const CLOCK_FUNCTIONS: [&str; 7] =
    ["date", "time", "datetime", "julianday", "unixepoch", "strftime", "timediff"];
const CHANGES_BY_ITSELF: &str = "its value could change while the row does not, as with a subquery, `random()` or \
    the current time; use only this row's columns, and `one` or `many` for other tables";

pub(super) fn check(node: &Node, catalog: &Catalog) -> Result<(), ConfigError> {
    let table = catalog.table(&node.table).expect("the plan was made from this catalog");
    let computed = node.computed.iter().map(|(_, sql)| ("computed", sql));
    let others = node
        .filter
        .iter()
        .map(|sql| ("where", sql))
        .chain(node.order_by.iter().map(|sql| ("order_by", sql)));
    for (setting, sql) in computed.chain(others) {
        check_setting(sql, setting == "order_by", table)
            .map_err(|problem| sql.error(format!("this `{setting}` cannot be used: {problem}")))?;
    }
    node.relations.iter().try_for_each(|relation| check(&relation.node, catalog))
}

fn check_setting(setting: &Text, is_sort_order: bool, table: &Table) -> Result<(), String> {
    let tokens = sql::tokens(&setting.text).ok_or("a quote or a parenthesis is unmatched")?;
    let terms = if is_sort_order { sql::sort_terms(&tokens).collect() } else { vec![&tokens[..]] };
    for term in terms {
        if term.is_empty() || sql::flatten(term).iter().any(|token| token.is(";")) {
            return Err("write one SQL expression over the table's columns".into());
        }
        if is_sort_order && matches!(term, [number] if number.text.parse::<u64>().is_ok()) {
            return Err("name the column, rather than its position".into());
        }
        if reads_the_clock(term) {
            return Err(CHANGES_BY_ITSELF.into());
        }
        try_in_an_index(sql::text_of(&setting.text, term), table).map_err(
            |error| match message(&error) {
                said if said.contains("prohibited in") => CHANGES_BY_ITSELF.into(),
                said => match said.strip_prefix("no such column: ") {
                    Some(name) if name.starts_with('"') => {
                        format!("{said} Text goes in single quotes.")
                    }
                    Some(name) => format!(
                        "{said}; {}",
                        suggest(name, table.columns.iter().map(|c| c.name.as_str()))
                    ),
                    None => said,
                },
            },
        )?;
    }
    Ok(())
}

/// SQLite asks of an index's condition just what we ask, so it can be the judge.
fn try_in_an_index(expression: &str, table: &Table) -> rusqlite::Result<()> {
    let scratch = Connection::open_in_memory()?;
    scratch.set_db_config(DbConfig::SQLITE_DBCONFIG_DQS_DDL, false)?;
    let (name, columns) =
        (sql::name(&table.name), table.columns.iter().map(|column| sql::name(&column.name)));
    let columns: Vec<_> = columns.collect();
    scratch.execute(&format!("CREATE TABLE {name} ({})", columns.join(", ")), [])?;
    scratch.execute(
        &format!("CREATE INDEX _rea ON {name} ({}) WHERE {}", columns[0], sql::operand(expression)),
        [],
    )?;
    Ok(())
}

/// The one thing that it finds out only when the expression runs.
fn reads_the_clock(tokens: &[Token<'_>]) -> bool {
    let is_string = |token: &Token<'_>, texts: &[&str]| matches!(&token.kind, Kind::String(text) if texts.iter().any(|t| t.eq_ignore_ascii_case(text)));
    tokens.iter().enumerate().any(|(at, token)| {
        let Kind::Parentheses(inner) = &token.kind else { return false };
        let function = at
            .checked_sub(1)
            .and_then(|before| tokens[before].as_name())
            .unwrap_or_default()
            .to_lowercase();
        let time = inner
            .split(|token| token.is(","))
            .nth(usize::from(function == "strftime"))
            .unwrap_or_default();
        let means_now = time.first().is_none_or(|first| is_string(first, &["subsec", "subsecond"]))
            || sql::flatten(inner).into_iter().any(|token| is_string(token, &["now"]));
        CLOCK_FUNCTIONS.contains(&function.as_str()) && means_now || reads_the_clock(inner)
    })
}
