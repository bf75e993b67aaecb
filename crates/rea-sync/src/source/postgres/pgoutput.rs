//! Version 1 of the `pgoutput` protocol, in which whole transactions come in the order of their commits.

use std::sync::Arc;

use bytes::Buf;
use foldhash::HashMap;
use smallvec::SmallVec;

use super::form::Type;
use super::schema::Schema;
use super::visibility::Commits;
use super::walsender::EPOCH_MICROS;
use crate::plan::{Unlogged, Watched};
use crate::source::{Change, Detail, RowChange, Shape};
use crate::value::Value;

pub(super) struct Decoder {
    detail: Detail,
    watched: Watched,
    /// By oid, the watched tables that a relation's rows belong to. A name in the log may be an old one.
    tables: HashMap<u32, Vec<String>>,
    readings: HashMap<u32, Vec<Reading>>,
    transaction: Option<Transaction>,
    /// The end of the last whole transaction, or later.
    pub lsn: u64,
    /// Whether it has met a table that was made since the schema was read.
    pub has_met_stranger: bool,
    pub changes: Vec<Change>,
    /// Those that `changes` belong to.
    pub commits: Commits,
}

struct Transaction {
    xid: u32,
    commit_lsn: u64,
    committed_ms: i64,
    is_noted: bool,
}

/// How a relation's rows are read, as of its last description in the log.
struct Reading {
    shape: Arc<Shape>,
    is_shown: bool,
    /// For each of the shape's columns. `None` if the relation then lacked one.
    carried: Option<Vec<Carried>>,
}

struct Carried {
    place: usize,
    is_in_identity: bool,
    of_type: Type,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Cell<'a> {
    Null,
    /// A large value that an update left as it was, and that the log leaves out.
    Unchanged,
    Text(&'a [u8]),
}

type Tuple<'a> = SmallVec<Cell<'a>, 16>;

#[derive(Default)]
struct Images<'a> {
    old: Option<Tuple<'a>>,
    /// Whether `old` is the whole row, rather than its identity.
    is_old_whole: bool,
    new: Option<Tuple<'a>>,
}

fn name<'a>(message: &mut &'a [u8]) -> Option<&'a str> {
    let text = message.split_off(..=message.iter().position(|byte| *byte == 0)?)?;
    str::from_utf8(&text[..text.len() - 1]).ok()
}

fn tuple<'a>(message: &mut &'a [u8]) -> Option<Tuple<'a>> {
    let columns = message.try_get_u16().ok()?;
    let cell = |_| match message.try_get_u8().ok()? {
        b'n' => Some(Cell::Null),
        b'u' => Some(Cell::Unchanged),
        b't' => {
            let length = message.try_get_u32().ok()? as usize;
            message.split_off(..length).map(Cell::Text)
        }
        _ => None,
    };
    (0..columns).map(cell).collect()
}

impl Decoder {
    pub fn new(schema: &Schema, watched: &Watched, lsn: u64, detail: Detail) -> Self {
        let mut tables = HashMap::<u32, Vec<String>>::default();
        for table in watched.keys() {
            schema
                .family(table)
                .iter()
                .for_each(|r| tables.entry(r.oid).or_default().push(table.clone()));
        }
        let (readings, transaction, changes, commits) = Default::default();
        Self {
            detail,
            watched: watched.clone(),
            tables,
            readings,
            transaction,
            lsn,
            has_met_stranger: false,
            changes,
            commits,
        }
    }

    pub fn keepalive(&mut self, lsn: u64) {
        if self.transaction.is_none() {
            self.lsn = self.lsn.max(lsn);
        }
    }

    /// `None` if the message is not understood.
    pub fn decode(&mut self, mut message: &[u8], schema: &Schema) -> Option<()> {
        let message = &mut message;
        match message.try_get_u8().ok()? {
            b'B' => {
                let (commit_lsn, micros) =
                    (message.try_get_u64().ok()?, message.try_get_i64().ok()?);
                let (xid, committed_ms) =
                    (message.try_get_u32().ok()?, (micros + EPOCH_MICROS) / 1_000);
                self.transaction =
                    Some(Transaction { xid, commit_lsn, committed_ms, is_noted: false });
            }
            b'C' => {
                // Its flags and its own position come before that of its end.
                self.lsn = self.lsn.max(message.get(9..)?.try_get_u64().ok()?);
                self.transaction = None;
            }
            b'R' => self.describe(message, schema)?,
            kind @ (b'I' | b'U' | b'D') => self.row(kind, message, schema)?,
            b'T' => {
                let oids = Vec::from_iter(
                    message.get(5..)?.as_chunks().0.iter().copied().map(u32::from_be_bytes),
                );
                let first_new = self.changes.len();
                for oid in &oids {
                    self.unlogged(*oid, &Unlogged::PartlyTruncated, schema)?;
                }
                for change in &mut self.changes[first_new..] {
                    if let Change::Unlogged { table, cause, .. } = change
                        && schema
                            .family(table)
                            .iter()
                            .all(|it| it.kind == "p" || oids.contains(&it.oid))
                    {
                        *cause = Unlogged::Truncated;
                    }
                }
            }
            // A type's name, an origin, or a message such as `newest_offset` sends.
            b'Y' | b'O' | b'M' => {}
            _ => return None,
        }
        Some(())
    }

    fn describe(&mut self, message: &mut &[u8], schema: &Schema) -> Option<()> {
        let oid = message.try_get_u32().ok()?;
        let (_schema, _name, _identity) =
            (name(message)?, name(message)?, message.try_get_u8().ok()?);
        let mut columns = Vec::new();
        for _ in 0..message.try_get_u16().ok()? {
            let (flags, name) = (message.try_get_u8().ok()?, name(message)?);
            let of_type =
                schema.resolve(message.try_get_u32().ok()?, message.try_get_i32().ok()?).0;
            columns.push((name.to_owned(), flags & 1 == 1, of_type));
        }
        let compared = Vec::from_iter(columns.iter().map(|(name, ..)| name.clone()));
        let reading = |(table, &is_shown): (&String, &bool)| {
            let watched = || self.watched[table].iter().cloned().collect();
            let names = if is_shown { compared.clone() } else { watched() };
            let find = |wanted: &String| {
                let place = compared.iter().position(|name| name == wanted)?;
                Some(Carried {
                    place,
                    is_in_identity: columns[place].1,
                    of_type: columns[place].2.clone(),
                })
            };
            let carried = names.iter().map(find).collect();
            let shape = Shape { table: table.clone(), columns: names, compared: compared.clone() };
            Reading { shape: Arc::new(shape), is_shown, carried }
        };
        let tables = self.tables.get(&oid).into_iter().flatten();
        let readings = tables
            .flat_map(|table| std::iter::repeat(table).zip(self.detail.forms()))
            .map(reading)
            .collect();
        self.readings.insert(oid, readings);
        self.has_met_stranger |= !schema.relations.contains_key(&oid);
        Some(())
    }

    fn row(&mut self, kind: u8, message: &mut &[u8], schema: &Schema) -> Option<()> {
        let oid = message.try_get_u32().ok()?;
        let readings = self.readings.get(&oid)?;
        if readings.is_empty() {
            return self.unlogged(oid, &Unlogged::Unknown, schema);
        }
        let mut images = Images::default();
        while let Ok(image) = message.try_get_u8() {
            match image {
                b'N' => images.new = Some(tuple(message)?),
                b'K' | b'O' => {
                    (images.old, images.is_old_whole) = (Some(tuple(message)?), image == b'O')
                }
                _ => return None,
            }
        }
        let committed_ms = Some(note(self.transaction.as_mut()?, &mut self.commits));
        for reading in readings {
            let change = reading.change(kind, &images, committed_ms);
            self.changes.push(change.map_or_else(
                || Change::Unlogged {
                    table: reading.shape.table.clone(),
                    cause: Unlogged::Unknown,
                    committed_ms,
                },
                Change::Row,
            ));
        }
        Some(())
    }

    fn unlogged(&mut self, oid: u32, cause: &Unlogged, schema: &Schema) -> Option<()> {
        let tables: Vec<_> = match self.tables.get(&oid) {
            Some(tables) => tables.iter().collect(),
            None if schema.relations.contains_key(&oid) => return Some(()),
            // It may be a partition that was made since the schema was read, and is dropped again
            // before anyone notices.
            None => self.watched.keys().filter(|table| schema.table(table).kind == "p").collect(),
        };
        for table in tables.into_iter().cloned() {
            let committed_ms = Some(note(self.transaction.as_mut()?, &mut self.commits));
            self.changes.push(Change::Unlogged { table, cause: cause.clone(), committed_ms });
        }
        Some(())
    }
}

/// Returns when it was committed.
fn note(transaction: &mut Transaction, commits: &mut Commits) -> i64 {
    if !std::mem::replace(&mut transaction.is_noted, true) {
        commits.xids.push(transaction.xid);
        commits.lsn = transaction.commit_lsn + 1;
    }
    transaction.committed_ms
}

impl Reading {
    /// `None` if a value that is needed is not in the log.
    fn change(
        &self,
        kind: u8,
        Images { old, is_old_whole, new }: &Images<'_>,
        committed_ms: Option<i64>,
    ) -> Option<RowChange> {
        let is_shown = self.is_shown;
        let known = |cell: &Cell<'_>| *cell != Cell::Unchanged;
        // With no old image, an update has left the identity as it was.
        let before = |column: &Carried| {
            let image =
                old.as_ref().or(new.as_ref()).filter(|_| *is_old_whole || column.is_in_identity);
            image?.get(column.place).copied().filter(known)
        };
        let after = |column: &Carried| {
            new.as_ref()?.get(column.place).copied().filter(known).or_else(|| before(column))
        };
        let value = |column: &Carried, cell| {
            let text = match cell {
                Some(Cell::Text(bytes)) => Some(str::from_utf8(bytes).ok()?),
                Some(_) => None,
                None => return is_shown.then_some(Value::Null),
            };
            if !is_shown {
                return column.of_type.value(text).ok();
            }
            let mut json = Vec::new();
            column.of_type.write(text, &mut json).ok()?;
            String::from_utf8(json).ok().map(Value::Json)
        };
        let carried = self.carried.as_ref()?;
        let before = match kind {
            b'I' => None,
            _ => Some(
                carried
                    .iter()
                    .map(|column| value(column, before(column)))
                    .collect::<Option<_>>()?,
            ),
        };
        let after = match kind {
            b'D' => None,
            _ => Some(
                carried.iter().map(|column| value(column, after(column))).collect::<Option<_>>()?,
            ),
        };
        let changed = old.as_ref().zip(new.as_ref()).filter(|_| *is_old_whole).map(|(old, new)| {
            let pairs = old.iter().zip(new).zip(0..);
            pairs
                .filter(|((old, new), _)| known(new) && old != new)
                .map(|(_, place)| place)
                .collect()
        });
        Some(RowChange {
            shape: self.shape.clone(),
            before,
            after,
            changed,
            committed_ms,
            is_shown,
        })
    }
}
