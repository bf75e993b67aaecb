//! The routes that find documents.

use axum::Json;
use axum::extract::rejection::QueryRejection;
use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use rea_sync::sink::{Document, Hits, Page};
use serde::Deserialize;

use super::access::{Index, Shared};
use super::refusal::{Refusal, bad_query};

pub const DEFAULT_HITS: usize = 10;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct SearchRequest {
    #[serde(default)]
    q: String,
    limit: Option<usize>,
    #[serde(default)]
    offset: usize,
}

pub(super) async fn search(
    State(api): Shared,
    Index(index): Index,
    request: Result<Query<SearchRequest>, QueryRejection>,
) -> Result<Json<Hits>, Refusal> {
    let Query(request) = request.map_err(bad_query)?;
    let page = Page { offset: request.offset, limit: request.limit.unwrap_or(DEFAULT_HITS) };
    Ok(Json(api.service.reader(&index)?.search(&request.q, page).await?))
}

pub(super) async fn document(
    State(api): Shared,
    Index(index): Index,
    Path((_, id)): Path<(String, String)>,
) -> Result<Json<Document>, Refusal> {
    api.service.reader(&index)?.get(&id).await?.map(Json).ok_or_else(|| {
        Refusal(StatusCode::NOT_FOUND, format!("index `{index}` has no document {id:?}"))
    })
}
