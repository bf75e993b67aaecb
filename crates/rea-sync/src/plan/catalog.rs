//! A database's tables, as far as every kind of database has them in common.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::error::suggest;

#[derive(Debug, Default)]
pub(crate) struct Catalog {
    pub tables: Vec<Arc<Table>>,
    /// Things that can be selected from but not followed, each with its kind, such as "view".
    pub others: Vec<(String, String)>,
    /// Its tables go by their bare names, and all others by `schema.table`.
    pub default_schema: Option<String>,
    /// Whether nobody has declared the columns' types, so that an engine must go by the values.
    pub is_untyped: bool,
}

#[derive(Debug)]
pub(crate) struct Table {
    pub name: String,
    pub columns: Vec<Column>,
    /// The primary key's columns, in order. Empty if it has none.
    pub key: Vec<String>,
    pub foreign_keys: Vec<ForeignKey>,
}

#[derive(Debug, Clone, Serialize)]
pub(crate) struct Column {
    pub name: String,
    pub kind: ColumnKind,
    /// Whether each value is a list of that kind.
    pub is_array: bool,
}

/// What a column's declared type says about its values' JSON form.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum ColumnKind {
    /// It says nothing.
    Plain,
    Boolean,
    /// Within `i64`.
    Integer,
    /// Exact, and of any size; unsigned 64-bit integers too.
    Decimal,
    Float,
    Text,
    /// Text that names something and is no prose: an enum's label, a UUID, a time of day.
    Label,
    Date,
    Timestamp,
    Json,
    Binary,
}

/// Names are spelled as the tables spell them.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct ForeignKey {
    pub columns: Vec<String>,
    pub table: String,
    pub referenced: Vec<String>,
}

/// The exact spelling if there is one, or else the one that differs only in letter case.
fn find<'a, T>(items: &'a [T], name_of: impl Fn(&T) -> &str, name: &str) -> Option<&'a T> {
    let exact = items.iter().find(|item| name_of(item) == name);
    exact.or_else(|| items.iter().find(|item| name_of(item).eq_ignore_ascii_case(name)))
}

impl Catalog {
    pub fn table(&self, name: &str) -> Result<&Arc<Table>, String> {
        let in_default = |schema: &String| name.strip_prefix(schema)?.strip_prefix('.');
        let name = self.default_schema.as_ref().and_then(in_default).unwrap_or(name);
        find(&self.tables, |table| &table.name, name).ok_or_else(|| {
            match find(&self.others, |(other, _)| other, name) {
                Some((_, kind)) => format!("`{name}` is a {kind}, whose changes cannot be followed; name the tables behind it"),
                None => {
                    let fix = suggest(name, self.tables.iter().map(|table| table.name.as_str()));
                    format!("the database has no table `{name}`; {fix}")
                }
            }
        })
    }

    pub fn keyed_table(&self, name: &str) -> Result<&Arc<Table>, String> {
        let table = self.table(name)?;
        if table.key.is_empty() {
            return Err(format!(
                "table `{}` has no primary key, so its rows cannot be told apart; give it one",
                table.name
            ));
        }
        Ok(table)
    }
}

impl Table {
    pub fn column(&self, name: &str) -> Result<&Column, String> {
        find(&self.columns, |column| &column.name, name).ok_or_else(|| {
            let fix = suggest(name, self.columns.iter().map(|column| column.name.as_str()));
            format!("table `{}` has no column `{name}`; {fix}", self.name)
        })
    }

    pub fn keys_to<'a>(&'a self, other: &'a Table) -> impl Iterator<Item = &'a ForeignKey> + Clone {
        self.foreign_keys.iter().filter(|key| key.table == other.name)
    }
}
