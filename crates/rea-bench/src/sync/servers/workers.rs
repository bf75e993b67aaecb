//! A load through workers on Kafka: what more of them gain where the engine is far away, and what a document costs each process.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::ensure;
use axum::Router;
use axum::body::Bytes;
use axum::extract::DefaultBodyLimit;
use axum::http::{HeaderMap, Method, StatusCode, Uri, header};
use tokio::net::TcpListener;

use super::database::{Database, Dialect};
use super::engine::{Engine, EngineKind, Index};
use super::phases::Syncer;
use super::process::Process;
use super::rea::{Rea, find_binary};
use super::{Options, per_second, service_variable};
use crate::report::{Target, median};
use crate::sync::Catalog;
use crate::sync::catalog::definition;

/// So long that four workers together leave two cores some time.
const LATENCY: Duration = Duration::from_secs(1);

struct Figures {
    documents_per_second: f64,
    /// Of the capturing process, and of all workers: CPU microseconds for a document.
    micros: [f64; 2],
    /// Of the capturing process, and of the largest worker.
    megabytes: [f64; 2],
}

/// The address of a proxy that holds up each write.
async fn far_away(engine: &Engine) -> anyhow::Result<String> {
    let (client, url) = (reqwest::Client::builder().no_proxy().build()?, engine.url.clone());
    let forward = async move |method: Method, uri: Uri, headers: HeaderMap, body: Bytes| {
        if uri.path().ends_with("/_bulk") {
            tokio::time::sleep(LATENCY).await;
        }
        let kind =
            headers.get(header::CONTENT_TYPE).map(|kind| (header::CONTENT_TYPE, kind.clone()));
        let request =
            client.request(method, format!("{url}{uri}")).headers(kind.into_iter().collect());
        let answered = async {
            let answer = request.body(body).send().await?;
            Ok((answer.status(), answer.bytes().await?))
        };
        answered.await.map_err(|_: reqwest::Error| StatusCode::BAD_GATEWAY)
    };
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let address = format!("http://{}", listener.local_addr()?);
    tokio::spawn(
        axum::serve(listener, Router::new().fallback(forward).layer(DefaultBodyLimit::disable()))
            .into_future(),
    );
    Ok(address)
}

async fn load(
    binary: &Path,
    database: &Database,
    index: &Index<'_>,
    url: &str,
    workers: usize,
    albums: u32,
) -> anyhow::Result<Figures> {
    let sink = index.engine.as_sink().replace(&index.engine.url, url);
    let log = format!("[log]\nkafka = '{}'\n", service_variable("kafka", "BROKERS")?);
    let mut rea = Rea::set_up(
        binary,
        database,
        &(log + &sink + &definition(&index.name, "sink = 'engine'")),
    )?;
    let mut crew = (0..workers).map(|nth| rea.worker(nth)).collect::<anyhow::Result<Vec<_>>>()?;
    for worker in &mut crew {
        worker.until_it_says(&format!("of {workers} workers")).await?;
    }
    let began = Instant::now();
    let documents = rea.capture().await?.wait().await?;
    ensure!(documents == u64::from(albums), "the index has {documents} documents");
    let (documents_per_second, capture) = (per_second(albums, began), rea.process()?);
    let spent =
        [capture.cpu_time()?, crew.iter().map(Process::cpu_time).sum::<anyhow::Result<_>>()?];
    let largest = crew
        .iter()
        .map(Process::peak_megabytes)
        .try_fold(0.0, |most, own| own.map(|own| own.max(most)))?;
    Ok(Figures {
        documents_per_second,
        micros: spent.map(|spent| spent.as_secs_f64() * 1e6 / f64::from(albums)),
        megabytes: [capture.peak_megabytes()?, largest],
    })
}

pub async fn run(options: &Options) -> anyhow::Result<()> {
    let (server, engine) =
        (Database::server(Dialect::Postgres)?, Engine::find(EngineKind::OpenSearch)?);
    let (binary, far) = (find_binary(options)?, far_away(&engine).await?);
    service_variable("kafka", "BROKERS")?;
    println!("\nworkers: a load of {} albums, median of {}", options.albums, options.samples);
    let (catalog, mut rates) = (Catalog::create(options.albums)?, Vec::new());
    for (url, workers) in [(&far, 1), (&far, 4), (&engine.url, 1), (&engine.url, 4)] {
        let mut samples = Vec::new();
        for _ in 0..options.samples {
            let into = async |copy: &Database| {
                engine
                    .with_index(async |index| {
                        load(&binary, copy, index, url, workers, options.albums).await
                    })
                    .await
            };
            samples.push(server.with_copy_of(&catalog, into).await?);
        }
        let middle = |part: fn(&Figures) -> f64| {
            median(&Vec::from_iter(samples.iter().map(part))).unwrap_or(f64::NAN)
        };
        rates.push(middle(|it| it.documents_per_second));
        println!(
            "  {workers} with {} engine: {:.0} documents a second; CPU for each: capture {:.1} µs, workers {:.1} µs; {:.0} MB and {:.0} MB",
            if *url == far { "a far" } else { "a near" },
            middle(|it| it.documents_per_second),
            middle(|it| it.micros[0]),
            middle(|it| it.micros[1]),
            middle(|it| it.megabytes[0]),
            middle(|it| it.megabytes[1]),
        );
    }
    println!(
        "  four against one, with each write taking {LATENCY:?} longer: {}",
        Target::AtLeast(3.0).judge(rates[1] / rates[0])
    );
    Ok(())
}
