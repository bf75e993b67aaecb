//! Which tables matter, and where their columns are in the binlog's rows.
//!
//! Names, places and sizes come from the event. What a value means (its sign, character set and labels)
//! comes from the catalog: a row from before a change of type may give a wrong key, which is harmless, as
//! the DDL follows it in the binlog and makes every document dirty.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::bytes::Parsed;
use super::table_map::{Columns, Storage, TableMap};
use crate::plan::{Cascades, Effect, Unlogged, Watched};
use crate::source::mysql::Database;
use crate::source::mysql::form::Form;
use crate::source::mysql::schema::{Calls, Naming, Table};
use crate::source::{Detail, Shape};

/// The watched tables, and those whose changes cascade to them.
pub(super) struct Interests {
    pub naming: Naming,
    pub tables: BTreeMap<String, Interest>,
    pub databases: BTreeSet<String>,
    pub calls: Calls,
    pub detail: Detail,
}

pub(super) struct Interest {
    pub table: Arc<Table>,
    /// `None` if it is only a cause of cascades.
    watched: Option<BTreeSet<String>>,
    cascades: Cascades,
}

/// One version of an interesting table.
pub(super) struct Layout {
    pub storages: Vec<Storage>,
    /// One for each time that a change comes.
    pub pickings: Vec<Picking>,
    pub of_delete: Vec<Effect>,
    /// As in [`Cascades`], by places in the row.
    pub of_update: Vec<(Vec<usize>, Vec<Effect>)>,
}

pub(super) struct Picking {
    pub is_shown: bool,
    pub shape: Arc<Shape>,
    /// The places of `Shape::columns` and of `Shape::compared`.
    pub carried: Vec<(usize, Form)>,
    pub compared: Vec<usize>,
}

impl Interests {
    pub fn new(database: &Database, watched: &Watched, detail: Detail) -> Self {
        let schema = &database.schema;
        let interest = |(name, table): (&str, &Arc<Table>)| {
            let (table, cascades) = (table.clone(), schema.cascades(name, watched));
            (name.into(), Interest { table, watched: watched.get(name).cloned(), cascades })
        };
        let tables = schema.tables_around(watched).into_iter().map(interest).collect();
        Self {
            naming: schema.naming.clone(),
            tables,
            databases: schema.databases_around(watched),
            calls: crate::lock(&database.calls).clone(),
            detail,
        }
    }

    /// The catalog's name for a table, if it is one of these.
    pub fn find(&self, database: &str, table: &str) -> Option<&str> {
        let is_it = |own: &Table| {
            self.naming.is_same(&own.name, table) && self.naming.is_same(&own.database, database)
        };
        self.tables.iter().find(|(_, interest)| is_it(&interest.table)).map(|(name, _)| &**name)
    }

    pub fn watched(&self) -> impl Iterator<Item = &str> {
        self.tables.keys().map(String::as_str).filter(|name| self.is_watched(name))
    }

    pub fn is_watched(&self, name: &str) -> bool {
        self.tables.get(name).is_some_and(|interest| interest.watched.is_some())
    }

    /// What follows if anything may have happened to this table's rows.
    pub fn at_worst(&self, name: &str) -> Vec<Effect> {
        let cascades =
            self.tables.get(name).into_iter().flat_map(|Interest { cascades, .. }| {
                cascades
                    .of_delete
                    .iter()
                    .chain(cascades.of_update.iter().flat_map(|(_, effects)| effects))
            });
        let tables =
            cascades.map(|(table, _)| &**table).chain(self.is_watched(name).then_some(name));
        tables.map(|table| (table.into(), Unlogged::Unknown)).collect()
    }

    /// `None` if the event does not show the columns that are needed.
    pub fn layout(&self, name: &str, map: &TableMap<'_>) -> Parsed<Option<Layout>> {
        let columns = map.columns()?.filter(|columns| !columns.names.is_empty());
        Ok(columns.and_then(|columns| self.lay_out(name, columns)))
    }

    fn lay_out(&self, name: &str, Columns { storages, names }: Columns) -> Option<Layout> {
        let Interest { table, watched, cascades } = &self.tables[name];
        let place = |column: &String| names.iter().position(|name| name == column);
        let of_update = cascades.of_update.iter().map(|(columns, effects)| {
            Some((columns.iter().map(place).collect::<Option<_>>()?, effects.clone()))
        });
        let picking = |(watched, &is_shown): (&BTreeSet<String>, &bool)| {
            // This leaves out the server's hidden columns.
            let known = || names.iter().filter_map(|name| table.column(name));
            let columns: Vec<_> = match is_shown {
                false => watched.iter().cloned().collect(),
                true => known().map(|column| column.name.clone()).collect(),
            };
            // The server need not compute a virtual column for the binlog.
            let compared = known().filter(|column| !column.is_virtual || is_shown);
            let compared: Vec<_> = compared.map(|column| column.name.clone()).collect();
            let carry = |name: &String| Some((place(name)?, table.column(name)?.form.clone()));
            Some(Picking {
                is_shown,
                carried: columns.iter().map(carry).collect::<Option<_>>()?,
                compared: compared.iter().filter_map(place).collect(),
                shape: Arc::new(Shape { table: name.into(), columns, compared }),
            })
        };
        Some(Layout {
            pickings: watched
                .iter()
                .cycle()
                .zip(self.detail.forms())
                .map(picking)
                .collect::<Option<_>>()?,
            of_delete: cascades.of_delete.clone(),
            of_update: of_update.collect::<Option<_>>()?,
            storages,
        })
    }
}
