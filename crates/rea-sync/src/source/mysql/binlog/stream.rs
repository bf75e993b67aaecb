//! The binlog's events, each checked for damage.

use std::sync::Arc;

use futures::{FutureExt, StreamExt};
use mysql_async::binlog::BinlogChecksumAlg::BINLOG_CHECKSUM_ALG_CRC32 as CRC32;
use mysql_async::binlog::events::{Event, TransactionPayloadEvent};
use mysql_async::{BinlogStream, BinlogStreamRequest};
use serde::{Deserialize, Serialize};

use super::bytes::Parsed;
use crate::config::Address;
use crate::error::{Error, Result};
use crate::source::mysql::connection::{
    Failure, Flavor, PATIENCE, QUERY_PATIENCE, Session, code, within,
};
use crate::source::mysql::gtid::Gtids;
use crate::source::mysql::visibility::Coordinates;

/// A heartbeat each second, and patience with a reader whose queue is full. MySQL goes by either name.
const SESSION: &str = "SET @master_heartbeat_period = 1000000000, @source_heartbeat_period = 1000000000, net_write_timeout = 3600";

/// The checksum of any bytes that end in their own.
const CRC32_RESIDUE: u32 = 0x2144_df1c;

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

    /// Those that change no row. Any other that is not understood stops the feed.
    pub fn is_ignorable(kind: u8) -> bool {
        HEARTBEATS.contains(&kind)
            || matches!(
                kind,
                // A shutdown, and the stream's own framing.
                3 | ROTATE | FORMAT | PAYLOAD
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
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub(in crate::source::mysql) struct File {
    pub number: u64,
    created: u32,
}

impl File {
    /// After a reset, files and GTIDs are numbered from 1 again, and may catch up with a saved position.
    pub fn can_follow(self, earlier: Self) -> bool {
        self.number > earlier.number
            || (self.number, self.created) == (earlier.number, earlier.created)
    }
}

pub(in crate::source::mysql) struct Stream {
    events: BinlogStream,
    address: Arc<Address>,
    /// The one being read.
    pub file: File,
    next_file: u64,
    /// What is still to come of a compressed transaction.
    unpacked_bytes: u64,
    /// MariaDB sends no heartbeat while it skips to the starting point.
    is_skipping: bool,
}

impl Stream {
    /// Of all transactions but `known`. The inner error is the server's reason why it cannot send them.
    pub async fn open(address: &Arc<Address>, known: &Gtids) -> Result<Result<Self, String>> {
        let mut session = Session::open(address).await?;
        session.run(SESSION).await?;
        // The server drops an older reader with the same id, so each takes one that no person would choose.
        let mut request = BinlogStreamRequest::new(fastrand::u32(1 << 31..)).with_pos(4);
        let is_skipping = session.flavor == Flavor::Mariadb;
        match session.flavor {
            Flavor::Mysql => request = request.with_gtid().with_gtid_set(known.sids()),
            Flavor::Mariadb => {
                session
                    .run(&format!(
                        "SET @mariadb_slave_capability = 4, @slave_connect_state = '{known}'"
                    ))
                    .await?;
            }
        }
        let events = within(PATIENCE, session.connection.get_binlog_stream(request))
            .await
            .map_err(|f| f.at(address))?;
        let (address, file) = (address.clone(), File::default());
        let mut stream =
            Self { events, address, file, next_file: 0, unpacked_bytes: 0, is_skipping };
        loop {
            match stream.fetch().await {
                Err(Failure::Refused(error)) if error.code == code::BINLOG_UNREADABLE => {
                    return Ok(Err(error.message));
                }
                event => {
                    if stream.inspect(event)?.header().event_type_raw() == kind::FORMAT {
                        return Ok(Ok(stream));
                    }
                }
            }
        }
    }

    /// The next event, if it has arrived.
    pub fn ready(&mut self) -> Option<Result<Event>> {
        let event = received(self.events.next().now_or_never()?);
        Some(self.inspect(event))
    }

    pub async fn next(&mut self) -> Result<Event> {
        let event = self.fetch().await;
        self.inspect(event)
    }

    async fn fetch(&mut self) -> Result<Event, Failure> {
        within(
            if self.is_skipping { QUERY_PATIENCE } else { PATIENCE },
            self.events.next().map(received),
        )
        .await
    }

    fn inspect(&mut self, event: Result<Event, Failure>) -> Result<Event> {
        let event = event.map_err(|failure| failure.at(&self.address))?;
        self.note(&event).map_err(|problem| self.unreadable(&event, problem))?;
        Ok(event)
    }

    fn note(&mut self, event: &Event) -> Parsed<()> {
        let (header, kind) = (event.header(), event.header().event_type_raw());
        let is_between = kind::HEARTBEATS.contains(&kind)
            || matches!(kind, kind::GTID | kind::TAGGED_GTID | kind::MARIADB_GTID | kind::ROTATE);
        // The library unpacks a compressed transaction, and gives nothing of it if that fails.
        if self.unpacked_bytes > 0 {
            let left =
                self.unpacked_bytes.checked_sub(header.event_size().into()).filter(|_| !is_between);
            self.unpacked_bytes = left.ok_or("the transaction before it cannot be decompressed")?;
            return Ok(());
        }
        let has_checksum = event.footer().get_checksum_alg() == Ok(Some(CRC32));
        if has_checksum && event.checksum() != Some(event.calc_checksum(CRC32).to_le_bytes()) {
            return Err("its checksum is wrong");
        }
        match kind {
            kind::ROTATE => {
                // The first comes before the format is known, so the library leaves its checksum on.
                let ends_in_checksum = !has_checksum && event.calc_checksum(CRC32) == CRC32_RESIDUE;
                let end = event.data().len().saturating_sub(if ends_in_checksum { 4 } else { 0 });
                let name = event.data().get(8..end).ok_or("it ends too soon")?;
                let start = Coordinates::new(&String::from_utf8_lossy(name), 0);
                self.next_file = start.ok_or("it names no file of a binlog")?.0;
            }
            kind::FORMAT => {
                self.file = File { number: self.next_file, created: header.timestamp() }
            }
            kind::PAYLOAD => {
                let payload: TransactionPayloadEvent<'_> =
                    event.read_event().map_err(|_| "its header is damaged")?;
                self.unpacked_bytes = match payload.uncompressed_size() {
                    0 => payload.payload_size(),
                    size => size,
                };
            }
            _ => self.is_skipping &= !is_between,
        }
        Ok(())
    }

    pub fn unreadable(&self, event: &Event, problem: &str) -> Error {
        let (kind, end) = (event.header().event_type_raw(), event.header().log_pos());
        Error::Transient(format!(
            "an event of type {kind} in file {} of the binlog of {}, ending at {end}, cannot be read: {problem}; \
             if this lasts, purge the binlog past that file, and rea will load the indexes again",
            self.file.number, self.address
        ))
    }
}

fn received(event: Option<mysql_async::Result<Event>>) -> Result<Event, Failure> {
    Ok(event.ok_or_else(|| Failure::Broken("the server ended the binlog's stream".into()))??)
}
