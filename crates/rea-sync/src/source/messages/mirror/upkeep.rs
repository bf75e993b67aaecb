//! Applying messages to the mirrored tables.
//!
//! Each table's offsets are stored with its rows, so no message is applied twice, and a table that is
//! added later reads the topics from their beginning. The source's position follows in another commit;
//! what lies between the two is only told of again.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use async_trait::async_trait;
use rea_log::Commit;
use rea_log::kafka::Place;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::{KEY, Origin, Stored, rows, rows_space};
use crate::config::Format;
use crate::error::Result;
use crate::journal::{Journal, encode, unread_messages};
use crate::plan::{Unlogged, Watched};
use crate::source::messages::feed::{Harvest, Interpreter, park};
use crate::source::messages::format::{Edit, Notice, Row, What, text};
use crate::source::messages::topics::{Offsets, Topics};
use crate::source::{Change, Position, RowChange, Shape};
use crate::value::{Value, id_of, write_json_text};

/// By a table's space: its `Progress`.
const MIRRORED: &str = "mirrored";
/// For messages that do not name their key.
const USUAL_KEY: &str = "id";
const LISTED_AT_ONCE: u32 = 1_024;
/// Names come from outside, so there could be no end to them.
const MAX_PASSED_OVER: usize = 100;
const GAP: &str = "Kafka had deleted messages from this one on before they were read, so rows may be stale or missing";

#[derive(Serialize, Deserialize)]
struct Progress {
    format: Format,
    applied: Position,
}

pub(super) struct Upkeep {
    journal: Journal,
    topics: Topics,
    /// The tables that it has said it passes over.
    passed_over: HashSet<String>,
    /// By name.
    tables: BTreeMap<String, Mirrored>,
}

struct Mirrored {
    shape: Arc<Shape>,
    space: String,
    applied: Offsets,
    /// By id, what this page has done so far.
    written: HashMap<String, Option<(Origin, Row)>>,
}

impl Upkeep {
    /// Also returns where to read from, given how far the indexes have been `told`.
    pub async fn resume(
        topics: &Topics,
        watched: &Watched,
        told: Offsets,
    ) -> Result<(Self, Offsets)> {
        let journal = topics.journal.clone().expect("only a service follows");
        let (mut tables, mut commit, (mut from, _)) =
            (BTreeMap::new(), Commit::default(), topics.resume(&told).await?);
        for table in watched.keys() {
            let space = rows_space(&topics.source, table);
            let stored = journal.get::<Progress>(MIRRORED, &space).await?;
            if stored.as_ref().is_some_and(|stored| stored.format != topics.format) {
                // They are read again.
                commit.clear(&unread_messages(&topics.source));
            }
            let stored = stored
                .filter(|stored| stored.format == topics.format)
                .and_then(|stored| topics.offsets(&stored.applied));
            let (applied, gaps) = topics.resume(&stored.unwrap_or_default()).await?;
            gaps.iter().for_each(|gap| park(topics, gap, GAP, &mut commit));
            commit.put(
                MIRRORED,
                &space,
                encode(&Progress { format: topics.format, applied: topics.position(&applied) }),
            );
            from.iter_mut()
                .for_each(|(partition, offset)| *offset = applied[partition].min(*offset));
            let shape = Arc::new(Shape {
                table: table.clone(),
                columns: vec![KEY.into()],
                compared: vec![KEY.into()],
            });
            tables
                .insert(table.clone(), Mirrored { shape, space, applied, written: HashMap::new() });
        }
        journal.log.commit(commit).await?;
        Ok((Self { journal, topics: topics.clone(), passed_over: HashSet::new(), tables }, from))
    }
}

fn id<'a>(
    columns: &[String],
    find: impl Fn(&str) -> Option<&'a RawValue>,
) -> Result<String, String> {
    let part = |column: &String| {
        let json = find(column).filter(|json| json.get() != "null").ok_or_else(|| {
            format!(
                "it has no value of the key `{column}`; have the tool send each row's primary key"
            )
        })?;
        Ok(text(json).map_or_else(|| Value::Json(json.get().into()), Value::Text))
    };
    Ok(id_of(&columns.iter().map(part).collect::<Result<Vec<_>, String>>()?))
}

impl Mirrored {
    /// A bare name stands for that table in every database, as when one is split into many.
    fn is_named_by(&self, Notice { qualifier, table, .. }: &Notice) -> bool {
        let is = |name: &str| self.shape.table.eq_ignore_ascii_case(name);
        is(table) || qualifier.as_ref().is_some_and(|qualifier| is(&format!("{qualifier}.{table}")))
    }

    async fn row(&self, journal: &Journal, id: &str) -> Result<Option<Row>> {
        match self.written.get(id) {
            Some(written) => Ok(written.clone().map(|(_, row)| row)),
            None => {
                Ok(journal.log.get(&self.space, id).await?.and_then(|stored| rows::read(&stored)))
            }
        }
    }

    async fn apply(
        &mut self,
        journal: &Journal,
        edit: &Edit,
        origin: &Origin,
        [old, new]: &[Option<String>; 2],
    ) -> Result<()> {
        let earlier = match old.as_ref().filter(|_| !edit.unchanged.is_empty()) {
            Some(old) => self.row(journal, old).await?,
            None => None,
        };
        self.written.extend(old.clone().map(|old| (old, None)));
        if let Some((new, mut row)) = new.clone().zip(edit.after.clone()) {
            row.extend(
                earlier.into_iter().flatten().filter(|(column, _)| edit.unchanged.contains(column)),
            );
            self.written.insert(new, Some((origin.clone(), row)));
        }
        Ok(())
    }

    /// Ahead of the offsets, which is safe: after a crash the same message removes the same rows.
    async fn remove_all(
        &mut self,
        journal: &Journal,
        concerns: impl Fn(&Origin) -> bool,
    ) -> Result<()> {
        self.written
            .values_mut()
            .for_each(|written| _ = written.take_if(|(origin, _)| concerns(origin)));
        let mut after = None;
        loop {
            let page =
                journal.log.list(&self.space, after.take().as_deref(), LISTED_AT_ONCE).await?;
            let mut commit = Commit::default();
            for (id, stored) in page {
                if concerns(&journal.decode::<Stored<'_>>(&stored)?.origin) {
                    commit.remove(&self.space, &id);
                }
                after = Some(id);
            }
            if !commit.is_empty() {
                journal.log.commit(commit).await?;
            }
            if after.is_none() {
                return Ok(());
            }
        }
    }
}

#[async_trait]
impl Interpreter for Upkeep {
    async fn take(
        &mut self,
        notice: Notice,
        place: &Place,
        harvest: &mut Harvest,
    ) -> Result<Result<(), String>> {
        let usual = [USUAL_KEY.to_owned()];
        let (key, committed_ms) =
            (if notice.key.is_empty() { &usual } else { &notice.key[..] }, notice.committed_ms);
        let origin = Origin {
            home: [notice.database.clone(), notice.qualifier.clone()],
            partition: (place.topic.clone(), place.partition),
        };
        if matches!(notice.what, What::Rows(_))
            && !self.tables.values().any(|table| table.is_named_by(&notice))
            && self.passed_over.len() < MAX_PASSED_OVER
            && self.passed_over.insert(notice.table.clone())
        {
            tracing::info!(
                "source `{}` passes over table {:?}, which no index names",
                self.topics.source,
                notice.table
            );
        }
        let mut lacking = None;
        for table in self.tables.values_mut().filter(|table| table.is_named_by(&notice)) {
            let is_new = place.offset >= table.applied[&origin.partition];
            let edits =
                match &notice.what {
                    What::Rows(edits) => edits,
                    What::Cut(_) => return Ok(Err(
                        "its row was too large to be sent, and there is no `url` to read it from"
                            .into(),
                    )),
                    What::Definition | What::Statement => continue,
                    What::Truncate | What::TruncatePartition | What::Drop => {
                        let is_everywhere = !matches!(notice.what, What::TruncatePartition);
                        let concerns = |own: &Origin| {
                            own.home == origin.home
                                && (is_everywhere || own.partition == origin.partition)
                        };
                        if is_new {
                            table.remove_all(&self.journal, concerns).await?;
                        }
                        let (table, cause) = (table.shape.table.clone(), Unlogged::Truncated);
                        harvest.changes.push(Change::Unlogged { table, cause, committed_ms });
                        continue;
                    }
                };
            let ids_of = |edit: &Edit| {
                let old = edit.before.as_ref().map(|_| id(key, |column| edit.old(column)));
                Ok([
                    old.transpose()?,
                    edit.after
                        .as_ref()
                        .map(|_| id(key, |column| edit.new_value(column)))
                        .transpose()?,
                ])
            };
            let ids = match edits.iter().map(ids_of).collect::<Result<Vec<_>, String>>() {
                Ok(ids) => ids,
                Err(reason) => return Ok(Err(reason)),
            };
            for (edit, ids) in edits.iter().zip(ids) {
                if is_new {
                    table.apply(&self.journal, edit, &origin, &ids).await?;
                }
                let ([before, after], shape) =
                    (ids.map(|id| Some(vec![Value::Text(id?)])), table.shape.clone());
                harvest.changes.push(Change::Row(RowChange {
                    shape,
                    before,
                    after,
                    changed: None,
                    committed_ms,
                    is_shown: false,
                }));
            }
            let inserts = edits.iter().filter(|edit| edit.before.is_none());
            lacking = lacking.or(inserts.flat_map(|edit| &edit.unchanged).next());
        }
        Ok(lacking.map_or(Ok(()), |column| {
            Err(format!("its row has a new key, and is kept without the large column `{column}`; give its table REPLICA IDENTITY FULL"))
        }))
    }

    async fn end_page(
        &mut self,
        offsets: &Offsets,
        Harvest { commit, .. }: &mut Harvest,
    ) -> Result<()> {
        for Mirrored { space, applied, written, .. } in self.tables.values_mut() {
            for (id, row) in written.drain() {
                match row {
                    Some((origin, row)) => {
                        // A document must be on one line, and a value may have come on many.
                        let (spread, mut json) =
                            (serde_json::to_string(&row).expect("it is JSON already"), Vec::new());
                        write_json_text(&mut json, &spread);
                        commit.put(
                            space,
                            &id,
                            encode(&Stored { origin, json: &String::from_utf8_lossy(&json) }),
                        );
                    }
                    None => commit.remove(space, &id),
                }
            }
            applied
                .iter_mut()
                .for_each(|(partition, offset)| *offset = offsets[partition].max(*offset));
            commit.put(
                MIRRORED,
                space,
                encode(&Progress {
                    format: self.topics.format,
                    applied: self.topics.position(applied),
                }),
            );
        }
        Ok(())
    }
}
