//! The catalog's documents, pushed and pulled, beside their sink and their owner alone.

use std::collections::{BTreeMap, HashMap};
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use axum::extract::Query;
use axum::routing::{get, post};
use axum::{Json, Router};
use futures::future::try_join_all;
use serde::Deserialize;
use serde_json::json;
use tokio::net::TcpListener;

use super::engine::{Engine, EngineKind, Index};
use super::limit::{bodies, bulk_alone, opensearch_mapping, send_all};
use super::rea::{Rea, find_binary};
use super::{Options, per_second};
use crate::report::{Target, median};
use crate::sync::catalog::Catalog;
use crate::sync::load::{MEGABYTES_PER_THREAD, tantivy_alone};

const TARGET: Target = Target::AtLeast(0.7);
/// rea's defaults, which the owner alone is called with too.
const IDS_PER_CALL: usize = 100;
const CALLS_AT_ONCE: usize = 4;
const IDS_PER_PAGE: usize = 1_000;
const SLOW_OWNER: Duration = Duration::from_millis(50);

type Documents = Arc<Vec<(String, String)>>;

#[derive(Clone, Copy)]
enum Way<'a> {
    Http,
    Command,
    Pull(&'a str),
}

struct Contest {
    binary: PathBuf,
    catalog: Catalog,
    documents: Documents,
    /// Of PUSH records. `records.json` in the catalog's folder has them all.
    bodies: Vec<String>,
}

/// Serves the documents from memory, each call after `delay`. Returns its URL.
async fn owner(documents: Documents, delay: Duration) -> anyhow::Result<String> {
    #[derive(Deserialize)]
    struct Wanted {
        ids: Vec<String>,
    }
    let count = documents.len();
    let docs = async move |Json(Wanted { ids })| {
        if !delay.is_zero() {
            tokio::time::sleep(delay).await;
        }
        let found = ids.iter().filter_map(|id| documents.get(id.parse::<usize>().ok()?));
        let entries = Vec::from_iter(found.map(|(id, json)| format!("\"{id}\":{json}")));
        format!("{{\"docs\":{{{}}}}}", entries.join(","))
    };
    let ids = async move |Query(query): Query<HashMap<String, usize>>| {
        let from = query.get("after").copied().unwrap_or(0);
        let end = count.min(from + IDS_PER_PAGE);
        Json(json!({ "ids": Vec::from_iter(from..end), "next": (end < count).then_some(end) }))
    };
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    let url = format!("http://{}", listener.local_addr()?);
    let routes = Router::new().route("/docs", post(docs)).route("/ids", get(ids));
    tokio::spawn(axum::serve(listener, routes).into_future());
    Ok(url)
}

impl Contest {
    fn folder(&self) -> &Path {
        self.catalog.folder.path()
    }

    async fn owner_alone(&self, url: &str) -> anyhow::Result<f64> {
        let (client, began) = (reqwest::Client::builder().no_proxy().build()?, Instant::now());
        let call = async |first| {
            for batch in self.documents.chunks(IDS_PER_CALL).skip(first).step_by(CALLS_AT_ONCE) {
                let body = json!({ "ids": Vec::from_iter(batch.iter().map(|(id, _)| id)) });
                let answer = client.post(format!("{url}/docs")).json(&body).send().await?;
                answer.error_for_status()?.bytes().await?;
            }
            anyhow::Ok(())
        };
        try_join_all((0..CALLS_AT_ONCE).map(call)).await?;
        Ok(per_second(self.catalog.albums, began))
    }

    async fn sink_alone(&self, index: &Index<'_>, is_embedded: bool) -> anyhow::Result<f64> {
        if !is_embedded {
            return bulk_alone(index, &self.documents).await;
        }
        let mut rates = MEGABYTES_PER_THREAD
            .iter()
            .map(|it| tantivy_alone(&self.catalog, &self.documents, *it));
        rates.try_fold(0.0, |best, rate| Ok(rate?.max(best)))
    }

    /// Documents a second, until all are searchable. A pull is timed from rea's start.
    async fn rea(&self, index: &Index<'_>, is_embedded: bool, way: Way<'_>) -> anyhow::Result<f64> {
        let (name, mapping) = (&index.name, self.folder().join("mapping.json"));
        let place = format!("sink = 'engine'\nmapping = '{}'", mapping.display());
        let supply = match way {
            Way::Pull(url) => format!("pull = {{ url = '{url}/docs', ids_url = '{url}/ids' }}"),
            Way::Http | Way::Command => "push = true".into(),
        };
        let place = if is_embedded { "" } else { &place };
        let config = format!("{}[index.{name}]\n{supply}\n{place}", index.engine.as_sink());
        let (mut rea, mut began) = (Rea::new(&self.binary, name, &config)?, Instant::now());
        let api = rea.serve().await?;
        if !matches!(way, Way::Pull(_)) {
            api.wait().await?;
            began = Instant::now();
        }
        match way {
            Way::Http => {
                send_all(&self.bodies, || api.post(&format!("indexes/{name}/docs"))).await?
            }
            Way::Command => {
                rea.command(&["push", name, &self.folder().join("records.json").to_string_lossy()])?
            }
            Way::Pull(_) => {}
        }
        let (count, rate) = (api.wait().await?, per_second(self.catalog.albums, began));
        ensure!(count == u64::from(self.catalog.albums), "rea has {count} documents");
        Ok(rate)
    }
}

pub async fn run(options: &Options) -> anyhow::Result<()> {
    let (engine, binary) = (Engine::find(EngineKind::OpenSearch)?, find_binary(options)?);
    let catalog = Catalog::create(options.albums)?;
    let documents = Arc::new(catalog.documents()?);
    let bodies = bodies(&documents, |id, json| format!("{{\"id\":{id},\"data\":{json}}}\n"));
    let contest = Contest { binary, catalog, documents: documents.clone(), bodies };
    std::fs::write(contest.folder().join("records.json"), contest.bodies.concat())?;
    std::fs::write(contest.folder().join("mapping.json"), opensearch_mapping().to_string())?;
    let (quick, slow) =
        (owner(documents.clone(), Duration::ZERO).await?, owner(documents, SLOW_OWNER).await?);
    let ways = [
        ("PUSH over HTTP", Way::Http),
        ("PUSH by `rea push`", Way::Command),
        ("PULL from a quick owner", Way::Pull(&quick)),
        ("PULL from a slow owner", Way::Pull(&slow)),
    ];
    for (sink, is_embedded) in
        [(engine.describe().await?, false), ("the embedded index".into(), true)]
    {
        println!("\nsupply: {} documents into {sink}", options.albums);
        let (mut alone, mut rates) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
        // An untimed round warms the JVM.
        for is_timed in (u32::from(is_embedded)..=options.samples).map(|round| round > 0) {
            let rate = engine
                .with_index(async |index| contest.sink_alone(index, is_embedded).await)
                .await?;
            alone.extend(is_timed.then_some(rate));
            for (label, way) in ways {
                let rate = engine
                    .with_index(async |index| contest.rea(index, is_embedded, way).await)
                    .await?;
                rates.entry(label).or_default().extend(is_timed.then_some(rate));
            }
        }
        let alone = median(&alone).context("no samples")?;
        println!(
            "  {:<30}{:>9}{:>12}{:>13}",
            "documents a second", "rea", "sink alone", "owner alone"
        );
        for (label, way) in ways {
            let (ours, mut limit, mut owner) =
                (median(&rates[label]).context("no samples")?, alone, String::new());
            if let Way::Pull(url) = way {
                let rate = contest.owner_alone(url).await?;
                (limit, owner) = (limit.min(rate), format!("{rate:.0}"));
            }
            println!(
                "  {label:<30}{ours:>9.0}{alone:>12.0}{owner:>13}   {}",
                TARGET.judge(ours / limit)
            );
        }
    }
    Ok(())
}
