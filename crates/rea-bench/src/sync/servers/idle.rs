//! What many indexes cost while nothing changes.

use std::time::Duration;

use super::Options;
use super::database::{Database, Dialect};
use super::engine::{Engine, EngineKind, Index};
use super::phases::Syncer;
use super::rea::{Rea, find_binary};
use crate::report::verdict;
use crate::sync::catalog::Catalog;

const INDEXES: u32 = 200;
const TENANTS: u32 = 50;
const SETTLING: Duration = Duration::from_secs(15);
const WATCHED_FOR: Duration = Duration::from_secs(60);
const TARGET_PERCENT: f64 = 1.0;

pub async fn run(options: &Options) -> anyhow::Result<()> {
    let (server, engine) =
        (Database::server(Dialect::Postgres)?, Engine::find(EngineKind::OpenSearch)?);
    let (binary, catalog) = (find_binary(options)?, Catalog::create(1_000)?);
    println!("\nidle: {INDEXES} indexes of {TENANTS} tenants, which follow PostgreSQL");
    for (label, sink) in [("embedded", ""), ("in OpenSearch", "sink = 'engine'")] {
        let watch = async |database: &Database, index: &Index<'_>| {
            let mut config = engine.as_sink();
            config.extend((0..TENANTS).map(|nth| format!("[tenant.t{nth}]\n")));
            config.extend((0..INDEXES).map(|nth| {
                format!(
                    "[index.{}x{nth}]\ntable = 'genre'\ntenant = 't{}'\n{sink}\n",
                    index.name,
                    nth % TENANTS
                )
            }));
            let mut rea = Rea::set_up(&binary, database, &config)?;
            rea.serve().await?.wait().await?;
            tokio::time::sleep(SETTLING).await;
            let process = rea.process()?;
            let before = process.cpu_time()?;
            tokio::time::sleep(WATCHED_FOR).await;
            let percent = 100.0 * (process.cpu_time()? - before).div_duration_f64(WATCHED_FOR);
            println!(
                "  {label:<16}{percent:.2}% of a core; target under {TARGET_PERCENT}%: {}; {:.0} MB at most",
                verdict(percent < TARGET_PERCENT),
                process.peak_megabytes()?
            );
            Ok(())
        };
        let on_copy =
            async |copy: &Database| engine.with_index(async |index| watch(copy, index).await).await;
        server.with_copy_of(&catalog, on_copy).await?;
    }
    Ok(())
}
