//! canal's flat JSON. It sends every value as text; numbers and bytes get their own forms back here.

use std::collections::HashMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::{Edit, Notice, Row, What, parse, raw, text, unknown_kind};

/// Codes of `java.sql.Types`.
const NUMBERS: [i32; 10] = [-7, -6, -5, 2, 3, 4, 5, 6, 7, 8];
const BYTES: [i32; 4] = [-4, -3, -2, 2004];

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Message {
    database: Option<String>,
    table: Option<String>,
    #[serde(rename = "type")]
    kind: String,
    pk_names: Option<Vec<String>>,
    es: Option<i64>,
    sql: Option<String>,
    sql_type: Option<HashMap<String, i32>>,
    mysql_type: Option<HashMap<String, String>>,
    data: Option<Vec<Row>>,
    old: Option<Vec<Option<Row>>>,
}

impl Message {
    fn retype(&self, mut row: Row) -> Row {
        for (column, value) in &mut row {
            let Some((code, text)) =
                self.sql_type.as_ref().and_then(|types| types.get(column)).zip(text(value))
            else {
                continue;
            };
            let declared = self.mysql_type.as_ref().and_then(|types| types.get(column));
            let declares =
                |word| declared.is_some_and(|declared| declared.to_lowercase().contains(word));
            // These come as an ordinal and a bit mask, which are no numbers to search by.
            if NUMBERS.contains(code) && !declares("enum(") && !declares("set(") {
                let number =
                    text.parse::<f64>().ok().and_then(|_| RawValue::from_string(text).ok());
                number.into_iter().for_each(|number| *value = number);
            } else if BYTES.contains(code) && !declares("text") {
                // A letter of ISO 8859-1 for each byte.
                *value =
                    raw(BASE64_STANDARD
                        .encode(Vec::from_iter(text.chars().map(|letter| letter as u8))));
            }
        }
        row
    }

    fn changes_rows(&self) -> bool {
        let verb =
            self.sql.as_deref().and_then(|sql| sql.split_whitespace().next()).unwrap_or_default();
        ["insert", "update", "delete", "replace"]
            .iter()
            .any(|known| known.eq_ignore_ascii_case(verb))
    }
}

pub(super) fn read(json: &[u8]) -> Result<Option<Notice>, String> {
    let mut message: Message = parse("canal", json)?;
    let (data, old) = (message.data.take(), message.old.take().unwrap_or_default());
    let rows = || {
        Ok::<_, String>(data.ok_or("it has no `data`")?.into_iter().map(|row| message.retype(row)))
    };
    let what = match &*message.kind {
        "INSERT" | "INIT" => What::Rows(rows()?.map(Edit::insert).collect()),
        "DELETE" => What::Rows(rows()?.map(Edit::delete).collect()),
        "UPDATE" => {
            let mut old = old.into_iter().map(|row| Some(message.retype(row?)));
            What::Rows(rows()?.map(|row| Edit::update(old.next().flatten(), row)).collect())
        }
        "TRUNCATE" => What::Truncate,
        "ERASE" => What::Drop,
        "CREATE" | "ALTER" | "RENAME" => What::Definition,
        "QUERY" if message.changes_rows() => What::Statement,
        "QUERY" | "CINDEX" | "DINDEX" | "GTID" | "XACOMMIT" | "XAROLLBACK" | "MHEARTBEAT" => {
            return Ok(None);
        }
        other => return Err(unknown_kind(other)),
    };
    if matches!(what, What::Rows(_)) && message.table.as_ref().is_none_or(String::is_empty) {
        return Err("it names no table".into());
    }
    Ok(Some(Notice {
        qualifier: message.database,
        database: None,
        table: message.table.unwrap_or_default(),
        key: message.pk_names.unwrap_or_default(),
        committed_ms: message.es,
        xid: None,
        what,
    }))
}
