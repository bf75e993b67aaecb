//! One request to `_bulk`, and the judging of each item of its answer.

use std::borrow::Cow;
use std::collections::BTreeMap;

use reqwest::{Method, StatusCode};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;

use super::blame::Blame;
use super::lease::can_overtake;
use super::witnesses;
use crate::sink::Write;
use crate::sink::engine::{Answer, Client, Failure, Fault, Field, Result, Sent, digest, envelope};
use crate::value::write_json;

const MAX_ID_BYTES: usize = 512;
const HASHED_ID_PREFIX: &str = "_rea:";

/// The `_id` of a document: its id, unless the engine would refuse the whole request for that.
pub(super) fn engine_id(id: &str) -> Cow<'_, str> {
    if (1..=MAX_ID_BYTES).contains(&id.len()) && !id.starts_with(HASHED_ID_PREFIX) {
        return id.into();
    }
    format!("{HASHED_ID_PREFIX}{}", digest(id)).into()
}

pub(super) struct Bulk<'a> {
    pub client: &'a Client,
    /// The fields whose words are copied to `_rea.text`.
    pub untyped: &'a [Field],
}

/// What the holder of the lease must learn of a turn's requests.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Aftermath {
    /// Whether more may come of one, or the alias may be gone.
    pub is_unsettled: bool,
    /// The highest version that something else has given a document.
    pub overtaken: Option<u64>,
    /// Whether the last documents failed for want of an ingest pipeline.
    pub missed_pipeline: Option<bool>,
    /// A few ids that the index now holds.
    pub witnesses: Vec<String>,
}

#[derive(Serialize)]
struct Notes<'a> {
    id: &'a str,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    text: BTreeMap<String, Vec<String>>,
}

#[derive(Deserialize)]
struct Items {
    items: Vec<Item>,
}

#[derive(Deserialize)]
struct Item {
    #[serde(rename = "index", alias = "delete")]
    outcome: Outcome,
}

#[derive(Deserialize)]
struct Outcome {
    status: u16,
    /// Deleting what is not there gives 404, and no error.
    error: Option<Box<Value>>,
}

impl Bulk<'_> {
    /// No version may be used twice.
    pub async fn send(
        &self,
        alias: &str,
        version: u64,
        writes: &[Write],
        aftermath: &mut Aftermath,
    ) -> Result<Sent> {
        let was_unsettled = std::mem::replace(&mut aftermath.is_unsettled, true);
        let answer = bulk(self.client, alias, self.body(writes, version)).await?;
        if let 401 | 403 | 413 | 429 = answer.status.as_u16() {
            aftermath.is_unsettled = was_unsettled;
            let is_too_large = answer.status == StatusCode::PAYLOAD_TOO_LARGE;
            return if is_too_large { Ok(Sent::TooLarge) } else { Err(answer.failure()) };
        }
        let Items { items } = answer.read()?;
        if items.len() != writes.len() {
            return Err(answer.strange());
        }
        let (mut failures, mut is_settled) = (Vec::new(), true);
        let (mut spoiled, mut missed_pipeline) = (None, false);
        for (place, Item { outcome: Outcome { status, error } }) in items.into_iter().enumerate() {
            let is_done =
                (200..300).contains(&status) || (status == 404 && writes[place].json.is_none());
            if is_done && error.is_none() {
                continue;
            }
            let status = StatusCode::from_u16(status).map_err(|_| answer.strange())?;
            let error = error.unwrap_or_default();
            let blame = Blame::of(status, &error);
            let failure = self.judge(status, blame, &self.client.fault(&error), aftermath);
            missed_pipeline |= blame == Blame::MissingPipeline;
            is_settled &= matches!(failure, Failure::Rejected(_))
                || blame == Blame::MissingPipeline
                || matches!(status.as_u16(), 403 | 429);
            match failure {
                Failure::Rejected(reason) if blame == Blame::SomeDocument => spoiled = Some(reason),
                failure => failures.push((place, failure)),
            }
        }
        aftermath.is_unsettled = was_unsettled || !is_settled;
        if writes.iter().any(|write| write.json.is_some()) {
            aftermath.missed_pipeline = Some(missed_pipeline);
        }
        if spoiled.is_none() && failures.is_empty() {
            let held = writes.iter().filter(|write| write.json.is_some());
            let every = writes.len().div_ceil(witnesses::WANTED);
            aftermath.witnesses = held.step_by(every).map(|write| write.id.clone()).collect();
        }
        Ok(spoiled.map_or(Sent::Judged(failures), Sent::Spoiled))
    }

    fn body(&self, writes: &[Write], version: u64) -> Vec<u8> {
        let ending = format!(",\"version\":{version},\"version_type\":\"external\"}}}}\n");
        let mut body = Vec::with_capacity(writes.iter().map(Write::request_bytes).sum());
        for Write { id, json } in writes {
            let action =
                if json.is_some() { r#"{"index":{"_id":"# } else { r#"{"delete":{"_id":"# };
            body.extend(action.as_bytes());
            write_json(&mut body, engine_id(id));
            body.extend(ending.as_bytes());
            if let Some(json) = json {
                envelope::wrap(&mut body, Notes { id, text: self.untyped_text(json) }, json);
            }
        }
        body
    }

    fn untyped_text(&self, json: &str) -> BTreeMap<String, Vec<String>> {
        let text = |field: &Field| {
            let mut found = Vec::new();
            collect_text(json, &field.path, &mut found);
            (!found.is_empty()).then(|| (field.dotted(), found))
        };
        self.untyped.iter().filter_map(text).collect()
    }

    fn judge(
        &self,
        status: StatusCode,
        blame: Blame,
        fault: &Fault,
        aftermath: &mut Aftermath,
    ) -> Failure {
        let Fault { code, reason } = fault;
        // No version is sent twice, so a conflict is never with a write of ours that is newer.
        if status == StatusCode::CONFLICT {
            let current = reason.rsplit_once("current version [");
            let current = current.and_then(|(_, rest)| rest.split_once(']')?.0.parse().ok());
            if current.is_some_and(|current| !can_overtake(current)) {
                return Failure::Rejected(format!(
                    "{reason}; something else wrote it, so delete it in the engine, and replay it"
                ));
            }
            aftermath.overtaken = aftermath.overtaken.max(current);
            return Failure::Passing(self.client.unavailable(format!(
                "something else has written a document ({reason}), which rea now writes again; \
                 let nothing but rea write to this index"
            )));
        }
        match blame {
            Blame::Document | Blame::SomeDocument => Failure::Rejected(format!("{code}: {reason}")),
            Blame::MissingPipeline | Blame::Engine => {
                Failure::Passing(self.client.failure(status, fault))
            }
        }
    }
}

/// The strings, numbers and booleans in `json`, but for keys. It goes by tokens, since a parser
/// fails on numbers beyond a double and on deep nesting.
fn collect_values(json: &str, found: &mut Vec<String>) {
    let is_between = |letter: char| "{}[],:".contains(letter) || letter.is_ascii_whitespace();
    let mut rest = json.trim_start_matches(is_between);
    while !rest.is_empty() {
        let (token, after) = rest.split_at(if rest.starts_with('"') {
            let mut is_escaped = true;
            let end = rest.bytes().position(|byte| {
                let ends = byte == b'"' && !is_escaped;
                is_escaped = byte == b'\\' && !is_escaped;
                ends
            });
            end.map_or(rest.len(), |end| end + 1)
        } else {
            rest.find(is_between).unwrap_or(rest.len())
        });
        if token != "null" && !after.trim_start().starts_with(':') {
            // What is no string, or has half of a surrogate pair, is taken as it is written.
            let text = token.starts_with('"').then(|| serde_json::from_str(token).ok());
            found.push(text.flatten().unwrap_or_else(|| token.into()));
        }
        rest = after.trim_start_matches(is_between);
    }
}

/// The strings, numbers and booleans at `path` and below it.
fn collect_text(json: &str, path: &[String], found: &mut Vec<String>) {
    let Some((name, rest)) = path.split_first() else { return collect_values(json, found) };
    if let Ok(items) = serde_json::from_str::<Vec<&RawValue>>(json) {
        items.iter().for_each(|item| collect_text(item.get(), path, found));
    } else if let Ok(fields) = serde_json::from_str::<BTreeMap<String, &RawValue>>(json)
        && let Some(value) = fields.get(name)
    {
        collect_text(value.get(), rest, found);
    }
}

async fn bulk<'a>(client: &'a Client, alias: &str, body: Vec<u8>) -> Result<Answer<'a>> {
    let path =
        format!("{alias}/_bulk?require_alias=true&filter_path=items.*.status,items.*.error,error");
    client.send(Method::POST, &path, "application/x-ndjson", body).await
}

pub(super) async fn refresh<'a>(client: &'a Client, alias: &str) -> Result<Answer<'a>> {
    client.send(Method::POST, &format!("{alias}/_refresh"), "application/json", Vec::new()).await
}

/// Writes to an alias that does not exist, which can change nothing.
pub(super) async fn require_right_to_write(client: &Client, unused_alias: &str) -> Result<()> {
    let answer = bulk(client, unused_alias, b"{\"index\":{\"_id\":\"1\"}}\n{}\n".into()).await?;
    answer.require_right("write documents")?;
    let items = answer.read::<Items>().map_or(Vec::new(), |answer| answer.items);
    match items.into_iter().next().map(|item| item.outcome) {
        Some(Outcome { status: 403, error: Some(error) }) => {
            Err(client.failure(StatusCode::FORBIDDEN, &client.fault(&error)))
        }
        _ => Ok(()),
    }
}
