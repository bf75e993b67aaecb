//! A row's values as JSON. SQLite stores five types; the declared type says which form is meant.

use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::{Timestamp, civil};
use rusqlite::types::ValueRef;

use super::sql;
use crate::plan::{Column, ColumnKind};
use crate::value::{Value, write_json as write};

/// What to select for a column. JSON is checked and put on one line; a blob marks invalid JSON.
pub(super) fn selection(table: &str, column: &Column) -> String {
    let value = sql::column(table, &column.name);
    match column.kind {
        ColumnKind::Json => format!(
            "CASE WHEN typeof({value}) NOT IN ('text', 'blob') THEN {value} \
             WHEN json_valid({value}, 9) THEN json({value}) ELSE x'' END"
        ),
        _ => value,
    }
}

/// A value of the change table, which does not know its column's declared type.
pub(super) fn shown(value: ValueRef<'_>) -> Value {
    let mut json = Vec::new();
    match write_value(&mut json, value, ColumnKind::Plain) {
        Ok(()) => Value::Json(String::from_utf8_lossy(&json).into()),
        Err(_) => Value::Null,
    }
}

/// The error says what is wrong with the value.
pub(super) fn write_value(
    json: &mut Vec<u8>,
    value: ValueRef<'_>,
    kind: ColumnKind,
) -> Result<(), &'static str> {
    match (value, kind) {
        (ValueRef::Null, _) => json.extend(b"null"),
        (ValueRef::Integer(number), ColumnKind::Boolean) => write(json, number != 0),
        (ValueRef::Integer(number), _) => write(json, number),
        // In its shortest exact form; an infinity becomes null.
        (ValueRef::Real(number), _) => write(json, number),
        (ValueRef::Blob(_), ColumnKind::Json) => return Err("is not valid JSON"),
        (ValueRef::Blob(bytes), _) => write(json, BASE64_STANDARD.encode(bytes)),
        (ValueRef::Text(bytes), _) => {
            write_text(json, str::from_utf8(bytes).map_err(|_| "is not valid UTF-8")?, kind)
        }
    }
    Ok(())
}

/// Text that does not fit its declared type stays text.
fn write_text(json: &mut Vec<u8>, text: &str, kind: ColumnKind) {
    match kind {
        ColumnKind::Json => json.extend(text.as_bytes()),
        ColumnKind::Boolean if ["t", "true"].iter().any(|word| word.eq_ignore_ascii_case(text)) => {
            write(json, true)
        }
        ColumnKind::Boolean
            if ["f", "false"].iter().any(|word| word.eq_ignore_ascii_case(text)) =>
        {
            write(json, false)
        }
        ColumnKind::Date | ColumnKind::Timestamp if text.starts_with("0000-00-00") => {
            json.extend(b"null")
        }
        ColumnKind::Date | ColumnKind::Timestamp => {
            write(json, time(text, kind).as_deref().unwrap_or(text))
        }
        _ => write(json, text),
    }
}

fn time(text: &str, kind: ColumnKind) -> Option<String> {
    if let Ok(zoned) = text.parse::<Timestamp>() {
        return Some(zoned.to_string());
    }
    let local = text.parse::<civil::DateTime>().ok()?;
    let is_date = kind == ColumnKind::Date && local.time() == civil::Time::midnight();
    Some(if is_date { local.date().to_string() } else { local.to_string() })
}
