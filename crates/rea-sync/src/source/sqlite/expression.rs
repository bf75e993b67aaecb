//! Whether the SQL that users write depends on its row alone, with SQLite as the judge.

use rusqlite::Connection;
use rusqlite::config::DbConfig;

use super::database::message;
use super::sql::{self, Kind, Token};
use crate::config::ConfigError;
use crate::error::suggest;
use crate::plan::{Catalog, Node, Table};
use crate::source::expression::{CHANGES_BY_ITSELF, expressions};
use crate::source::tokens::Dialect;

const CLOCK_FUNCTIONS: [&str; 7] =
    ["date", "time", "datetime", "julianday", "unixepoch", "strftime", "timediff"];

pub(super) fn check(node: &Node, catalog: &Catalog) -> Result<(), ConfigError> {
    for expression in expressions(node, Dialect::Sqlite)? {
        let table = catalog.table(expression.table).expect("the plan was made from this catalog");
        if reads_the_clock(&expression.tokens) {
            return Err(expression.error(CHANGES_BY_ITSELF));
        }
        try_in_an_index(expression.sql, table)
            .map_err(|error| expression.error(explain(message(&error), table)))?;
    }
    Ok(())
}

fn explain(said: String, table: &Table) -> String {
    match said.strip_prefix("no such column: ") {
        Some(name) if name.starts_with('"') => format!("{said} Text goes in single quotes."),
        Some(name) => {
            format!("{said}; {}", suggest(name, table.columns.iter().map(|c| c.name.as_str())))
        }
        None if said.contains("prohibited in") => CHANGES_BY_ITSELF.into(),
        None => said,
    }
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
