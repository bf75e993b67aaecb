//! Reading a database's schema: the common catalog, and the details that only SQLite has.

use std::collections::BTreeMap;
use std::sync::Arc;

use rusqlite::{Connection, Result, Row};

use super::sql::{self, Kind};
use crate::plan::{Catalog, Column, ColumnKind, ForeignKey, Table};

pub(super) struct Schema {
    pub version: i64,
    pub is_wal: bool,
    pub catalog: Catalog,
    pub tables: BTreeMap<String, TableDetails>,
    pub triggers: BTreeMap<String, Trigger>,
}

pub(super) struct Trigger {
    pub table: String,
    pub sql: String,
    /// Higher for a newer one.
    pub number: i64,
}

pub(super) struct TableDetails {
    pub sql: String,
    pub columns: BTreeMap<String, ColumnDetails>,
    /// Columns that are unique, never null and cheap to page by: the rowid, where there is one.
    /// Each comes with the collation under which that holds.
    pub row_identity: Vec<(String, String)>,
    pub has_rowid: bool,
    pub is_empty_change_table: bool,
    /// Whether the primary key is the rowid, and so always an integer.
    pub key_is_rowid: bool,
    /// The rowid, where there is one, counts as the first.
    pub indexes: Vec<Index>,
}

pub(super) struct ColumnDetails {
    pub affinity: Affinity,
    pub collation: String,
    pub is_generated: bool,
    /// What `REPLACE` stores in place of a NULL, if the column is NOT NULL.
    pub null_becomes: Option<String>,
}

/// How a column converts the values that it stores, and those that it is compared with.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Affinity {
    Numeric,
    Text,
    None,
}

pub(super) struct Index {
    pub is_unique: bool,
    /// Each with its collation.
    pub terms: Vec<(Term, String)>,
    /// The `WHERE` of a partial index.
    pub condition: Option<String>,
}

#[derive(PartialEq, Eq)]
pub(super) enum Term {
    Column(String),
    Expression(String),
}

fn rows<T>(
    connection: &Connection,
    sql: &str,
    of: &str,
    read: impl FnMut(&Row<'_>) -> Result<T>,
) -> Result<Vec<T>> {
    connection.prepare_cached(sql)?.query_map([of], read)?.collect()
}

impl Schema {
    pub fn version(connection: &Connection) -> Result<i64> {
        connection.prepare_cached("PRAGMA schema_version")?.query_row([], |row| row.get(0))
    }

    pub fn read(connection: &mut Connection) -> Result<Self> {
        let snapshot = connection.transaction()?;
        let version = Self::version(&snapshot)?;
        let query = "SELECT name, sql, tbl_name, rowid FROM sqlite_schema WHERE type = ?";
        let trigger = |row: &Row<'_>| {
            Ok((row.get(0)?, Trigger { sql: row.get(1)?, table: row.get(2)?, number: row.get(3)? }))
        };
        let triggers = rows(&snapshot, query, "trigger", trigger)?.into_iter().collect();
        let mut table_sql: BTreeMap<String, String> =
            rows(&snapshot, query, "table", |row| Ok((row.get(0)?, row.get(1)?)))?
                .into_iter()
                .collect();
        let index_query = "SELECT name, sql FROM sqlite_schema WHERE type = ? AND sql NOT NULL";
        let index_sql =
            rows(&snapshot, index_query, "index", |row| Ok((row.get(0)?, row.get(1)?)))?
                .into_iter()
                .collect();

        let listed = rows(
            &snapshot,
            r"SELECT name, type, wr, strict FROM pragma_table_list
              WHERE schema = ? AND name NOT LIKE 'sqlite\_%' ESCAPE '\' ORDER BY name",
            "main",
            |row| {
                Ok((row.get::<_, String>(0)?, row.get::<_, String>(1)?, row.get(2)?, row.get(3)?))
            },
        )?;
        let (mut plain, mut tables, mut others) = (Vec::new(), BTreeMap::new(), Vec::new());
        for (name, kind, is_without_rowid, is_strict) in listed {
            if kind != "table" {
                others.push((name, if kind == "view" { kind } else { format!("{kind} table") }));
                continue;
            }
            let (table, mut details) =
                read_table(&snapshot, &name, is_without_rowid, is_strict, &index_sql)?;
            details.sql = table_sql.remove(&name).unwrap_or_default();
            if name.starts_with("_rea_") {
                details.is_empty_change_table =
                    !snapshot.prepare(&format!("SELECT 1 FROM {}", sql::name(&name)))?.exists([])?;
            } else {
                plain.push(table);
            }
            tables.insert(name, details);
        }
        let foreign_keys = plain
            .iter()
            .map(|table| foreign_keys(&snapshot, table, &plain))
            .collect::<Result<Vec<_>>>()?;
        let linked = plain
            .into_iter()
            .zip(foreign_keys)
            .map(|(table, foreign_keys)| Arc::new(Table { foreign_keys, ..table }));
        let journal_mode: String =
            snapshot.pragma_query_value(None, "journal_mode", |row| row.get(0))?;
        Ok(Self {
            version,
            is_wal: journal_mode == "wal",
            catalog: Catalog {
                tables: linked.collect(),
                others,
                default_schema: Some("main".into()),
                is_untyped: false,
            },
            tables,
            triggers,
        })
    }

    pub fn column(&self, table: &str, column: &str) -> &ColumnDetails {
        &self.tables[table].columns[column]
    }
}

fn read_table(
    connection: &Connection,
    name: &str,
    is_without_rowid: bool,
    is_strict: bool,
    index_sql: &BTreeMap<String, String>,
) -> Result<(Table, TableDetails)> {
    let (mut columns, mut key) = (BTreeMap::new(), BTreeMap::new());
    let query = r#"SELECT name, upper(type), pk, iif("notnull", dflt_value, NULL), hidden > 1 FROM pragma_table_xinfo(?)"#;
    let listed = rows(connection, query, name, |row| {
        let (column, declared): (String, String) = (row.get(0)?, row.get(1)?);
        if let place @ 1.. = row.get::<_, u32>(2)? {
            key.insert(place, column.clone());
        }
        let collation = connection.column_metadata(None, name, &column)?.1;
        let collation =
            collation.map_or("BINARY".into(), |name| name.to_string_lossy().to_uppercase());
        let affinity =
            if is_strict && declared == "ANY" { Affinity::None } else { affinity(&declared) };
        columns.insert(
            column.clone(),
            ColumnDetails {
                affinity,
                collation,
                is_generated: row.get(4)?,
                null_becomes: row.get(3)?,
            },
        );
        Ok(Column { name: column, kind: kind(&declared), is_array: false })
    })?;
    let table = Table {
        name: name.into(),
        columns: listed,
        key: key.into_values().collect(),
        foreign_keys: Vec::new(),
    };

    let mut key_index = None;
    let mut indexes = rows(
        connection,
        r#"SELECT name, "unique", origin = 'pk' FROM pragma_index_list(?) ORDER BY name"#,
        name,
        |row| {
            let name: String = row.get(0)?;
            let index = read_index(
                connection,
                &name,
                row.get(1)?,
                index_sql.get(&name).map_or("", String::as_str),
            )?;
            if row.get(2)? {
                key_index = Some(
                    index.terms.iter().map(|(_, collation)| collation.clone()).collect::<Vec<_>>(),
                );
            }
            Ok(index)
        },
    )?;
    // A primary key that needs no index of its own is the rowid.
    let key_is_rowid = !table.key.is_empty() && key_index.is_none();
    let unshadowed =
        ["rowid", "_rowid_", "oid"].into_iter().find(|alias| table.column(alias).is_err());
    let rowid =
        if key_is_rowid { Some(&*table.key[0]) } else { unshadowed.filter(|_| !is_without_rowid) };
    if let Some(rowid) = rowid {
        indexes.insert(
            0,
            Index {
                is_unique: true,
                terms: vec![(Term::Column(rowid.into()), "BINARY".into())],
                condition: None,
            },
        );
    }
    let has_rowid = rowid.is_some();
    let row_identity = match rowid {
        Some(rowid) => vec![(rowid.into(), "BINARY".into())],
        None => table.key.iter().cloned().zip(key_index.unwrap_or_default()).collect(),
    };
    Ok((
        table,
        TableDetails {
            sql: String::new(),
            columns,
            row_identity,
            has_rowid,
            is_empty_change_table: false,
            key_is_rowid,
            indexes,
        },
    ))
}

/// Expressions and conditions are to be had only from the index's own statement.
fn read_index(
    connection: &Connection,
    name: &str,
    is_unique: bool,
    statement: &str,
) -> Result<Index> {
    let tokens = sql::tokens(statement).unwrap_or_default();
    let list = tokens.iter().enumerate().find_map(|(at, token)| match &token.kind {
        Kind::Parentheses(terms) => Some((&terms[..], &tokens[at + 1..])),
        _ => None,
    });
    let (written, rest) = list.unwrap_or_default();
    let mut written = sql::sort_terms(written);
    let query = "SELECT name, upper(coll) FROM pragma_index_xinfo(?) WHERE key ORDER BY seqno";
    let terms = rows(connection, query, name, |row| {
        let text = sql::text_of(statement, written.next().unwrap_or_default());
        Ok((
            row.get::<_, Option<_>>(0)?.map_or_else(|| Term::Expression(text.into()), Term::Column),
            row.get(1)?,
        ))
    })?;
    let condition = rest.split_first().filter(|(first, _)| first.is("where"));
    Ok(Index {
        is_unique,
        terms,
        condition: condition.map(|(_, rest)| sql::text_of(statement, rest).into()),
    })
}

/// SQLite stores a foreign key as it was typed, and accepts one that refers to nothing.
fn foreign_keys(connection: &Connection, table: &Table, all: &[Table]) -> Result<Vec<ForeignKey>> {
    let query =
        r#"SELECT id, "table", "from", "to" FROM pragma_foreign_key_list(?) ORDER BY id DESC, seq"#;
    let parts: Vec<(u32, String, String, Option<String>)> =
        rows(connection, query, &table.name, |row| row.try_into())?;
    let mut keys = Vec::new();
    for parts in parts.chunk_by(|a, b| a.0 == b.0) {
        let Some(target) = all.iter().find(|target| target.name.eq_ignore_ascii_case(&parts[0].1))
        else {
            continue;
        };
        let pairs = parts.iter().enumerate().map(|(nth, (_, _, from, to))| {
            let to = to.as_ref().or(target.key.get(nth))?;
            Some((table.column(from).ok()?.name.clone(), target.column(to).ok()?.name.clone()))
        });
        let key = pairs.collect::<Option<_>>().map(|(columns, referenced)| ForeignKey {
            columns,
            table: target.name.clone(),
            referenced,
        });
        keys.extend(key.filter(|key| !keys.contains(key)));
    }
    Ok(keys)
}

/// By the rules of "Datatypes In SQLite", in their order. INTEGER and REAL compare as NUMERIC does.
fn affinity(declared: &str) -> Affinity {
    match declared {
        _ if declared.contains("INT") => Affinity::Numeric,
        _ if ["CHAR", "CLOB", "TEXT"].iter().any(|part| declared.contains(part)) => Affinity::Text,
        _ if declared.is_empty() || declared.contains("BLOB") => Affinity::None,
        _ => Affinity::Numeric,
    }
}

fn kind(declared: &str) -> ColumnKind {
    match declared.split([' ', '(']).next().unwrap_or_default() {
        "BOOL" | "BOOLEAN" => ColumnKind::Boolean,
        "DATE" => ColumnKind::Date,
        "DATETIME" | "TIMESTAMP" | "TIMESTAMPTZ" => ColumnKind::Timestamp,
        "JSON" | "JSONB" => ColumnKind::Json,
        "BLOB" | "BINARY" | "VARBINARY" | "BYTEA" => ColumnKind::Binary,
        "REAL" | "FLOAT" | "DOUBLE" => ColumnKind::Float,
        "NUMERIC" | "DECIMAL" => ColumnKind::Decimal,
        _ if declared.contains("INT") => ColumnKind::Integer,
        _ if affinity(declared) == Affinity::Text => ColumnKind::Text,
        _ => ColumnKind::Plain,
    }
}
