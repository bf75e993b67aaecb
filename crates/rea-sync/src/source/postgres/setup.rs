//! The publication, the replica identities and the slot: how they should be, and whether they are.

use std::collections::{BTreeMap, BTreeSet};

use postgres_protocol::escape::{escape_identifier, escape_literal};
use serde::{Deserialize, Serialize};

use super::connection::{Connection, explain};
use super::schema::{Relation, Schema};
use super::slot::Slot;
use crate::config::Address;
use crate::error::{Error, Result};
use crate::plan::Watched;

/// Of the publication's comment. Raise it, with a migration, when `Note` changes.
const FORMAT: u32 = 1;
const MAX_NAME_BYTES: usize = 63;

/// `pg_publication_tables` would wait for a lock on each table.
const PUBLICATIONS: &str = "
    SELECT pubname::text, concat(oid, ':', xmin) AS version, obj_description(oid, 'pg_publication') AS note,
        pubinsert AND pubupdate AND pubdelete AND pubtruncate AND NOT pubviaroot AS has_every_change,
        coalesce(to_jsonb(p) ->> 'pubgencols' = 's', false) AS has_generated,
        ARRAY(WITH RECURSIVE member (oid) AS (
            SELECT prrelid FROM pg_publication_rel WHERE prpubid = p.oid
            UNION SELECT oid FROM pg_class WHERE relkind IN ('r', 'p') AND (puballtables
                OR relnamespace IN (SELECT pnnspid FROM pg_publication_namespace WHERE pnpubid = p.oid))
            UNION SELECT c.oid FROM member JOIN pg_inherits ON inhparent = member.oid
                JOIN pg_class c ON c.oid = inhrelid AND relispartition
        ) TABLE member) AS published,
        ARRAY(SELECT ARRAY[prrelid, oid, (prattrs IS NOT NULL)::int::oid, (prqual IS NOT NULL)::int::oid]::text
              FROM pg_publication_rel WHERE prpubid = p.oid) AS entries
    FROM pg_publication p";

/// What setup changed, so that teardown can change it back. It is the publication's comment.
#[derive(Serialize, Deserialize)]
struct Note {
    rea_format: u32,
    /// By table's oid.
    #[serde(default)]
    identities_before: BTreeMap<u32, Identity>,
}

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Identity {
    Default,
    Nothing,
    Index(String),
}

/// This deployment's publication, which may not exist, and what matters of the others.
#[derive(Default)]
pub(super) struct Publication {
    pub name: String,
    /// Set if it exists. It differs once its options have been altered.
    pub version: Option<String>,
    has_every_change: bool,
    has_generated: bool,
    published: BTreeSet<u32>,
    /// The tables that it names: each with its entry's oid, and whether that leaves nothing out.
    entries: BTreeMap<u32, (u32, bool)>,
    own_note: BTreeMap<u32, Identity>,
    other_notes: BTreeMap<u32, Identity>,
    published_by_others: BTreeSet<u32>,
    /// Tables of which another publication leaves out columns: listed ones, or else generated ones.
    narrowed_by_others: BTreeSet<u32>,
    without_generated_in_others: BTreeSet<u32>,
}

impl Publication {
    pub async fn read(admin: &Connection, deployment: &str) -> Result<Self> {
        let mut name = format!("rea_{}", deployment.to_lowercase());
        name.truncate(MAX_NAME_BYTES);
        let mut this = Self { name, ..Self::default() };
        for row in admin.rows(PUBLICATIONS, &[]).await? {
            let note =
                row.get::<_, Option<&str>>("note").and_then(|n| serde_json::from_str(n).ok());
            let Note { rea_format, identities_before } =
                note.unwrap_or(Note { rea_format: FORMAT, identities_before: BTreeMap::new() });
            let published: Vec<u32> = row.get("published");
            let entries: Vec<&str> = row.get("entries");
            let entries = entries.into_iter().filter_map(|entry| {
                let numbers = entry.trim_matches(['{', '}']).split(',').flat_map(str::parse::<u32>);
                <[u32; 4]>::try_from(Vec::from_iter(numbers)).ok()
            });
            if row.get::<_, &str>("pubname") != this.name {
                this.other_notes.extend(identities_before);
                this.narrowed_by_others.extend(entries.filter(|e| e[2] == 1).map(|e| e[0]));
                if !row.get::<_, bool>("has_generated") {
                    this.without_generated_in_others.extend(&published);
                }
                this.published_by_others.extend(published);
                continue;
            }
            if rea_format > FORMAT {
                let name = &this.name;
                return Err(Error::Blocked(format!(
                    "publication {name} is a newer rea's; upgrade rea"
                )));
            }
            (this.version, this.own_note) = (row.get("version"), identities_before);
            this.has_every_change = row.get("has_every_change");
            this.has_generated = row.get("has_generated");
            this.published.extend(published);
            this.entries.extend(
                entries.map(|[table, oid, list, filter]| (table, (oid, list + filter == 0))),
            );
        }
        Ok(this)
    }

    /// Differs once the table has been out of the publication.
    pub fn entry(&self, table: u32) -> Option<u32> {
        self.entries.get(&table).map(|(oid, _)| *oid)
    }

    fn has_right_options(&self, schema: &Schema) -> bool {
        self.has_every_change && self.has_generated == schema.server.logs_generated()
    }

    /// By an entry of its own, as one that came with a parent's could be lost unnoticed.
    fn covers(&self, schema: &Schema, table: &str) -> bool {
        let is_whole = |oid| self.entries.get(&oid).is_none_or(|(_, is_whole)| *is_whole);
        let is_in =
            |r: &&Relation| is_whole(r.oid) && (r.kind == "p" || self.published.contains(&r.oid));
        self.entries.contains_key(&schema.table(table).oid)
            && schema.family(table).iter().all(is_in)
    }

    /// Why a full identity would make PostgreSQL refuse the application's updates of this table.
    fn against_full_identity(&self, schema: &Schema, table: &Relation) -> Option<&'static str> {
        let has = |kind| table.columns.iter().any(|column| column.generated == kind);
        let lacks_generated = schema.server.logs_generated()
            && has("s")
            && self.without_generated_in_others.contains(&table.oid);
        if has("v") {
            Some("it has a virtual generated column")
        } else if lacks_generated || self.narrowed_by_others.contains(&table.oid) {
            Some("another publication leaves out some of its columns")
        } else {
            None
        }
    }
}

/// Whether the log holds the old values of these columns.
pub(super) fn identifies(table: &Relation, carried: &BTreeSet<String>) -> bool {
    let covers = |(_, columns): &(String, Vec<String>)| carried.iter().all(|c| columns.contains(c));
    table.identity == "f" || table.identity_index.as_ref().is_some_and(covers)
}

/// The first thing that setup has yet to do. A slot that is missing is made anew by the feed, and a
/// partition that lacks its identity costs a comparison with the tables.
pub(super) fn lacking(schema: &Schema, watched: &Watched) -> Option<String> {
    let (publication, name) = (&schema.publication, &schema.publication.name);
    let is_harmed = |table: &Relation| {
        let reason =
            publication.against_full_identity(schema, table).filter(|_| table.identity == "f")?;
        Some(format!(
            "PostgreSQL refuses updates of `{}`, as {reason} and its replica identity is FULL",
            table.name
        ))
    };
    let of_table = |(table, carried)| {
        let relation = schema.table(table);
        if !publication.covers(schema, table) {
            Some(format!("table `{table}` is not wholly in the publication {name}"))
        } else if relation.kind != "p" && !identifies(relation, carried) {
            Some(format!("the replica identity of `{table}` leaves out its link columns"))
        } else {
            schema.family(table).into_iter().find_map(is_harmed)
        }
    };
    let problem = match publication.version {
        None => "the database is not set up for rea".into(),
        _ if !publication.has_right_options(schema) => {
            format!("the publication {name} leaves out some changes")
        }
        _ => watched.iter().map(|(table, carried)| (&**table, carried)).find_map(of_table)?,
    };
    Some(format!("{problem}; run `rea setup`"))
}

pub(super) fn setup(schema: &Schema, watched: &Watched) -> Result<Vec<String>, String> {
    let (publication, mut changes, mut note) = (&schema.publication, Vec::new(), BTreeMap::new());
    let mut members = BTreeMap::<u32, BTreeSet<String>>::new();
    for (table, carried) in watched {
        for member in schema.family(table).into_iter().filter(|member| member.kind != "p") {
            members.entry(member.oid).or_default().extend(carried.iter().cloned());
        }
    }
    for (oid, carried) in &members {
        let table @ Relation { name, sql_name, .. } = &schema.relations[oid];
        let before = match (&*table.identity, publication.against_full_identity(schema, table)) {
            (_, Some(_)) if table.identity != "f" && identifies(table, carried) => None,
            (_, Some(_)) if carried.iter().all(|column| table.key.contains(column)) => {
                changes.push(format!("ALTER TABLE {sql_name} REPLICA IDENTITY DEFAULT"));
                None
            }
            (_, Some(reason)) => {
                let columns: BTreeSet<_> =
                    table.key.iter().chain(carried).map(|c| escape_identifier(c)).collect();
                let index = escape_identifier(&format!("{}_identity", table.bare_name));
                return Err(format!(
                    "table `{name}` cannot have REPLICA IDENTITY FULL, as {reason}; if these columns are NOT NULL, \
                     run: CREATE UNIQUE INDEX {index} ON {sql_name} ({}); ALTER TABLE {sql_name} REPLICA IDENTITY \
                     USING INDEX {index};",
                    Vec::from_iter(columns).join(", ")
                ));
            }
            ("f", None) => {
                publication.own_note.get(oid).or(publication.other_notes.get(oid)).cloned()
            }
            (identity, None) => {
                changes.push(format!("ALTER TABLE {sql_name} REPLICA IDENTITY FULL"));
                Some(match (identity, &table.identity_index) {
                    ("d", _) => Identity::Default,
                    (_, Some((index, _))) => Identity::Index(index.clone()),
                    _ => Identity::Nothing,
                })
            }
        };
        note.extend(before.map(|before| (*oid, before)));
    }
    if let Some(first) = changes.iter_mut().find(|change| change.ends_with("FULL")) {
        first.insert_str(0, "-- With old rows in the log, rea finds a row's old parent, and skips changes that no document uses.\n");
    }
    // A running service may follow other tables than this file names.
    let is_running = schema.slot.as_ref().is_some_and(|slot| slot.reader.is_some());
    let is_other = |oid: &u32| !members.contains_key(oid);
    changes.extend(publish(schema, watched, is_running));
    if is_running {
        note.extend(publication.own_note.clone().into_iter().filter(|(oid, _)| is_other(oid)));
    } else {
        changes.extend(restore(schema, |oid| is_other(&oid)));
    }
    if note != publication.own_note {
        let note = serde_json::json!(Note { rea_format: FORMAT, identities_before: note });
        let (name, note) =
            (escape_identifier(&publication.name), escape_literal(&note.to_string()));
        changes.push(format!(
            "-- What `rea teardown` restores.\nCOMMENT ON PUBLICATION {name} IS {note}"
        ));
    }
    // A slot cannot read past a time at which its publication did not exist.
    let is_useless = |slot: &Slot| slot.is_lost || publication.version.is_none();
    let drop = schema.slot.as_ref().is_some_and(is_useless).then(|| Slot::drop(&schema.slot_name));
    let create =
        schema.slot.as_ref().is_none_or(is_useless).then(|| Slot::create(&schema.slot_name));
    Ok(drop.into_iter().chain(transaction(changes)).chain(create).collect())
}

fn publish(schema: &Schema, watched: &Watched, keeps_others: bool) -> Vec<String> {
    let (publication, name) = (&schema.publication, escape_identifier(&schema.publication.name));
    let list = |tables: &[&String]| {
        Vec::from_iter(tables.iter().map(|table| &*schema.table(table).sql_name)).join(", ")
    };
    let others = publication.entries.keys().filter_map(|oid| schema.relations.get(oid));
    let others = others.map(|table| &table.name).filter(|_| keeps_others);
    let all = Vec::from_iter(watched.keys().chain(others).collect::<BTreeSet<_>>());
    let new = Vec::from_iter(watched.keys().filter(|table| !publication.covers(schema, table)));
    let wanted: BTreeSet<_> = all.iter().flat_map(|t| schema.family(t)).map(|r| r.oid).collect();
    let generated =
        if schema.server.logs_generated() { ", publish_generated_columns = stored" } else { "" };
    let options = format!(
        "(publish = 'insert, update, delete, truncate', publish_via_partition_root = false{generated})"
    );
    let mut statements = Vec::new();
    if !new.is_empty() {
        let why = "-- Lets open writes end, as the log would leave them out.";
        statements.push(format!("{why}\nLOCK TABLE {} IN SHARE MODE", list(&new)));
    }
    if publication.version.is_none() {
        statements.push(format!(
            "CREATE PUBLICATION {name} FOR TABLE {}\n    WITH {options}",
            list(&all)
        ));
        return statements;
    }
    if !new.is_empty() || publication.entries.keys().any(|oid| !wanted.contains(oid)) {
        statements.push(format!("ALTER PUBLICATION {name} SET TABLE {}", list(&all)));
    }
    if !publication.has_right_options(schema) {
        statements.push(format!("ALTER PUBLICATION {name} SET {options}"));
    }
    statements
}

/// Gives back their old identities to those of the noted tables that no other publication has.
fn restore(schema: &Schema, is_released: impl Fn(u32) -> bool) -> impl Iterator<Item = String> {
    let publication = &schema.publication;
    publication.own_note.iter().filter_map(move |(oid, before)| {
        let table = schema.relations.get(oid).filter(|table| table.identity == "f")?;
        let before = match before {
            Identity::Nothing => "NOTHING".into(),
            Identity::Index(name) if table.index_names.contains(name) => {
                format!("USING INDEX {}", escape_identifier(name))
            }
            Identity::Default | Identity::Index(_) => "DEFAULT".into(),
        };
        (is_released(*oid) && !publication.published_by_others.contains(oid))
            .then(|| format!("ALTER TABLE {} REPLICA IDENTITY {before}", table.sql_name))
    })
}

pub(super) fn teardown(schema: &Schema) -> Result<Vec<String>, String> {
    let Publication { name, version, .. } = &schema.publication;
    let drop = version.iter().map(|_| format!("DROP PUBLICATION {}", escape_identifier(name)));
    let changes = drop.chain(restore(schema, |_| true)).collect();
    // First, as it fails while a service runs.
    let slot = schema.slot.iter().map(|_| Slot::drop(&schema.slot_name));
    Ok(slot.chain(transaction(changes)).collect())
}

/// While a statement waits for its lock, the application's queue up behind it.
fn transaction(statements: Vec<String>) -> Vec<String> {
    if statements.is_empty() {
        return statements;
    }
    let begin = vec!["BEGIN".into(), "SET LOCAL lock_timeout = '3s'".into()];
    [begin, statements, vec!["COMMIT".into()]].concat()
}

/// It has no timeout, as making a slot waits for every open transaction.
pub(super) async fn apply(address: &Address, script: &[String]) -> Result<()> {
    let connection = Connection::open(address).await?;
    connection.texts("SET lock_timeout = 0").await?;
    for statement in script {
        let Err(error) = connection.client.batch_execute(statement).await else { continue };
        let fix = match error.code().map(|code| code.code()) {
            Some("42501") => {
                "pass --print, have the tables' owner run the statements, and then run this again for the slot"
            }
            Some("55006") => "stop the `rea run` that uses it, and try again",
            Some("55P03") => "a long transaction is using a table, so try again when it has ended",
            _ => return Err(explain(address, &error)),
        };
        let said = error.as_db_error().map(|said| said.message()).unwrap_or_default();
        return Err(Error::Blocked(format!("PostgreSQL at {address} says: {said}; {fix}")));
    }
    Ok(())
}
