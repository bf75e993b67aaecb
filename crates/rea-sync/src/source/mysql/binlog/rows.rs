//! The events that hold rows. Columns are only measured and compared, unless a change carries them.

use mysql_async::Value as Cell;

use super::bytes::{Bytes, Parsed, has_bit};
use super::layout::{Layout, Picking};
use super::table_map::Storage;
use super::{cell, shown};
use crate::plan::Effect;
use crate::source::mysql::key;
use crate::source::{Change, RowChange};
use crate::value::Value;

const FOREIGN_KEYS_OFF: u64 = 0x02;
/// From MySQL 9.6 on: the server has run the cascades itself, and logged their rows.
const CASCADES_LOGGED: u64 = 0x10;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Operation {
    Insert,
    Update,
    /// A JSON column of the new row may hold only what has changed in it.
    PartialUpdate,
    Delete,
}

pub(super) struct RowsEvent<'a> {
    pub table_id: u64,
    operation: Operation,
    is_compressed: bool,
    hides_cascades: bool,
    rest: &'a [u8],
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Slot<'a> {
    /// The image leaves it out.
    Absent,
    Null,
    Stored(&'a [u8]),
    /// Changes to a JSON value.
    Patch,
}

/// What an event means beyond its rows.
#[derive(Default)]
pub(super) struct Outcome<'a> {
    pub cascades: Vec<&'a [Effect]>,
    /// Whether some row's keys or links could not be had.
    pub is_incomplete: bool,
}

impl<'a> RowsEvent<'a> {
    /// `None` for another kind of event.
    pub fn parse(kind: u8, data: &'a [u8]) -> Parsed<Option<Self>> {
        let nth = |first: u8| {
            [Operation::Insert, Operation::Update, Operation::Delete][usize::from(kind - first)]
        };
        let (operation, has_extra, is_compressed) = match kind {
            23..=25 => (nth(23), false, false),
            30..=32 => (nth(30), true, false),
            39 => (Operation::PartialUpdate, true, false),
            166..=168 => (nth(166), false, true),
            169..=171 => (nth(169), true, true),
            _ => return Ok(None),
        };
        let mut bytes = Bytes(data);
        let (table_id, flags) = (bytes.number(6)?, bytes.number(2)?);
        if has_extra {
            let with_its_length = bytes.number(2)? as usize;
            bytes.take(with_its_length.saturating_sub(2))?;
        }
        let hides_cascades =
            flags & (FOREIGN_KEYS_OFF | CASCADES_LOGGED) == 0 && operation != Operation::Insert;
        Ok(Some(Self { table_id, operation, is_compressed, hides_cascades, rest: bytes.0 }))
    }

    pub fn read<'l>(
        &self,
        layout: &'l Layout,
        committed_ms: i64,
        changes: &mut Vec<Change>,
    ) -> Parsed<Outcome<'l>> {
        let (mut outcome, mut bytes, width) =
            (Outcome::default(), Bytes(self.rest), layout.storages.len());
        if self.hides_cascades && self.operation == Operation::Delete {
            outcome.cascades.push(&layout.of_delete);
        }
        let is_update = matches!(self.operation, Operation::Update | Operation::PartialUpdate);
        let mut unfired =
            Vec::from_iter(layout.of_update.iter().filter(|_| is_update && self.hides_cascades));
        if layout.pickings.is_empty() && unfired.is_empty() {
            return Ok(outcome);
        }
        if bytes.packed()? != width {
            return Err("it has another number of columns than its table");
        }
        let first = Image::new(bytes.take(width.div_ceil(8))?, width);
        let second =
            if is_update { Some(Image::new(bytes.take(width.div_ceil(8))?, width)) } else { None };
        // Such a row would take no bytes, and there would be no end to them.
        if first.0.is_empty() && second.as_ref().is_none_or(|second| second.0.is_empty()) {
            return Ok(Outcome { is_incomplete: true, ..outcome });
        }
        let inflated = self.is_compressed.then(|| bytes.inflate()).transpose()?;
        let mut rows = Bytes(inflated.as_deref().unwrap_or(bytes.0));
        let (mut one, mut other) = (vec![Slot::Absent; width], vec![Slot::Absent; width]);
        while !rows.0.is_empty() {
            first.read(&layout.storages, &mut rows, &mut one)?;
            if let Some(second) = &second {
                let patched = if self.operation == Operation::PartialUpdate {
                    patched(&layout.storages, &mut rows)?
                } else {
                    vec![]
                };
                second.read(&layout.storages, &mut rows, &mut other)?;
                patched.into_iter().for_each(|place| other[place] = Slot::Patch);
                let fires = |(places, _): &mut &(Vec<usize>, _)| {
                    places.iter().any(|place| differs(one[*place], other[*place]))
                };
                outcome
                    .cascades
                    .extend(unfired.extract_if(.., fires).map(|(_, effects)| &effects[..]));
            }
            for picking in &layout.pickings {
                match picking.change(&layout.storages, self.operation, &one, &other) {
                    Some(row) => changes
                        .push(Change::Row(RowChange { committed_ms: Some(committed_ms), ..row })),
                    None => outcome.is_incomplete = true,
                }
            }
        }
        Ok(outcome)
    }
}

/// An update leaves out of its new image only what it did not set.
fn differs(before: Slot<'_>, after: Slot<'_>) -> bool {
    after != Slot::Absent && after != before
}

/// The places of the columns that an event's old rows, or its new ones, have.
struct Image(Vec<usize>);

impl Image {
    fn new(present: &[u8], width: usize) -> Self {
        Self((0..width).filter(|place| has_bit(present, *place)).collect())
    }

    fn read<'a>(
        &self,
        storages: &[Storage],
        rows: &mut Bytes<'a>,
        slots: &mut [Slot<'a>],
    ) -> Parsed<()> {
        let nulls = rows.take(self.0.len().div_ceil(8))?;
        for (nth, &place) in self.0.iter().enumerate() {
            slots[place] = if has_bit(nulls, nth) {
                Slot::Null
            } else {
                Slot::Stored(storages[place].take(rows)?)
            };
        }
        Ok(())
    }
}

/// The places of the JSON columns for which the image that follows has only changes.
fn patched(storages: &[Storage], rows: &mut Bytes<'_>) -> Parsed<Vec<usize>> {
    if rows.packed()? & 1 == 0 {
        return Ok(Vec::new());
    }
    let places = Vec::from_iter(
        (0..storages.len()).filter(|place| matches!(storages[*place], Storage::Json(_))),
    );
    let bits = rows.take(places.len().div_ceil(8))?;
    Ok(places
        .into_iter()
        .enumerate()
        .filter(|(nth, _)| has_bit(bits, *nth))
        .map(|(_, place)| place)
        .collect())
}

impl Picking {
    /// `other` is an update's new row.
    fn change(
        &self,
        storages: &[Storage],
        operation: Operation,
        one: &[Slot<'_>],
        other: &[Slot<'_>],
    ) -> Option<RowChange> {
        let first = self.values(storages, |place| one[place])?;
        let (before, after, changed) = match operation {
            Operation::Insert => (None, Some(first), None),
            Operation::Delete => (Some(first), None, None),
            Operation::Update | Operation::PartialUpdate => {
                let newest = |place: usize| {
                    if other[place] == Slot::Absent { one[place] } else { other[place] }
                };
                let is_whole = self.compared.iter().all(|place| one[*place] != Slot::Absent);
                let changed = (0..)
                    .zip(&self.compared)
                    .filter(|(_, place)| differs(one[**place], other[**place]));
                let changed = is_whole.then(|| changed.map(|(nth, _)| nth).collect());
                (Some(first), Some(self.values(storages, newest)?), changed)
            }
        };
        Some(RowChange {
            shape: self.shape.clone(),
            before,
            after,
            changed,
            committed_ms: None,
            is_shown: self.is_shown,
        })
    }

    fn values<'a>(
        &self,
        storages: &[Storage],
        slot: impl Fn(usize) -> Slot<'a>,
    ) -> Option<Vec<Value>> {
        let mut values = Vec::with_capacity(self.carried.len());
        for (place, form) in &self.carried {
            let cell = match slot(*place) {
                Slot::Absent | Slot::Patch => None,
                Slot::Null => Some(Cell::NULL),
                Slot::Stored(stored) => cell::decode(storages[*place], form, stored),
            };
            values.push(match self.is_shown {
                false => key::read(form, &cell?)?,
                true => cell.and_then(|cell| shown::show(form, cell)).unwrap_or(Value::Null),
            });
        }
        Some(values)
    }
}
