//! Writing names and strings into SQLite's SQL.

use crate::source::tokens::Dialect;
pub(super) use crate::source::tokens::{Kind, Token, flatten, operand, sort_terms, text_of};

pub(super) fn name(name: &str) -> String {
    Dialect::Sqlite.name(name)
}

pub(super) fn string(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}

pub(super) fn column(table: &str, column: &str) -> String {
    format!("{}.{}", name(table), name(column))
}

pub(super) fn columns(table: &str, columns: &[String]) -> Vec<String> {
    columns.iter().map(|own| column(table, own)).collect()
}

pub(super) fn tokens(sql: &str) -> Option<Vec<Token<'_>>> {
    Dialect::Sqlite.tokens(sql)
}
