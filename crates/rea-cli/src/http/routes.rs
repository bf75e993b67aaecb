//! The routes, and the bodies that they take and give.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Bytes;
use axum::extract::rejection::QueryRejection;
use axum::extract::{Path, Query, State};
use axum::http::{StatusCode, header};
use axum::middleware::from_fn_with_state;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use rea_sync::sink::{Document, Hits, Page};
use rea_sync::{Error, IndexStatus, Service};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::access::{Access, require_local_host, require_token};
use super::{generations, metrics, parked};

pub const DEFAULT_HITS: usize = 10;

/// The page may load and call its own origin, and nothing else.
const PAGE_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; \
    img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

pub(super) type Shared = State<Arc<Service>>;

pub(super) fn router(service: Arc<Service>, access: Access) -> Router {
    let file = |kind: &'static str, text: &'static str| {
        get(async move || {
            ([(header::CONTENT_TYPE, kind), (header::CONTENT_SECURITY_POLICY, PAGE_POLICY)], text)
        })
    };
    let guard = from_fn_with_state(access.clone(), require_token);
    // Behind a proxy the caller may be anyone, and the metrics name the indexes.
    let metrics = get(metrics::metrics);
    let metrics = if access.checks_host { metrics } else { metrics.layer(guard.clone()) };
    Router::new()
        .route("/indexes/{index}/search", get(search))
        .route("/indexes/{index}/docs/{*id}", get(document))
        .route("/indexes/{index}/dead", get(parked::list))
        .route("/indexes/{index}/dead/replay", post(parked::replay))
        .route("/indexes/{index}/dead/drop", post(parked::forget))
        .route("/indexes/{index}/rebuild", post(generations::rebuild))
        .route("/indexes/{index}/rebuild/cancel", post(generations::cancel))
        .route("/indexes/{index}/rollback", post(generations::rollback))
        .route("/indexes/{index}/verify", post(generations::verify))
        .route("/status", get(status))
        .route("/wait", post(wait_route))
        .fallback(async || {
            Refusal(
                StatusCode::NOT_FOUND,
                "there is no such route; try /indexes/INDEX/search?q=".into(),
            )
        })
        .layer(guard)
        .route("/metrics", metrics)
        .route("/healthz", get(health))
        .route("/", file("text/html; charset=utf-8", include_str!("../../page/index.html")))
        .route(
            "/search.js",
            file("text/javascript; charset=utf-8", include_str!("../../page/search.js")),
        )
        .route(
            "/search.css",
            file("text/css; charset=utf-8", include_str!("../../page/search.css")),
        )
        .layer(from_fn_with_state(access, require_local_host))
        .with_state(service)
}

#[derive(Serialize, Deserialize)]
pub struct ErrorBody {
    pub error: String,
}

pub(super) struct Refusal(pub StatusCode, pub String);

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        (self.0, Json(ErrorBody { error: self.1 })).into_response()
    }
}

impl<E: Into<Error>> From<E> for Refusal {
    fn from(error: E) -> Self {
        match error.into() {
            Error::Invalid(message) => Self(StatusCode::BAD_REQUEST, message),
            other => Self(StatusCode::SERVICE_UNAVAILABLE, other.to_string()),
        }
    }
}

pub(super) fn no_such_index(error: Error) -> Refusal {
    Refusal(StatusCode::NOT_FOUND, error.to_string())
}

pub(super) fn bad_query(rejection: QueryRejection) -> Refusal {
    Refusal(StatusCode::BAD_REQUEST, rejection.body_text())
}

/// An empty body stands for the default. `form` shows what any other should look like.
pub(super) fn optional_body<T: DeserializeOwned + Default>(
    body: &[u8],
    form: &str,
) -> Result<T, Error> {
    if body.trim_ascii().is_empty() {
        return Ok(T::default());
    }
    serde_json::from_slice(body)
        .map_err(|error| Error::Invalid(format!("the body must be empty, or like {form}: {error}")))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct SearchRequest {
    #[serde(default)]
    q: String,
    limit: Option<usize>,
    #[serde(default)]
    offset: usize,
}

async fn search(
    State(service): Shared,
    Path(index): Path<String>,
    request: Result<Query<SearchRequest>, QueryRejection>,
) -> Result<Json<Hits>, Refusal> {
    let Query(request) = request.map_err(bad_query)?;
    let page = Page { offset: request.offset, limit: request.limit.unwrap_or(DEFAULT_HITS) };
    Ok(Json(service.reader(&index).map_err(no_such_index)?.search(&request.q, page).await?))
}

async fn document(
    State(service): Shared,
    Path((index, id)): Path<(String, String)>,
) -> Result<Json<Document>, Refusal> {
    let found = service.reader(&index).map_err(no_such_index)?.get(&id).await?;
    found.map(Json).ok_or_else(|| {
        Refusal(StatusCode::NOT_FOUND, format!("index `{index}` has no document {id:?}"))
    })
}

#[derive(Serialize, Deserialize)]
pub struct StatusBody {
    pub indexes: Vec<IndexStatus>,
}

async fn status(State(service): Shared) -> Result<Json<StatusBody>, Refusal> {
    Ok(Json(StatusBody { indexes: service.status(&[]).await? }))
}

/// It needs no token, so it names nothing.
async fn health(State(service): Shared) -> impl IntoResponse {
    match service.status(&[]).await {
        Ok(indexes) if indexes.iter().all(|index| index.state.is_working()) => {
            (StatusCode::OK, "ok\n")
        }
        _ => (StatusCode::SERVICE_UNAVAILABLE, "an index is not working; see `rea status`\n"),
    }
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

async fn wait(service: &Service, request: &WaitRequest) -> Result<WaitBody, Error> {
    let timeout = request.timeout.map_or(Ok(Duration::MAX), Duration::try_from_secs_f64);
    let timeout = timeout
        .map_err(|_| Error::Invalid("`timeout` must be a number of seconds, 0 or more".into()))?;
    let caught_up =
        tokio::time::timeout(timeout, service.wait(&request.indexes)).await.ok().transpose()?;
    let indexes = service.status(&request.indexes).await?;
    Ok(WaitBody { caught_up: caught_up == Some(true), timed_out: caught_up.is_none(), indexes })
}

async fn wait_route(
    State(service): Shared,
    body: Bytes,
) -> Result<(StatusCode, Json<WaitBody>), Refusal> {
    let request = optional_body(&body, r#"{"indexes": ["NAME"], "timeout": SECONDS}"#)?;
    let body = wait(&service, &request).await?;
    let code = match (body.caught_up, body.timed_out) {
        (true, _) => StatusCode::OK,
        (false, true) => StatusCode::GATEWAY_TIMEOUT,
        (false, false) => StatusCode::SERVICE_UNAVAILABLE,
    };
    Ok((code, Json(body)))
}
