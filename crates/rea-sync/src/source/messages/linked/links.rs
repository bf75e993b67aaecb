//! From a message's values to the keys and links that the database's own log would have given.
//!
//! A key that is spelled otherwise than the database spells it would leave its document stale. So
//! where a tool's form is in any doubt, the table counts as changed in an unknown way.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;

use async_trait::async_trait;
use base64::prelude::{BASE64_STANDARD, Engine};
use rea_log::kafka::Place;
use serde_json::value::RawValue;

use super::Database;
use crate::config::Format;
use crate::error::Result;
use crate::plan::{Cascades, Catalog, Column, ColumnKind, Effect, Unlogged, Watched};
use crate::source::messages::feed::{Harvest, Interpreter};
use crate::source::messages::format::{Edit, Notice, What, text};
use crate::source::messages::topics::Offsets;
use crate::source::{Change, RowChange, Shape};
use crate::value::Value;

const UUID_BYTES: usize = 16;
const UUID_LETTERS: usize = 36;

pub(super) struct Links {
    database: Arc<Database>,
    format: Format,
    watched: Watched,
    /// By watched table, with the shape's columns.
    shapes: BTreeMap<String, (Arc<Shape>, Vec<Column>)>,
    cascades: BTreeMap<String, Cascades>,
    /// Of this page.
    effects: Vec<Effect>,
    xids: BTreeSet<u32>,
    warnings: HashSet<String>,
}

pub(super) fn advice(catalog: &Catalog, watched: &Watched) -> Vec<String> {
    use ColumnKind::{Boolean, Float, Json, Timestamp};
    let columns = watched.iter().flat_map(|(table, names)| {
        names
            .iter()
            .filter_map(move |name| Some((table, catalog.table(table).ok()?.column(name).ok()?)))
    });
    let unsure = columns
        .filter(|(_, it)| it.is_array || matches!(it.kind, Boolean | Float | Json | Timestamp));
    let advice = |(table, column): (&String, &Column)| {
        format!(
            "tools spell values of `{}` in many ways, so each change to `{table}` has all documents compared",
            column.name
        )
    };
    unsure.map(advice).collect()
}

fn value(format: Format, column: &Column, json: &RawValue) -> Option<Value> {
    let (spelled, text) = (json.get(), text(json));
    let integer = |digits: &str| digits.parse().ok().filter(|it: &i64| it.to_string() == digits);
    // canal gives numbers as text if it does not say their types.
    let digits = text.as_deref().filter(|_| format == Format::Canal).unwrap_or(spelled);
    Some(match column.kind {
        _ if spelled == "null" => Value::Null,
        _ if column.is_array => return None,
        ColumnKind::Integer => Value::Integer(integer(digits)?),
        // Debezium gives the upper half of an unsigned 64-bit integer as negative.
        ColumnKind::Decimal => {
            match digits.parse::<u64>().ok().filter(|it| it.to_string() == digits)? {
                small @ ..0x8000_0000_0000_0000 => Value::Integer(small as i64),
                _ => Value::Text(digits.into()),
            }
        }
        // Some pad a `char(n)`.
        ColumnKind::Text => Value::Text(text.filter(|text| !text.ends_with(' '))?),
        // canal gives an enum's ordinal, and Debezium a time of day as a number.
        ColumnKind::Label => Value::Text(
            text.filter(|it| it.len() == UUID_LETTERS || it.starts_with(char::is_alphabetic))?,
        ),
        ColumnKind::Date => Value::Text(text.filter(|text| {
            text.parse::<jiff::civil::Date>().is_ok_and(|it| it.to_string() == *text)
        })?),
        // The binlog drops the zeros that fill a `binary(n)`, and only these put them back.
        ColumnKind::Binary => {
            let is_whole = |bytes: &Vec<u8>| {
                matches!(format, Format::Debezium | Format::Rea) || bytes.len() == UUID_BYTES
            };
            // Debezium can be told to use hexadecimal, which is also sound base64.
            let base64 = text.filter(|text| hex::decode(text).is_err())?;
            Value::Binary(BASE64_STANDARD.decode(base64).ok().filter(is_whole)?)
        }
        ColumnKind::Plain => text.map(Value::Text).or(integer(spelled).map(Value::Integer))?,
        ColumnKind::Boolean | ColumnKind::Float | ColumnKind::Timestamp | ColumnKind::Json => {
            return None;
        }
    })
}

impl Links {
    pub fn new(database: &Arc<Database>, watched: &Watched, format: Format) -> Self {
        let shape = |(name, columns): (&String, &BTreeSet<String>)| {
            let table = database.source.catalog().table(name).ok()?;
            let typed = columns
                .iter()
                .map(|column| table.column(column).ok().cloned())
                .collect::<Option<_>>()?;
            let shape = Shape {
                table: name.clone(),
                columns: columns.iter().cloned().collect(),
                compared: Vec::new(),
            };
            Some((name.clone(), (Arc::new(shape), typed)))
        };
        let (effects, xids, warnings) = Default::default();
        Self {
            shapes: watched.iter().filter_map(shape).collect(),
            cascades: database.source.cascades(watched),
            database: database.clone(),
            watched: watched.clone(),
            format,
            effects,
            xids,
            warnings,
        }
    }

    fn warn_once(&mut self, warning: String) {
        // Names come from outside, so there could be no end to them.
        if self.warnings.len() < 100 && self.warnings.insert(warning.clone()) {
            tracing::warn!("source `{}`: {warning}", self.database.config.name);
        }
    }

    fn affect(&mut self, effects: impl IntoIterator<Item = Effect>) {
        for effect in effects {
            if self.watched.contains_key(&effect.0) && !self.effects.contains(&effect) {
                self.effects.push(effect);
            }
        }
    }

    fn doubt_all(&mut self) {
        self.affect(Vec::from_iter(
            self.watched.keys().map(|table| (table.clone(), Unlogged::Unknown)),
        ));
    }

    /// The catalog's name for it.
    fn table(&mut self, Notice { qualifier, table, .. }: &Notice) -> Option<String> {
        let find = |name: &str| Some(self.database.source.catalog().table(name).ok()?.name.clone());
        let Some(qualifier) = qualifier else { return find(table) };
        let found = find(&format!("{qualifier}.{table}"));
        if found.is_none() && find(table).is_some_and(|name| self.watched.contains_key(&name)) {
            self.warn_once(format!("messages for `{qualifier}.{table}` are passed over, as its `url` has that table elsewhere"));
        }
        found
    }

    /// The error is a column whose value is missing, or in doubt.
    fn row(
        &self,
        table: &str,
        edit: &Edit,
        committed_ms: Option<i64>,
    ) -> Option<Result<RowChange, String>> {
        let (shape, columns) = self.shapes.get(table)?;
        let key = &self.database.source.catalog().table(table).ok()?.key;
        let image = |exists: bool, find: for<'a> fn(&'a Edit, &str) -> Option<&'a RawValue>| {
            let read = |column: &Column| match find(edit, &column.name) {
                // It can be told to leave out nulls.
                None if self.format == Format::Maxwell && !key.contains(&column.name) => {
                    Ok(Value::Null)
                }
                found => found
                    .and_then(|json| value(self.format, column, json))
                    .ok_or_else(|| column.name.clone()),
            };
            exists.then(|| columns.iter().map(read).collect::<Result<Vec<_>, _>>()).transpose()
        };
        let (before, after) =
            (image(edit.before.is_some(), Edit::old), image(edit.after.is_some(), Edit::new_value));
        Some(before.and_then(|before| {
            Ok(RowChange {
                shape: shape.clone(),
                before,
                after: after?,
                changed: None,
                committed_ms,
                is_shown: false,
            })
        }))
    }

    fn cascaded(&self, table: &str, edit: &Edit) -> Vec<Effect> {
        let Some(Cascades { of_delete, of_update }) =
            self.cascades.get(table).filter(|_| edit.before.is_some())
        else {
            return Vec::new();
        };
        let differs = |column: &String| {
            edit.old(column).map(RawValue::get) != edit.new_value(column).map(RawValue::get)
        };
        match edit.after {
            None => of_delete.clone(),
            Some(_) => of_update
                .iter()
                .filter(|(columns, _)| columns.iter().any(differs))
                .flat_map(|(_, effects)| effects.clone())
                .collect(),
        }
    }
}

#[async_trait]
impl Interpreter for Links {
    async fn take(
        &mut self,
        notice: Notice,
        _: &Place,
        harvest: &mut Harvest,
    ) -> Result<Result<(), String>> {
        if notice.table.is_empty() && matches!(notice.what, What::Definition) {
            // It may have been a rename of several, which the schema need not show afterwards.
            let own = &self.database.source.catalog().default_schema;
            if notice.qualifier.is_none() || notice.qualifier == *own {
                self.doubt_all();
            }
        }
        let Some(table) = self.table(&notice) else { return Ok(Ok(())) };
        self.xids.extend(notice.xid);
        match &notice.what {
            What::Rows(edits) | What::Cut(edits) => {
                for edit in edits {
                    self.affect(self.cascaded(&table, edit));
                    match self.row(&table, edit, notice.committed_ms) {
                        Some(Ok(row)) => harvest.changes.push(Change::Row(row)),
                        Some(Err(column)) => {
                            self.warn_once(format!("a message has no sure value for `{column}` of `{table}`, so all documents are compared"));
                            self.affect([(table.clone(), Unlogged::Unknown)]);
                        }
                        None => {}
                    }
                }
            }
            What::Truncate | What::TruncatePartition => self.affect([(table, Unlogged::Truncated)]),
            What::Definition | What::Drop => self.affect([(table, Unlogged::Unknown)]),
            What::Statement => {}
        }
        Ok(Ok(()))
    }

    fn miss(&mut self) {
        self.doubt_all();
    }

    async fn end_page(&mut self, _: &Offsets, harvest: &mut Harvest) -> Result<()> {
        let unlogged = |(table, cause)| Change::Unlogged { table, cause, committed_ms: None };
        harvest.changes.extend(self.effects.drain(..).map(unlogged));
        let xids = Vec::from_iter(std::mem::take(&mut self.xids));
        if harvest.changes.is_empty() { Ok(()) } else { self.database.source.heed_all(&xids).await }
    }

    async fn is_current(&self) -> Result<bool> {
        self.database.is_current(&self.watched).await
    }
}
