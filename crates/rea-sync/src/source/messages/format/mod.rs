//! One message of another tool, as what it says of one table.

mod canal;
mod debezium;
mod maxwell;
mod rea;

use indexmap::IndexMap;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;

use crate::config::Format;

/// Values keep their spelling, so no number loses a digit.
pub(super) type Row = IndexMap<String, Box<RawValue>>;

pub(super) struct Notice {
    /// Its schema if the database has those, or else its database. `None` if `table` says all.
    pub qualifier: Option<String>,
    /// For telling apart databases that have the same schemas.
    pub database: Option<String>,
    /// Empty if it may concern any.
    pub table: String,
    /// The columns of the primary key, if it names them.
    pub key: Vec<String>,
    pub committed_ms: Option<i64>,
    /// PostgreSQL's.
    pub xid: Option<u32>,
    pub what: What,
}

pub(super) enum What {
    Rows(Vec<Edit>),
    /// As `Rows`, but with only their keys, as they were too large.
    Cut(Vec<Edit>),
    Truncate,
    /// As `Truncate`, of the rows whose messages are in the same partition.
    TruncatePartition,
    Drop,
    Definition,
    /// The text of a statement that changes rows, which may or may not follow.
    Statement,
}

#[derive(Default)]
pub(super) struct Edit {
    /// Of a delete, what is known of the row. Of an update, a column that it lacks is as in `after`.
    pub before: Option<Row>,
    pub after: Option<Row>,
    /// The columns that `after` lacks as they are large, and are as they were.
    pub unchanged: Vec<String>,
}

/// `None` for a message that says nothing of rows, such as a heartbeat. The error quotes none of it.
pub(super) fn read(
    format: Format,
    key: Option<&[u8]>,
    value: Option<&[u8]>,
) -> Result<Option<Notice>, String> {
    // A tombstone only follows the delete that it stands for.
    let Some(value) = value else { return Ok(None) };
    let value = value.strip_prefix("\u{feff}".as_bytes()).unwrap_or(value);
    if !value.trim_ascii_start().starts_with(b"{") {
        return Err(match format {
            Format::Canal => {
                "it is no JSON object; for protobuf, set canal.mq.flatMessage = true in canal"
            }
            Format::Debezium => {
                "it is no JSON object; for Avro, have Debezium use the JsonConverter"
            }
            Format::Maxwell | Format::Rea => "it is no JSON object",
        }
        .into());
    }
    match format {
        Format::Canal => canal::read(value),
        Format::Debezium => debezium::read(key, value),
        Format::Maxwell => maxwell::read(key, value),
        Format::Rea => rea::read(key, value),
    }
}

fn parse<T: DeserializeOwned>(tool: &str, json: &[u8]) -> Result<T, String> {
    serde_json::from_slice(json).map_err(|error| {
        let said = error.to_string();
        // Its words for a value of the wrong type would quote a row.
        let cause = if said.starts_with("invalid") && error.is_data() {
            format!("a value has the wrong type at column {}", error.column())
        } else {
            said
        };
        format!("it is no message of {tool}: {cause}; check `format`")
    })
}

fn unknown_kind(kind: &str) -> String {
    format!("its kind {:?} is unknown", &kind[..kind.floor_char_boundary(40)])
}

fn raw(value: impl serde::Serialize) -> Box<RawValue> {
    serde_json::value::to_raw_value(&value).expect("plain values have a form in JSON")
}

/// `None` unless it is a string.
pub(super) fn text(value: &RawValue) -> Option<String> {
    serde_json::from_str(value.get()).ok()
}

/// Tools change the letter case of names, and Maxwell may drop their underscores.
pub(super) fn find<'a>(row: &'a Row, column: &str) -> Option<&'a RawValue> {
    let letters = |name: &str| {
        String::from_iter(name.chars().filter(|it| *it != '_').flat_map(char::to_lowercase))
    };
    let alike =
        || row.iter().find(|(name, _)| letters(name) == letters(column)).map(|(_, value)| value);
    row.get(column).or_else(alike).map(Box::as_ref)
}

impl Edit {
    fn insert(row: Row) -> Self {
        Self { after: Some(row), ..Self::default() }
    }

    fn update(before: Option<Row>, after: Row) -> Self {
        Self { before: Some(before.unwrap_or_default()), after: Some(after), unchanged: Vec::new() }
    }

    fn delete(row: Row) -> Self {
        Self { before: Some(row), ..Self::default() }
    }

    /// The old row's value.
    pub fn old(&self, column: &str) -> Option<&RawValue> {
        find(self.before.as_ref()?, column).or_else(|| self.new_value(column))
    }

    pub fn new_value(&self, column: &str) -> Option<&RawValue> {
        find(self.after.as_ref()?, column)
    }
}
