//! Changes that no commit separates, and that one thread indexes, so that a few make one segment.

use std::sync::Arc;

use foldhash::{HashMap, HashMapExt};
use tantivy::Document;
use tantivy::query::TermSetQuery;

use super::backlog::{Backlog, Room};
use super::batch::{Batch, Entry, Value, Values};
use super::document::{Builder, MAX_ID_BYTES};
use super::term::id_term;
use crate::sink::{Rejected, Write};

const MAX_CHANGES: usize = 1_024;
const MAX_BYTES: usize = 2 << 20;

pub struct Group {
    batch: Batch,
    /// Each id's last state, in the order of arrival; `None` deletes.
    changes: Vec<Option<Entry>>,
    positions: HashMap<String, usize>,
    id_bytes: usize,
}

impl Group {
    /// An empty group, with room for as many of `upcoming` as it is likely to take.
    pub fn sized_for(upcoming: &[Write]) -> Self {
        let upcoming = &upcoming[..upcoming.len().min(MAX_CHANGES)];
        let json_bytes: usize =
            upcoming.iter().flat_map(|write| &write.json).map(String::len).sum();
        Self {
            batch: Batch::for_json(json_bytes.min(MAX_BYTES)),
            changes: Vec::with_capacity(upcoming.len()),
            positions: HashMap::with_capacity(upcoming.len()),
            id_bytes: 0,
        }
    }

    /// A rejected write leaves the group as it was.
    pub fn push(&mut self, write: Write, builder: &mut Builder) -> Result<(), Rejected> {
        let Write { id, json } = write;
        let entry = match json.map(|json| builder.build(&id, &json, &mut self.batch)).transpose() {
            // No document has such an id, so it is already deleted.
            Ok(None) if id.len() > MAX_ID_BYTES => return Ok(()),
            Ok(entry) => entry,
            Err(reason) => return Err(Rejected { id, reason }),
        };
        self.id_bytes += id.len();
        if let Some(earlier) = self.positions.insert(id, self.changes.len()) {
            self.changes[earlier] = None;
        }
        self.changes.push(entry);
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.changes.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.changes.len() >= MAX_CHANGES || self.bytes() >= MAX_BYTES
    }

    fn bytes(&self) -> usize {
        self.id_bytes + self.batch.used_bytes()
    }

    /// Matches the documents that this group replaces or deletes.
    pub fn old_versions(&self) -> TermSetQuery {
        TermSetQuery::new(self.positions.keys().map(|id| id_term(id)))
    }

    /// The documents to add. If there are any, this waits until `backlog` has room for them.
    pub fn into_documents(self, backlog: &Arc<Backlog>) -> Vec<Queued> {
        if self.changes.iter().all(Option::is_none) {
            return Vec::new();
        }
        let _room = backlog.wait_for_room(self.bytes());
        let shared = Arc::new(Shared { batch: self.batch, _room });
        let entries = self.changes.into_iter().flatten();
        entries.map(|entry| Queued { shared: shared.clone(), entry }).collect()
    }
}

/// The room is given back when the memory is: with the last of the group's documents.
struct Shared {
    batch: Batch,
    _room: Room,
}

/// A document in tantivy's queue.
pub struct Queued {
    shared: Arc<Shared>,
    entry: Entry,
}

impl Document for Queued {
    type Value<'a> = Value<'a>;
    type FieldsValuesIter<'a> = Values<'a>;

    fn iter_fields_and_values(&self) -> Values<'_> {
        self.shared.batch.values_of(&self.entry)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn group_of(writes: &[(&str, Option<&str>)]) -> Group {
        let (mut group, mut builder) = (Group::sized_for(&[]), Builder::default());
        for &(id, json) in writes {
            group.push(Write { id: id.into(), json: json.map(Into::into) }, &mut builder).unwrap();
        }
        group
    }

    #[test]
    fn room_is_held_until_the_last_document_is_dropped() {
        let backlog = Arc::default();
        let mut documents =
            group_of(&[("a", Some("{}")), ("b", Some("{}"))]).into_documents(&backlog);
        documents.pop();
        // Each room holds on to its backlog.
        assert_eq!(Arc::strong_count(&backlog), 2);
        documents.pop();
        assert_eq!(Arc::strong_count(&backlog), 1);
    }

    #[test]
    fn replaced_versions_count_towards_the_limit() {
        let json = format!(r#"{{"a":"{}"}}"#, "x".repeat(MAX_BYTES / 3));
        assert!(!group_of(&[("a", Some(&json))]).is_full());
        let group = group_of(&[("a", Some(&json)), ("a", Some(&json))]);
        assert!(group.is_full());
        assert_eq!(group.into_documents(&Arc::default()).len(), 1);
    }
}
