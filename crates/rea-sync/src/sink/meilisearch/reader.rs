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
use crate::sink::{Document, Hit, Hits, Ids, IndexReader, Page};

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
        let identify = |(notes, doc): (Value, Box<RawValue>)| {
            let id = keys::id(&notes).or_else(|| keys::id_under_flat_key(doc.get()))?;
            Some(Document { id, doc })
        };
        envelope::unwrap(stored, added).ok().and_then(identify).ok_or_else(|| {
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

    /// Those of about `count` documents' parts, from `first` on; and where the next parts begin.
    /// `with_strays` adds those whose stored part is none at all.
    async fn parts(
        &self,
        first: u64,
        count: usize,
        with_strays: bool,
        fields: Option<[&str; 2]>,
    ) -> Result<(Vec<Document>, u64)> {
        let per_part = self.count().await?.max(1) as f64 / PARTS as f64;
        let end = (first + 1).saturating_add((count as f64 / per_part) as u64).min(PARTS);
        let within = |first, end| format!("({PART_FIELD} >= {first} AND {PART_FIELD} < {end})");
        let strays =
            if with_strays { format!(" OR NOT {}", within(0, PARTS)) } else { String::new() };
        let filter = within(first, end) + &strays;
        let body = json!({ "filter": filter, "limit": u32::MAX, "fields": fields });
        let Fetched { results, .. } = self.post("/documents/fetch", &body).await?.read()?;
        Ok((results.iter().map(|stored| self.document(stored, &[])).collect::<Result<_>>()?, end))
    }

    /// Exactly `limit` documents, unless there are no more.
    async fn page(&self, after: Option<&str>, limit: usize) -> Result<Vec<Document>> {
        let place = |id: &str| (keys::part(id), id.to_owned());
        let after = after.map(place);
        let (mut page, mut first) = (Vec::new(), after.as_ref().map_or(0, |(part, _)| *part));
        while page.len() < limit && first < PARTS {
            let (found, end) =
                self.parts(first, (limit - page.len()) * 11 / 10, true, None).await?;
            page.extend(found.into_iter().filter(|document| {
                let own = place(&document.id);
                (first..end).contains(&own.0) && Some(own) > after
            }));
            first = end;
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

    async fn ids(&self, from: Option<&str>, count: usize) -> Result<Ids> {
        let (index, first) = (self.0.hold().await, from.and_then(|part| part.parse().ok()));
        let primary_key = index.describe().await?.and_then(|it| it.primary_key).unwrap_or_default();
        let found = index.parts(
            first.unwrap_or(0),
            count,
            first.is_none(),
            Some([RESERVED_FIELD, &primary_key]),
        );
        let (found, end) = found.await?;
        let ids = found.into_iter().map(|document| document.id).collect();
        Ok(Ids { ids, next: (end < PARTS).then(|| end.to_string()) })
    }

    async fn documents(&self, after: Option<&str>, limit: usize) -> Result<Vec<Document>> {
        self.0.hold().await.page(after, limit.min(DOCUMENTS_PER_PAGE)).await
    }

    async fn count(&self) -> Result<u64> {
        self.0.hold().await.count().await
    }
}
