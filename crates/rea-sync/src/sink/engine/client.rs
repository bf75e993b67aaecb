//! Requests to an engine, and its failures in words for the operator. No message holds a secret.

use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use bytes::Bytes;
use reqwest::header::{AUTHORIZATION, CONTENT_TYPE, HeaderMap, HeaderValue};
use reqwest::{Method, StatusCode};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::Result;
use crate::config::{Credentials, EngineKind, SinkConfig};
use crate::error::Error;
use crate::sink::SinkError;
use crate::web;

/// For a request that gives the engine no work. It is how soon a silent engine is noticed.
const LOOK_TIMEOUT: Duration = Duration::from_secs(10);
const WORK_TIMEOUT: Duration = Duration::from_secs(60);
/// A body is given more time, at this rate.
const SLOWEST_BYTES_PER_SECOND: usize = 256 << 10;
/// Engines quote the values that they reject.
const MAX_REASON_CHARS: usize = 500;
/// Hiding anything shorter would garble messages, and give the secret away by that.
const MIN_HIDDEN_BYTES: usize = 6;

#[derive(Clone)]
pub(in crate::sink) struct Client {
    http: reqwest::Client,
    sink: Arc<SinkConfig>,
}

pub(in crate::sink) struct Answer<'a> {
    client: &'a Client,
    pub status: StatusCode,
    body: Bytes,
}

/// An engine's account of an error.
pub(in crate::sink) struct Fault {
    pub code: String,
    pub reason: String,
}

impl Client {
    pub fn new(sink: &SinkConfig) -> Result<Self, Error> {
        let unusable = |cause: &dyn std::fmt::Display| {
            Error::Invalid(format!("sink `{}` cannot be used: {cause}", sink.name))
        };
        let mut headers = HeaderMap::new();
        if let Some(credentials) = &sink.credentials {
            let mut value = HeaderValue::try_from(authorization(credentials, sink.kind))
                .map_err(|_| unusable(&"its key is not text; correct `api_key`"))?;
            value.set_sensitive(true);
            headers.insert(AUTHORIZATION, value);
        }
        let http = web::client(sink.url.starts_with("https:"), sink.ca_file.clone(), headers)?;
        Ok(Self { http, sink: Arc::new(sink.clone()) })
    }

    pub async fn get(&self, path: &str) -> Result<Answer<'_>> {
        self.answer(self.request(Method::GET, path).timeout(LOOK_TIMEOUT)).await
    }

    pub async fn delete(&self, path: &str) -> Result<Answer<'_>> {
        self.answer(self.request(Method::DELETE, path).timeout(WORK_TIMEOUT)).await
    }

    pub async fn post(&self, path: &str, body: &Value) -> Result<Answer<'_>> {
        self.json(Method::POST, path, body).await
    }

    pub async fn json(&self, method: Method, path: &str, body: &Value) -> Result<Answer<'_>> {
        self.send(method, path, "application/json", body.to_string().into()).await
    }

    pub async fn send(
        &self,
        method: Method,
        path: &str,
        content_type: &'static str,
        body: Vec<u8>,
    ) -> Result<Answer<'_>> {
        let upload = Duration::from_secs((body.len() / SLOWEST_BYTES_PER_SECOND) as u64);
        let request = self.request(method, path).header(CONTENT_TYPE, content_type);
        self.answer(request.body(body).timeout(WORK_TIMEOUT + upload)).await
    }

    fn request(&self, method: Method, path: &str) -> reqwest::RequestBuilder {
        self.http.request(method, format!("{}/{path}", self.sink.url))
    }

    async fn answer(&self, request: reqwest::RequestBuilder) -> Result<Answer<'_>> {
        let response = request.send().await.map_err(|error| self.unreachable(&error))?;
        let status = response.status();
        let body = response.bytes().await.map_err(|error| self.unreachable(&error))?;
        Ok(Answer { client: self, status, body })
    }

    fn unreachable(&self, error: &reqwest::Error) -> SinkError {
        let cause = web::cause(error);
        self.unavailable(if error.is_timeout() {
            "it did not answer in time; check the engine's load, and the network".into()
        } else if cause.contains("certificate") {
            format!("{cause}; check the host in `url`, and name its authority in `ca_file`")
        } else if ["corrupt message", "handshake eof"].iter().any(|words| cause.contains(words)) {
            format!("it does not answer in TLS ({cause}); if it has none, begin `url` with http://")
        } else {
            format!("it cannot be reached ({cause}); check that the engine runs, and `url`")
        })
    }

    /// `message`, with the sink that it is about.
    pub fn about(&self, message: impl AsRef<str>) -> String {
        format!("sink `{}` at {}: {}", self.sink.name, self.sink.url, message.as_ref())
    }

    pub fn unavailable(&self, message: impl AsRef<str>) -> SinkError {
        SinkError::Unavailable(self.about(message))
    }

    pub fn refused(&self, message: impl AsRef<str>) -> SinkError {
        SinkError::Refused(self.about(message))
    }

    pub fn not_built(&self, index: &str) -> SinkError {
        self.unavailable(format!("index `{index}` has not been built yet; start `rea run`"))
    }

    pub fn disturbed(&self, message: impl AsRef<str>) -> SinkError {
        SinkError::Disturbed(self.about(message))
    }

    pub fn lost(&self, index: &str) -> SinkError {
        SinkError::Lost(self.about(format!("`{index}` was deleted or replaced")))
    }

    /// Reads an error object of either engine.
    pub fn fault(&self, error: &Value) -> Fault {
        // A failed search says only that all shards failed, and why in its root cause.
        let is_search = error["type"] == "search_phase_execution_exception";
        let error = error["root_cause"].get(0).filter(|_| is_search).unwrap_or(error);
        let chain = std::iter::successors(Some(error), |error| error.get("caused_by"));
        let mut reasons: Vec<_> = chain
            .filter_map(|error| error["reason"].as_str().or(error["message"].as_str()))
            .chain(error.as_str())
            .collect();
        reasons.dedup();
        let mut reason = reasons.join(": ");
        if let Some(Credentials::Key(secret) | Credentials::Password { password: secret, .. }) =
            &self.sink.credentials
            && secret.len() >= MIN_HIDDEN_BYTES
        {
            reason = reason.replace(secret, "(hidden)");
        }
        let code = error["code"].as_str().or(error["type"].as_str()).unwrap_or_default();
        Fault { code: code.into(), reason: reason.chars().take(MAX_REASON_CHARS).collect() }
    }

    /// The error for a request, or one item of it, that the engine turned down.
    pub fn failure(&self, status: StatusCode, Fault { code, reason }: &Fault) -> SinkError {
        let said = if reason.is_empty() { String::new() } else { format!(" ({reason})") };
        let said = format!("it answered {status}{said}");
        let is_unknown_call =
            status != StatusCode::BAD_REQUEST || reason.starts_with("no handler found");
        match status.as_u16() {
            _ if code == "cluster_block_exception" => {
                self.unavailable(format!("{said}; lift the block, which a full disk may have set"))
            }
            401 | 403 => self.refused(format!(
                "{said}; check `api_key`, or the user and password in `url`, and their rights"
            )),
            300..=399 => {
                self.refused(format!("{said}, and rea follows no redirect; correct `url`"))
            }
            400 | 404 | 405 if code.is_empty() && is_unknown_call => {
                self.refused(format!("{said}; check `url` and `kind`"))
            }
            429 => self.unavailable(format!("{said}; it is overloaded")),
            _ => self.unavailable(format!("{said}; see the engine's log")),
        }
    }
}

fn authorization(credentials: &Credentials, kind: EngineKind) -> String {
    let is_web_token = |key: &str| key.split('.').count() == 3;
    match credentials {
        Credentials::Password { user, password } => {
            format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}")))
        }
        Credentials::Key(key) if kind == EngineKind::Meilisearch || is_web_token(key) => {
            format!("Bearer {key}")
        }
        Credentials::Key(key) => format!("ApiKey {key}"),
    }
}

impl Answer<'_> {
    /// The body of a success.
    pub fn read<T: DeserializeOwned>(&self) -> Result<T> {
        if !self.status.is_success() {
            return Err(self.failure());
        }
        serde_json::from_slice(&self.body).map_err(|_| self.strange())
    }

    /// Empty if the body is no engine's: a proxy's error page may repeat the request's headers.
    pub fn fault(&self) -> Fault {
        let body: Value = serde_json::from_slice(&self.body).unwrap_or_default();
        self.client.fault(body.get("error").unwrap_or(&body))
    }

    pub fn failure(&self) -> SinkError {
        self.client.failure(self.status, &self.fault())
    }

    pub fn strange(&self) -> SinkError {
        self.client.unavailable("its answer is not this kind of engine's; check `url` and `kind`")
    }

    /// Whether the engine itself, rather than a proxy, says that there is no such index.
    pub fn lacks_index(&self) -> bool {
        self.status == StatusCode::NOT_FOUND && self.fault().code.starts_with("index_not_found")
    }

    /// Whether the engine itself, rather than a proxy, answers a listing with nothing.
    pub fn finds_nothing(&self) -> bool {
        self.status == StatusCode::NOT_FOUND && self.body.trim_ascii() == b"{}"
    }

    /// For a request that was made to fail: an error unless that happened after its rights were checked.
    pub fn require_right(&self, right: &str) -> Result<()> {
        match self.status.as_u16() {
            403 => Err(self.client.refused(format!(
                "the user or key may not {right} ({}); grant that right",
                self.fault().reason
            ))),
            200..300 | 400 | 404 => Ok(()),
            _ => Err(self.failure()),
        }
    }
}
