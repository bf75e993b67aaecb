//! The values of key and link columns, and the ids that are made of them.

use std::fmt::Write;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

/// Stored in the log, so its variants keep their order. It is only carried from the database back
/// to the database, which alone decides what is equal.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Value {
    Null,
    Integer(i64),
    /// The bits of an `f64`.
    Real(u64),
    Text(String),
    Binary(Vec<u8>),
    /// Stored as text, but not UTF-8.
    BrokenText(Vec<u8>),
    /// Any column's value in its JSON form, as a source's `tail` gives it. Never stored.
    Json(String),
}

/// The values of one key or one link, a column each.
pub(crate) type Values = SmallVec<Value, 1>;

/// These two forms name rows that cannot have a document, so that they can be parked.
const NULL_PART: &str = "\\N";
const BROKEN_TEXT_PREFIX: &str = "\\B";

impl Value {
    fn write_id_part(&self, id: &mut String) {
        // Writing to a string cannot fail.
        let _ = match self {
            Self::Null => id.write_str(NULL_PART),
            Self::Integer(number) => write!(id, "{number}"),
            Self::Real(bits) => write!(id, "{:?}", f64::from_bits(*bits)),
            Self::Text(text) | Self::Json(text) => id.write_str(text),
            Self::Binary(bytes) => id.write_str(&BASE64_STANDARD.encode(bytes)),
            Self::BrokenText(bytes) => {
                write!(id, "{BROKEN_TEXT_PREFIX}{}", BASE64_STANDARD.encode(bytes))
            }
        };
    }

    /// Every value whose part of an id is exactly `part`.
    pub fn readings(part: &str) -> SmallVec<Self, 3> {
        let binary = |text| BASE64_STANDARD.decode(text).ok();
        let number = match part.parse::<i64>() {
            Ok(number) => Some(Self::Integer(number)),
            Err(_) => {
                part.parse::<f64>().ok().filter(|n| !n.is_nan()).map(|n| Self::Real(n.to_bits()))
            }
        };
        let broken = part.strip_prefix(BROKEN_TEXT_PREFIX).and_then(binary);
        let others = [
            number.filter(|number| id_of(std::slice::from_ref(number)) == part),
            binary(part).map(Self::Binary),
            (part == NULL_PART).then_some(Self::Null),
            broken.filter(|bytes| str::from_utf8(bytes).is_err()).map(Self::BrokenText),
        ];
        others.into_iter().flatten().chain([Self::Text(part.into())]).collect()
    }
}

pub(crate) fn write_json(json: &mut Vec<u8>, value: impl Serialize) {
    serde_json::to_writer(json, &value).expect("plain values can be written to a vector");
}

/// Writes JSON text on one line, with its numbers as they are spelled. `None` if it is not JSON.
pub(crate) fn write_json_text(json: &mut Vec<u8>, text: &str) -> Option<()> {
    serde_json::from_str::<serde::de::IgnoredAny>(text).ok()?;
    let (mut is_in_string, mut is_escaped) = (false, false);
    json.extend(text.bytes().filter(|byte| {
        is_in_string ^= *byte == b'"' && !is_escaped;
        is_escaped = *byte == b'\\' && !is_escaped;
        is_in_string || !byte.is_ascii_whitespace()
    }));
    Some(())
}

/// The primary key as text. The parts of a composite one are joined by `:`, with `:` and `\` escaped.
pub(crate) fn id_of(key: &[Value]) -> String {
    let mut id = String::new();
    if let [only] = key {
        only.write_id_part(&mut id);
        return id;
    }
    for (index, value) in key.iter().enumerate() {
        let mut part = String::new();
        value.write_id_part(&mut part);
        id += if index > 0 { ":" } else { "" };
        id += &part.replace('\\', "\\\\").replace(':', "\\:");
    }
    id
}

/// Undoes the joining. `None` if no key of that many columns has this id.
pub(crate) fn parts_of(id: &str, columns: usize) -> Option<SmallVec<String, 1>> {
    if columns == 1 {
        return Some([id.into()].into());
    }
    let mut parts = SmallVec::from([String::new()]);
    let mut letters = id.chars();
    while let Some(letter) = letters.next() {
        match letter {
            ':' => parts.push(String::new()),
            '\\' => parts.last_mut()?.push(letters.next()?),
            _ => parts.last_mut()?.push(letter),
        }
    }
    (parts.len() == columns).then_some(parts)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn composite_ids_escape_their_separators() {
        let key = [Value::Text("a:b".into()), Value::Integer(-7), Value::Text("c\\".into())];
        assert_eq!(id_of(&key), r"a\:b:-7:c\\");
        assert_eq!(id_of(&key[..1]), "a:b");
        assert_eq!(parts_of(&id_of(&key), 3).unwrap()[..], ["a:b", "-7", "c\\"]);
        assert_eq!(parts_of("a:b", 3), None);
    }

    #[test]
    fn every_value_is_among_the_readings_of_its_id() {
        let reals =
            [1.0, -0.0, 1e300, 0.1, f64::INFINITY].map(|real| Value::Real(f64::to_bits(real)));
        let texts = ["", "007", "\\N", "é"].map(|text| Value::Text(text.into()));
        let bytes =
            [Value::Binary(vec![]), Value::Binary(vec![0, 255]), Value::BrokenText(vec![255])];
        for value in [&reals[..], &texts, &bytes, &[Value::Null, Value::Integer(i64::MIN)]].concat()
        {
            let id = id_of(std::slice::from_ref(&value));
            let readings = Value::readings(&id);
            assert!(readings.contains(&value), "{value:?}");
            assert!(readings.iter().all(|reading| id_of(std::slice::from_ref(reading)) == id));
        }
    }
}
