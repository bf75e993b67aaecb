//! Debezium's envelope, bare or with its schema. Only the schema tells a decimal from text, and a
//! date from a number; with one, they get the forms that rea gives them.

use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::civil::{DateTime, date};
use jiff::{SignedDuration, Timestamp};
use num_bigint::BigInt;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::{Edit, Notice, Row, What, parse, raw, text, unknown_kind};

const TOOL: &str = "Debezium";
/// Stands for a large value that an update has left as it was: in text, in bytes, and in a list of texts.
const UNAVAILABLE: [&str; 3] = [
    r#""__debezium_unavailable_value""#,
    r#""X19kZWJleml1bV91bmF2YWlsYWJsZV92YWx1ZQ==""#,
    r#"["__debezium_unavailable_value"]"#,
];
/// The topic router adds this to a key.
const ROUTED_FROM: &str = "__dbz__physicalTableIdentifier";
/// PostgreSQL's limit is 16,383 digits after the point.
const MAX_SCALE: usize = 1 << 14;

#[derive(Deserialize)]
struct Wrapped {
    schema: Option<Schema>,
    payload: Option<Box<RawValue>>,
}

#[derive(Deserialize)]
struct Schema {
    field: Option<String>,
    name: Option<String>,
    parameters: Option<Parameters>,
    fields: Option<Vec<Schema>>,
}

#[derive(Deserialize)]
struct Parameters {
    scale: Option<String>,
}

#[derive(Deserialize)]
struct Envelope {
    op: Option<String>,
    before: Option<Row>,
    after: Option<Row>,
    source: Option<Origin>,
    /// A change of schema has this.
    ddl: Option<Box<RawValue>>,
}

#[derive(Deserialize)]
struct Origin {
    db: Option<String>,
    schema: Option<String>,
    table: Option<String>,
    ts_ms: Option<i64>,
    #[serde(rename = "txId")]
    transaction: Option<Box<RawValue>>,
}

fn unwrapped<T: serde::de::DeserializeOwned>(json: &[u8]) -> Result<(Option<Schema>, T), String> {
    match serde_json::from_slice(json) {
        Ok(Wrapped { schema, payload: Some(payload) }) if payload.get().starts_with('{') => {
            Ok((schema, parse(TOOL, payload.get().as_bytes())?))
        }
        _ => Ok((None, parse(TOOL, json)?)),
    }
}

fn decimal(base64: &str, scale: usize) -> Option<Box<RawValue>> {
    let number = BigInt::from_signed_bytes_be(&BASE64_STANDARD.decode(base64).ok()?).to_string();
    let (sign, digits) = number.split_at(usize::from(number.starts_with('-')));
    let digits = "0".repeat((scale.min(MAX_SCALE) + 1).saturating_sub(digits.len())) + digits;
    let (whole, fraction) = digits.split_at_checked(digits.len().checked_sub(scale)?)?;
    RawValue::from_string(format!("{sign}{whole}{}{fraction}", if scale > 0 { "." } else { "" }))
        .ok()
}

impl Schema {
    fn part(&self, name: &str) -> Option<&Self> {
        self.fields.as_ref()?.iter().find(|part| part.field.as_deref() == Some(name))
    }

    fn convert(&self, value: &RawValue) -> Option<Box<RawValue>> {
        #[derive(Deserialize)]
        struct Scaled {
            scale: usize,
            value: String,
        }
        let time = |unit: fn(i64) -> SignedDuration| {
            let time = Timestamp::UNIX_EPOCH.checked_add(unit(value.get().parse().ok()?)).ok()?;
            Some(jiff::tz::TimeZone::UTC.to_datetime(time))
        };
        // MySQL's can also be a span of days.
        let is_first_day = |time: &DateTime| time.date() == date(1970, 1, 1);
        Some(match self.name.as_deref()?.rsplit('.').next()? {
            "Decimal" => {
                decimal(&text(value)?, self.parameters.as_ref()?.scale.as_ref()?.parse().ok()?)?
            }
            "VariableScaleDecimal" => {
                let Scaled { scale, value } = serde_json::from_str(value.get()).ok()?;
                decimal(&value, scale)?
            }
            "Date" => raw(time(|days| SignedDuration::from_secs(days.saturating_mul(86_400)))?
                .date()
                .to_string()),
            "Timestamp" => raw(time(SignedDuration::from_millis)?.to_string()),
            "MicroTimestamp" => raw(time(SignedDuration::from_micros)?.to_string()),
            "NanoTimestamp" => raw(time(SignedDuration::from_nanos)?.to_string()),
            "Time" => {
                raw(time(SignedDuration::from_millis).filter(is_first_day)?.time().to_string())
            }
            "MicroTime" => {
                raw(time(SignedDuration::from_micros).filter(is_first_day)?.time().to_string())
            }
            "Json" => RawValue::from_string(text(value)?).ok()?,
            _ => return None,
        })
    }
}

/// It leaves out what is unavailable.
fn plain(mut row: Row, schema: Option<&Schema>) -> Row {
    row.retain(|_, value| !UNAVAILABLE.contains(&value.get()));
    for (column, value) in &mut row {
        let converted = schema.and_then(|schema| schema.part(column)?.convert(value));
        converted.into_iter().for_each(|converted| *value = converted);
    }
    row
}

pub(super) fn read(key: Option<&[u8]>, json: &[u8]) -> Result<Option<Notice>, String> {
    let (schema, Envelope { op, before, after, source, ddl }) = unwrapped(json)?;
    let key =
        key.and_then(|key| unwrapped(key).ok()).map(|(schema, key)| plain(key, schema.as_ref()));
    let key = key.map(|mut key| {
        key.shift_remove(ROUTED_FROM);
        key
    });
    let unavailable =
        after.iter().flatten().filter(|(_, value)| UNAVAILABLE.contains(&value.get()));
    let unchanged = unavailable.map(|(column, _)| column.clone()).collect();
    let image =
        |row: Option<Row>, name| Some(plain(row?, schema.as_ref().and_then(|it| it.part(name))));
    let (before, after) =
        (image(before, "before"), image(after, "after").ok_or("it has no `after`"));
    let one = |edit| What::Rows(vec![edit]);
    let what = match op.as_deref() {
        Some("c" | "r") => one(Edit { unchanged, ..Edit::insert(after?) }),
        Some("u") => one(Edit { unchanged, ..Edit::update(before, after?) }),
        Some("d") => one(Edit::delete(before.or(key.clone()).ok_or("it deletes a row, and has neither `before` nor a key")?)),
        Some("t") => What::Truncate,
        Some("m") => return Ok(None),
        Some(other) => return Err(unknown_kind(other)),
        None if ddl.is_some() => What::Definition,
        None => return is_bookkeeping(json).then_some(None).ok_or_else(|| {
            "it has no `op`; rea needs the whole envelope, without ExtractNewRecordState; check `format`".into()
        }),
    };
    let source = source.ok_or("it has no `source`")?;
    if matches!(what, What::Rows(_)) && source.table.is_none() {
        return Err("it names no table".into());
    }
    Ok(Some(Notice {
        qualifier: source.schema.or(source.db.clone()),
        database: source.db,
        table: source.table.unwrap_or_default(),
        key: key.unwrap_or_default().into_keys().collect(),
        committed_ms: source.ts_ms,
        xid: source.transaction.and_then(|id| id.get().parse::<u64>().ok()).map(|id| id as u32),
        what,
    }))
}

/// A heartbeat, a transaction's beginning or end, or a tombstone in a wrapper.
fn is_bookkeeping(json: &[u8]) -> bool {
    unwrapped::<Row>(json).is_ok_and(|(_, fields)| {
        fields.keys().eq(["ts_ms"])
            || fields.get("payload").is_some_and(|payload| payload.get() == "null")
            || fields.contains_key("status") && fields.contains_key("event_count")
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn decimals_keep_their_sign_and_every_digit() {
        let read = |base64, scale| super::decimal(base64, scale).unwrap().get().to_owned();
        assert_eq!([read("MDk=", 2), read("+w==", 3), read("AA==", 0)], ["123.45", "-0.005", "0"]);
        assert_eq!(read("AQAAAAAAAAAAAAAAAAAAAAA=", 1), "34028236692093846346337460743176821145.6");
    }
}
