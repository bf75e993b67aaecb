//! What a document from outside must be, before any sink sees it.

use std::borrow::Cow;
use std::collections::BTreeMap;

use serde::de::IgnoredAny;
use serde_json::value::RawValue;

use crate::plan::RESERVED_FIELD;
use crate::value::write_json_text;

const MAX_BYTES: usize = 8 << 20;
const MAX_DEPTH: usize = 64;

/// The document on one line, with its numbers as they are spelled; or what is wrong with it.
pub(super) fn accept(document: &RawValue) -> Result<Cow<'_, str>, String> {
    let json = document.get();
    if !json.starts_with('{') {
        return Err("is not a JSON object".into());
    }
    if json.len() > MAX_BYTES {
        return Err(format!("has {} bytes, and the limit is {} MiB", json.len(), MAX_BYTES >> 20));
    }
    // Most documents pass each test by a plain search for bytes.
    let openings = memchr::memchr2_iter(b'{', b'[', json.as_bytes());
    if openings.take(MAX_DEPTH + 1).count() > MAX_DEPTH && depth(json) > MAX_DEPTH {
        return Err(format!("is nested more than {MAX_DEPTH} deep"));
    }
    if let Some(half) = lone_surrogate(json) {
        return Err(format!("has \\u{half:x}, which is half of a character"));
    }
    if json.contains(RESERVED_FIELD) || json.contains("\\u00") {
        let fields = serde_json::from_str::<BTreeMap<String, IgnoredAny>>(json).unwrap_or_default();
        let is_reserved = |name: &String| name.split('.').next() == Some(RESERVED_FIELD);
        if fields.keys().any(is_reserved) {
            return Err(format!("has the field `{RESERVED_FIELD}`, which is reserved; rename it"));
        }
    }
    if memchr::memchr2(b'\n', b'\r', json.as_bytes()).is_none() {
        return Ok(json.into());
    }
    let mut line = Vec::with_capacity(json.len());
    write_json_text(&mut line, json);
    Ok(String::from_utf8(line).expect("only spaces were taken out").into())
}

/// A parser lets one pass in text that it only skips, and no sink takes it.
fn lone_surrogate(json: &str) -> Option<u16> {
    let mut rest = json;
    while let Some(at) = rest.find('\\') {
        rest = &rest[at..];
        let before = rest.len();
        let units = std::iter::from_fn(|| {
            let digits;
            (digits, rest) = rest.strip_prefix("\\u")?.split_at_checked(4)?;
            u16::from_str_radix(digits, 16).ok()
        });
        if let Some(error) = char::decode_utf16(units).find_map(Result::err) {
            return Some(error.unpaired_surrogate());
        }
        if rest.len() == before {
            rest = rest.get(2..)?;
        }
    }
    None
}

/// Without recursion, since any depth may come.
fn depth(json: &str) -> usize {
    let (mut depth, mut deepest, mut is_in_string, mut bytes) = (0, 0, false, json.bytes());
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => drop(bytes.next()),
            b'"' => is_in_string = !is_in_string,
            b'{' | b'[' if !is_in_string => depth += 1,
            b'}' | b']' if !is_in_string => depth -= 1,
            _ => {}
        }
        deepest = deepest.max(depth);
    }
    deepest
}
