//! The change table and the triggers that fill it: how they should be, and whether they are.
//!
//! A row of the change table is `seq`, a random `nonce`, `shape` (a JSON array: the table, then its
//! watched columns), `op` (I, U or D), and an old and a new value for each of those columns. Rows
//! describe themselves, so those written by earlier triggers stay readable.

use std::collections::BTreeMap;
use std::path::Path;

use super::collision;
use super::schema::{Schema, TableDetails};
use super::sql::{self, Kind};
use crate::error::{Error, Result};
use crate::plan::Watched;
use crate::source::Shape;

/// Stands in the change table's statement. Change it, with a migration, when the format changes.
const FORMAT: &str = "/* rea change table, format 1 */";
/// `seq`, `nonce`, `shape` and `op`.
pub(super) const LEADING_COLUMNS: usize = 4;
/// The `op` of a row whose first two values are the schema's versions before and after a setup.
pub(super) const SETUP: &str = "S";
/// While rea is stopped the application's own writes trim the table to this many rows. A service
/// that is further behind than that compares the indexes with the tables instead.
const MAX_ROWS: u32 = 1_000_000;

/// Names the change table's columns to fill, and the row to fill them from.
type Image<'a> = (fn(usize) -> String, &'a str);

pub(super) struct Triggers<'a> {
    schema: &'a Schema,
    prefix: String,
    pub table: String,
}

pub(super) fn parse_shape(json: &str) -> Option<Shape> {
    let mut names = serde_json::from_str::<Vec<String>>(json).ok()?.into_iter();
    Some(Shape { table: names.next()?, columns: names.collect(), compared: Vec::new() })
}

impl<'a> Triggers<'a> {
    pub fn new(schema: &'a Schema, deployment: &str) -> Self {
        let prefix = format!("_rea_{}", deployment.to_lowercase());
        Self { schema, table: format!("{prefix}_changes"), prefix }
    }

    pub fn require(&self, watched: &Watched, path: &Path) -> Result<()> {
        let lacking = |what: String| Error::Blocked(format!("{what}; run `rea setup`"));
        if self.change_table()?.is_none_or(|table| table.is_empty_change_table) {
            return Err(lacking(format!("the database {} is not set up for rea", path.display())));
        }
        let is_in_place = |(name, statement): &(String, String)| self.is_in_place(name, statement);
        for (table, columns) in watched {
            // Other indexes may need more of this table's columns than this one does.
            let shape = self
                .installed_shape(table)
                .filter(|shape| columns.iter().all(|c| shape.columns.contains(c)));
            if !shape.is_some_and(|shape| self.of_table(&shape).iter().all(is_in_place)) {
                return Err(lacking(format!(
                    "the triggers on table `{table}` are missing or out of date"
                )));
            }
        }
        Ok(())
    }

    pub fn setup(&self, watched: &Watched) -> Result<Vec<String>> {
        let shapes = watched.iter().map(|(table, columns)| Shape {
            compared: Vec::new(),
            table: table.clone(),
            columns: columns.iter().cloned().collect(),
        });
        let mut wanted: BTreeMap<_, _> = shapes.flat_map(|shape| self.of_table(&shape)).collect();
        wanted.extend([self.limit()]);
        let mut script = self
            .drops(|name| wanted.get(name).is_none_or(|wanted| !self.is_in_place(name, wanted)));

        let table = sql::name(&self.table);
        let width = watched.values().map(|columns| columns.len()).max().unwrap_or(0);
        let value_columns = |from: usize| (from..width).flat_map(|nth| [old(nth), new(nth)]);
        match self.change_table()? {
            Some(existing) => {
                let missing = value_columns(existing.columns.len().saturating_sub(LEADING_COLUMNS) / 2);
                script.extend(missing.map(|column| format!("ALTER TABLE {table} ADD COLUMN {column}")));
            }
            // No AUTOINCREMENT is needed to keep `seq` growing, as the newest row is never pruned.
            None => script.push(format!(
                "CREATE TABLE {table} ( {FORMAT}\n  seq INTEGER PRIMARY KEY, nonce DEFAULT (random()), shape, op, {}\n)",
                value_columns(0).collect::<Vec<_>>().join(", "),
            )),
        }
        if self.change_table()?.is_none_or(|table| table.is_empty_change_table) {
            // It is there to be that row until a change comes.
            script.push(format!("INSERT INTO {table} DEFAULT VALUES"));
        }
        wanted.retain(|name, statement| !self.is_in_place(name, statement));
        script.extend(wanted.into_values());
        if !script.is_empty() && self.only_adds(watched)? {
            let version = "(SELECT schema_version FROM pragma_schema_version)";
            script.insert(0, format!(
                "-- This row tells a running rea that the next change of schema loses nothing.\n\
                 INSERT INTO {table} (op, old1) VALUES ('{SETUP}', {version})"
            ));
            script.push(format!(
                "UPDATE {table} SET new1 = {version} WHERE seq = (SELECT max(seq) FROM {table})"
            ));
        }
        Ok(script)
    }

    /// Whether something is being followed, and all of that is among `watched`.
    fn only_adds(&self, watched: &Watched) -> Result<bool> {
        let installed = Vec::from_iter(
            self.schema.tables.keys().filter_map(|table| self.installed_shape(table)),
        );
        let stays = |shape: &Shape| {
            watched
                .get(&shape.table)
                .is_some_and(|columns| shape.columns.iter().all(|c| columns.contains(c)))
        };
        Ok(self.change_table()?.is_some() && !installed.is_empty() && installed.iter().all(stays))
    }

    pub fn teardown(&self) -> Result<Vec<String>> {
        let mut script = self.drops(|_| true);
        script
            .extend(self.change_table()?.map(|_| format!("DROP TABLE {}", sql::name(&self.table))));
        Ok(script)
    }

    fn change_table(&self) -> Result<Option<&'a TableDetails>> {
        match self.schema.tables.get(&self.table) {
            Some(table) if !table.sql.contains(FORMAT) => Err(Error::Blocked(format!(
                "table `{}` was not made by this version of rea; upgrade rea, or set another `name` in rea.toml",
                self.table,
            ))),
            table => Ok(table),
        }
    }

    /// Ours are those that bear our prefix and use our table: one deployment's name may begin another's.
    fn drops(&self, is_unwanted: impl Fn(&str) -> bool) -> Vec<String> {
        let table = sql::name(&self.table);
        let ours = self
            .schema
            .triggers
            .iter()
            .filter(|(name, own)| name.starts_with(&self.prefix) && own.sql.contains(&table));
        ours.filter(|(name, _)| is_unwanted(name))
            .map(|(name, _)| format!("DROP TRIGGER {}", sql::name(name)))
            .collect()
    }

    /// A table's newest trigger fires first, and one that raises IGNORE or FAIL keeps the write while
    /// it skips the older triggers. So ours must be newer than any such.
    fn is_in_place(&self, name: &str, statement: &str) -> bool {
        let Some(own) = self.schema.triggers.get(name).filter(|own| own.sql == statement) else {
            return false;
        };
        let can_skip = |other: &str| {
            let tokens = sql::tokens(other).unwrap_or_default();
            sql::flatten(&tokens).windows(2).any(|pair| match &pair[1].kind {
                Kind::Parentheses(how) if pair[0].is("raise") => {
                    how.first().is_some_and(|how| how.is("ignore") || how.is("fail"))
                }
                _ => false,
            })
        };
        let mut newer = self.schema.triggers.values().filter(|other| {
            other.number > own.number && other.table.eq_ignore_ascii_case(&own.table)
        });
        !newer.any(|other| can_skip(&other.sql))
    }

    fn name(&self, table: &str, purpose: &str) -> String {
        format!("{}__{table}__{purpose}", self.prefix)
    }

    fn installed_shape(&self, table: &str) -> Option<Shape> {
        let tokens = sql::tokens(&self.schema.triggers.get(&self.name(table, "insert"))?.sql)?;
        let shape = sql::flatten(&tokens).into_iter().find_map(|token| match &token.kind {
            Kind::String(json) => parse_shape(json),
            _ => None,
        });
        shape.filter(|shape| shape.table == table)
    }

    fn limit(&self) -> (String, String) {
        let (name, table) = (format!("{}__limit", self.prefix), sql::name(&self.table));
        let body = format!("DELETE FROM {table} WHERE seq <= NEW.seq - {MAX_ROWS}");
        let statement = format!(
            "CREATE TRIGGER {} AFTER INSERT ON {table} WHEN NEW.seq % 1024 = 0 BEGIN\n  {body};\nEND",
            sql::name(&name)
        );
        (name, statement)
    }

    /// A table's five triggers, by name. They mention only keys, links and unique columns: SQLite
    /// refuses to drop a column that a trigger mentions.
    fn of_table(&self, shape: &Shape) -> Vec<(String, String)> {
        let (table, details) = (sql::name(&shape.table), &self.schema.tables[&shape.table]);
        let names: Vec<_> = [&shape.table].into_iter().chain(&shape.columns).collect();
        let shape_json = sql::string(&serde_json::json!(names).to_string());
        let record = |op: &str, images: &[Image<'_>]| {
            let cells = images.iter().flat_map(|(into, from)| {
                shape
                    .columns
                    .iter()
                    .enumerate()
                    .map(move |(nth, own)| (into(nth), format!("{from}.{}", sql::name(own))))
            });
            let (into, from): (Vec<_>, Vec<_>) = cells.unzip();
            let changes = sql::name(&self.table);
            format!(
                "INSERT INTO {changes} (shape, op, {}) SELECT {shape_json}, '{op}', {}",
                into.join(", "),
                from.join(", ")
            )
        };
        // Under its own name such a table would hide the trigger's row.
        let row = if ["old", "new"].contains(&&*shape.table.to_lowercase()) {
            "_rea_row"
        } else {
            &table
        };
        let from = if row == table { table.clone() } else { format!("{table} AS {row}") };
        // REPLACE deletes the rows in its way without firing their triggers, so they are noted first.
        let displaced = |and: &str| {
            let unique = details.indexes.iter().filter(|index| index.is_unique);
            let note = |index| {
                let collides = collision::condition(index, &shape.table, details);
                format!("{}\n    FROM {from} WHERE {collides}{and}", record("D", &[(old, row)]))
            };
            let mut notes: Vec<_> = unique.map(note).collect();
            // Indexes may be renamed or made anew in another order without the triggers changing.
            notes.sort();
            notes
        };
        let is_this_row = details.row_identity.iter().map(|(own, collation)| {
            format!("{0} = OLD.{0} COLLATE {1}", sql::name(own), sql::name(collation))
        });
        let but_this_row = format!(" AND NOT ({})", is_this_row.collect::<Vec<_>>().join(" AND "));
        let bodies = [
            ("insert", "AFTER INSERT", vec![record("I", &[(new, "NEW")])]),
            ("update", "AFTER UPDATE", vec![record("U", &[(old, "OLD"), (new, "NEW")])]),
            ("delete", "AFTER DELETE", vec![record("D", &[(old, "OLD")])]),
            ("insert_replace", "BEFORE INSERT", displaced("")),
            ("update_replace", "BEFORE UPDATE", displaced(&but_this_row)),
        ];
        let trigger = |(purpose, moment, body): (_, _, Vec<String>)| {
            let name = self.name(&shape.table, purpose);
            let statement = format!(
                "CREATE TRIGGER {} {moment} ON {table} BEGIN\n  {};\nEND",
                sql::name(&name),
                body.join(";\n  ")
            );
            (name, statement)
        };
        bodies.into_iter().filter(|(.., body)| !body.is_empty()).map(trigger).collect()
    }
}

fn old(nth: usize) -> String {
    format!("old{}", nth + 1)
}

fn new(nth: usize) -> String {
    format!("new{}", nth + 1)
}
