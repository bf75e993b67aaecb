//! An owner's HTTP API. No message quotes its answers, which may repeat a secret header.

use std::fmt;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use reqwest::header::RETRY_AFTER;
use reqwest::{RequestBuilder, Response};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::{Documents, Owner, Trouble, Wanted, parse_ids};
use crate::config::Api;
use crate::error::Result;
use crate::sink::Ids;
use crate::web;

/// An owner that asks for more is asked again after this long.
const LONGEST_REST: Duration = Duration::from_secs(3_600);

pub(super) struct HttpOwner {
    api: Api,
    http: reqwest::Client,
    max_answer_bytes: usize,
}

impl HttpOwner {
    pub fn new(api: &Api, max_answer_bytes: usize) -> Result<Self> {
        let http = web::client(api.has_tls(), api.ca_file.clone(), api.headers.clone())?;
        Ok(Self { api: api.clone(), http, max_answer_bytes })
    }

    async fn body(&self, request: RequestBuilder) -> Result<Vec<u8>, Trouble> {
        let mut response = request.send().await.map_err(broken)?;
        if !response.status().is_success() {
            return Err(refusal(&response));
        }
        let expected = response.content_length().unwrap_or(0) as usize;
        let mut body = Vec::with_capacity(expected.min(self.max_answer_bytes));
        while let Some(chunk) = response.chunk().await.map_err(broken)? {
            if body.len() + chunk.len() > self.max_answer_bytes {
                let limit = self.max_answer_bytes;
                return Err(Trouble::Fault(format!(
                    "answered with more than the {limit} bytes that `memory` allows"
                )));
            }
            body.extend_from_slice(&chunk);
        }
        Ok(body)
    }
}

fn broken(error: reqwest::Error) -> Trouble {
    let cause = web::cause(&error);
    match error.is_connect() {
        true => Trouble::Outage(
            format!("cannot be reached ({cause}); check that it runs, and its URL"),
            None,
        ),
        false => Trouble::Fault(format!("broke off its answer ({cause})")),
    }
}

fn refusal(response: &Response) -> Trouble {
    let (status, asked) = (response.status(), response.headers().get(RETRY_AFTER));
    let rest = asked.and_then(|asked| asked.to_str().ok()).and_then(|asked| {
        let until_date =
            || httpdate::parse_http_date(asked).ok()?.duration_since(SystemTime::now()).ok();
        asked.trim().parse().ok().map(Duration::from_secs).or_else(until_date)
    });
    let outage = |fix: &str| {
        Trouble::Outage(format!("answered {status}{fix}"), rest.map(|rest| rest.min(LONGEST_REST)))
    };
    match status.as_u16() {
        300..=399 => outage(", and rea follows no redirect; correct its URL"),
        401 => outage("; check `headers`"),
        405 | 429 => outage(""),
        _ if asked.is_some() => outage(""),
        403 => {
            Trouble::Fault(format!("answered {status}; if it does so for all ids, check `headers`"))
        }
        _ => Trouble::Fault(format!("answered {status}")),
    }
}

fn unlike(form: &str, error: &serde_json::Error) -> Trouble {
    Trouble::Fault(format!(
        "answered with something other than {form}, at line {} column {}",
        error.line(),
        error.column()
    ))
}

#[async_trait]
impl Owner for HttpOwner {
    async fn documents(&self, wanted: Wanted) -> Result<Documents, Trouble> {
        #[derive(Deserialize)]
        struct Answer {
            docs: Documents,
        }
        let body = self.body(self.http.post(self.api.url.0.clone()).json(&wanted)).await?;
        let answer = serde_json::from_slice::<Answer>(&body);
        Ok(answer.map_err(|error| unlike(r#"{"docs": {"ID": {…} or null}}"#, &error))?.docs)
    }

    fn lists(&self) -> bool {
        self.api.ids_url.is_some()
    }

    async fn ids(&self, from: Option<&str>) -> Result<Ids, Trouble> {
        #[derive(Deserialize)]
        struct Answer<'a> {
            #[serde(borrow)]
            ids: Vec<&'a RawValue>,
            /// Required, since a listing that silently ended early would look like the whole truth.
            next: &'a RawValue,
        }
        let url = self.api.ids_url.as_ref().expect("it lists");
        let body = self.body(self.http.get(url.0.clone()).query(&[("after", from)])).await?;
        let answer = serde_json::from_slice::<Answer<'_>>(&body);
        let Answer { ids, next } =
            answer.map_err(|error| unlike(r#"{"ids": […], "next": CURSOR or null}"#, &error))?;
        let next = serde_json::from_str(next.get()).unwrap_or_else(|_| Some(next.get().into()));
        Ok(Ids {
            ids: parse_ids(&ids)
                .map_err(|problem| Trouble::Fault(format!("answered, but {problem}")))?,
            next,
        })
    }
}

impl fmt::Display for HttpOwner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the API at {}", self.api.url)
    }
}
