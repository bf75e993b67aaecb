//! An HTTP proxy in front of a real engine, which a test tells how to misbehave.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::{Arc, RwLock, Weak};

use rustls::{ServerConfig, ServerConnection, StreamOwned};
use serde_json::Value;

use crate::support::Certificates;

type Rule = Arc<dyn Fn(&Request) -> Reply + Send + Sync>;

pub struct Gateway {
    pub url: String,
    rule: Arc<RwLock<Rule>>,
}

#[derive(Clone)]
pub struct Request {
    pub method: String,
    pub path: String,
    pub headers: BTreeMap<String, String>,
    pub body: String,
    engine: (reqwest::blocking::Client, String),
}

pub enum Reply {
    Answer(u16, String),
    Redirect(String),
    /// Asks for a rest of this many seconds.
    Later(u32),
    /// Ends the connection with no answer.
    Cut,
    /// Keeps the connection, and never answers.
    Silence,
}

impl Reply {
    pub fn json(&self) -> Value {
        let Self::Answer(_, body) = self else { panic!("there is no answer") };
        serde_json::from_str(body).unwrap()
    }
}

impl Request {
    pub fn is_write(&self) -> bool {
        ["/_bulk", "/documents?", "/delete-batch"].iter().any(|part| self.path.contains(part))
    }

    pub fn forward(&self) -> Reply {
        let (http, url) = &self.engine;
        let mut request = http.request(self.method.parse().unwrap(), format!("{url}{}", self.path));
        for name in ["authorization", "content-type"] {
            if let Some(value) = self.headers.get(name) {
                request = request.header(name, value);
            }
        }
        let answer = request.body(self.body.clone()).send().unwrap();
        Reply::Answer(answer.status().as_u16(), answer.text().unwrap())
    }
}

impl Gateway {
    pub fn to(engine: &str) -> Self {
        Self::start(engine, None)
    }

    pub fn with_tls(engine: &str, certificates: &Certificates) -> Self {
        Self::start(engine, Some(Arc::new(certificates.server_config())))
    }

    fn start(engine: &str, tls: Option<Arc<ServerConfig>>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let scheme = if tls.is_some() { "https" } else { "http" };
        let url = format!("{scheme}://{}", listener.local_addr().unwrap());
        let rule = Arc::new(RwLock::<Rule>::new(Arc::new(Request::forward)));
        let http = reqwest::blocking::Client::builder().no_proxy().build().unwrap();
        let (shared, engine) = (Arc::downgrade(&rule), (http, engine.to_owned()));
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let (tls, rule, engine) = (tls.clone(), shared.clone(), engine.clone());
                std::thread::spawn(move || match tls {
                    Some(tls) => {
                        let connection = ServerConnection::new(tls).unwrap();
                        serve(StreamOwned::new(connection, stream), &rule, engine)
                    }
                    None => serve(stream, &rule, engine),
                });
            }
        });
        Self { url, rule }
    }

    pub fn set(&self, rule: impl Fn(&Request) -> Reply + Send + Sync + 'static) {
        *self.rule.write().unwrap() = Arc::new(rule);
    }

    /// Lets all but writes of documents through.
    pub fn on_writes(&self, rule: impl Fn(&Request) -> Reply + Send + Sync + 'static) {
        self.set(move |request| if request.is_write() { rule(request) } else { request.forward() });
    }

    pub fn heal(&self) {
        self.set(Request::forward);
    }
}

/// Until the connection or the gateway ends.
fn serve(
    stream: impl Read + Write,
    rule: &Weak<RwLock<Rule>>,
    engine: (reqwest::blocking::Client, String),
) -> Option<()> {
    let mut stream = BufReader::new(stream);
    loop {
        let mut lines = (&mut stream).lines().map_while(Result::ok);
        let first = lines.next()?;
        let (method, path) = first.rsplit_once(' ')?.0.split_once(' ')?;
        let header =
            |line: String| line.split_once(": ").map(|(n, v)| (n.to_lowercase(), v.into()));
        let headers: BTreeMap<_, String> = lines.map_while(header).collect();
        let mut body = vec![0; headers.get("content-length").map_or(0, |n| n.parse().unwrap())];
        stream.read_exact(&mut body).ok()?;
        let (body, engine) = (String::from_utf8(body).unwrap(), engine.clone());
        let request = Request { method: method.into(), path: path.into(), headers, body, engine };
        let rule = rule.upgrade()?.read().unwrap().clone();
        let (status, header, body) = match rule(&request) {
            Reply::Answer(status, body) => (status, String::new(), body),
            Reply::Redirect(url) => (307, format!("location: {url}\r\n"), String::new()),
            Reply::Later(rest) => (503, format!("retry-after: {rest}\r\n"), String::new()),
            Reply::Cut => return None,
            Reply::Silence => return io::copy(&mut stream, &mut io::sink()).ok().map(drop),
        };
        let length = body.len();
        let answer =
            format!("HTTP/1.1 {status} \r\n{header}content-length: {length}\r\n\r\n{body}");
        stream
            .get_mut()
            .write_all(answer.as_bytes())
            .and_then(|()| stream.get_mut().flush())
            .ok()?;
    }
}
