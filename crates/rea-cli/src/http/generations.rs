//! The routes that rebuild, roll back and verify an index, and the bodies that they take and give.
//!
//! A caller that hangs up ends its verification, but not its rebuild.

use axum::Json;
use axum::body::Bytes;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use rea_sync::{
    Error, IndexStatus, RebuildEnd, RebuildOptions, Service, Verification, VerifyOptions,
};
use serde::{Deserialize, Serialize};

use super::routes::{Refusal, Shared, no_such_index, optional_body};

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

type Answer = Result<(StatusCode, Json<SwitchBody>), Refusal>;

/// Trying again would not help with what needs a person, as 503 would suggest.
fn refusal(error: Error) -> Refusal {
    match error {
        Error::Blocked(message) => Refusal(StatusCode::CONFLICT, message),
        other => other.into(),
    }
}

async fn answer(service: &Service, index: String, end: Option<RebuildEnd>) -> Answer {
    let code = match end {
        Some(RebuildEnd::Switched { .. }) => StatusCode::OK,
        Some(RebuildEnd::Held { .. } | RebuildEnd::Cancelled) => StatusCode::CONFLICT,
        None => StatusCode::ACCEPTED,
    };
    Ok((code, Json(SwitchBody { end, index: service.status(&[index]).await?.swap_remove(0) })))
}

pub(super) async fn rebuild(
    State(service): Shared,
    Path(index): Path<String>,
    body: Bytes,
) -> Answer {
    service.reader(&index).map_err(no_such_index)?;
    let form = r#"{"rate": 1000, "force": false, "adopt": false, "detach": false}"#;
    let RebuildRequest { force, adopt, rate, detach } = optional_body(&body, form)?;
    let switch =
        service.rebuild(&index, RebuildOptions { force, adopt, rate }).await.map_err(refusal)?;
    let end = if detach { None } else { Some(switch.ended().await.map_err(refusal)?) };
    answer(&service, index, end).await
}

pub(super) async fn cancel(State(service): Shared, Path(index): Path<String>) -> Answer {
    service.reader(&index).map_err(no_such_index)?;
    service.cancel_rebuild(&index).await.map_err(refusal)?;
    let (_, body) = answer(&service, index, Some(RebuildEnd::Cancelled)).await?;
    Ok((StatusCode::OK, body))
}

pub(super) async fn rollback(
    State(service): Shared,
    Path(index): Path<String>,
    body: Bytes,
) -> Answer {
    service.reader(&index).map_err(no_such_index)?;
    let RollbackRequest { force } = optional_body(&body, r#"{"force": false}"#)?;
    let switch = service.rollback(&index, force).await.map_err(refusal)?;
    let end = switch.ended().await.map_err(refusal)?;
    answer(&service, index, Some(end)).await
}

pub(super) async fn verify(
    State(service): Shared,
    Path(index): Path<String>,
    body: Bytes,
) -> Result<Json<Verification>, Refusal> {
    service.reader(&index).map_err(no_such_index)?;
    let form = r#"{"repair": true, "force": false, "rate": 1000}"#;
    let options: VerifyOptions = optional_body(&body, form)?;
    Ok(Json(service.verify(&index, options).await.map_err(refusal)?))
}
