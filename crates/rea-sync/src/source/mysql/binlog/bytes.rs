//! Taking the binlog's numbers and strings off the front of some bytes.

use std::io::Read;

use flate2::read::{DeflateDecoder, ZlibDecoder};

use crate::source::mysql::json::big_endian;

/// Its error says what is wrong with an event.
pub(super) type Parsed<T> = Result<T, &'static str>;

pub(super) struct Bytes<'a>(pub &'a [u8]);

pub(super) fn little_endian(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |number, byte| number << 8 | u64::from(*byte))
}

impl<'a> Bytes<'a> {
    pub fn take(&mut self, count: usize) -> Parsed<&'a [u8]> {
        self.0.split_off(..count).ok_or("it ends too soon")
    }

    pub fn number(&mut self, width: usize) -> Parsed<u64> {
        self.take(width).map(little_endian)
    }

    /// Bytes after their length, which has this width.
    pub fn counted(&mut self, width: usize) -> Parsed<&'a [u8]> {
        let length = self.number(width)?;
        self.take(length as usize)
    }

    /// A number whose first byte gives its width.
    pub fn packed(&mut self) -> Parsed<usize> {
        let number = match self.number(1)? {
            252 => self.number(2)?,
            253 => self.number(3)?,
            254 => self.number(8)?,
            small => small,
        };
        Ok(number as usize)
    }

    pub fn packed_counted(&mut self) -> Parsed<&'a [u8]> {
        let length = self.packed()?;
        self.take(length)
    }

    /// All the rest, as MariaDB compresses events and columns: a byte of flags, a length, and zlib.
    pub fn inflate(&mut self) -> Parsed<Vec<u8>> {
        const LACKS_WRAPPER: u64 = 8;
        let flags = self.number(1)?;
        if flags & 0xf0 != 0x80 {
            return Err("it is compressed in an unknown way");
        }
        let (length, mut plain) = (big_endian(self.take(flags as usize & 7)?), Vec::new());
        let read = match flags & LACKS_WRAPPER {
            0 => ZlibDecoder::new(self.0).take(length + 1).read_to_end(&mut plain),
            _ => DeflateDecoder::new(self.0).take(length + 1).read_to_end(&mut plain),
        };
        read.is_ok_and(|read| read as u64 == length)
            .then_some(plain)
            .ok_or("it cannot be decompressed")
    }
}

pub(super) fn has_bit(bits: &[u8], nth: usize) -> bool {
    bits[nth / 8] >> (nth % 8) & 1 == 1
}
