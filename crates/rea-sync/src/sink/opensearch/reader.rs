//! Reads through the alias, or one generation. Nothing filters `_source`, as the engine would then round its numbers.

use async_trait::async_trait;
use reqwest::StatusCode;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::generation::Generation;
use super::mapping::{ID_FIELD, mapped_fields};
use super::query;
use super::writer::engine_id;
use crate::sink::engine::search::{self, Paths};
use crate::sink::engine::{Answer, Client, Result, envelope};
use crate::sink::{Document, Hit, Hits, IndexReader, Page};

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

    /// In byte order of id. It holds no state in the engine, so it can go on after any pause.
    async fn page(&self, after: Option<&str>, size: usize, source: bool) -> Result<Vec<Stored>> {
        let (own, has_id) = (self.own_page(after, size, source), has_id());
        let others = self.find::<Found>(json!({
            "query": { "bool": { "must_not": has_id } },
            "size": MAX_PAGE,
            "_source": source,
        }));
        let (own, others) = tokio::try_join!(own, others)?;
        let (mut page, others) = (own, others.hits.hits);
        if others.len() == MAX_PAGE {
            return Err(self.client.unavailable(format!(
                "`{}` holds {MAX_PAGE} or more documents that rea did not write; delete those that \
                 have no field `{ID_FIELD}`",
                self.name
            )));
        }
        page.extend(others.into_iter().filter(|other| Some(other.id()) > after));
        page.sort_by(|a, b| a.id().cmp(b.id()));
        page.truncate(size);
        Ok(page)
    }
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

    async fn ids(&self, after: Option<&str>, limit: usize) -> Result<Vec<String>> {
        let mut ids = Vec::<String>::new();
        loop {
            let size = MAX_PAGE.min(limit - ids.len());
            let page = self.page(ids.last().map(String::as_str).or(after), size, false).await?;
            ids.extend(page.iter().map(|stored| stored.id().into()));
            if page.len() < size || ids.len() == limit {
                return Ok(ids);
            }
        }
    }

    async fn documents(&self, after: Option<&str>, limit: usize) -> Result<Vec<Document>> {
        let page = self.page(after, limit.min(DOCUMENTS_PER_PAGE), true).await?;
        page.iter().map(|stored| self.document(stored)).collect()
    }

    async fn count(&self) -> Result<u64> {
        let answer = self.ask_all_shards(&json!({ "size": 0, "track_total_hits": true })).await?;
        answer.read::<Found>()?.hits.total["value"].as_u64().ok_or_else(|| answer.strange())
    }
}
