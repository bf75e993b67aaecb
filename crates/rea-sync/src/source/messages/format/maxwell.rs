//! Maxwell's JSON: a row to a message.

use serde::Deserialize;

use super::{Edit, Notice, Row, What, parse, unknown_kind};

#[derive(Deserialize)]
struct Message {
    database: String,
    table: Option<String>,
    #[serde(rename = "type")]
    kind: String,
    /// Of a row, in seconds.
    ts: Option<i64>,
    data: Option<Row>,
    old: Option<Row>,
    primary_key_columns: Option<Vec<String>>,
}

/// Its record's key is `{"database": …, "table": …, "pk.id": 1}`, or `[database, table, [{"id": 1}]]`.
fn key_columns(key: &[u8]) -> Option<Vec<String>> {
    if let Ok((_, _, parts)) = serde_json::from_slice::<(String, String, Vec<Row>)>(key) {
        return Some(parts.into_iter().flat_map(Row::into_keys).collect());
    }
    let names = serde_json::from_slice::<Row>(key).ok()?.into_keys();
    Some(names.filter_map(|name| name.strip_prefix("pk.").map(String::from)).collect())
}

pub(super) fn read(key: Option<&[u8]>, json: &[u8]) -> Result<Option<Notice>, String> {
    let Message { database, table, kind, ts, data, old, primary_key_columns } =
        parse("Maxwell", json)?;
    let row = data.filter(|_| table.is_some()).ok_or("it has no `data`, or names no table");
    let what = match &*kind {
        "insert" | "bootstrap-insert" => What::Rows(vec![Edit::insert(row?)]),
        "update" => What::Rows(vec![Edit::update(old, row?)]),
        "delete" => What::Rows(vec![Edit::delete(row?)]),
        "table-drop" => What::Drop,
        "table-create" | "table-alter" | "database-drop" => What::Definition,
        "bootstrap-start" | "bootstrap-complete" | "database-create" | "database-alter" => {
            return Ok(None);
        }
        other => return Err(unknown_kind(other)),
    };
    Ok(Some(Notice {
        qualifier: Some(database),
        database: None,
        table: table.unwrap_or_default(),
        key: primary_key_columns.or_else(|| key_columns(key?)).unwrap_or_default(),
        committed_ms: ts
            .filter(|_| matches!(what, What::Rows(_)))
            .map(|seconds| seconds.saturating_mul(1_000)),
        xid: None,
        what,
    }))
}
