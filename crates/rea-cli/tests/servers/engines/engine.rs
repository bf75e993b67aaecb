//! A test's own place in a search engine.

use reqwest::Method;
use serde_json::Value;

use crate::support::{Server, eventually, unique_name};

/// Dropping it deletes every index whose name begins with `index`, in any letter case. Declare it
/// before the `Running` that writes to them, which would otherwise make them again.
pub struct Engine {
    /// A name for an index, and the start of the names of any others.
    pub index: String,
    pub url: String,
    pub is_meilisearch: bool,
    http: reqwest::blocking::Client,
}

impl Engine {
    pub fn on(server: &Server) -> Self {
        Self {
            index: unique_name(),
            url: server.url.clone(),
            is_meilisearch: server.name == "meilisearch",
            http: reqwest::blocking::Client::builder().no_proxy().build().unwrap(),
        }
    }

    pub fn key(&self) -> Option<String> {
        self.is_meilisearch.then(|| std::env::var("REA_MEILISEARCH_KEY").unwrap())
    }

    /// The table `[sink.engine]`.
    pub fn sink(&self) -> String {
        self.sink_at(&self.url)
    }

    /// The same, by way of a proxy.
    pub fn sink_at(&self, url: &str) -> String {
        let kind = if self.is_meilisearch { "meilisearch" } else { "opensearch" };
        let key = self.key().map(|key| format!("api_key = '{key}'\n")).unwrap_or_default();
        format!("[sink.engine]\nkind = '{kind}'\nurl = '{url}'\n{key}")
    }

    /// `definition` with its index `main` renamed to `index`, and kept in `[sink.engine]`.
    pub fn place(&self, definition: &str) -> String {
        definition
            .replace("[index.main]", "[index.main]\nsink = 'engine'")
            .replace("[index.main", &format!("[index.{}", self.index))
    }

    /// Asks the engine itself; a null body is none. Waits for the task that Meilisearch makes of it.
    #[track_caller]
    pub fn call(&self, method: &str, path: &str, body: Value) -> Value {
        let answer = self.try_call(method, path, body).unwrap();
        if let Some(task) = answer.get("taskUid") {
            eventually(|| !self.get(&format!("tasks/{task}"))["finishedAt"].is_null());
        }
        answer
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        self.call("GET", path, Value::Null)
    }

    fn try_call(&self, method: &str, path: &str, body: Value) -> reqwest::Result<Value> {
        let method = Method::from_bytes(method.as_bytes()).unwrap();
        let mut request = self.http.request(method, format!("{}/{path}", self.url));
        if let Some(key) = self.key() {
            request = request.bearer_auth(key);
        }
        let answer = if body.is_null() { request } else { request.json(&body) }.send()?;
        Ok(answer.json().unwrap_or_default())
    }

    /// The paths of this test's real indexes.
    pub fn paths(&self) -> Vec<String> {
        let (listing, folder, key) = match self.is_meilisearch {
            true => ("indexes?limit=10000", "indexes/", "uid"),
            false => ("_cat/indices?format=json&h=index", "", "index"),
        };
        let found = self.try_call("GET", listing, Value::Null).unwrap_or_default();
        let found = found.get("results").unwrap_or(&found).as_array().into_iter().flatten();
        let names = found.filter_map(|index| index[key].as_str());
        let own = names.filter(|name| name.to_lowercase().starts_with(&self.index.to_lowercase()));
        own.map(|name| format!("{folder}{name}")).collect()
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        for path in self.paths() {
            let _ = self.try_call("DELETE", &path, Value::Null);
        }
    }
}
