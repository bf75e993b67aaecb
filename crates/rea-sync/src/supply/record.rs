//! PUSH records, from JSON Lines or a JSON array.

use std::borrow::Cow;
use std::cell::Cell;
use std::fmt;
use std::io::{self, BufRead, Read};

use serde::de::{self, Deserializer as _, IgnoredAny, SeqAccess};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Deserializer, de::Read as JsonRead};

use super::document;
use crate::error::{Error, Result};

const MAX_ID_BYTES: usize = 1_024;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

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
#[serde(
    deny_unknown_fields,
    rename_all = "camelCase",
    expecting = r#"a record such as {"id": "1", "data": {…}}"#
)]
#[expect(dead_code, reason = "the fields that order nothing are accepted, and not kept")]
struct Sent<'a> {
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
    /// Reads one record. `action` is for one that names none.
    pub fn parse(json: &'a str, action: Action) -> Result<Self, String> {
        if !json.trim_start().starts_with('{') {
            return Err(r#"a record must be like {"id": "1", "data": {…}}"#.into());
        }
        let sent: Sent<'_> = serde_json::from_str(json).map_err(|error| without_place(&error))?;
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

    /// Reads JSON Lines or a JSON array. The error names the first bad record's line, and the cause.
    pub fn parse_all(body: &'a [u8], action: Action) -> Result<Vec<Self>> {
        let body = body.strip_prefix(BYTE_ORDER_MARK).unwrap_or(body);
        let line_at = |offset: usize| 1 + memchr::memchr_iter(b'\n', &body[..offset]).count();
        let text = str::from_utf8(body)
            .map_err(|error| at(line_at(error.valid_up_to()), "this is not UTF-8"))?;
        let (mut records, is_array) = (Vec::new(), text.trim_ascii_start().starts_with('['));
        let each = |raw: &'a RawValue| {
            let line = || line_at(raw.get().as_ptr() as usize - body.as_ptr() as usize);
            records.push(Self::parse(raw.get(), action).map_err(|problem| at(line(), &problem))?);
            Ok(())
        };
        split(Deserializer::from_str(text), is_array, each).map(|()| records)
    }
}

/// As [`Record::parse_all`], for input of any size. `each` gets the text of each record that is sound.
pub fn read_records(
    mut input: impl BufRead,
    action: Action,
    mut each: impl FnMut(Box<RawValue>) -> Result<()>,
) -> Result<()> {
    let unreadable =
        |error: io::Error| Error::Invalid(format!("the records cannot be read: {error}"));
    if input.fill_buf().map_err(unreadable)?.starts_with(BYTE_ORDER_MARK) {
        input.consume(BYTE_ORDER_MARK.len());
    }
    let mut leading = Vec::new();
    let first = loop {
        match input.fill_buf().map_err(unreadable)?.first().copied() {
            Some(space) if space.is_ascii_whitespace() => leading.push(space),
            other => break other,
        }
        input.consume(1);
    };
    let line_ends = Cell::new(0);
    let counted = Counted { input: (&leading[..]).chain(input), line_ends: &line_ends };
    split(Deserializer::from_reader(counted), first == Some(b'['), |raw: Box<RawValue>| {
        let first_line = || 1 + line_ends.get() - raw.get().matches('\n').count();
        Record::parse(raw.get(), action).map_err(|problem| at(first_line(), &problem))?;
        each(raw)
    })
}

/// The parser reads a byte at a time, and none beyond an object's end.
struct Counted<'a, R> {
    input: R,
    line_ends: &'a Cell<usize>,
}

impl<R: Read> Read for Counted<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.input.read(buffer)?;
        self.line_ends
            .update(|ends| ends + buffer[..count].iter().filter(|byte| **byte == b'\n').count());
        Ok(count)
    }
}

/// Gives `each` the items of an array, or else the values that follow each other.
fn split<'de, T: Deserialize<'de>>(
    mut parser: Deserializer<impl JsonRead<'de>>,
    is_array: bool,
    mut each: impl FnMut(T) -> Result<()>,
) -> Result<()> {
    struct Items<'a, T>(&'a mut dyn FnMut(T) -> bool);

    impl<'de, T: Deserialize<'de>> de::Visitor<'de> for Items<'_, T> {
        type Value = ();

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("an array of records")
        }

        fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
            while items.next_element()?.is_some_and(&mut *self.0) {}
            Ok(())
        }
    }

    let not_json = |error: serde_json::Error| {
        at(error.line(), &format!("this is not JSON: {}", without_place(&error)))
    };
    if !is_array {
        return parser.into_iter().try_for_each(|item| each(item.map_err(not_json)?));
    }
    let mut outcome = Ok(());
    let parsed = parser.deserialize_seq(Items(&mut |item| {
        outcome = each(item);
        outcome.is_ok()
    }));
    outcome?;
    parsed.and_then(|()| parser.end()).map_err(not_json)
}

fn at(line: usize, problem: &str) -> Error {
    Error::Invalid(format!("line {line}: {problem}"))
}

fn without_place(error: &serde_json::Error) -> String {
    const MAX_CHARS: usize = 300;
    let text = error.to_string();
    text.rsplit_once(" at line ")
        .map_or(&*text, |(cause, _)| cause)
        .chars()
        .take(MAX_CHARS)
        .collect()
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
