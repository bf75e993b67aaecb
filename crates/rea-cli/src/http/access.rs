//! Who may call, and which indexes they may know of.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{FromRequestParts, Path, Request, State};
use axum::http::request::Parts;
use axum::http::uri::Authority;
use axum::http::{HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use rea_sync::{Error, IndexStatus};
use serde::Deserialize;

use super::Api;
use super::connections::Connection;
use super::refusal::Refusal;
use super::tokens::Caller;

pub(super) type Shared = State<Arc<Api>>;

/// The index of a request's path, which its caller may use.
pub(super) struct Index(pub String);

fn header_text(request: &Request, name: header::HeaderName) -> &str {
    request.headers().get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
}

/// Keeps out a web page whose own name has been made to resolve to loopback.
pub(super) async fn require_local_host(
    State(api): Shared,
    request: Request,
    next: Next,
) -> Result<Response, Refusal> {
    let is_local =
        header_text(&request, header::HOST).parse::<Authority>().is_ok_and(|authority| {
            let host = authority.host().trim_matches(['[', ']']);
            host.eq_ignore_ascii_case("localhost")
                || host.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback())
        });
    // A proxy passes on its own name.
    if !api.service.config().behind_tls_proxy && !is_local {
        let message =
            "the Host header must name localhost; behind a proxy, set behind_tls_proxy = true";
        return Err(Refusal(StatusCode::FORBIDDEN, message.into()));
    }
    let mut response = next.run(request).await;
    response
        .headers_mut()
        .insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response.headers_mut().insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    Ok(response)
}

/// Gives the request its `Caller`, within that one's budgets.
pub(super) async fn require_token(State(api): Shared, request: Request, next: Next) -> Response {
    let path = request.uri().path();
    let caller = match header_text(&request, header::AUTHORIZATION).split_once(' ') {
        Some((scheme, token)) if scheme.eq_ignore_ascii_case("bearer") => {
            api.tokens.borrow().caller(token.trim())
        }
        // Behind a proxy the caller may be anyone, and the metrics name the indexes.
        None if path == "/metrics" && !api.service.config().behind_tls_proxy => {
            Some(Caller { tenant: None, may_write: false })
        }
        _ => None,
    };
    let message = "send `Authorization: Bearer TOKEN`, with your tenant's token, or that from the \
                   file `token` in the data_dir";
    let Some(caller) = caller else {
        return closing(Refusal(StatusCode::UNAUTHORIZED, message.into()));
    };
    let connection = request.extensions().get::<Connection>().expect("each is given one");
    let is_kept = caller.tenant.as_ref().is_none_or(|tenant| tenant.may_keep(connection));
    let answer = within_budgets(caller, request, next).await;
    if is_kept { answer.into_response() } else { closing(answer) }
}

fn closing(answer: impl IntoResponse) -> Response {
    ([(header::CONNECTION, "close")], answer).into_response()
}

async fn within_budgets(
    caller: Caller,
    mut request: Request,
    next: Next,
) -> Result<Response, Refusal> {
    let place = caller.tenant.as_ref().map(|tenant| tenant.admit()).transpose();
    let _place = place.map_err(|over| Refusal(StatusCode::TOO_MANY_REQUESTS, over))?;
    let only_reads =
        [Method::GET, Method::HEAD].contains(request.method()) || request.uri().path() == "/wait";
    if !only_reads && !caller.may_write {
        return Err(Refusal(StatusCode::FORBIDDEN, "this token is for reading only".into()));
    }
    request.extensions_mut().insert(caller);
    Ok(next.run(request).await)
}

impl Caller {
    pub fn require_operator(&self, deed: &str) -> Result<(), Refusal> {
        match self.tenant {
            None => Ok(()),
            Some(_) => {
                Err(Refusal(StatusCode::FORBIDDEN, format!("a tenant's token cannot {deed}")))
            }
        }
    }

    /// These indexes, or if none is named, all that it may use. To a tenant, another's index is
    /// like one that does not exist.
    pub fn indexes(&self, api: &Api, named: &[String]) -> Result<Vec<String>, Error> {
        let config = api.service.config();
        let own = match &self.tenant {
            Some(tenant) => Vec::from_iter(config.indexes_of_tenant(&tenant.config.name)),
            None => config.index_names().collect(),
        };
        match (named.iter().find(|name| !own.contains(&name.as_str())), &self.tenant) {
            (Some(name), Some(tenant)) => {
                return Err(Error::Invalid(format!(
                    "tenant `{}` has no index `{name}`; /status lists those that it has",
                    tenant.config.name
                )));
            }
            (Some(name), None) => config.require_index(name)?,
            (None, _) => {}
        }
        Ok(if named.is_empty() {
            own.into_iter().map(String::from).collect()
        } else {
            named.into()
        })
    }

    pub async fn status(&self, api: &Api, named: &[String]) -> Result<Vec<IndexStatus>, Error> {
        match &self.indexes(api, named)?[..] {
            // To the service, that would mean all.
            [] => Ok(Vec::new()),
            indexes => api.service.status(indexes).await,
        }
    }
}

impl FromRequestParts<Arc<Api>> for Index {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, api: &Arc<Api>) -> Result<Self, Refusal> {
        #[derive(Deserialize)]
        struct Named {
            index: String,
        }
        let named = Path::<Named>::from_request_parts(parts, api).await;
        let named = [named.map_err(|it| Refusal(it.status(), it.body_text()))?.0.index];
        let caller = parts.extensions.get::<Caller>().expect("its route requires a token");
        if caller.indexes(api, &named).is_err() {
            api.follow_file().await;
            caller
                .indexes(api, &named)
                .map_err(|it| Refusal(StatusCode::NOT_FOUND, it.to_string()))?;
        }
        let [index] = named;
        Ok(Self(index))
    }
}
