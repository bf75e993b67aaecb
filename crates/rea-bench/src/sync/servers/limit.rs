//! What PostgreSQL and OpenSearch can do with nothing between them.

use std::time::Instant;

use anyhow::ensure;
use futures::future::try_join_all;
use reqwest::{Method, RequestBuilder};
use serde_json::{Value, json};

use super::database::Database;
use super::engine::{Engine, Index, ask, opensearch_layout};
use super::per_second;
use super::phases::{burst_changes, commit_burst};
use crate::sync::catalog::Catalog;

const DOCUMENTS_PER_REQUEST: usize = 2_000;
const REQUESTS_AT_ONCE: usize = 2;
/// The best is kept. The first ones also warm the JVM, for all contestants.
const BULK_TRIES: usize = 3;

const DOCUMENTS: &str = "
    SELECT json_build_object('album_id', album_id, 'title', title,
        'artist', json_build_object('name', artist.name), 'tracks', tracks)
    FROM album JOIN artist USING (artist_id) JOIN (
        SELECT album_id, json_agg(json_build_object('track_id', track_id, 'name', track.name,
            'milliseconds', milliseconds, 'unit_price', unit_price,
            'genre', json_build_object('name', genre.name))) AS tracks
        FROM track JOIN genre USING (genre_id) GROUP BY album_id) AS grouped USING (album_id)
";

/// Rates a second.
pub struct Limit {
    /// Documents that one query builds.
    pub database: f64,
    /// Ready-made documents that `_bulk` takes, up to the refresh that shows them.
    pub bulk: f64,
    /// The burst's transactions, with no one following them.
    pub commits: f64,
}

impl Limit {
    pub async fn measure(
        catalog: &Catalog,
        server: &Database,
        engine: &Engine,
    ) -> anyhow::Result<Self> {
        let alone = async |database: &Database| {
            let (mut session, began) = (database.connect().await?, Instant::now());
            let built = session.run(DOCUMENTS).await?.len();
            let documents = per_second(catalog.albums, began);
            ensure!(built == catalog.albums as usize, "the database built {built} documents");
            let changes = burst_changes(catalog.albums);
            Ok((
                documents,
                per_second(changes.len() as u32, commit_burst(database, &changes).await?),
            ))
        };
        let (database, commits) = server.with_copy_of(catalog, alone).await?;

        let (documents, mut bulk) = (catalog.documents()?, 0.0);
        for _ in 0..BULK_TRIES {
            bulk = engine
                .with_index(async |index| bulk_alone(index, &documents).await)
                .await?
                .max(bulk);
        }
        Ok(Self { database, bulk, commits })
    }

    /// Documents a second if one follows the other, as they must on cores that they share.
    pub fn documents(&self) -> f64 {
        (self.database.recip() + self.bulk.recip()).recip()
    }
}

/// Documents a second, up to the refresh that shows them.
pub async fn bulk_alone(index: &Index<'_>, documents: &[(String, String)]) -> anyhow::Result<f64> {
    let bodies =
        bodies(documents, |id, json| format!("{{\"index\":{{\"_id\":\"{id}\"}}}}\n{json}\n"));
    ask::<Value>(index.request(Method::PUT, "").json(&opensearch_mapping())).await?;
    let began = Instant::now();
    send_all(&bodies, || index.request(Method::POST, "_bulk?filter_path=errors")).await?;
    ensure!(index.count(None).await? == documents.len() as u64, "`_bulk` alone lost documents");
    Ok(per_second(documents.len() as u32, began))
}

pub fn opensearch_mapping() -> Value {
    let (settings, properties) = opensearch_layout();
    json!({ "settings": settings, "mappings": { "properties": properties } })
}

pub fn bodies(documents: &[(String, String)], lines: fn(&str, &str) -> String) -> Vec<String> {
    let body =
        |chunk: &[(String, String)]| chunk.iter().map(|(id, json)| lines(id, json)).collect();
    documents.chunks(DOCUMENTS_PER_REQUEST).map(body).collect()
}

pub async fn send_all(
    bodies: &[String],
    request: impl Fn() -> RequestBuilder,
) -> anyhow::Result<()> {
    let send = async |first| {
        for body in bodies.iter().skip(first).step_by(REQUESTS_AT_ONCE) {
            ask::<Value>(
                request().header("content-type", "application/x-ndjson").body(body.clone()),
            )
            .await?;
        }
        anyhow::Ok(())
    };
    try_join_all((0..REQUESTS_AT_ONCE).map(send)).await.map(drop)
}
