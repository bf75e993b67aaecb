//! The routes. `openapi.json` describes them, and a test compares the two.

use std::sync::Arc;

use axum::Router;
use axum::http::{StatusCode, header};
use axum::middleware::from_fn_with_state;
use axum::routing::{get, post};

use super::access::{require_local_host, require_token};
use super::refusal::Refusal;
use super::{Api, generations, metrics, parked, push, read, status};

/// The page may load and call its own origin, and nothing else.
const PAGE_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; \
    img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

pub(super) fn router(api: Arc<Api>) -> Router {
    let file = |kind: &'static str, text: &'static str| {
        get(async move || {
            ([(header::CONTENT_TYPE, kind), (header::CONTENT_SECURITY_POLICY, PAGE_POLICY)], text)
        })
    };
    Router::new()
        .route("/indexes/{index}/search", get(read::search))
        .route("/indexes/{index}/docs/{*id}", get(read::document))
        .route("/indexes/{index}/docs", post(push::documents))
        .route("/indexes/{index}/keys", post(push::keys))
        .route("/indexes/{index}/load", post(push::begin_load))
        .route("/indexes/{index}/load/finish", post(push::finish_load))
        .route("/indexes/{index}/dead", get(parked::list))
        .route("/indexes/{index}/dead/replay", post(parked::replay))
        .route("/indexes/{index}/dead/drop", post(parked::forget))
        .route("/indexes/{index}/rebuild", post(generations::rebuild))
        .route("/indexes/{index}/rebuild/cancel", post(generations::cancel))
        .route("/indexes/{index}/rollback", post(generations::rollback))
        .route("/indexes/{index}/verify", post(generations::verify))
        .route("/indexes/{index}/pause", post(status::set_paused::<true>))
        .route("/indexes/{index}/resume", post(status::set_paused::<false>))
        .route("/status", get(status::status))
        .route("/wait", post(status::wait))
        .route("/metrics", get(metrics::metrics))
        .route("/openapi.json", file("application/json", include_str!("openapi.json")))
        .fallback(async || {
            Refusal(StatusCode::NOT_FOUND, "there is no such route; see /openapi.json".into())
        })
        .layer(from_fn_with_state(api.clone(), require_token))
        .route("/healthz", get(status::health))
        .route("/", file("text/html; charset=utf-8", include_str!("../../page/index.html")))
        .route(
            "/search.js",
            file("text/javascript; charset=utf-8", include_str!("../../page/search.js")),
        )
        .route(
            "/search.css",
            file("text/css; charset=utf-8", include_str!("../../page/search.css")),
        )
        .layer(from_fn_with_state(api.clone(), require_local_host))
        .with_state(api)
}
