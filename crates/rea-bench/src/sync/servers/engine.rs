//! Reads an index as an application would, whoever has written it.

use std::time::Duration;

use anyhow::{Context, ensure};
use reqwest::{Client, Method, RequestBuilder, StatusCode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{service_variable, unique_name, until};

const PAGE: u32 = 5_000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum EngineKind {
    OpenSearch,
    Meilisearch,
}

pub struct Engine {
    pub kind: EngineKind,
    pub url: String,
    pub key: Option<String>,
    client: Client,
}

pub struct Index<'a> {
    pub engine: &'a Engine,
    pub name: String,
}

/// A document, without the fields that its writer keeps for itself.
#[derive(Deserialize, PartialEq)]
pub struct Album {
    pub album_id: u32,
    title: String,
    artist: Named,
    pub tracks: Vec<Track>,
}

#[derive(Deserialize, PartialEq)]
pub struct Track {
    pub track_id: u32,
    name: String,
    milliseconds: u32,
    unit_price: f64,
    genre: Named,
}

#[derive(Deserialize, PartialEq)]
struct Named {
    name: String,
}

impl Album {
    /// Whether a track or a genre has this word in its name.
    pub fn mentions(&self, word: &str) -> bool {
        let names = self.tracks.iter().flat_map(|track| [&track.name, &track.genre.name]);
        names.flat_map(|name| name.split(' ')).any(|found| found == word)
    }
}

/// The settings and mappings that rea derives, for those who do not derive any.
pub fn opensearch_layout() -> (Value, Value) {
    let [text, long, double] = ["text", "long", "double"].map(|kind| json!({ "type": kind }));
    let named = json!({ "properties": { "name": text } });
    let track = json!({
        "track_id": long, "name": text, "milliseconds": long, "unit_price": double, "genre": named,
    });
    let analyzer = json!({ "tokenizer": "standard", "filter": ["lowercase", "asciifolding"] });
    (
        json!({ "refresh_interval": "30s", "analysis": { "analyzer": { "default": analyzer } } }),
        json!({ "album_id": long, "title": text, "artist": named, "tracks": { "properties": track } }),
    )
}

/// `None` if there is no such index or document, or not yet.
pub async fn ask<T: DeserializeOwned>(request: RequestBuilder) -> anyhow::Result<Option<T>> {
    let answer = request.send().await?;
    let status = answer.status();
    if matches!(status, StatusCode::NOT_FOUND | StatusCode::SERVICE_UNAVAILABLE) {
        return Ok(None);
    }
    ensure!(status.is_success(), "the answer is {status}: {}", answer.text().await?);
    Ok(Some(answer.json().await?))
}

impl EngineKind {
    pub fn name(self) -> &'static str {
        if self == Self::OpenSearch { "opensearch" } else { "meilisearch" }
    }
}

impl Engine {
    pub fn find(kind: EngineKind) -> anyhow::Result<Self> {
        let url = service_variable(kind.name(), "URL")?;
        let key = (kind == EngineKind::Meilisearch).then(|| service_variable(kind.name(), "KEY"));
        Ok(Self { kind, url, key: key.transpose()?, client: Client::builder().no_proxy().build()? })
    }

    /// The table `[sink.engine]` of `rea.toml`.
    pub fn as_sink(&self) -> String {
        let key = self.key.as_ref().map_or(String::new(), |key| format!("api_key = '{key}'\n"));
        format!("[sink.engine]\nkind = '{}'\nurl = '{}'\n{key}", self.kind.name(), self.url)
    }

    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        let request = self.client.request(method, format!("{}/{path}", self.url));
        self.key.iter().fold(request, RequestBuilder::bearer_auth)
    }

    async fn get(&self, path: &str) -> anyhow::Result<Value> {
        Ok(ask(self.request(Method::GET, path)).await?.unwrap_or_default())
    }

    pub async fn describe(&self) -> anyhow::Result<String> {
        let text = |value: &Value| value.as_str().unwrap_or("?").to_owned();
        if self.kind == EngineKind::Meilisearch {
            return Ok(format!("Meilisearch {}", text(&self.get("version").await?["pkgVersion"])));
        }
        let node = &self.get("_cat/nodes?format=json&h=version,heap.max").await?[0];
        Ok(format!(
            "OpenSearch {} with a heap of {}",
            text(&node["version"]),
            text(&node["heap.max"])
        ))
    }

    /// Lends `work` a name for an index, and afterwards deletes all whose names begin so.
    pub async fn with_index<T>(
        &self,
        work: impl AsyncFnOnce(&Index<'_>) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        let index = Index { engine: self, name: unique_name() };
        let outcome = work(&index).await;
        let mut names = vec![format!("{}*", index.name)];
        if self.kind == EngineKind::Meilisearch {
            let listing = self.get("indexes?limit=10000").await?;
            let all = listing["results"].as_array().into_iter().flatten();
            let own =
                all.filter_map(|it| it["uid"].as_str()).filter(|it| it.starts_with(&index.name));
            names = own.map(String::from).collect();
        }
        for name in names {
            ask::<Value>(self.request(Method::DELETE, &Index { engine: self, name }.path()))
                .await?;
        }
        outcome
    }
}

impl Index<'_> {
    fn path(&self) -> String {
        match self.engine.kind {
            EngineKind::OpenSearch => self.name.clone(),
            EngineKind::Meilisearch => format!("indexes/{}", self.name),
        }
    }

    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.engine.request(method, &format!("{}/{path}", self.path()))
    }

    /// By its id, for which OpenSearch needs no refresh.
    pub async fn album(&self, id: u32) -> anyhow::Result<Option<Album>> {
        let by_id =
            if self.engine.kind == EngineKind::OpenSearch { "_source" } else { "documents" };
        ask(self.request(Method::GET, &format!("{by_id}/{id}"))).await
    }

    /// How many albums a search finds after a refresh: all, or those that mention `word`.
    pub async fn count(&self, word: Option<&str>) -> anyhow::Result<u64> {
        let (request, field) = match (self.engine.kind, word) {
            (EngineKind::OpenSearch, _) => {
                ask::<Value>(self.request(Method::POST, "_refresh")).await?;
                let fields = ["tracks.name", "tracks.genre.name"];
                let query = match word {
                    Some(word) => json!({ "multi_match": { "query": word, "fields": fields } }),
                    None => json!({ "match_all": {} }),
                };
                (self.request(Method::POST, "_count").json(&json!({ "query": query })), "count")
            }
            (EngineKind::Meilisearch, Some(word)) => {
                let search = json!({ "q": format!("\"{word}\""), "hitsPerPage": 0 });
                (self.request(Method::POST, "search").json(&search), "totalHits")
            }
            (EngineKind::Meilisearch, None) => {
                (self.request(Method::GET, "stats"), "numberOfDocuments")
            }
        };
        Ok(ask::<Value>(request).await?.and_then(|answer| answer[field].as_u64()).unwrap_or(0))
    }

    /// The documents of a catalog of this many albums, in the order of their ids and their tracks'.
    pub async fn albums(&self, count: u32) -> anyhow::Result<Vec<Album>> {
        #[derive(Deserialize)]
        struct Page<T> {
            #[serde(alias = "docs")]
            results: Vec<T>,
        }
        #[derive(Deserialize)]
        struct Hit {
            _source: Option<Album>,
        }
        let mut albums = Vec::new();
        for first in (0..count).step_by(PAGE as usize) {
            if self.engine.kind == EngineKind::OpenSearch {
                let ids = Vec::from_iter((first..first + PAGE).map(|id| id.to_string()));
                let request = self.request(Method::POST, "_mget").json(&json!({ "ids": ids }));
                let page: Page<Hit> = ask(request).await?.context("the index is gone")?;
                albums.extend(page.results.into_iter().filter_map(|hit| hit._source));
            } else {
                let path = format!("documents?offset={first}&limit={PAGE}");
                let page = ask::<Page<Album>>(self.request(Method::GET, &path)).await?;
                albums.extend(page.context("the index is gone")?.results);
            }
        }
        albums.sort_by_key(|album| album.album_id);
        albums.iter_mut().for_each(|album| album.tracks.sort_by_key(|track| track.track_id));
        Ok(albums)
    }

    /// So that one phase's merges do not fall into the next.
    pub async fn until_idle(&self) -> anyhow::Result<()> {
        let (path, busy) = match self.engine.kind {
            EngineKind::OpenSearch => ("_stats/merge", "/_all/total/merges/current"),
            EngineKind::Meilisearch => ("stats", "/isIndexing"),
        };
        until("the engine is idle", Duration::from_millis(100), async || {
            let stats = self.engine.get(&format!("{}/{path}", self.path())).await?;
            Ok(stats.pointer(busy).is_some_and(|busy| *busy == 0 || *busy == false))
        })
        .await
    }
}
