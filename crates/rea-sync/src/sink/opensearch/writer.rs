//! Writes by `_bulk`, and judges each item of its answer.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use async_trait::async_trait;
use reqwest::{Method, StatusCode};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;

use super::blame::Blame;
use super::generation::Generation;
use super::lease::Lease;
use super::mapping::copied_fields;
use super::witnesses::Witnesses;
use super::{OpenSearch, pipeline};
use crate::sink::Write;
use crate::sink::engine::{
    Answer, Client, Failure, Fault, Field, Result, Sent, Writer, digest, envelope,
};
use crate::value::write_json;

/// Smaller requests cost more for each document.
const FULL_REQUEST_BYTES: usize = 512 << 10;
const MAX_ID_BYTES: usize = 512;
const HASHED_ID_PREFIX: &str = "_rea:";

/// The `_id` of a document: its id, unless the engine would refuse the whole request for that.
pub(super) fn engine_id(id: &str) -> Cow<'_, str> {
    if (1..=MAX_ID_BYTES).contains(&id.len()) && !id.starts_with(HASHED_ID_PREFIX) {
        return id.into();
    }
    format!("{HASHED_ID_PREFIX}{}", digest(id)).into()
}

pub(super) struct BulkWriter {
    client: Client,
    lease: Lease,
    readers_alias: String,
    identity: String,
    is_outdated: bool,
    /// The fields whose words are copied to `_rea.text`.
    untyped: Vec<Field>,
    /// Whether the last document failed for want of an ingest pipeline.
    missed_pipeline: AtomicBool,
    pub witnesses: Witnesses,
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

impl BulkWriter {
    pub fn new(
        index: &OpenSearch,
        lease: Lease,
        generation: &Generation,
        fields: &[Field],
        is_outdated: bool,
    ) -> Self {
        Self {
            client: index.client.clone(),
            lease,
            readers_alias: index.name.clone(),
            identity: generation.copy(),
            is_outdated,
            untyped: copied_fields(fields, &generation.mappings),
            missed_pipeline: AtomicBool::new(false),
            witnesses: Witnesses::default(),
        }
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

    fn judge(&self, status: StatusCode, blame: Blame, fault: &Fault) -> Failure {
        let Fault { code, reason } = fault;
        // No version is sent twice, so a conflict is never with a write of ours that is newer.
        if status == StatusCode::CONFLICT {
            let current = reason.rsplit_once("current version [");
            let current = current.and_then(|(_, rest)| rest.split_once(']')?.0.parse().ok());
            if current.is_some_and(|current| !self.lease.overtake(current)) {
                return Failure::Rejected(format!(
                    "{reason}; something else wrote it, so delete it in the engine, and replay it"
                ));
            }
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

#[async_trait]
impl Writer for BulkWriter {
    fn identity(&self) -> String {
        self.identity.clone()
    }

    fn is_outdated(&self) -> bool {
        self.is_outdated
    }

    async fn send(&self, writes: &[Write]) -> Result<Sent> {
        self.witnesses.before(writes);
        let turn = self.lease.turn(&self.client).await?;
        let answer = bulk(&self.client, &turn.alias, self.body(writes, turn.version)).await?;
        if let 401 | 403 | 413 | 429 = answer.status.as_u16() {
            turn.settled();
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
            let failure = self.judge(status, blame, &self.client.fault(&error));
            missed_pipeline |= blame == Blame::MissingPipeline;
            is_settled &= matches!(failure, Failure::Rejected(_))
                || blame == Blame::MissingPipeline
                || matches!(status.as_u16(), 403 | 429);
            match failure {
                Failure::Rejected(reason) if blame == Blame::SomeDocument => spoiled = Some(reason),
                failure => failures.push((place, failure)),
            }
        }
        if is_settled {
            turn.settled();
        }
        if writes.iter().any(|write| write.json.is_some()) {
            self.missed_pipeline.store(missed_pipeline, Relaxed);
        }
        if spoiled.is_none() && failures.is_empty() {
            self.witnesses
                .add(writes.iter().filter(|write| write.json.is_some()).map(|write| &write.id));
        }
        Ok(spoiled.map_or(Sent::Judged(failures), Sent::Spoiled))
    }

    async fn refresh(&self) -> Result<()> {
        let turn = self.lease.turn(&self.client).await?;
        let answer: Value = refresh(&self.client, &turn.alias).await?.read()?;
        turn.settled();
        if answer["_shards"]["failed"] != 0 || answer["_shards"]["successful"] == 0 {
            return Err(self
                .client
                .unavailable("a shard does not answer; check the cluster's health"));
        }
        Ok(())
    }

    async fn probe(&self) -> Result<bool> {
        let found = self.lease.verify(&self.client).await?;
        self.lease.remember().await?;
        self.witnesses.require_any(&self.client, &found.name).await?;
        let was_missed = self.missed_pipeline.load(Relaxed);
        pipeline::require_all(&self.client, &found.settings, was_missed).await?;
        Ok(found.aliases.contains_key(&self.readers_alias))
    }

    fn preferred_bytes(&self) -> usize {
        FULL_REQUEST_BYTES
    }
}
