//! A stored value, as a query would select it for a key.

use std::net::{Ipv4Addr, Ipv6Addr};

use mysql_async::Value as Cell;

use super::bytes::{Bytes, little_endian};
use super::table_map::{Storage, decimal_bytes};
use crate::source::mysql::form::Form;
use crate::source::mysql::gtid::uuid;
use crate::source::mysql::json::big_endian;

/// `stored` is as `Storage::take` gave it. `None` if it is no such value.
pub(super) fn decode(storage: Storage, form: &Form, stored: &[u8]) -> Option<Cell> {
    Some(match storage {
        Storage::Integer { bytes } if !form.is_unsigned() => {
            let unused = 64 - 8 * bytes;
            Cell::Int((little_endian(stored) << unused) as i64 >> unused)
        }
        Storage::Integer { .. } | Storage::Labels { .. } => Cell::UInt(little_endian(stored)),
        Storage::Year => Cell::UInt(if stored[0] == 0 { 0 } else { 1900 + u64::from(stored[0]) }),
        Storage::Float => Cell::Float(f32::from_le_bytes(stored.try_into().ok()?)),
        Storage::Double => Cell::Double(f64::from_le_bytes(stored.try_into().ok()?)),
        Storage::Decimal { precision, scale } => decimal(stored, precision - scale, scale)?.into(),
        Storage::Date => {
            let packed = little_endian(stored);
            Cell::Date(
                (packed >> 9) as u16,
                (packed >> 5 & 15) as u8,
                (packed & 31) as u8,
                0,
                0,
                0,
                0,
            )
        }
        Storage::DateTime(_) => {
            let (packed, micros) =
                (big_endian(&stored[..5]), micros(big_endian(&stored[5..]), stored.len() - 5));
            let (months, [day, hour, minute, second]) = (
                packed >> 22 & 0x1_ffff,
                [packed >> 17 & 31, packed >> 12 & 31, packed >> 6 & 63, packed & 63]
                    .map(|n| n as u8),
            );
            Cell::Date((months / 13) as u16, (months % 13) as u8, day, hour, minute, second, micros)
        }
        Storage::Timestamp(_) => {
            timestamp(big_endian(&stored[..4]), micros(big_endian(&stored[4..]), stored.len() - 4))?
        }
        Storage::Time(_) => time(stored),
        Storage::Padded { bytes }
            if matches!(form, Form::Binary | Form::Uuid | Form::Inet4 | Form::Inet6) =>
        {
            let mut whole = stored.to_vec();
            whole.resize(bytes.into(), 0);
            match form {
                Form::Uuid => uuid(&whole.try_into().ok()?).into(),
                Form::Inet4 => Ipv4Addr::from(<[u8; 4]>::try_from(whole).ok()?).to_string().into(),
                Form::Inet6 => inet6(whole.try_into().ok()?).into(),
                _ => Cell::Bytes(whole),
            }
        }
        Storage::Compressed(_) => match stored {
            [] => Cell::Bytes(Vec::new()),
            [0, plain @ ..] => Cell::Bytes(plain.into()),
            _ => Cell::Bytes(Bytes(stored).inflate().ok()?),
        },
        Storage::Bit { .. } | Storage::Padded { .. } | Storage::Counted(_) | Storage::Json(_) => {
            Cell::Bytes(stored.into())
        }
    })
}

/// Each byte of a fraction holds two digits' worth.
fn micros(fraction: u64, bytes: usize) -> u32 {
    (fraction * 100_u64.pow(3 - bytes as u32)) as u32
}

fn timestamp(seconds: u64, micros: u32) -> Option<Cell> {
    if (seconds, micros) == (0, 0) {
        return Some(Cell::Date(0, 0, 0, 0, 0, 0, 0));
    }
    let utc = jiff::tz::Offset::UTC.to_datetime(jiff::Timestamp::from_second(seconds as i64).ok()?);
    let [month, day, hour, minute, second] =
        [utc.month(), utc.day(), utc.hour(), utc.minute(), utc.second()].map(|n| n as u8);
    Some(Cell::Date(utc.year() as u16, month, day, hour, minute, second, micros))
}

/// With its fraction it is one number, whose zero is in the middle of its range.
fn time(stored: &[u8]) -> Cell {
    let signed = big_endian(stored) as i64 - (1 << (8 * stored.len() - 1));
    let (size, fraction_bytes) = (signed.unsigned_abs(), stored.len() - 3);
    let (clock, fraction) = (size >> (8 * fraction_bytes), size % (1 << (8 * fraction_bytes)));
    let (hours, minutes, seconds) =
        ((clock >> 12) as u32, (clock >> 6 & 63) as u8, (clock & 63) as u8);
    Cell::Time(
        signed < 0,
        hours / 24,
        (hours % 24) as u8,
        minutes,
        seconds,
        micros(fraction, fraction_bytes),
    )
}

/// Groups of nine digits, counted outwards from the point. The first bit is set, and a negative number
/// then has every bit inverted.
fn decimal(stored: &[u8], whole_digits: u8, scale: u8) -> Option<String> {
    let is_negative = stored.first()? & 0x80 == 0;
    let mut plain: Vec<_> =
        stored.iter().map(|byte| if is_negative { !byte } else { *byte }).collect();
    plain[0] ^= 0x80;
    let mut bytes = Bytes(&plain);
    let mut spell = |groups: Vec<u8>| {
        let spell = |digits: u8| {
            let number = big_endian(bytes.take(decimal_bytes(digits).into()).ok()?);
            Some(format!("{number:0width$}", width = digits.into()))
        };
        groups.into_iter().filter(|digits| *digits > 0).map(spell).collect::<Option<String>>()
    };
    let nines = |digits: u8| vec![9; usize::from(digits / 9)];
    let whole = spell([vec![whole_digits % 9], nines(whole_digits)].concat())?;
    let fraction = spell([nines(scale), vec![scale % 9]].concat())?;
    let (sign, point) = (if is_negative { "-" } else { "" }, if scale > 0 { "." } else { "" });
    Some(format!("{sign}0{whole}{point}{fraction}"))
}

/// As MariaDB spells it, which shortens even a single zero, unlike RFC 5952.
fn inet6(octets: [u8; 16]) -> String {
    let words = Ipv6Addr::from(octets).segments();
    let zeros_from = |start: usize| words[start..].iter().take_while(|word| **word == 0).count();
    let (start, zeros) = (0..8)
        .rev()
        .map(|start| (start, zeros_from(start)))
        .max_by_key(|run| run.1)
        .unwrap_or_default();
    let spell =
        |words: &[u16]| Vec::from_iter(words.iter().map(|word| format!("{word:x}"))).join(":");
    let inet4 = Ipv4Addr::new(octets[12], octets[13], octets[14], octets[15]);
    match (start, zeros) {
        (_, 0) => spell(&words),
        (0, 6) => format!("::{inet4}"),
        (0, 5) if words[5] == 0xffff => format!("::ffff:{inet4}"),
        _ => format!("{}::{}", spell(&words[..start]), spell(&words[start + zeros..])),
    }
}
