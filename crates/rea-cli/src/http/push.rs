//! The routes by which clients send documents, ids and full loads, and the bodies that they give.

use std::time::Duration;

use axum::Json;
use axum::body::{Body, Bytes, HttpBody};
use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, State};
use axum::http::StatusCode;
use http_body_util::{BodyExt, LengthLimitError, Limited};
use rea_sync::{Action, Content, Error, PushError, Record, Room, Service, parse_ids};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::access::{Index, Shared};
use super::generations::{Answer, answer};
use super::refusal::{Refusal, bad_query, declined, optional_body};

/// A client that stalls keeps its index's memory from the others no longer than this.
const BODY_TIMEOUT: Duration = Duration::from_secs(60);
/// Reading more would keep other requests from this thread for over a millisecond.
const QUICKLY_READ_BYTES: usize = 256 << 10;

#[derive(Default, Clone, Copy, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct PushRequest {
    /// For the records that name none.
    pub action: Action,
    pub load: Option<u32>,
}

impl PushRequest {
    /// For the records of this load, or else for updates.
    pub fn of(load: Option<u32>) -> Self {
        Self { action: if load.is_some() { Action::Dump } else { Action::Update }, load }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Accepted {
    pub accepted: usize,
}

#[derive(Serialize, Deserialize)]
pub struct BegunLoad {
    pub load: u32,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct FinishRequest {
    pub load: Option<u32>,
    pub force: bool,
}

fn refusal(error: PushError) -> Refusal {
    match error {
        PushError::OverBudget(message) => Refusal(StatusCode::TOO_MANY_REQUESTS, message),
        PushError::TooLarge(message) => Refusal(StatusCode::PAYLOAD_TOO_LARGE, message),
        PushError::Other(error) => declined(error),
    }
}

/// Nothing is read before there is room for it.
async fn receive(
    service: &Service,
    index: &str,
    body: Body,
    content: Content,
) -> Result<(Bytes, Room), Refusal> {
    let room = service.room(index, body.size_hint().exact(), content).await.map_err(refusal)?;
    match tokio::time::timeout(BODY_TIMEOUT, Limited::new(body, room.bytes).collect()).await {
        Ok(Ok(body)) => Ok((body.to_bytes(), room)),
        Ok(Err(error)) if error.is::<LengthLimitError>() => Err(refusal(room.overflow(index))),
        Ok(Err(_)) => Err(Refusal(StatusCode::BAD_REQUEST, "the body was broken off".into())),
        Err(_) => Err(Refusal(
            StatusCode::REQUEST_TIMEOUT,
            format!("the body took over {} s; send smaller ones", BODY_TIMEOUT.as_secs()),
        )),
    }
}

fn parsed<'a, T>(body: &'a [u8], parse: impl FnOnce(&'a [u8]) -> T) -> T {
    if body.len() > QUICKLY_READ_BYTES {
        tokio::task::block_in_place(|| parse(body))
    } else {
        parse(body)
    }
}

pub(super) async fn documents(
    State(api): Shared,
    Index(index): Index,
    request: Result<Query<PushRequest>, QueryRejection>,
    body: Body,
) -> Result<Json<Accepted>, Refusal> {
    let Query(PushRequest { action, load }) = request.map_err(bad_query)?;
    let (body, _room) = receive(&api.service, &index, body, Content::Records).await?;
    let records = parsed(&body, |body| Record::parse_all(body, action))?;
    api.service.push(&index, &records, load).await.map_err(refusal)?;
    Ok(Json(Accepted { accepted: records.len() }))
}

pub(super) async fn keys(
    State(api): Shared,
    Index(index): Index,
    body: Body,
) -> Result<Json<Accepted>, Refusal> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Keys<'a> {
        #[serde(borrow)]
        ids: Vec<&'a RawValue>,
    }
    let (body, _room) = receive(&api.service, &index, body, Content::Ids).await?;
    let ids = parsed(&body, |body| {
        let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
        let keys = serde_json::from_slice::<Keys<'_>>(body)
            .map_err(|error| format!(r#"the body must be like {{"ids": ["1", 2]}}: {error}"#))?;
        parse_ids(&keys.ids)
    });
    let ids = ids.map_err(Error::Invalid)?;
    api.service.touch(&index, &ids).await.map_err(refusal)?;
    Ok(Json(Accepted { accepted: ids.len() }))
}

pub(super) async fn begin_load(
    State(api): Shared,
    Index(index): Index,
) -> Result<Json<BegunLoad>, Refusal> {
    api.follow_file().await;
    Ok(Json(BegunLoad { load: api.service.begin_load(&index).await.map_err(declined)? }))
}

pub(super) async fn finish_load(State(api): Shared, Index(index): Index, body: Bytes) -> Answer {
    let FinishRequest { load, force } = optional_body(&body, r#"{"load": 2, "force": false}"#)?;
    let switch = api.service.finish_load(&index, load, force).await.map_err(declined)?;
    answer(&api.service, index, Some(switch.ended().await.map_err(declined)?)).await
}
