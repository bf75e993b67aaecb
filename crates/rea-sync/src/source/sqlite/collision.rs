//! Finding, in a BEFORE trigger, the rows that `REPLACE` would delete to make way for `NEW`.
//!
//! This SQL runs inside every write of the application's, so it must use the index, and must not
//! fail where the write itself would not.

use super::schema::{Index, TableDetails, Term};
use super::sql;

/// True of the rows that `NEW` collides with in `index`.
pub(super) fn condition(index: &Index, table_name: &str, table: &TableDetails) -> String {
    let equality = |(term, collation): &(Term, String)| {
        let (stored, incoming) = match term {
            Term::Column(column) => (sql::name(column), incoming(column, table)),
            Term::Expression(expression) => {
                // The index evaluates it only for the rows that it covers, and so must this.
                let covered = index.condition.as_deref().unwrap_or("1");
                let value = format!("CASE WHEN {covered} THEN {expression} END");
                let row = columns_in(&value, table)
                    .into_iter()
                    .map(|own| format!(", {} AS {}", incoming(own, table), sql::name(own)));
                let (row, name) = (row.collect::<String>(), sql::name(table_name));
                (
                    format!("({expression})"),
                    format!("(SELECT {value} FROM (SELECT NULL{row}) AS {name})"),
                )
            }
        };
        format!("{stored} = {incoming} COLLATE {}", sql::name(collation))
    };
    let covered = index.condition.iter().map(|condition| format!("({condition})"));
    let parts: Vec<_> = covered.chain(index.terms.iter().map(equality)).collect();
    let condition = parts.join(" AND ");

    // Before an update SQLite computes generated columns from those that the trigger mentions.
    let is_generated = |own: &&str| table.columns[*own].is_generated;
    let mut inputs = Vec::new();
    if columns_in(&condition, table).iter().any(is_generated) {
        inputs = columns_in(&generated_definitions(table), table);
    }
    let mentions = inputs.into_iter().map(|own| format!(" AND NEW.{0} IS NEW.{0}", sql::name(own)));
    condition + &mentions.collect::<String>()
}

/// The value that the column will have.
fn incoming(column: &str, table: &TableDetails) -> String {
    let is_rowid = table.key_is_rowid && column == table.row_identity[0].0;
    match table.columns.get(column).and_then(|column| column.null_becomes.as_ref()) {
        Some(default) if !is_rowid => {
            format!("coalesce(NEW.{}, {})", sql::name(column), constant(default))
        }
        _ => format!("NEW.{}", sql::name(column)),
    }
}

fn columns_in<'a>(text: &str, table: &'a TableDetails) -> Vec<&'a str> {
    let tokens = sql::tokens(text).unwrap_or_default();
    let names: Vec<_> =
        sql::flatten(&tokens).into_iter().filter_map(|token| token.as_name()).collect();
    let is_named = |own: &&str| names.iter().any(|name| name.eq_ignore_ascii_case(own));
    table.columns.keys().map(String::as_str).filter(is_named).collect()
}

/// The expressions of all generated columns, one after another.
fn generated_definitions(table: &TableDetails) -> String {
    let tokens = sql::tokens(&table.sql).unwrap_or_default();
    let all = sql::flatten(&tokens);
    all.windows(2)
        .filter(|pair| pair[0].is("as") && pair[1].text.starts_with('('))
        .map(|pair| pair[1].text)
        .collect()
}

/// A column's default as an expression. As a default, and only there, a lone name is a string.
fn constant(default: &str) -> String {
    const KEYWORDS: [&str; 6] =
        ["null", "true", "false", "current_time", "current_date", "current_timestamp"];
    match sql::tokens(default).as_deref() {
        Some([token])
            if !token.text.starts_with(|c: char| c.is_ascii_digit())
                && !KEYWORDS.iter().any(|k| token.is(k)) =>
        {
            token.as_name().map_or_else(|| default.into(), sql::string)
        }
        _ => sql::operand(default),
    }
}
