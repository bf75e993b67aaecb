//! Reads through the alias, or one generation. Nothing filters `_source`, as the engine would then round its numbers.

use async_trait::async_trait;
use reqwest::StatusCode;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::bulk::engine_id;
use super::generation::Generation;
use super::mapping::{ID_FIELD, mapped_fields};
use super::query;
use crate::sink::engine::search::{self, Paths};
use crate::sink::engine::{Answer, Client, Result, envelope};
use crate::sink::{Document, Hit, Hits, Ids, IndexReader, Page};

/// The engine's default `max_result_window`.
const MAX_PAGE: usize = 10_000;
/// Their size is not known before they are read.
const DOCUMENTS_PER_PAGE: usize = 1_000;

pub(super) struct Reader {
    pub client: Client,
    pub name: String,
}

#[derive(Deserialize)]
struct Found {
    hits: FoundHits,
}

#[derive(Deserialize)]
struct FoundHits {
    #[serde(default)]
    total: Value,
    hits: Vec<Stored>,
}

#[derive(Deserialize)]
struct Stored {
    #[serde(rename = "_id", default)]
    engine_id: String,
    #[serde(rename = "_score")]
    score: Option<f32>,
    #[serde(rename = "_source")]
    source: Option<Box<RawValue>>,
    #[serde(default)]
    sort: Vec<Value>,
    error: Option<Value>,
}

impl Stored {
    /// A document that rea did not write has only its `_id`.
    fn id(&self) -> &str {
        self.sort.last().and_then(Value::as_str).unwrap_or(&self.engine_id)
    }
}

impl Reader {
    async fn ask(&self, path: &str, body: &Value) -> Result<Answer<'_>> {
        let answer = self.client.post(&format!("{}/{path}", self.name), body).await?;
        if answer.lacks_index() { Err(self.client.not_built(&self.name)) } else { Ok(answer) }
    }

    /// A page that silently lacked a shard would look like the whole truth.
    async fn ask_all_shards(&self, body: &Value) -> Result<Answer<'_>> {
        self.ask("_search?allow_partial_search_results=false", body).await
    }

    async fn find<T: DeserializeOwned>(&self, body: Value) -> Result<T> {
        self.ask_all_shards(&body).await?.read()
    }

    fn document(&self, stored: &Stored) -> Result<Document> {
        let unreadable =
            || self.client.unavailable("a document has no `_source`; check the mapping");
        let (_, doc) = envelope::unwrap(stored.source.as_ref().ok_or_else(unreadable)?, &[])
            .map_err(|_| unreadable())?;
        Ok(Document { id: stored.id().into(), doc })
    }

    async fn own_page(
        &self,
        after: Option<&str>,
        size: usize,
        source: bool,
    ) -> Result<Vec<Stored>> {
        let follows = after.map(|after| json!({ "range": { ID_FIELD: { "gt": after } } }));
        let found = self.find::<Found>(json!({
            "query": follows.unwrap_or_else(has_id),
            "sort": [by_id()],
            "size": size,
            // Without `_id`, no stored document has to be unpacked.
            "stored_fields": if source { "_source" } else { "_none_" },
            "track_total_hits": false,
        }));
        Ok(found.await?.hits.hits)
    }

    /// The first ids of those that rea wrote.
    pub async fn own_ids(&self, count: usize) -> Result<Vec<String>> {
        Ok(self.own_page(None, count, false).await?.iter().map(|it| it.id().into()).collect())
    }

    /// All that match, which rea did not write as they are.
    async fn strays(&self, query: Value, source: bool) -> Result<Vec<Stored>> {
        let body = json!({ "query": query, "size": MAX_PAGE, "_source": source });
        let found = self.find::<Found>(body).await?.hits.hits;
        if found.len() == MAX_PAGE {
            return Err(self.client.refused(format!(
                "`{}` holds {MAX_PAGE} or more documents that rea did not write; run `rea rebuild`",
                self.name
            )));
        }
        Ok(found)
    }
}

fn lacks_id() -> Value {
    json!({ "bool": { "must_not": has_id() } })
}

fn has_id() -> Value {
    json!({ "exists": { "field": ID_FIELD } })
}

fn by_id() -> Value {
    json!({ ID_FIELD: { "order": "asc", "unmapped_type": "keyword" } })
}

#[async_trait]
impl IndexReader for Reader {
    async fn search(&self, query: &str, page: Page) -> Result<Hits> {
        let generation = Generation::all_behind(&self.client, &self.name).await?.pop();
        let generation = generation.ok_or_else(|| self.client.not_built(&self.name))?;
        let fields = mapped_fields(&generation.mappings);
        let paths = Paths::new(fields.iter().map(|field| field.name.clone()));
        let body = json!({
            "query": query::compile(&paths.parse(query)?, &fields, &paths)?,
            "sort": ["_score", by_id()],
            "from": page.offset,
            "size": page.limit,
            "track_total_hits": true,
        });
        let answer = self.ask_all_shards(&body).await?;
        if answer.status == StatusCode::BAD_REQUEST && !answer.fault().code.starts_with("index_") {
            return Err(search::refused(&answer));
        }
        let FoundHits { total, hits } = answer.read::<Found>()?.hits;
        let hit = |stored: &Stored| {
            let Document { id, doc } = self.document(stored)?;
            Ok(Hit { id, score: stored.score.unwrap_or_default(), doc })
        };
        let total = total["value"].as_u64().ok_or_else(|| answer.strange())?;
        paths.explain(Hits { total, hits: hits.iter().map(hit).collect::<Result<_>>()? })
    }

    async fn get(&self, id: &str) -> Result<Option<Document>> {
        let found = self.get_many(&[id.into()]).await?.pop().flatten();
        Ok(found.map(|doc| Document { id: id.into(), doc }))
    }

    async fn get_many(&self, ids: &[String]) -> Result<Vec<Option<Box<RawValue>>>> {
        #[derive(Deserialize)]
        struct Got {
            docs: Vec<Stored>,
        }
        // In a path, an id such as `..` would not arrive.
        let body = json!({ "ids": Vec::from_iter(ids.iter().map(|id| engine_id(id))) });
        let answer = self.ask("_mget", &body).await?;
        let Got { docs } = answer.read()?;
        if docs.len() != ids.len() {
            return Err(answer.strange());
        }
        let read = |stored: Stored| match (&stored.error, &stored.source) {
            (Some(error), _) => Err(self.client.unavailable(self.client.fault(error).reason)),
            (None, None) => Ok(None),
            (None, Some(_)) => Ok(Some(self.document(&stored)?.doc)),
        };
        docs.into_iter().map(read).collect()
    }

    /// It holds no state in the engine, so it can go on after any pause.
    async fn ids(&self, from: Option<&str>, count: usize) -> Result<Ids> {
        let page = self.own_page(from, count.min(MAX_PAGE), false).await?;
        let mut ids = Vec::from_iter(page.iter().map(|stored| stored.id().to_owned()));
        let next = ids.last().filter(|_| ids.len() == count.min(MAX_PAGE)).cloned();
        // A copy of a document has that one's `_rea`, under an `_id` of its own.
        let misfiled = json!({ "bool": {
            "filter": [has_id(), { "range": { ID_FIELD: { "gt": from, "lte": next } } }],
            "must_not": { "ids": { "values": Vec::from_iter(ids.iter().map(|id| engine_id(id))) } },
        } });
        let kinds = Vec::from_iter([misfiled].into_iter().chain(from.is_none().then(lacks_id)));
        let strays = self.strays(json!({ "bool": { "should": kinds } }), false).await?;
        ids.dedup();
        ids.extend(strays.into_iter().map(|stray| stray.engine_id));
        Ok(Ids { ids, next })
    }

    async fn documents(&self, after: Option<&str>, limit: usize) -> Result<Vec<Document>> {
        let size = limit.min(DOCUMENTS_PER_PAGE);
        let (mut page, strays) =
            tokio::try_join!(self.own_page(after, size, true), self.strays(lacks_id(), true))?;
        page.extend(strays.into_iter().filter(|stray| Some(stray.id()) > after));
        page.sort_by(|a, b| a.id().cmp(b.id()));
        page.iter().take(size).map(|stored| self.document(stored)).collect()
    }

    async fn count(&self) -> Result<u64> {
        let answer = self.ask_all_shards(&json!({ "size": 0, "track_total_hits": true })).await?;
        answer.read::<Found>()?.hits.total["value"].as_u64().ok_or_else(|| answer.strange())
    }
}
