//! The `rea` binary between real servers, beside PGSync and Debezium.

mod compare;
mod database;
mod debezium;
mod engine;
mod idle;
mod limit;
mod log;
mod pgsync;
mod phases;
mod process;
mod rea;
mod supply;
mod tenants;
mod workers;

use std::fmt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::ensure;

use database::Dialect;
use engine::EngineKind;

const PATIENCE: Duration = Duration::from_secs(300);

pub const CONTESTS: [(&str, Contest); 9] = [
    ("catalog", Contest::Catalog(Dialect::Postgres, EngineKind::OpenSearch)),
    ("catalog-mysql", Contest::Catalog(Dialect::Mysql, EngineKind::OpenSearch)),
    ("catalog-meilisearch", Contest::Catalog(Dialect::Postgres, EngineKind::Meilisearch)),
    ("log", Contest::Log(Dialect::Postgres)),
    ("log-mysql", Contest::Log(Dialect::Mysql)),
    ("supply", Contest::Supply),
    ("tenants", Contest::Tenants),
    ("idle", Contest::Idle),
    ("workers", Contest::Workers),
];

#[derive(Clone, Copy)]
pub enum Contest {
    Catalog(Dialect, EngineKind),
    Log(Dialect),
    Supply,
    Tenants,
    Idle,
    Workers,
}

pub struct Options {
    pub albums: u32,
    pub samples: u32,
    pub only_rea: bool,
    pub rea: Option<PathBuf>,
}

/// Something that is not installed or not running, with the command that mends that.
#[derive(Debug)]
struct Missing(String);

impl fmt::Display for Missing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Missing {}

/// A contest that lacks a server says so, and does not fail.
pub fn run(name: &str, contest: Contest, options: &Options) -> anyhow::Result<()> {
    // One thread, to take as little as can be from the contestants.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(async {
        match contest {
            Contest::Catalog(dialect, kind) => compare::run(name, dialect, kind, options).await,
            Contest::Log(dialect) => log::run(name, dialect, options).await,
            Contest::Supply => supply::run(options).await,
            Contest::Tenants => tenants::run(options).await,
            Contest::Idle => idle::run(options).await,
            Contest::Workers => workers::run(options).await,
        }
    });
    outcome.or_else(|error| {
        println!("\n{name}: NOT RUN: {}", error.downcast::<Missing>()?);
        Ok(())
    })
}

/// A variable that `scripts/services env` sets while `service` runs.
fn service_variable(service: &str, suffix: &str) -> Result<String, Missing> {
    let variable = format!("REA_{}_{suffix}", service.to_uppercase());
    std::env::var(&variable).map_err(|_| {
        Missing(format!(
            "{variable} is not set; run: scripts/services start {service}; eval \"$(scripts/services env)\""
        ))
    })
}

impl Options {
    /// Where `scripts/peers` has put this peer. Without it, rea is measured alone.
    fn peer(&self, name: &str) -> Option<PathBuf> {
        if self.only_rea {
            return None;
        }
        let default = || Some(std::env::home_dir()?.join(".cache/rea-peers"));
        let root = std::env::var_os("REA_PEERS_DIR").map(PathBuf::from).or_else(default);
        let folder = root.and_then(|root| std::path::absolute(root.join(name)).ok());
        let folder = folder.filter(|folder| folder.join(".installed").exists());
        if folder.is_none() {
            println!("  {name} is not installed, so rea runs alone; run: scripts/peers {name}");
        }
        folder
    }
}

/// For a database, a slot or an index, on servers that others may use too.
fn unique_name() -> String {
    format!("reabench{:08x}", fastrand::u32(..))
}

async fn until(
    what: &str,
    every: Duration,
    mut is_reached: impl AsyncFnMut() -> anyhow::Result<bool>,
) -> anyhow::Result<()> {
    let began = Instant::now();
    while !is_reached().await? {
        ensure!(began.elapsed() < PATIENCE, "waited {PATIENCE:?} in vain until {what}");
        tokio::time::sleep(every).await;
    }
    Ok(())
}

fn per_second(count: u32, began: Instant) -> f64 {
    f64::from(count) / began.elapsed().as_secs_f64()
}
