//! The routes that tell how the indexes are doing, wait for them, and pause them.

use std::time::Duration;

use axum::body::Bytes;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::IntoResponse;
use axum::{Extension, Json};
use rea_sync::{Error, IndexStatus, WorkerStatus};
use serde::{Deserialize, Serialize};

use super::access::{Index, Shared};
use super::refusal::{Refusal, optional_body};
use super::tokens::Caller;

#[derive(Serialize, Deserialize)]
pub struct StatusBody {
    pub indexes: Vec<IndexStatus>,
    /// Why the file's last edit is not in force. Tenants are not told.
    pub config_error: Option<String>,
    /// If the service uses any. Tenants are not told.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub workers: Option<Vec<WorkerStatus>>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct WaitRequest {
    pub indexes: Vec<String>,
    /// In seconds.
    pub timeout: Option<f64>,
}

#[derive(Serialize, Deserialize)]
pub struct WaitBody {
    /// Whether all that was committed before the call is searchable, but for parked documents.
    pub caught_up: bool,
    pub timed_out: bool,
    pub indexes: Vec<IndexStatus>,
}

pub(super) async fn status(
    State(api): Shared,
    Extension(caller): Extension<Caller>,
) -> Result<Json<StatusBody>, Refusal> {
    let config_error = api.follow_file().await.filter(|_| caller.tenant.is_none());
    let workers = api.service.workers().filter(|_| caller.tenant.is_none());
    Ok(Json(StatusBody { indexes: caller.status(&api, &[]).await?, config_error, workers }))
}

/// It needs no token, so it names nothing. Were one tenant's trouble to fail it, a load balancer
/// would take the service from all the others.
pub(super) async fn health(State(api): Shared) -> impl IntoResponse {
    let states = api.service.states();
    let config = api.service.config();
    let has_tenant = |index: &str| {
        config.tenants.iter().any(|it| config.indexes_of_tenant(&it.name).any(|own| own == index))
    };
    let failing = Vec::from_iter(states.iter().filter(|(_, state)| !state.is_working()));
    if failing.is_empty() {
        (StatusCode::OK, "ok\n")
    } else if failing.len() < states.len() && failing.iter().all(|(index, _)| has_tenant(index)) {
        (StatusCode::OK, "ok, but a tenant's index is not working; see `rea status`\n")
    } else {
        (StatusCode::SERVICE_UNAVAILABLE, "an index is not working; see `rea status`\n")
    }
}

pub(super) async fn wait(
    State(api): Shared,
    Extension(caller): Extension<Caller>,
    body: Bytes,
) -> Result<(StatusCode, Json<WaitBody>), Refusal> {
    let request: WaitRequest =
        optional_body(&body, r#"{"indexes": ["NAME"], "timeout": SECONDS}"#)?;
    let timeout = request.timeout.map_or(Ok(Duration::MAX), Duration::try_from_secs_f64);
    let timeout = timeout
        .map_err(|_| Error::Invalid("`timeout` must be a number of seconds, 0 or more".into()))?;
    let waiting = async {
        api.follow_file().await;
        match &caller.indexes(&api, &request.indexes)?[..] {
            [] => Ok(true),
            indexes => api.service.wait(indexes).await,
        }
    };
    let caught_up = tokio::time::timeout(timeout, waiting).await.ok().transpose()?;
    let code = match caught_up {
        Some(true) => StatusCode::OK,
        Some(false) => StatusCode::SERVICE_UNAVAILABLE,
        None => StatusCode::GATEWAY_TIMEOUT,
    };
    let indexes = caller.status(&api, &request.indexes).await?;
    let (caught_up, timed_out) = (caught_up == Some(true), caught_up.is_none());
    Ok((code, Json(WaitBody { caught_up, timed_out, indexes })))
}

/// For the operator alone, so that a tenant who is paused stays so.
pub(super) async fn set_paused<const IS_PAUSED: bool>(
    State(api): Shared,
    Extension(caller): Extension<Caller>,
    Index(index): Index,
) -> Result<Json<IndexStatus>, Refusal> {
    caller.require_operator("pause or resume an index")?;
    let service = &api.service;
    if IS_PAUSED {
        service.pause(&index).await?
    } else {
        service.resume(&index).await?
    }
    Ok(Json(service.status(&[index]).await?.swap_remove(0)))
}
