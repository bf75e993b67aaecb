//! Reads an index. Paging by offset would skip documents whenever one is deleted, so each request
//! takes some whole parts: documents come in the order of their parts, and then of their ids.

use async_trait::async_trait;
use reqwest::StatusCode;
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::Index;
use super::keys::{self, PART_FIELD, PARTS};
use super::place::Place;
use super::query::{Attributes, compile};
use crate::plan::RESERVED_FIELD;
use crate::sink::engine::{Answer, Result, envelope, search};
use crate::sink::{Document, Hit, Hits, IndexReader, Page};

/// Their size is not known before they are read.
const DOCUMENTS_PER_PAGE: usize = 1_000;
const SCORE_FIELD: &str = "_rankingScore";

pub(super) struct Reader(pub Place);

#[derive(Deserialize)]
struct Fetched {
    results: Vec<Box<RawValue>>,
    total: u64,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Found {
    hits: Vec<Box<RawValue>>,
    estimated_total_hits: u64,
}

#[derive(Deserialize)]
struct Score {
    #[serde(rename = "_rankingScore")]
    score: f32,
}

impl Index {
    fn built<'a>(&self, answer: Answer<'a>) -> Result<Answer<'a>> {
        if answer.lacks_index() { Err(self.client.not_built(&self.name)) } else { Ok(answer) }
    }

    async fn post(&self, path: &str, body: &Value) -> Result<Answer<'_>> {
        self.built(self.client.post(&self.path(path), body).await?)
    }

    fn document(&self, stored: &RawValue, added: &[&str]) -> Result<Document> {
        let found = envelope::unwrap(stored, added).ok();
        found.and_then(|(notes, doc)| Some(Document { id: keys::id(&notes)?, doc })).ok_or_else(|| {
            self.client.unavailable(format!(
                "a document of `{}` shows no `{RESERVED_FIELD}`; see that rea created this index, and \
                 that `displayedAttributes` has that field",
                self.name
            ))
        })
    }

    async fn count(&self) -> Result<u64> {
        Ok(self.post("/documents/fetch", &json!({ "limit": 0 })).await?.read::<Fetched>()?.total)
    }

    /// Exactly `limit` documents, unless there are no more.
    async fn page(
        &self,
        after: Option<&str>,
        limit: usize,
        only: Option<&str>,
    ) -> Result<Vec<Document>> {
        let place = |id: &str| (keys::part(id), id.to_owned());
        let after = after.map(place);
        let per_part = self.count().await?.max(1) as f64 / PARTS as f64;
        let (mut page, mut first) = (Vec::new(), after.as_ref().map_or(0, |(part, _)| *part));
        while page.len() < limit && first < PARTS {
            let parts = ((limit - page.len()) as f64 * 1.1 / per_part).min(PARTS as f64) as u64;
            let last = (first + parts).min(PARTS - 1);
            // A document that rea did not write has no part stored.
            let filter = format!("{PART_FIELD} {first} TO {last} OR {PART_FIELD} NOT EXISTS");
            let body =
                json!({ "filter": filter, "limit": u32::MAX, "fields": only.map(|field| [field]) });
            for stored in self.post("/documents/fetch", &body).await?.read::<Fetched>()?.results {
                let document = self.document(&stored, &[])?;
                let own = place(&document.id);
                if (first..=last).contains(&own.0) && Some(own) > after {
                    page.push(document);
                }
            }
            first = last + 1;
        }
        page.sort_by_cached_key(|document| place(&document.id));
        page.truncate(limit);
        Ok(page)
    }
}

#[async_trait]
impl IndexReader for Reader {
    async fn search(&self, query: &str, page: Page) -> Result<Hits> {
        let index = self.0.hold().await;
        let mut attributes: Attributes =
            index.built(index.client.get(&index.path("/settings")).await?)?.read()?;
        attributes.hide_own();
        let paths = attributes.paths();
        let mut body = compile(&paths.parse(query)?, &attributes, &paths)?;
        body["offset"] = page.offset.min(u32::MAX as usize).into();
        body["limit"] = page.limit.min(u32::MAX as usize).into();
        body["showRankingScore"] = true.into();
        let answer = index.post("/search", &body).await?;
        if answer.status == StatusCode::BAD_REQUEST {
            return Err(search::refused(&answer));
        }
        let Found { hits, estimated_total_hits: total } = answer.read()?;
        let hit = |stored: Box<RawValue>| {
            let Score { score } =
                serde_json::from_str(stored.get()).map_err(|_| answer.strange())?;
            let Document { id, doc } = index.document(&stored, &[SCORE_FIELD])?;
            Ok(Hit { id, score, doc })
        };
        paths.explain(Hits { total, hits: hits.into_iter().map(hit).collect::<Result<_>>()? })
    }

    async fn get(&self, id: &str) -> Result<Option<Document>> {
        let index = self.0.hold().await;
        let path = index.path(&format!("/documents/{}", keys::key(id)));
        let answer = index.built(index.client.get(&path).await?)?;
        if answer.status == StatusCode::NOT_FOUND && answer.fault().code == "document_not_found" {
            return Ok(None);
        }
        index.document(&answer.read::<Box<RawValue>>()?, &[]).map(Some)
    }

    fn rounds_numbers(&self) -> bool {
        true
    }

    async fn ids(&self, after: Option<&str>, limit: usize) -> Result<Vec<String>> {
        let page = self.0.hold().await.page(after, limit, Some(RESERVED_FIELD)).await?;
        Ok(page.into_iter().map(|document| document.id).collect())
    }

    async fn documents(&self, after: Option<&str>, limit: usize) -> Result<Vec<Document>> {
        self.0.hold().await.page(after, limit.min(DOCUMENTS_PER_PAGE), None).await
    }

    async fn count(&self) -> Result<u64> {
        self.0.hold().await.count().await
    }
}
