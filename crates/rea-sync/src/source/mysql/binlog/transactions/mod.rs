//! From events to changes, and to the places between transactions. It does no I/O.

mod statements;

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashMap;
use mysql_common::binlog::BinlogCtx;
use mysql_common::binlog::consts::BinlogVersion;
use mysql_common::binlog::events::{FormatDescriptionEvent, GtidEvent};
use mysql_common::io::ParseBuf;

use super::bytes::{Bytes, Parsed};
use super::event::{Event, HEADER_BYTES};
use super::expiry::Written;
use super::layout::{Interests, Layout};
use super::rows::RowsEvent;
use super::savepoints::Savepoints;
use super::statement::Statement;
use super::stream::{File, kind};
use super::table_map::TableMap;
use super::xa::{Branch, MAX_HELD_CHANGES};
use super::{PAGE_CHANGES, Place};
use crate::plan::Effect;
use crate::plan::Watched;
use crate::source::Change;
use crate::source::Detail;
use crate::source::mysql::Database;
use crate::source::mysql::gtid::{Gtid, Gtids};
use crate::source::mysql::visibility::Coordinates;

/// Tables get new ids as the server reopens them, so those that are remembered must be let go.
const MAX_MAPPED_TABLES: usize = 4_096;

/// Why the schema may no longer be as it was read.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Doubt {
    #[default]
    None,
    Statement,
    /// DDL may have run before the feed began, or with the binlog switched off.
    Unexplained,
}

#[derive(Default)]
pub(super) struct Output {
    pub changes: Vec<Change>,
    pub place: Option<Place>,
    pub doubt: Doubt,
    pub committed_xids: Vec<String>,
    /// Of the first transaction that began.
    pub oldest: Option<Written>,
}

pub(super) struct Decoder {
    interests: Interests,
    place: Place,
    has_moved: bool,
    /// Of the last transaction that began.
    coordinates: Coordinates,
    transaction: Transaction,
    /// The kind of event at which the last transaction was given up, until the next begins.
    given_up_at: Option<u8>,
    mapped: HashMap<u64, Mapped>,
    /// By table, how it was last mapped.
    definitions: BTreeMap<String, Vec<u8>>,
    /// The changes of `Place::prepared`, as far as they are known.
    held: BTreeMap<String, Vec<Change>>,
    output: Output,
    warnings: Warnings,
}

/// Each is logged once.
#[derive(Default)]
struct Warnings(BTreeSet<String>);

impl Warnings {
    fn give(&mut self, warning: String) {
        if !self.0.contains(&warning) {
            tracing::warn!("{warning}");
            self.0.insert(warning);
        }
    }
}

#[derive(Default)]
struct Transaction {
    gtid: Option<Gtid>,
    committed_ms: i64,
    /// If not, its first statement is all of it.
    has_begun: bool,
    branch: Option<Branch>,
    savepoints: Savepoints,
    said: Vec<Effect>,
}

struct Mapped {
    definition: Vec<u8>,
    /// If the table is interesting, its name, and its layout unless that is of no use.
    interest: Option<(String, Option<Layout>)>,
}

impl Decoder {
    pub fn new(database: &Database, place: Place, watched: &Watched, detail: Detail) -> Self {
        Self {
            interests: Interests::new(database, watched, detail),
            place,
            has_moved: false,
            coordinates: Coordinates::default(),
            transaction: Transaction::default(),
            given_up_at: None,
            mapped: HashMap::default(),
            definitions: BTreeMap::new(),
            held: BTreeMap::new(),
            warnings: Warnings::default(),
            output: Output { doubt: Doubt::Unexplained, ..Output::default() },
        }
    }

    /// Whether the output must be dealt with before the next event. In doubt, that could be misread.
    pub fn is_due(&self) -> bool {
        self.output.changes.len() >= PAGE_CHANGES || self.output.doubt > Doubt::None
    }

    pub fn drain(&mut self) -> Output {
        let place = std::mem::take(&mut self.has_moved).then(|| self.place.clone());
        Output { place, ..std::mem::take(&mut self.output) }
    }

    /// The transactions that any output so far is of.
    pub fn reach(&self) -> (Gtids, Coordinates) {
        let mut gtids = self.place.gtids.clone();
        self.transaction.gtid.iter().for_each(|gtid| gtids.add(gtid));
        (gtids, self.coordinates)
    }

    pub fn place(&self) -> &Place {
        &self.place
    }

    /// An event that cannot be decoded adds no change.
    pub fn take(&mut self, event: &Event, file: File) -> Parsed<()> {
        if self.given_up_at.is_some_and(|given_up_at| is_rest_of_transaction(event, given_up_at)) {
            return Ok(());
        }
        let first_new = self.output.changes.len();
        self.decode(event, file).inspect_err(|_| self.output.changes.truncate(first_new))?;
        if let Some(branch) = &mut self.transaction.branch {
            let room = MAX_HELD_CHANGES.saturating_sub(self.held.values().map(Vec::len).sum());
            branch.hold(self.output.changes.drain(first_new..), room);
        } else if self.interests.detail != Detail::Links {
            self.transaction.savepoints.hold(&mut self.output.changes, first_new);
        }
        Ok(())
    }

    /// After an event of this kind could not be decoded, takes its transaction to have changed every
    /// table. It ends here, as that event may have been its last. Returns false if there is no telling
    /// which transaction it was.
    pub fn give_up_transaction(&mut self, kind: u8) -> bool {
        let Transaction { gtid, committed_ms, .. } = &self.transaction;
        if gtid.is_none() || kind::begins_transaction(kind) {
            return false;
        }
        self.transaction = Transaction {
            gtid: gtid.clone(),
            committed_ms: *committed_ms,
            ..Transaction::default()
        };
        // It may have prepared or ended any XA transaction. The commit of an unknown one is safe.
        self.held.clear();
        self.place.prepared.clear();
        self.run(Statement::Unreadable);
        self.given_up_at = Some(kind);
        true
    }

    fn decode(&mut self, event: &Event, file: File) -> Parsed<()> {
        let (kind, data) = (event.kind, &*event.data);
        match kind {
            kind::GTID | kind::TAGGED_GTID | kind::MARIADB_GTID => self.begin(event, file)?,
            kind::ANONYMOUS_GTID => {
                return Err("its transaction has no GTID, as gtid_mode was not ON");
            }
            kind::PAYLOAD => return Err("it cannot be decompressed"),
            kind::TABLE_MAP => self.map_table(data)?,
            kind::QUERY | kind::COMPRESSED_QUERY | kind::LOAD_QUERY => {
                self.run(Statement::parse(kind, data)?)
            }
            kind::XID => self.end(),
            kind::XA_PREPARE => self.prepare(Bytes(data).number(1)? == 1),
            // The server's own word that it has failed to log something.
            kind::INCIDENT => self.run(Statement::Unreadable),
            _ if kind::is_ignorable(kind) => {}
            _ => self.read_rows(
                &RowsEvent::parse(kind, data)?
                    .ok_or("this version of rea does not know that type")?,
            )?,
        }
        Ok(())
    }

    fn begin(&mut self, event: &Event, file: File) -> Parsed<()> {
        const STANDALONE: u64 = 1;
        const PREPARED_XA: u64 = 64;
        if self.transaction.gtid.is_some() {
            return Err("the transaction before it has no end");
        }
        let mut next =
            Transaction { committed_ms: i64::from(event.time) * 1_000, ..Transaction::default() };
        if event.kind == kind::MARIADB_GTID {
            let mut bytes = Bytes(&event.data);
            let (number, domain, flags) =
                (bytes.number(8)?, bytes.number(4)? as u32, bytes.number(1)?);
            next.gtid = Some(Gtid::Mariadb { domain, server: event.server_id, number });
            next.has_begun = flags & STANDALONE == 0;
            next.branch = (flags & PREPARED_XA != 0).then(Branch::new);
        } else {
            let gtid = mysql_gtid(event).ok_or("its GTID has an unknown form")?;
            let tag = gtid.tag().map(|tag| tag.as_str().into()).unwrap_or_default();
            next.gtid = Some(Gtid::Mysql { origin: (gtid.sid(), tag), number: gtid.gno() });
            next.committed_ms =
                next.committed_ms.max(gtid.immediate_commit_timestamp() as i64 / 1_000);
        }
        // Unlike those of rows, this event's offset is always there.
        self.coordinates = Coordinates(file.number, event.end.into());
        // A session can set its events' times back, but not that of their file.
        let seconds = (next.committed_ms / 1_000).max(file.created.into());
        self.output.oldest.get_or_insert(Written { file: file.number, seconds });
        self.given_up_at = None;
        (self.transaction, self.place.file) = (next, file);
        if self.mapped.len() > MAX_MAPPED_TABLES {
            self.mapped.clear();
        }
        Ok(())
    }

    fn end(&mut self) {
        let Transaction { gtid, branch, committed_ms, savepoints, .. } =
            std::mem::take(&mut self.transaction);
        savepoints.release(&mut self.output.changes);
        if let Some(branch) = branch {
            self.commit_branch(branch.changes, branch.tables.into_iter().collect(), committed_ms);
        }
        gtid.iter().for_each(|gtid| self.place.gtids.add(gtid));
        self.has_moved = true;
    }

    fn prepare(&mut self, is_also_commit: bool) {
        if let Some(Branch { xid, changes, tables }) =
            self.transaction.branch.take_if(|_| !is_also_commit)
        {
            self.held.extend(changes.map(|changes| (xid.clone(), changes)));
            self.place.prepared.insert(xid, tables);
        }
        self.end();
    }

    fn commit_branch(
        &mut self,
        changes: Option<Vec<Change>>,
        tables: Vec<String>,
        committed_ms: i64,
    ) {
        let unknown =
            |(table, cause)| Change::Unlogged { table, cause, committed_ms: Some(committed_ms) };
        let at_worst = || {
            tables.iter().flat_map(|table| self.interests.at_worst(table)).map(unknown).collect()
        };
        self.output.changes.extend(changes.unwrap_or_else(at_worst));
    }

    fn map_table(&mut self, data: &[u8]) -> Parsed<()> {
        let mut bytes = Bytes(data);
        let (id, _flags, definition) = (bytes.number(6)?, bytes.take(2)?, bytes.0);
        if self.mapped.get(&id).is_some_and(|known| known.definition == definition) {
            return Ok(());
        }
        let (map, mut interest) = (TableMap::parse(definition)?, None);
        if let Some(name) = self.interests.find(&map.database, &map.table) {
            if self
                .definitions
                .insert(name.into(), definition.into())
                .is_none_or(|last| last != definition)
            {
                self.output.doubt = Doubt::Unexplained;
            }
            interest = Some((name.into(), self.interests.layout(name, &map)?));
        }
        self.mapped.insert(id, Mapped { definition: definition.into(), interest });
        Ok(())
    }

    fn read_rows(&mut self, event: &RowsEvent<'_>) -> Parsed<()> {
        /// MariaDB may end a statement with an event that has no rows and no table.
        const NO_TABLE: [u64; 2] = [0xff_ffff, 0xffff_ffff_ffff];
        let (name, layout) = match self.mapped.get(&event.table_id) {
            Some(Mapped { interest: Some(interest), .. }) => interest,
            None if !NO_TABLE.contains(&event.table_id) => {
                return Err("no event before it names its table");
            }
            _ => return Ok(()),
        };
        if let Some(branch) = &mut self.transaction.branch {
            branch.tables.insert(name.clone());
        }
        let (committed_ms, changes) = (self.transaction.committed_ms, &mut self.output.changes);
        let effects = match layout
            .as_ref()
            .map(|layout| event.read(layout, committed_ms, changes))
            .transpose()?
        {
            Some(outcome) if !outcome.is_incomplete => outcome.cascades.concat(),
            _ => {
                self.warnings.give(format!(
                    "the binlog lacks columns of changed rows of `{name}`, so its indexes are loaded again; have \
                     every session write with binlog_row_image = FULL and binlog_row_metadata = FULL"
                ));
                self.interests.at_worst(name)
            }
        };
        self.say(effects);
        Ok(())
    }

    /// Once for a transaction is enough, as documents are read only when all of it is visible.
    fn say(&mut self, effects: Vec<Effect>) {
        let Transaction { said, branch, committed_ms, .. } = &mut self.transaction;
        for effect in effects {
            if !said.contains(&effect) {
                said.push(effect.clone());
                let (table, cause) = effect;
                if let Some(branch) = branch {
                    branch.tables.insert(table.clone());
                }
                self.output.changes.push(Change::Unlogged {
                    table,
                    cause,
                    committed_ms: Some(*committed_ms),
                });
            }
        }
    }
}

fn mysql_gtid(event: &Event) -> Option<GtidEvent> {
    let format = FormatDescriptionEvent::new(BinlogVersion::Version4);
    let context = BinlogCtx::new(HEADER_BYTES + event.data.len(), &format, event.kind);
    ParseBuf(&event.data).parse(context).ok()
}

/// Another unknown kind may be a new way to begin a transaction, which must not be passed over.
fn is_rest_of_transaction(event: &Event, given_up_at: u8) -> bool {
    use kind::{COMPRESSED_QUERY, LOAD_QUERY, PAYLOAD, QUERY, TABLE_MAP, XA_PREPARE, XID};
    event.kind == given_up_at
        || matches!(
            event.kind,
            TABLE_MAP | QUERY | COMPRESSED_QUERY | LOAD_QUERY | XID | XA_PREPARE | PAYLOAD
        )
        || !matches!(RowsEvent::parse(event.kind, &event.data), Ok(None))
}
