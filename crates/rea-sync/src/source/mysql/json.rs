//! Fields' values in their JSON forms.

use std::io::Write;

use base64::prelude::{BASE64_STANDARD, Engine};
use mysql_async::Value as Cell;

use super::form::Form;
use crate::value::{write_json, write_json_text};

/// `cell` is as a prepared query gives the column. The error says what is wrong with it.
pub(super) fn write(json: &mut Vec<u8>, form: &Form, cell: &Cell) -> Result<(), &'static str> {
    match (cell, form) {
        (Cell::NULL, _) | (Cell::Int(0) | Cell::UInt(0), Form::Year) => json.extend(b"null"),
        (Cell::Int(number), Form::Boolean) => write_json(json, *number != 0),
        (Cell::Int(number), _) => write_json(json, number),
        (Cell::UInt(number), _) => write_json(json, number),
        (Cell::Float(number), _) => write_json(json, number),
        (Cell::Double(number), _) => write_json(json, number),
        (Cell::Date(year, month, day, ..), _) if !is_on_the_calendar(*year, *month, *day) => {
            json.extend(b"null")
        }
        (Cell::Date(..) | Cell::Time(..), _) => write_json(json, time(form, cell)),
        (Cell::Bytes(bytes), Form::Bit { .. }) => write_json(json, big_endian(bytes)),
        (Cell::Bytes(bytes), Form::Binary | Form::Opaque) => {
            write_json(json, BASE64_STANDARD.encode(bytes))
        }
        (Cell::Bytes(bytes), _) => {
            let text = str::from_utf8(bytes).map_err(|_| "is not valid UTF-8")?;
            match form {
                Form::Decimal { .. } => write_decimal(json, text)?,
                Form::Json(_) => write_json_text(json, text).ok_or("is not valid JSON")?,
                Form::Set(..) => write_json(json, Vec::from_iter(text.split_terminator(','))),
                _ => write_json(json, text),
            }
        }
    }
    Ok(())
}

/// Besides zero dates, a lax mode lets in the likes of `2021-00-00` and `2021-02-31`.
fn is_on_the_calendar(year: u16, month: u8, day: u8) -> bool {
    jiff::civil::Date::new(year as i16, month as i8, day as i8).is_ok()
}

pub(super) fn big_endian(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0, |number, byte| number << 8 | u64::from(*byte))
}

/// `None` if the cell holds no date or time.
pub(super) fn time(form: &Form, cell: &Cell) -> Option<String> {
    let clock = |hours: u32, minutes: u8, seconds: u8, micros: u32| {
        let fraction = format!(".{micros:06}");
        let fraction = fraction.trim_end_matches('0').trim_end_matches('.');
        format!("{hours:02}:{minutes:02}:{seconds:02}{fraction}")
    };
    match *cell {
        Cell::Date(year, month, day, hour, minute, second, micros) => {
            let date = format!("{year:04}-{month:02}-{day:02}");
            let zone = match form {
                Form::Date => return Some(date),
                Form::Timestamp => "Z",
                _ => "",
            };
            Some(format!("{date}T{}{zone}", clock(hour.into(), minute, second, micros)))
        }
        Cell::Time(is_negative, days, hours, minutes, seconds, micros) => {
            let sign = if is_negative { "-" } else { "" };
            Some(format!("{sign}{}", clock(days * 24 + u32::from(hours), minutes, seconds, micros)))
        }
        _ => None,
    }
}

/// Without the leading zeros of `ZEROFILL`, which JSON forbids.
pub(super) fn write_decimal(json: &mut Vec<u8>, text: &str) -> Result<(), &'static str> {
    let (sign, digits) = text.strip_prefix('-').map_or(("", text), |digits| ("-", digits));
    let (whole, fraction) = digits.split_once('.').unwrap_or((digits, "0"));
    if [whole, fraction]
        .iter()
        .any(|part| part.is_empty() || !part.bytes().all(|b| b.is_ascii_digit()))
    {
        return Err("is not a decimal number");
    }
    let zeros = whole.len() - whole.trim_start_matches('0').len().max(1);
    // Writing to a vector cannot fail.
    let _ = write!(json, "{sign}{}", &digits[zeros..]);
    Ok(())
}
