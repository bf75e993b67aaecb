//! The binlog's events, each checked for damage, and with compressed transactions unpacked.

use std::sync::Arc;

use futures::FutureExt;
use mysql_common::packets::ComRegisterSlave;
use mysql_common::packets::binlog_request::BinlogRequest;
use serde::{Deserialize, Serialize};

use super::bytes::Parsed;
use super::dump::Dump;
use super::event::{Event, HEADER_BYTES, Payload};
use crate::config::Address;
use crate::error::{Error, Result};
use crate::source::mysql::connection::{Failure, Flavor, PATIENCE, QUERY_PATIENCE, code};
use crate::source::mysql::gtid::Gtids;
use crate::source::mysql::visibility::Coordinates;

/// A heartbeat each second, events with their checksums, and patience with a reader whose queue is full.
/// MySQL goes by either name.
const SESSION: &str = "SET @master_heartbeat_period = 1000000000, @source_heartbeat_period = 1000000000, \
    @master_binlog_checksum = 'ALL', net_write_timeout = 3600";

const CHECKSUM_BYTES: usize = 4;

/// The types of event. From 160 on they are MariaDB's.
pub(super) mod kind {
    pub const QUERY: u8 = 2;
    pub const ROTATE: u8 = 4;
    pub const FORMAT: u8 = 15;
    pub const XID: u8 = 16;
    pub const LOAD_QUERY: u8 = 18;
    pub const TABLE_MAP: u8 = 19;
    pub const INCIDENT: u8 = 26;
    pub const GTID: u8 = 33;
    pub const ANONYMOUS_GTID: u8 = 34;
    pub const XA_PREPARE: u8 = 38;
    pub const PAYLOAD: u8 = 40;
    pub const TAGGED_GTID: u8 = 42;
    pub const MARIADB_GTID: u8 = 162;
    pub const COMPRESSED_QUERY: u8 = 165;
    pub const HEARTBEATS: [u8; 2] = [27, 41];

    pub fn begins_transaction(kind: u8) -> bool {
        matches!(kind, GTID | TAGGED_GTID | MARIADB_GTID | ANONYMOUS_GTID)
    }

    /// Those that change no row. Any other that is not understood could have changed any.
    pub fn is_ignorable(kind: u8) -> bool {
        HEARTBEATS.contains(&kind)
            || matches!(
                kind,
                // A shutdown, and the stream's own framing.
                3 | ROTATE | FORMAT
                // What a statement needs: an id, a seed, a variable, the file of a LOAD DATA.
                | 5 | 13 | 14 | 9 | 11 | 17
                // A filler, and the text of the statement behind some rows.
                | 28 | 29 | 160
                // The GTIDs of earlier files, group replication's notes, a checkpoint, an encryption key.
                | 35 | 163 | 36 | 37 | 161 | 164
            )
    }
}

/// One file of the binlog. Stored in the log.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(in crate::source::mysql) struct File {
    pub number: u64,
    pub created: u32,
}

impl File {
    /// Stands in a place from which the binlog could not be read. No file can follow it.
    pub const UNREADABLE: Self = Self { number: u64::MAX, created: 0 };

    /// After a reset, files and GTIDs are numbered from 1 again, and may catch up with a saved position.
    pub fn can_follow(self, earlier: Self) -> bool {
        self.number > earlier.number
            || (self.number, self.created) == (earlier.number, earlier.created)
    }
}

pub(in crate::source::mysql) enum Fault {
    /// Reading again from the same place may succeed.
    Failed(Error),
    /// There is no way on from this place, for this reason.
    Unreadable(String),
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

pub(in crate::source::mysql) struct Stream {
    dump: Dump,
    address: Arc<Address>,
    /// The one being read.
    pub file: File,
    next_file: u64,
    has_checksums: bool,
    /// What is still to come of a compressed transaction, and the event that stands for it if it is damaged.
    payload: Option<(Payload, Event)>,
    /// An event that was read too early.
    ahead: Option<Event>,
    /// MariaDB sends no heartbeat while it skips to the starting point.
    is_skipping: bool,
}

impl Stream {
    /// Of all transactions but `known`.
    pub async fn open(
        address: &Arc<Address>,
        flavor: Flavor,
        known: &Gtids,
    ) -> Result<Self, Fault> {
        let mut dump = Dump::open(address).await?;
        request(&mut dump, flavor, known).await.map_err(|failure| failure.at(address))?;
        let mut stream = Self {
            dump,
            address: address.clone(),
            file: File::default(),
            next_file: 0,
            has_checksums: false,
            payload: None,
            ahead: None,
            is_skipping: flavor == Flavor::Mariadb,
        };
        while stream.next().await?.kind != kind::FORMAT {}
        Ok(stream)
    }

    /// Returns once the server has found its way to a new transaction, or to `end`. It reads its file
    /// from the beginning to get there, and so may meet old damage.
    pub async fn reach_start(&mut self, end: Coordinates) -> Result<(), Fault> {
        // A heartbeat has only the low bits of an offset.
        let end = Coordinates(end.0, end.1 & u64::from(u32::MAX));
        loop {
            let event = self.next().await?;
            if !kind::is_ignorable(event.kind) {
                self.ahead = Some(event);
                return Ok(());
            }
            let reached = Coordinates(self.file.number, event.end.into());
            if kind::HEARTBEATS.contains(&event.kind) && reached >= end {
                return Ok(());
            }
        }
    }

    /// The next event, if it has arrived.
    pub(super) fn ready(&mut self) -> Option<Result<Event, Fault>> {
        self.fetch().now_or_never()
    }

    /// An event of the kind `PAYLOAD` stands for the rest of a transaction that cannot be unpacked.
    pub(super) async fn next(&mut self) -> Result<Event, Fault> {
        if self.payload.is_some() {
            // Unpacking never waits, and the watchman shares this task.
            tokio::task::yield_now().await;
        }
        self.fetch().await
    }

    /// Cancelling it loses nothing.
    async fn fetch(&mut self) -> Result<Event, Fault> {
        loop {
            if let Some(event) = self.ahead.take().or_else(|| self.unpack()) {
                return Ok(event);
            }
            let patience = if self.is_skipping { QUERY_PATIENCE } else { PATIENCE };
            let whole = self.dump.next_within(patience).await.map_err(|failure| match failure {
                Failure::Refused(error) if error.code == code::BINLOG_UNREADABLE => {
                    Fault::Unreadable(error.message)
                }
                failure => failure.at(&self.address).into(),
            })?;
            let mut event = Event::parse(&whole).map_err(|problem| {
                Fault::Unreadable(format!(
                    "an event in file {} cannot be read: {problem}",
                    self.file.number
                ))
            })?;
            self.inspect(&mut event, &whole)
                .map_err(|problem| Fault::Unreadable(self.describe(&event, problem)))?;
            match Some(&event).filter(|event| event.kind == kind::PAYLOAD).and_then(Payload::open) {
                Some(payload) => self.payload = Some((payload, event)),
                None => return Ok(event),
            }
        }
    }

    fn unpack(&mut self) -> Option<Event> {
        self.payload.take_if(|(payload, _)| payload.is_spent());
        let unpacked = self.payload.as_mut()?.0.next();
        unpacked.or_else(|| self.payload.take().map(|(_, packed)| packed))
    }

    /// Takes the event's checksum off, and notes what it says of the stream.
    fn inspect(&mut self, event: &mut Event, whole: &[u8]) -> Parsed<()> {
        const CRC32: u8 = 1;
        if event.kind == kind::FORMAT {
            // It ends in the kind of its file's checksums, and then in room for its own.
            self.has_checksums = event.data.iter().nth_back(CHECKSUM_BYTES) == Some(&CRC32);
        }
        // The server makes up a rotation before the format is known, with or without a checksum.
        if self.has_checksums || event.kind == kind::ROTATE {
            if ends_in_checksum(whole, event.kind) {
                event.data.truncate(event.data.len() - CHECKSUM_BYTES);
            } else if self.has_checksums {
                return Err("its checksum is wrong");
            }
        }
        match event.kind {
            kind::ROTATE => {
                let name = event.data.get(8..).ok_or("it ends too soon")?;
                let start = Coordinates::new(&String::from_utf8_lossy(name), 0);
                self.next_file = start.ok_or("it names no file of a binlog")?.0;
            }
            kind::FORMAT => self.file = File { number: self.next_file, created: event.time },
            other => {
                self.is_skipping &=
                    !kind::HEARTBEATS.contains(&other) && !kind::begins_transaction(other)
            }
        }
        Ok(())
    }

    pub(super) fn describe(&self, Event { kind, end, .. }: &Event, problem: &str) -> String {
        let file = self.file.number;
        format!(
            "an event of type {kind} in file {file}, ending at {end}, cannot be read: {problem}"
        )
    }
}

async fn request(dump: &mut Dump, flavor: Flavor, known: &Gtids) -> Result<(), Failure> {
    dump.run(SESSION).await?;
    // The server drops an older reader with the same id, so each takes one that no person would choose.
    let id = fastrand::u32(1 << 31..);
    let mut request = BinlogRequest::new(id);
    match flavor {
        Flavor::Mysql => request = request.with_use_gtid(true).with_sids(known.sids()),
        Flavor::Mariadb => {
            dump.run(&format!(
                "SET @mariadb_slave_capability = 4, @slave_connect_state = '{known}'"
            ))
            .await?
        }
    }
    dump.command(&ComRegisterSlave::new(id)).await?;
    dump.next().await?;
    dump.command(&request.as_cmd()).await
}

fn ends_in_checksum(whole: &[u8], kind: u8) -> bool {
    const FLAGS: usize = 17;
    /// It is cleared in a file's first event when the file is closed, so the checksum leaves it out.
    const FILE_IN_USE: u8 = 1;
    let Some((summed, checksum)) = whole
        .split_last_chunk::<CHECKSUM_BYTES>()
        .filter(|(summed, _)| summed.len() >= HEADER_BYTES)
    else {
        return false;
    };
    if kind != kind::FORMAT {
        return crc32fast::hash(summed).to_le_bytes() == *checksum;
    }
    let mut closed = summed.to_vec();
    closed[FLAGS] &= !FILE_IN_USE;
    crc32fast::hash(&closed).to_le_bytes() == *checksum
}
