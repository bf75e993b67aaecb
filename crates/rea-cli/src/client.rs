//! Calls the running service, which it finds through the configuration.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::{Duration, Instant};

use rea_sync::{Config, DataDir};
use reqwest::{Method, RequestBuilder, Response, StatusCode};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::http::{
    self, Accepted, Affected, ErrorBody, ParkedPage, PushRequest, Selection, StatusBody, WaitBody,
    WaitRequest,
};
use crate::output::{Exit, Failure, Outcome, failed};

/// How long a service that is still starting is waited for.
const STARTING: Duration = Duration::from_secs(5);
const ASK_AGAIN: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// For an answer that needs no waiting; a service that is opening a large index answers late.
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct Client<'a> {
    config: &'a Config,
    http: reqwest::Client,
}

impl<'a> Client<'a> {
    pub fn new(config: &'a Config) -> Outcome<Self> {
        // A proxy from the environment must not see the token. The API is plain HTTP, so the
        // system's certificates need not be loaded.
        let http = reqwest::Client::builder()
            .no_proxy()
            .tls_certs_only([])
            .redirect(reqwest::redirect::Policy::none())
            .build();
        Ok(Self { config, http: http.map_err(|error| failed(error.to_string()))? })
    }

    /// `None` if the service answers; otherwise its `data_dir`, for the caller to work on. One that
    /// is starting is given time first, as taking its `data_dir` would stop it.
    pub async fn stand_in(&self) -> Outcome<Option<DataDir>> {
        let Err(unanswered) = self.status().await else { return Ok(None) };
        DataDir::lock(self.config).map(Some).map_err(|_| unanswered)
    }

    pub async fn status(&self) -> Outcome<StatusBody> {
        self.call(Method::GET, "status", |request| request.timeout(PATIENCE)).await
    }

    pub async fn wait(&self, indexes: Vec<String>, timeout: Option<Duration>) -> Outcome<WaitBody> {
        let body = WaitRequest { indexes, timeout: timeout.map(|timeout| timeout.as_secs_f64()) };
        let patience = timeout.and_then(|timeout| timeout.checked_add(STARTING));
        self.call(Method::POST, "wait", |request| match patience {
            Some(patience) => request.json(&body).timeout(patience),
            None => request.json(&body),
        })
        .await
    }

    pub async fn parked(
        &self,
        index: &str,
        after: Option<&str>,
        limit: u32,
    ) -> Outcome<ParkedPage> {
        let path = format!("indexes/{index}/dead?limit={limit}");
        self.call(Method::GET, &path, |request| {
            request.query(&[("after", after)]).timeout(PATIENCE)
        })
        .await
    }

    /// Replays or drops parked documents, and returns how many.
    pub async fn change_parked(
        &self,
        index: &str,
        verb: &str,
        selection: &Selection,
    ) -> Outcome<u64> {
        let path = format!("indexes/{index}/dead/{verb}");
        let answer =
            self.call(Method::POST, &path, |request| request.json(selection).timeout(PATIENCE));
        answer.await.map(|Affected { count }| count)
    }

    /// Has a job done on an index, however long that takes.
    pub async fn job<T: DeserializeOwned>(
        &self,
        index: &str,
        job: &str,
        body: &impl Serialize,
    ) -> Outcome<T> {
        self.call(Method::POST, &format!("indexes/{index}/{job}"), |request| request.json(body))
            .await
    }

    /// Waits for as long as the index's backlog is full. The inner failure is that of records which
    /// are too large together.
    pub async fn push(
        &self,
        index: &str,
        query: PushRequest,
        records: &[String],
    ) -> Outcome<Outcome<()>> {
        let (path, began, mut has_said) = (format!("indexes/{index}/docs"), Instant::now(), false);
        let mut pause = ASK_AGAIN;
        loop {
            let sent = self.send(Method::POST, &path, |request| {
                request.query(&query).body(records.join("\n"))
            });
            let response = sent.await?;
            let status = response.status();
            match answer::<Accepted>(response).await {
                Err(Failure::Said(_, cause)) if status == StatusCode::TOO_MANY_REQUESTS => {
                    if began.elapsed() > STARTING && !std::mem::replace(&mut has_said, true) {
                        tracing::warn!("still trying: {cause}");
                    }
                    tokio::time::sleep(pause).await;
                    pause = LONGEST_PAUSE.min(pause * 2);
                }
                Err(failure) if status == StatusCode::PAYLOAD_TOO_LARGE => return Ok(Err(failure)),
                answered => return answered.map(|_| Ok(())),
            }
        }
    }

    async fn call<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        complete: impl Fn(RequestBuilder) -> RequestBuilder,
    ) -> Outcome<T> {
        answer(self.send(method, path, complete).await?).await
    }

    async fn send(
        &self,
        method: Method,
        path: &str,
        complete: impl Fn(RequestBuilder) -> RequestBuilder,
    ) -> Outcome<Response> {
        let began = Instant::now();
        loop {
            let not_running = match self.request(method.clone(), path) {
                Ok(request) => match complete(request).send().await {
                    Err(error) if error.is_connect() => "nothing answers at its address".into(),
                    Err(error) if error.is_timeout() => {
                        return Err(failed("the service did not answer in time; see its log"));
                    }
                    Err(_) => {
                        return Err(failed("the service stopped before it answered; see its log"));
                    }
                    Ok(response) => return Ok(response),
                },
                Err(cause) => cause,
            };
            if began.elapsed() > STARTING {
                let fix = match self.config.shares_its_log() {
                    true => "run this command beside the process that captures, or start one",
                    false => "start it with `rea run`",
                };
                return Err(failed(format!("the service is not running ({not_running}); {fix}")));
            }
            tokio::time::sleep(ASK_AGAIN).await;
        }
    }

    fn request(&self, method: Method, path: &str) -> Result<RequestBuilder, String> {
        let token = http::read_token(self.config)
            .map_err(|error| format!("its token cannot be read: {error}"))?;
        let mut address =
            http::find_address(self.config).ok_or("it has left no address in its data_dir")?;
        match address.ip() {
            IpAddr::V4(Ipv4Addr::UNSPECIFIED) => address.set_ip(Ipv4Addr::LOCALHOST.into()),
            IpAddr::V6(Ipv6Addr::UNSPECIFIED) => address.set_ip(Ipv6Addr::LOCALHOST.into()),
            _ => {}
        }
        Ok(self.http.request(method, format!("http://{address}/{path}")).bearer_auth(token))
    }
}

async fn answer<T: DeserializeOwned>(response: Response) -> Outcome<T> {
    let (status, bytes) = (response.status(), response.bytes().await.unwrap_or_default());
    serde_json::from_slice(&bytes).map_err(|_| match (serde_json::from_slice(&bytes), status.as_u16()) {
        (Ok(ErrorBody { error }), 400 | 413) => Failure::Said(Exit::Usage, error),
        (Ok(ErrorBody { error }), 404) => failed(format!(
            "the running service answers: {error}. It runs with another file or `--only`, or has \
             refused the last edit; see `rea status`"
        )),
        (Ok(ErrorBody { error }), 408 | 409 | 429 | 500..) => failed(error),
        _ => failed("another program, or a rea with another data_dir, answers at the `listen` address; correct rea.toml"),
    })
}
