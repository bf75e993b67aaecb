//! What PostgreSQL and OpenSearch can do with nothing between them.

use std::time::Instant;

use anyhow::ensure;
use futures::future::try_join_all;
use reqwest::Method;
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

        let lines = |(id, json): &(_, _)| format!("{{\"index\":{{\"_id\":\"{id}\"}}}}\n{json}\n");
        let documents = catalog.documents()?;
        let bodies = documents.chunks(DOCUMENTS_PER_REQUEST);
        let bodies: Vec<String> = bodies.map(|chunk| chunk.iter().map(lines).collect()).collect();
        let mut bulk = 0.0;
        for _ in 0..BULK_TRIES {
            let fill = async |index: &Index<'_>| bulk_alone(index, &bodies, catalog.albums).await;
            bulk = engine.with_index(fill).await?.max(bulk);
        }
        Ok(Self { database, bulk, commits })
    }

    /// Documents a second if one follows the other, as they must on cores that they share.
    pub fn documents(&self) -> f64 {
        (self.database.recip() + self.bulk.recip()).recip()
    }
}

async fn bulk_alone(index: &Index<'_>, bodies: &[String], albums: u32) -> anyhow::Result<f64> {
    let (settings, properties) = opensearch_layout();
    let layout = json!({ "settings": settings, "mappings": { "properties": properties } });
    ask::<Value>(index.request(Method::PUT, "").json(&layout)).await?;
    let began = Instant::now();
    let send = async |first| {
        for body in bodies.iter().skip(first).step_by(REQUESTS_AT_ONCE) {
            let request = index.request(Method::POST, "_bulk?filter_path=errors");
            ask::<Value>(request.header("content-type", "application/x-ndjson").body(body.clone()))
                .await?;
        }
        anyhow::Ok(())
    };
    try_join_all((0..REQUESTS_AT_ONCE).map(send)).await?;
    ensure!(index.count(None).await? == u64::from(albums), "`_bulk` alone lost documents");
    Ok(per_second(albums, began))
}
