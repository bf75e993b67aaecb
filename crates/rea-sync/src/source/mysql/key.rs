//! Key and link values, on their way from a row and back into a query.
//!
//! A query selects them as the binlog holds them: text as its bytes, a label as its number. Both then
//! pass through [`read`], so the two cannot differ.

use base64::prelude::{BASE64_STANDARD, Engine};
use mysql_async::Value as Cell;

use super::connection::{hex, quote};
use super::form::Form;
use super::json;
use super::schema::Table;
use crate::error::{Error, Result};
use crate::value::{Value, write_json};

/// Fails if a column cannot be a key or a link.
pub(super) fn require_linkable(table: &Table, column: &str) -> Result<()> {
    let problem = match table.form(column) {
        Form::Json(_) | Form::Opaque => "values of its type cannot be looked up; join on another column".into(),
        Form::Text(collation) if collation.charset.is_none() => format!(
            "rea does not know its character set, {}; run: ALTER TABLE {} CONVERT TO CHARACTER SET utf8mb4;",
            collation.charset_name,
            table.sql()
        ),
        Form::Enum(collation, labels) | Form::Set(collation, labels)
            if matches!(&*collation.charset_name, "utf8mb4" | "utf16" | "utf16le" | "utf32" | "gb18030")
                && labels.iter().any(|label| label.contains('?')) =>
        {
            "a label holds `?` or an emoji, which the server's catalog shows alike; make it a VARCHAR".into()
        }
        _ => return Ok(()),
    };
    Err(Error::Blocked(format!(
        "`{column}` of `{}` cannot be a key or a link, as {problem}",
        table.name
    )))
}

pub(super) fn selection(form: &Form, column: &str) -> String {
    match form {
        Form::Text(_) => format!("CAST({column} AS BINARY)"),
        Form::Enum(..) | Form::Set(..) => format!("CAST({column} AS UNSIGNED)"),
        _ => column.into(),
    }
}

/// `None` if the cell is of another type than the catalog says.
pub(super) fn read(form: &Form, cell: &Cell) -> Option<Value> {
    let unsigned = |number: u64| {
        i64::try_from(number).map_or_else(|_| Value::Text(number.to_string()), Value::Integer)
    };
    let spelled = |write: &dyn Fn(&mut Vec<u8>) -> bool| {
        let mut json = Vec::new();
        write(&mut json).then(|| String::from_utf8(json).ok())?
    };
    Some(match (form, cell) {
        (_, Cell::NULL) => Value::Null,
        (Form::Boolean | Form::Integer { .. } | Form::Year, Cell::Int(number)) => {
            Value::Integer(*number)
        }
        (Form::Integer { .. } | Form::Year, Cell::UInt(number)) => unsigned(*number),
        (Form::Bit { .. }, Cell::Bytes(bytes)) => unsigned(json::big_endian(bytes)),
        (Form::Decimal { .. }, Cell::Bytes(_))
        | (Form::Float, Cell::Float(_))
        | (Form::Double, Cell::Double(_)) => {
            let text = spelled(&|json| json::write(json, form, cell).is_ok())?;
            text.parse().map_or(Value::Text(text), Value::Integer)
        }
        (Form::Date | Form::DateTime | Form::Timestamp, Cell::Date(..))
        | (Form::Time, Cell::Time(..)) => Value::Text(json::time(form, cell)?),
        (Form::Text(collation), Cell::Bytes(bytes)) => match collation.charset?.decode(bytes) {
            Some(text) => Value::Text(text),
            None => Value::BrokenText(bytes.clone()),
        },
        (Form::Enum(..) | Form::Set(..), Cell::Int(number)) => {
            Value::Text(labels(form, *number as u64)?)
        }
        (Form::Enum(..) | Form::Set(..), Cell::UInt(number)) => Value::Text(labels(form, *number)?),
        (Form::Binary, Cell::Bytes(bytes)) => Value::Binary(bytes.clone()),
        (Form::Uuid | Form::Inet4 | Form::Inet6, Cell::Bytes(text)) => {
            Value::Text(str::from_utf8(text).ok()?.into())
        }
        _ => return None,
    })
}

/// What an enum's or a set's number stands for.
pub(super) fn labels(form: &Form, number: u64) -> Option<String> {
    match form {
        // A lax mode stores this in place of a wrong label.
        Form::Enum(..) if number == 0 => Some(String::new()),
        Form::Enum(_, labels) => labels.get(usize::try_from(number - 1).ok()?).cloned(),
        Form::Set(_, labels) => {
            let chosen = labels.iter().enumerate().filter(|(bit, _)| number >> bit & 1 == 1);
            Some(chosen.map(|(_, label)| label.as_str()).collect::<Vec<_>>().join(","))
        }
        _ => None,
    }
}

/// The value that a part of an id stands for, if the column can hold it.
pub(super) fn from_id(form: &Form, part: &str) -> Option<Value> {
    let value = match form {
        Form::Binary => Value::Binary(BASE64_STANDARD.decode(part).ok()?),
        Form::Text(collation) => {
            let is_broken = |value: &Value| matches!((value, collation.charset), (Value::BrokenText(bytes), Some(charset)) if charset.decode(bytes).is_none());
            let broken =
                part.strip_prefix("\\B").and_then(|rest| BASE64_STANDARD.decode(rest).ok());
            broken
                .map(Value::BrokenText)
                .filter(is_broken)
                .unwrap_or_else(|| Value::Text(part.into()))
        }
        Form::Boolean
        | Form::Integer { .. }
        | Form::Bit { .. }
        | Form::Year
        | Form::Decimal { .. } => {
            part.parse().map_or_else(|_| Value::Text(part.into()), Value::Integer)
        }
        _ => Value::Text(part.into()),
    };
    argument(form, &value).map(|_| value)
}

/// What is sent for a value. Its text is ASCII.
pub(super) enum Argument {
    Signed(i64),
    Unsigned(u64),
    Text(String),
}

impl Argument {
    pub fn write_json(&self, json: &mut Vec<u8>) {
        match self {
            Self::Signed(number) => write_json(json, number),
            Self::Unsigned(number) => write_json(json, number),
            Self::Text(text) => write_json(json, text),
        }
    }

    pub fn to_cell(&self) -> Cell {
        match self {
            Self::Signed(number) => Cell::Int(*number),
            Self::Unsigned(number) => Cell::UInt(*number),
            Self::Text(text) => text.into(),
        }
    }
}

/// `None` if the column can hold no such value, as when it was logged before the type was changed.
pub(super) fn argument(form: &Form, value: &Value) -> Option<Argument> {
    let made_of = |text: &str, others: &str| {
        let fits = text.chars().all(|letter| letter.is_ascii_digit() || others.contains(letter));
        (fits && !text.is_empty()).then(|| Argument::Text(text.into()))
    };
    let finite = |number: f64| number.is_finite().then(|| Argument::Text(format!("{number:e}")));
    let number_of = |label: &str, labels: &[String]| labels.iter().position(|known| known == label);
    match (form, value) {
        (Form::Boolean | Form::Integer { is_unsigned: false, .. }, Value::Integer(number)) => {
            Some(Argument::Signed(*number))
        }
        (Form::Integer { .. } | Form::Bit { .. } | Form::Year, Value::Integer(number)) => {
            u64::try_from(*number).ok().map(Argument::Unsigned)
        }
        (Form::Integer { is_unsigned: true, .. } | Form::Bit { .. }, Value::Text(text)) => {
            text.parse().ok().map(Argument::Unsigned)
        }
        (Form::Decimal { .. }, Value::Integer(number)) => Some(Argument::Text(number.to_string())),
        (Form::Decimal { .. }, Value::Text(text)) => made_of(text, "-."),
        (Form::Float, Value::Text(text)) => finite(text.parse::<f32>().ok()?.into()),
        (Form::Double, Value::Text(text)) => finite(text.parse().ok()?),
        (Form::Date | Form::DateTime | Form::Timestamp | Form::Time, Value::Text(text)) => {
            made_of(&text.trim_end_matches('Z').replace('T', " "), "-:. ")
        }
        (Form::Text(collation), Value::Text(text)) => {
            Some(Argument::Text(hex(&collation.charset?.encode(text)?)))
        }
        (Form::Text(_), Value::BrokenText(bytes)) | (Form::Binary, Value::Binary(bytes)) => {
            Some(Argument::Text(hex(bytes)))
        }
        (Form::Enum(_, labels), Value::Text(text)) => {
            let number = number_of(text, labels).map(|place| place as u64 + 1);
            number.or(text.is_empty().then_some(0)).map(Argument::Unsigned)
        }
        (Form::Set(_, labels), Value::Text(text)) => {
            let bits = text.split_terminator(',').map(|label| Some(1 << number_of(label, labels)?));
            bits.into_iter()
                .try_fold(0, |all, bit: Option<u64>| Some(all | bit?))
                .map(Argument::Unsigned)
        }
        (Form::Uuid | Form::Inet4 | Form::Inet6, Value::Text(text)) => made_of(text, "abcdef-:."),
        _ => None,
    }
}

/// The SQL type that holds an [`Argument`].
pub(super) fn argument_type(form: &Form) -> &'static str {
    match form {
        _ if form.is_unsigned() => "BIGINT UNSIGNED",
        Form::Boolean | Form::Integer { .. } => "BIGINT",
        Form::Text(_) | Form::Binary => "LONGTEXT CHARACTER SET latin1",
        _ => "VARCHAR(255) CHARACTER SET latin1",
    }
}

/// SQL that makes a value of the column's type from an [`Argument`].
pub(super) fn operand(form: &Form, argument: &str) -> String {
    let target = match form {
        _ if form.is_unsigned() => "UNSIGNED",
        Form::Text(collation) => {
            return format!("CONVERT(UNHEX({argument}) USING {})", quote(&collation.charset_name));
        }
        Form::Binary => return format!("UNHEX({argument})"),
        Form::Decimal { precision, scale } => &format!("DECIMAL({precision}, {scale})"),
        Form::Float | Form::Double => "DOUBLE",
        Form::Date => "DATE",
        Form::DateTime | Form::Timestamp => "DATETIME(6)",
        Form::Time => "TIME(6)",
        Form::Uuid => "UUID",
        Form::Inet4 => "INET4",
        Form::Inet6 => "INET6",
        _ => "SIGNED",
    };
    // MySQL would give a bare `?` the target's type, by a conversion that drops a time's days.
    let is_number = form.is_unsigned() || target == "SIGNED";
    if is_number {
        format!("CAST({argument} AS {target})")
    } else {
        format!("CAST(CONCAT({argument}) AS {target})")
    }
}
