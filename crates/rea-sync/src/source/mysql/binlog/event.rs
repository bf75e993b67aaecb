//! One event of the binlog, and those that a compressed transaction holds.

use std::io::{BufReader, Read};

use bytes::Buf;

use super::bytes::{Bytes, Parsed, little_endian};

pub(super) const HEADER_BYTES: usize = 19;
/// Where in the header an event's size is.
const SIZE: std::ops::Range<usize> = 9..13;

pub(super) struct Event {
    pub kind: u8,
    /// In seconds since 1970.
    pub time: u32,
    pub server_id: u32,
    /// The offset in its file at which it ends. Some events have 0.
    pub end: u32,
    pub data: bytes::Bytes,
}

impl Event {
    /// `data` keeps any checksum.
    pub fn parse(whole: &bytes::Bytes) -> Parsed<Self> {
        let mut header = Bytes(whole);
        let (time, kind, server_id, size, end) = (
            header.number(4)? as u32,
            header.number(1)? as u8,
            header.number(4)? as u32,
            header.number(4)?,
            header.number(4)? as u32,
        );
        let _flags = header.take(2)?;
        if size != whole.len() as u64 {
            return Err("its size is wrong");
        }
        Ok(Self { kind, time, server_id, end, data: whole.slice(HEADER_BYTES..) })
    }
}

/// The events of a compressed transaction, unpacked one at a time. They have no checksums.
pub(super) struct Payload {
    events: Box<dyn Read + Send>,
    bytes_left: usize,
    end: u32,
}

impl Payload {
    pub fn open(packed: &Event) -> Option<Self> {
        const END_OF_FIELDS: usize = 0;
        const COMPRESSION: usize = 2;
        const UNPACKED_SIZE: usize = 3;
        const ZSTD: usize = 0;
        const NONE: usize = 255;
        let (mut fields, mut compression, mut unpacked_size) = (Bytes(&packed.data), None, None);
        loop {
            let field = fields.packed().ok()?;
            if field == END_OF_FIELDS {
                break;
            }
            let mut value = Bytes(fields.packed_counted().ok()?);
            match field {
                COMPRESSION => compression = value.packed().ok(),
                UNPACKED_SIZE => unpacked_size = value.packed().ok(),
                _ => {}
            }
        }
        let rest = packed.data.slice_ref(fields.0).reader();
        let (events, bytes_left): (Box<dyn Read + Send>, _) = match compression? {
            ZSTD => {
                (Box::new(BufReader::new(zstd::Decoder::with_buffer(rest).ok()?)), unpacked_size?)
            }
            NONE => (Box::new(rest), fields.0.len()),
            _ => return None,
        };
        Some(Self { events, bytes_left, end: packed.end })
    }

    pub fn is_spent(&self) -> bool {
        self.bytes_left == 0
    }

    /// `None` if it cannot be decompressed.
    pub fn next(&mut self) -> Option<Event> {
        let mut whole = vec![0; HEADER_BYTES];
        self.events.read_exact(&mut whole).ok()?;
        let size = little_endian(&whole[SIZE]) as usize;
        self.bytes_left = self.bytes_left.checked_sub(size)?;
        // It grows as bytes come, so a wrong size takes no memory.
        let rest = size.checked_sub(HEADER_BYTES)? as u64;
        self.events.by_ref().take(rest).read_to_end(&mut whole).ok()?;
        Some(Event { end: self.end, ..Event::parse(&whole.into()).ok()? })
    }
}
