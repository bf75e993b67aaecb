//! The routes that rebuild, roll back and verify an index, and the bodies that they take and give.
//!
//! A caller that hangs up ends its verification, but not its rebuild.

use axum::body::Bytes;
use axum::extract::State;
use axum::http::StatusCode;
use axum::{Extension, Json};
use rea_sync::{IndexStatus, RebuildEnd, RebuildOptions, Service, Verification, VerifyOptions};
use serde::{Deserialize, Serialize};

use super::access::{Index, Shared};
use super::refusal::{Refusal, declined, optional_body};
use super::tokens::Caller;

#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RebuildRequest {
    pub force: bool,
    pub adopt: bool,
    pub rate: Option<u32>,
    /// Answers once it has begun.
    pub detach: bool,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RollbackRequest {
    pub force: bool,
}

#[derive(Serialize, Deserialize)]
pub struct SwitchBody {
    /// `None` if that was not waited for.
    #[serde(flatten)]
    pub end: Option<RebuildEnd>,
    pub index: IndexStatus,
}

pub(super) type Answer = Result<(StatusCode, Json<SwitchBody>), Refusal>;

pub(super) async fn answer(service: &Service, index: String, end: Option<RebuildEnd>) -> Answer {
    let code = match end {
        Some(RebuildEnd::Switched { .. }) => StatusCode::OK,
        Some(RebuildEnd::Held { .. } | RebuildEnd::Cancelled) => StatusCode::CONFLICT,
        None => StatusCode::ACCEPTED,
    };
    Ok((code, Json(SwitchBody { end, index: service.status(&[index]).await?.swap_remove(0) })))
}

pub(super) async fn rebuild(
    State(api): Shared,
    Extension(caller): Extension<Caller>,
    Index(index): Index,
    body: Bytes,
) -> Answer {
    let service = &api.service;
    let form = r#"{"rate": 1000, "force": false, "adopt": false, "detach": false}"#;
    let RebuildRequest { force, adopt, rate, detach } = optional_body(&body, form)?;
    if adopt {
        caller.require_operator("take over an index that this deployment did not create")?;
    }
    api.follow_file().await;
    let switch =
        service.rebuild(&index, RebuildOptions { force, adopt, rate }).await.map_err(declined)?;
    let end = if detach { None } else { Some(switch.ended().await.map_err(declined)?) };
    answer(service, index, end).await
}

pub(super) async fn cancel(State(api): Shared, Index(index): Index) -> Answer {
    let service = &api.service;
    service.cancel_rebuild(&index).await.map_err(declined)?;
    let (_, body) = answer(service, index, Some(RebuildEnd::Cancelled)).await?;
    Ok((StatusCode::OK, body))
}

pub(super) async fn rollback(State(api): Shared, Index(index): Index, body: Bytes) -> Answer {
    let service = &api.service;
    let RollbackRequest { force } = optional_body(&body, r#"{"force": false}"#)?;
    let switch = service.rollback(&index, force).await.map_err(declined)?;
    let end = switch.ended().await.map_err(declined)?;
    answer(service, index, Some(end)).await
}

pub(super) async fn verify(
    State(api): Shared,
    Index(index): Index,
    body: Bytes,
) -> Result<Json<Verification>, Refusal> {
    let service = &api.service;
    let form = r#"{"repair": true, "force": false, "rate": 1000}"#;
    let options: VerifyOptions = optional_body(&body, form)?;
    Ok(Json(service.verify(&index, options).await.map_err(declined)?))
}
