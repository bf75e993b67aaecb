//! Adds `_rea` to a document and takes it off again, leaving all other values byte for byte.

use std::fmt;

use serde::Serialize;
use serde::de::{Deserializer, IgnoredAny, MapAccess, Visitor};
use serde_json::Value;
use serde_json::value::RawValue;

use crate::plan::RESERVED_FIELD;
use crate::value::write_json;

/// Appends the object `json`, with `notes` as its first field, and a line end.
pub fn wrap(body: &mut Vec<u8>, notes: impl Serialize, json: &str) {
    let fields = json.trim_start().strip_prefix('{').unwrap_or(json);
    body.push(b'{');
    write_json(body, RESERVED_FIELD);
    body.push(b':');
    write_json(body, notes);
    if !fields.trim_start().starts_with('}') {
        body.push(b',');
    }
    body.extend(fields.as_bytes());
    body.push(b'\n');
}

/// The notes, or null; and the document without them, and without the fields that the engine `added`.
pub fn unwrap(stored: &RawValue, added: &[&str]) -> serde_json::Result<(Value, Box<RawValue>)> {
    serde_json::Deserializer::from_str(stored.get()).deserialize_map(Unwrapper { added })
}

struct Unwrapper<'a> {
    added: &'a [&'a str],
}

impl<'de> Visitor<'de> for Unwrapper<'_> {
    type Value = (Value, Box<RawValue>);

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a document")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<Self::Value, A::Error> {
        let (mut notes, mut kept) = (Value::Null, Vec::new());
        while let Some(name) = fields.next_key::<String>()? {
            if name == RESERVED_FIELD {
                notes = fields.next_value()?;
            } else if self.added.contains(&name.as_str()) {
                fields.next_value::<IgnoredAny>()?;
            } else {
                kept.push(format!("{}:{}", Value::from(name), fields.next_value::<&RawValue>()?));
            }
        }
        // A document that someone else wrote may have line ends, which JSON allows only between tokens.
        let document = format!("{{{}}}", kept.join(",")).replace(['\n', '\r'], " ");
        Ok((notes, RawValue::from_string(document).map_err(serde::de::Error::custom)?))
    }
}
