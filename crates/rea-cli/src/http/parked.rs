//! The routes for parked documents, and the bodies that they take and give.

use axum::Json;
use axum::body::Bytes;
use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, State};
use rea_sync::{Error, Parked, ParkedDocuments};
use serde::{Deserialize, Serialize};

use super::access::{Index, Shared};
use super::refusal::{Refusal, bad_query, optional_body};

pub const MAX_PARKED_PAGE: u32 = 1_000;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct PageRequest {
    after: Option<String>,
    limit: Option<u32>,
}

#[derive(Serialize, Deserialize)]
pub struct ParkedPage {
    pub documents: Vec<Parked>,
    /// The `after` of the next page, if there is one.
    pub next: Option<String>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Selection {
    /// `None` for all.
    pub ids: Option<Vec<String>>,
}

#[derive(Serialize, Deserialize)]
pub struct Affected {
    pub count: u64,
}

pub async fn parked_page(
    parked: &ParkedDocuments,
    after: Option<&str>,
    limit: u32,
) -> Result<ParkedPage, Error> {
    if !(1..=MAX_PARKED_PAGE).contains(&limit) {
        return Err(Error::Invalid(format!("`limit` must be from 1 to {MAX_PARKED_PAGE}")));
    }
    let mut documents = parked.list(after, limit + 1).await?;
    let has_more = documents.len() > limit as usize;
    documents.truncate(limit as usize);
    let next = documents.last().filter(|_| has_more).map(|last| last.id.clone());
    Ok(ParkedPage { documents, next })
}

pub(super) async fn list(
    State(api): Shared,
    Index(index): Index,
    request: Result<Query<PageRequest>, QueryRejection>,
) -> Result<Json<ParkedPage>, Refusal> {
    let Query(PageRequest { after, limit }) = request.map_err(bad_query)?;
    let parked = api.service.parked(&index)?;
    Ok(Json(parked_page(&parked, after.as_deref(), limit.unwrap_or(MAX_PARKED_PAGE)).await?))
}

fn selection(body: &[u8]) -> Result<Option<Vec<String>>, Error> {
    Ok(optional_body::<Selection>(body, r#"{"ids": ["ID"]}"#)?.ids)
}

pub(super) async fn replay(
    State(api): Shared,
    Index(index): Index,
    body: Bytes,
) -> Result<Json<Affected>, Refusal> {
    let parked = api.service.parked(&index)?;
    Ok(Json(Affected { count: parked.replay(selection(&body)?.as_deref()).await? }))
}

pub(super) async fn forget(
    State(api): Shared,
    Index(index): Index,
    body: Bytes,
) -> Result<Json<Affected>, Refusal> {
    let parked = api.service.parked(&index)?;
    Ok(Json(Affected { count: parked.forget(selection(&body)?.as_deref()).await? }))
}
