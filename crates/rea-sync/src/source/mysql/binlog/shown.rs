//! Any stored value in its JSON form, for showing whole rows.

use mysql_async::Value as Cell;
use mysql_async::binlog::jsonb::{self, JsonContainer, JsonDom, JsonNumber, JsonScalar};
use mysql_common::io::ParseBuf;

use crate::source::mysql::form::{Collation, Form};
use crate::source::mysql::{json, key};
use crate::value::{Value, write_json};

/// `cell` is as `cell::decode` gave it. `None` if it cannot be shown.
pub(super) fn show(form: &Form, cell: Cell) -> Option<Value> {
    let mut json = Vec::new();
    let decoded = |collation: &Collation, bytes: &[u8]| {
        let text = collation.charset.and_then(|charset| charset.decode(bytes));
        Cell::from(text.unwrap_or_else(|| String::from_utf8_lossy(bytes).into()))
    };
    match (form, &cell) {
        // A lax mode stores no bytes in place of a NULL that it may not store.
        (Form::Json(None), Cell::Bytes(bytes)) if bytes.is_empty() => json.extend(b"null"),
        (Form::Json(None), Cell::Bytes(bytes)) => {
            write_stored(
                &mut json,
                ParseBuf(bytes).parse::<jsonb::Value<'_>>(()).ok()?.parse().ok()?,
            )?;
        }
        (Form::Text(collation) | Form::Json(Some(collation)), Cell::Bytes(bytes)) => {
            json::write(&mut json, form, &decoded(collation, bytes)).ok()?;
        }
        (Form::Enum(..) | Form::Set(..), Cell::UInt(number)) => {
            json::write(&mut json, form, &key::labels(form, *number)?.into()).ok()?;
        }
        _ => json::write(&mut json, form, &cell).ok()?,
    }
    String::from_utf8(json).ok().map(Value::Json)
}

fn write_stored(json: &mut Vec<u8>, value: JsonDom) -> Option<()> {
    let (brackets, members): (_, Vec<_>) = match value {
        JsonDom::Container(JsonContainer::Array(items)) => {
            (b"[]", items.into_iter().map(|item| (None, item)).collect())
        }
        JsonDom::Container(JsonContainer::Object(members)) => {
            (b"{}", members.into_iter().map(|(name, value)| (Some(name), value)).collect())
        }
        // The library would make text of it.
        JsonDom::Scalar(JsonScalar::Number(JsonNumber::Decimal(number))) => {
            return json::write_decimal(json, &number.to_string()).ok();
        }
        JsonDom::Scalar(scalar) => {
            write_json(json, serde_json::Value::from(scalar));
            return Some(());
        }
    };
    json.push(brackets[0]);
    for (nth, (name, value)) in members.into_iter().enumerate() {
        json.extend((nth > 0).then_some(b','));
        if let Some(name) = name {
            write_json(json, name);
            json.push(b':');
        }
        write_stored(json, value)?;
    }
    json.push(brackets[1]);
    Some(())
}
