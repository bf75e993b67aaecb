//! One PUSH record.

use std::borrow::Cow;

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::document;

const MAX_ID_BYTES: usize = 1_024;

/// One document, or its deletion, as a client has sent it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Record<'a> {
    pub(crate) id: Cow<'a, str>,
    pub(crate) action: Action,
    /// `None` for a deletion.
    pub(crate) json: Option<Cow<'a, str>>,
}

/// What a record is for.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE", try_from = "String")]
pub enum Action {
    /// It replaces the whole document.
    #[default]
    Update,
    /// It deletes the document.
    Delete,
    /// It is part of a full load, and yields to any update or delete since that began.
    Dump,
}

impl TryFrom<String> for Action {
    type Error = &'static str;

    fn try_from(name: String) -> Result<Self, Self::Error> {
        let all = [("update", Self::Update), ("delete", Self::Delete), ("dump", Self::Dump)];
        let found = all.into_iter().find(|(known, _)| known.eq_ignore_ascii_case(&name));
        found.map(|(_, action)| action).ok_or("`action` must be UPDATE, DELETE or DUMP")
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
#[expect(dead_code, reason = "the fields that order nothing are accepted, and not kept")]
pub(super) struct Sent<'a> {
    #[serde(borrow)]
    id: &'a RawValue,
    /// `rea dump` prints the other name.
    #[serde(borrow, alias = "doc")]
    data: Option<&'a RawValue>,
    action: Option<Action>,
    timestamp: Option<IgnoredAny>,
    trace_id: Option<IgnoredAny>,
    version: Option<IgnoredAny>,
}

impl<'a> Record<'a> {
    /// `action` is for one that names none.
    pub(super) fn new(sent: Sent<'a>, action: Action) -> Result<Self, String> {
        if action == Action::Dump && sent.action.is_some_and(|own| own != action) {
            return Err("the records of a load take no `action` but DUMP; another could undo a newer update".into());
        }
        let (id, action) = (id(sent.id)?, sent.action.unwrap_or(action));
        let json = match (action, sent.data) {
            (Action::Delete, _) => None,
            (_, None) => {
                return Err(format!(
                    r#"record {id:?} has no `data`; to delete it, add "action": "DELETE""#
                ));
            }
            (_, Some(data)) => Some(
                document::accept(data)
                    .map_err(|problem| format!("the `data` of {id:?} {problem}"))?,
            ),
        };
        Ok(Self { id, action, json })
    }
}

pub(crate) fn require_id(id: &str) -> Result<(), String> {
    match id.len() {
        1..=MAX_ID_BYTES => Ok(()),
        bytes => Err(format!("an id has {bytes} bytes, and must have 1 to {MAX_ID_BYTES}")),
    }
}

/// A whole number stands for its digits, however many they are.
fn id(raw: &RawValue) -> Result<Cow<'_, str>, String> {
    #[derive(Deserialize)]
    struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

    let json = raw.get();
    let id = match json.trim_start_matches('-').bytes().all(|byte| byte.is_ascii_digit()) {
        true => json.into(),
        false => {
            serde_json::from_str::<Text<'_>>(json)
                .map_err(|_| "an id must be text or a whole number")?
                .0
        }
    };
    require_id(&id).map(|()| id)
}

/// Reads ids, each of which is text or a whole number.
pub fn parse_ids(ids: &[&RawValue]) -> Result<Vec<String>, String> {
    ids.iter().map(|raw| id(raw).map(Cow::into_owned)).collect()
}
