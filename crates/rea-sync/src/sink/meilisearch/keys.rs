//! What rea keeps in `_rea`: the primary key, and the part of the index that a document is in.
//!
//! An index has no place for notes, so the *name* of its primary key says who owns it, which
//! generation it is and which settings it got. That is set in the step that creates the index,
//! travels with it through a swap, and no change of settings can remove it.

use std::fmt::Write;
use std::hash::Hasher;

use percent_encoding::percent_decode_str;
use serde_json::{Value, json};

use crate::sink::engine::{Owner, digest};

/// Covers all in this file.
pub(super) const FORMAT: u64 = 1;
/// Filters compare only numbers, so paging goes by a hash of the id.
pub(super) const PART_FIELD: &str = "_rea.part";
pub(super) const PARTS: u64 = 1 << 14;

const KEY_PREFIX: &str = "_rea.";
const MAX_KEY_BYTES: usize = 511;
/// No encoded id begins so.
const HASHED_PREFIX: &str = "__";

pub(super) struct Mark {
    pub generation: u32,
    /// A digest.
    pub settings: String,
    pub owner: Owner,
}

fn versioned(primary_key: &str) -> Option<(u64, &str)> {
    let (format, rest) =
        primary_key.strip_prefix(KEY_PREFIX)?.strip_prefix('v')?.split_once('-')?;
    Some((format.parse().ok()?, rest))
}

pub(super) fn format(primary_key: &str) -> Option<u64> {
    Some(versioned(primary_key)?.0)
}

impl Mark {
    pub fn primary_key(&self) -> String {
        let Self { generation, settings, owner: Owner { deployment, database } } = self;
        format!("{KEY_PREFIX}v{FORMAT}-{generation}-{settings}-{deployment}-{database}")
    }

    pub fn parse(primary_key: &str) -> Option<Self> {
        let (generation, rest) = versioned(primary_key)?.1.split_once('-')?;
        let (settings, rest) = rest.split_once('-')?;
        let (deployment, database) = rest.rsplit_once('-')?;
        let owner = Owner { deployment: deployment.into(), database: database.into() };
        Some(Self { generation: generation.parse().ok()?, settings: settings.into(), owner })
    }
}

/// A key may hold letters, digits, `-` and `_`. Any other byte, and `_`, becomes `_` and two
/// hexadecimal digits. An id that is then empty or too long is hashed, and stored beside its key.
pub(super) fn key(id: &str) -> String {
    let mut key = String::with_capacity(id.len());
    for byte in id.bytes() {
        if byte.is_ascii_alphanumeric() || byte == b'-' {
            key.push(byte.into());
        } else {
            let _ = write!(key, "_{byte:02X}");
        }
    }
    if (1..=MAX_KEY_BYTES).contains(&key.len()) {
        key
    } else {
        HASHED_PREFIX.to_owned() + &digest(id)
    }
}

pub(super) fn part(id: &str) -> u64 {
    let mut hasher = fnv::FnvHasher::default();
    hasher.write(id.as_bytes());
    hasher.finish() % PARTS
}

/// A document's `_rea`.
pub(super) fn notes(primary_key: &str, id: &str) -> Value {
    let key = key(id);
    let mut notes = json!({ primary_key.trim_start_matches(KEY_PREFIX): key, "part": part(id) });
    if key.starts_with(HASHED_PREFIX) {
        notes["id"] = id.into();
    }
    notes
}

/// The real id, from a document's `_rea`.
pub(super) fn id(notes: &Value) -> Option<String> {
    if let Some(id) = notes["id"].as_str() {
        return Some(id.into());
    }
    let (_, key) = notes.as_object()?.iter().find(|(name, _)| name.starts_with('v'))?;
    let key = key.as_str().map_or_else(|| key.to_string(), |key| key.replace('_', "%"));
    Some(percent_decode_str(&key).decode_utf8_lossy().into())
}

/// The engine also takes a field that has the primary key's whole name, dot and all.
pub(super) fn id_under_flat_key(document: &str) -> Option<String> {
    let fields: serde_json::Map<String, Value> = serde_json::from_str(document).ok()?;
    let notes =
        fields.iter().filter_map(|(name, key)| Some((name.strip_prefix(KEY_PREFIX)?, key.clone())));
    id(&notes.collect())
}
