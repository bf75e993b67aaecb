//! What another rea publishes.

use indexmap::IndexMap;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::{Edit, Notice, Row, What, parse, unknown_kind};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Message {
    database: Option<String>,
    table: String,
    #[serde(rename = "type")]
    kind: String,
    timestamp: Option<i64>,
    content: Row,
    #[serde(default)]
    changed: IndexMap<String, Difference>,
    #[serde(default)]
    is_cut: bool,
    #[serde(default)]
    unchanged: Vec<String>,
}

#[derive(Deserialize)]
struct Difference {
    before: Box<RawValue>,
}

#[derive(Deserialize)]
struct Key {
    key: Row,
}

pub(super) fn read(key: Option<&[u8]>, json: &[u8]) -> Result<Option<Notice>, String> {
    let Message { database, table, kind, timestamp, content, changed, is_cut, unchanged } =
        parse("rea", json)?;
    let before =
        changed.into_iter().map(|(column, difference)| (column, difference.before)).collect();
    let rows = if is_cut { What::Cut } else { What::Rows };
    let what = match &*kind {
        "INSERT" => rows(vec![Edit { unchanged, ..Edit::insert(content) }]),
        "UPDATE" => rows(vec![Edit { unchanged, ..Edit::update(Some(before), content) }]),
        "DELETE" => What::Rows(vec![Edit::delete(content)]),
        "TRUNCATE" => What::TruncatePartition,
        other => return Err(unknown_kind(other)),
    };
    let key = key.and_then(|key| serde_json::from_slice::<Key>(key).ok());
    let key = key.into_iter().flat_map(|it| it.key.into_keys()).collect();
    Ok(Some(Notice {
        qualifier: None,
        database,
        table,
        key,
        committed_ms: timestamp,
        xid: None,
        what,
    }))
}
