//! Who may call.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use subtle::ConstantTimeEq;

use super::routes::Refusal;

#[derive(Clone)]
pub struct Access {
    pub token: Arc<str>,
    /// Off behind a proxy, which passes on its own name.
    pub checks_host: bool,
}

fn header_text(request: &Request, name: header::HeaderName) -> &str {
    request.headers().get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
}

/// Keeps out a web page whose own name has been made to resolve to loopback.
pub async fn require_local_host(
    State(access): State<Access>,
    request: Request,
    next: Next,
) -> Response {
    let is_local =
        header_text(&request, header::HOST).parse::<Authority>().is_ok_and(|authority| {
            let host = authority.host().trim_matches(['[', ']']);
            host.eq_ignore_ascii_case("localhost")
                || host.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback())
        });
    if access.checks_host && !is_local {
        let message =
            "the Host header must name localhost; behind a proxy, set behind_tls_proxy = true";
        return Refusal(StatusCode::FORBIDDEN, message.into()).into_response();
    }
    let mut response = next.run(request).await;
    response
        .headers_mut()
        .insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response.headers_mut().insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response
}

pub async fn require_token(State(access): State<Access>, request: Request, next: Next) -> Response {
    let (scheme, token) =
        header_text(&request, header::AUTHORIZATION).split_once(' ').unwrap_or_default();
    if scheme.eq_ignore_ascii_case("bearer")
        && token.trim().as_bytes().ct_eq(access.token.as_bytes()).into()
    {
        return next.run(request).await;
    }
    let message =
        "send `Authorization: Bearer TOKEN`, with the token from the file `token` in the data_dir";
    ([(header::WWW_AUTHENTICATE, "Bearer")], Refusal(StatusCode::UNAUTHORIZED, message.into()))
        .into_response()
}
