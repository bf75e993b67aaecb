//! The catalog's latency while another tenant, on the same database and engine, has an outage.

use std::net::{Ipv4Addr, TcpListener};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, ensure};

use super::database::{Database, Dialect};
use super::engine::{Engine, EngineKind, Index};
use super::phases::{Syncer, time_changes};
use super::rea::{Api, Rea, find_binary};
use super::{Options, until};
use crate::report::{Target, median, percentile};
use crate::sync::catalog::{Catalog, definition};

const TARGET: Target = Target::AtMost(3.0);
/// The other tenant's backfill goes through its table again and again.
const ROWS: u32 = 1_000_000;
const ROWS_PER_STATEMENT: u32 = 200;
const ROWS_PER_SECOND: u32 = 40_000;
/// Its rows' numbers are no addresses, so the engine rejects each document.
const REJECTING: &str = r#"{"mappings": {"properties": {"n": {"type": "ip"}}}}"#;

#[derive(Clone, Copy, PartialEq)]
enum Outage {
    Rejected,
    Hanging,
}

/// Of the catalog's changes, in milliseconds.
struct P99s {
    quiet: Vec<f64>,
    during: Vec<f64>,
}

async fn backfill(database: &Database) -> anyhow::Result<std::convert::Infallible> {
    let mut session = database.connect().await?;
    let mut pace =
        tokio::time::interval(Duration::from_secs(1) * ROWS_PER_STATEMENT / ROWS_PER_SECOND);
    let mut first = 0;
    loop {
        pace.tick().await;
        let end = first + ROWS_PER_STATEMENT;
        session
            .run(&format!("UPDATE other SET n = n + 1 WHERE id >= {first} AND id < {end}"))
            .await?;
        first = end % ROWS;
    }
}

async fn is_failing(api: &Api) -> anyhow::Result<bool> {
    let state = &api.status().await?[1]["state"];
    Ok(state == "retrying" || state == "blocked")
}

async fn round(
    (binary, catalog, samples): (&Path, &Catalog, u32),
    database: &Database,
    index: &Index<'_>,
    outage: Outage,
) -> anyhow::Result<P99s> {
    let mut session = database.connect().await?;
    session.run("CREATE TABLE other (id INTEGER PRIMARY KEY, n INTEGER) WITH (autovacuum_enabled = off)").await?;
    session.run(&format!("INSERT INTO other SELECT generate_series(0, {ROWS} - 1), 0")).await?;
    for upkeep in ["VACUUM ANALYZE other", "CHECKPOINT"] {
        session.run(upkeep).await?;
    }
    let (silent, mapping) =
        (TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?, catalog.folder.path().join("ip.json"));
    std::fs::write(&mapping, REJECTING)?;
    let config = format!(
        "{}[sink.silent]\nkind = 'opensearch'\nurl = 'http://{}'\n[tenant.catalog]\n[tenant.other]\nbacklog = '20MB'\n{}
         [index.{}other]\ntable = 'other'\nwhere = 'n > 0'\ntenant = 'other'\nsink = '{}'\nmapping = '{}'",
        index.engine.as_sink(),
        silent.local_addr()?,
        definition(&index.name, "sink = 'engine'\ntenant = 'catalog'"),
        index.name,
        if outage == Outage::Hanging { "silent" } else { "engine" },
        mapping.display(),
    );
    let mut rea = Rea::set_up(binary, database, &config)?;
    let api = rea.serve().await?;
    let waited = if outage == Outage::Hanging { vec![&index.name] } else { Vec::new() };
    api.post("wait")
        .json(&serde_json::json!({ "indexes": waited }))
        .send()
        .await?
        .error_for_status()?;
    index.until_idle().await?;

    let p99s = async |phases: std::ops::Range<u32>| {
        let mut all = Vec::new();
        for phase in phases {
            let (_, millis) =
                time_changes(catalog.albums, database, index, phase.into(), || true).await?;
            all.extend(percentile(&millis, 0.99));
        }
        anyhow::Ok(all)
    };
    // The first warms the JVM.
    let quiet = p99s(0..samples + 1).await?.split_off(1);
    let during = tokio::select! {
        during = p99s(samples + 1..2 * samples + 2) => during?,
        Err(error) = backfill(database) => return Err(error),
    };
    until("the other tenant fails", Duration::from_millis(100), async || is_failing(&api).await)
        .await?;
    let other = api.status().await?[1].take();
    ensure!(other["documents"] == 0, "a write of the other tenant went through");
    let (bytes, process) = (other["backlog_bytes"].as_f64().context("no backlog")?, rea.process()?);
    println!(
        "  (its backlog: {:.1} of 20 MB; all of rea: {:.0} MB at most, and {} lines of log)",
        bytes / 1e6,
        process.peak_megabytes()?,
        process.output()?.lines().count()
    );
    Ok(P99s { quiet, during })
}

pub async fn run(options: &Options) -> anyhow::Result<()> {
    let (server, engine) =
        (Database::server(Dialect::Postgres)?, Engine::find(EngineKind::OpenSearch)?);
    let (binary, catalog) = (find_binary(options)?, Catalog::create(options.albums)?);
    println!(
        "\ntenants: the catalog's p99 in ms, while another tenant rewrites {ROWS_PER_SECOND} rows a second"
    );
    for (label, outage) in
        [("its every write is rejected", Outage::Rejected), ("its engine hangs", Outage::Hanging)]
    {
        let on_copy = async |copy: &Database| {
            let given = (&*binary, &catalog, options.samples);
            engine.with_index(async |index| round(given, copy, index, outage).await).await
        };
        let P99s { quiet, during } = server.with_copy_of(&catalog, on_copy).await?;
        let (usual, disturbed) = median(&quiet).zip(median(&during)).context("no samples")?;
        println!(
            "  {label:<30}{disturbed:.1} of {during:.1?}; quiet {usual:.1} of {quiet:.1?}   {}",
            TARGET.judge(disturbed / usual)
        );
    }
    Ok(())
}
