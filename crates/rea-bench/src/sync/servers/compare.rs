//! The catalog from a database into an engine: rea and PGSync take turns, and are set side by side.

use std::path::PathBuf;

use anyhow::ensure;

use super::Options;
use super::database::{Database, Dialect};
use super::engine::{Engine, EngineKind, Index};
use super::limit::Limit;
use super::pgsync::PgSync;
use super::phases::{self, ALBUMS_PER_BURST_CHANGE, Figures, Job};
use super::rea::{Rea, find_binary};
use crate::report::{Target, median};
use crate::sync::catalog::{Catalog, GENRES};
use crate::sync::latency::CHANGES_PER_SECOND;

/// Each contestant first goes through every phase untimed, on a catalog of at most this size, so
/// that the JVM has compiled what its requests need.
const WARM_UP_ALBUMS: u32 = 10_000;

enum Contestant {
    Rea(PathBuf),
    PgSync(PathBuf),
}

impl Contestant {
    /// On a database and an index of its own.
    async fn round(
        &self,
        catalog: &Catalog,
        server: &Database,
        engine: &Engine,
    ) -> anyhow::Result<Figures> {
        let run = async |database: &Database, index: &Index<'_>| match self {
            Self::Rea(binary) => {
                let rea = Rea::for_catalog(binary, database, index)?;
                let figures = phases::run(rea, catalog, database, index).await?;
                let wrong = figures.wrong_documents;
                ensure!(wrong == 0, "rea left {wrong} documents wrong");
                ensure!(figures.follows_a_move, "rea did not follow a track to another album");
                Ok(figures)
            }
            Self::PgSync(installed) => {
                let pgsync = PgSync::set_up(installed, database, index).await?;
                phases::run(pgsync, catalog, database, index).await
            }
        };
        let on_copy =
            async |copy: &Database| engine.with_index(async |index| run(copy, index).await).await;
        server.with_copy_of(catalog, on_copy).await
    }
}

pub async fn run(
    name: &str,
    dialect: Dialect,
    kind: EngineKind,
    options: &Options,
) -> anyhow::Result<()> {
    let (server, engine) = (Database::server(dialect)?, Engine::find(kind)?);
    let mut contestants = vec![Contestant::Rea(find_binary(options)?)];
    let (from, into) = (server.describe().await?, engine.describe().await?);
    println!("\n{name}: {} albums, from {from} into {into}", options.albums);

    let catalog = Catalog::create(options.albums)?;
    let mut limit = None;
    if (dialect, kind) == (Dialect::Postgres, EngineKind::OpenSearch) && !options.only_rea {
        contestants.extend(options.peer("pgsync").map(Contestant::PgSync));
        limit = Some(Limit::measure(&catalog, &server, &engine).await?);
    }
    if kind == EngineKind::OpenSearch {
        let small = Catalog::create(WARM_UP_ALBUMS.min(options.albums))?;
        for contestant in &contestants {
            contestant.round(&small, &server, &engine).await?;
        }
    }
    let mut figures = [Vec::new(), Vec::new()];
    for _ in 0..options.samples {
        for (contestant, figures) in contestants.iter().zip(&mut figures) {
            figures.push(contestant.round(&catalog, &server, &engine).await?);
        }
    }
    print(options.albums, &figures[0], &figures[1], limit.as_ref());
    Ok(())
}

fn print(albums: u32, rea: &[Figures], peer: &[Figures], limit: Option<&Limit>) {
    let peer_name = if peer.is_empty() { "" } else { "PGSync" };
    println!("  {:<52}{:>9}{peer_name:>9}", format!("median of {}", rea.len()), "rea");
    let row = |label: &str, figure: fn(&Figures) -> f64, target: Target| {
        let [ours, theirs] = [rea, peer].map(|all| median(&Vec::from_iter(all.iter().map(figure))));
        let ours = ours.unwrap_or(f64::NAN);
        let decimals = usize::from(ours < 100.0);
        let beside =
            theirs.map(|theirs| format!("{theirs:>9.decimals$}   {}", target.judge(ours / theirs)));
        println!("  {label:<52}{ours:>9.decimals$}{}", beside.unwrap_or_default());
    };
    let (burst, renamed) = (albums / ALBUMS_PER_BURST_CHANGE, albums.div_ceil(GENRES));
    let (quarter, latency) =
        (Target::AtMost(0.25), format!("commit to readable at {CHANGES_PER_SECOND} a second"));
    row("full load, documents a second", |of| of.load, Target::AtLeast(5.0));
    row(&format!("a burst of {burst}, changes a second"), |of| of.burst, Target::AtLeast(2.5));
    row(
        &format!("a genre renamed in {renamed}, documents a second"),
        |of| of.fan_out,
        Target::AtLeast(5.0),
    );
    row(&format!("{latency}, p50 in ms"), |of| of.p50_ms, quarter);
    row(&format!("{latency}, p99 in ms"), |of| of.p99_ms, quarter);
    row("peak memory in MB", |of| of.peak_megabytes, quarter);
    let peer_p99 = median(&Vec::from_iter(peer.iter().map(|of| of.p99_ms)));
    print_job("rebuild", rea, |of| of.rebuild, Target::AtLeast(0.8), peer_p99);
    print_job("verify", rea, |of| of.verify, Target::AtLeast(1.0), peer_p99);

    let check = |label: &str, is_right: fn(&Figures) -> bool| {
        let [ours, theirs] = [rea, peer].map(|all| match all {
            [] => "",
            _ if all.iter().all(is_right) => "right",
            _ => "WRONG",
        });
        println!("  {label:<52}{ours:>9}{theirs:>9}");
    };
    check("every document, after those phases", |of| of.wrong_documents == 0);
    check("a track moved to another album", |of| of.follows_a_move);
    if let Some(limit @ Limit { database, bulk, commits }) = limit {
        println!(
            "  the limit: {:.0} documents a second (the database alone builds {database:.0}, `_bulk` \
             alone takes {bulk:.0});\n  the database alone commits {commits:.0} changes a second",
            limit.documents()
        );
    }
}

/// Its rates are set beside rea's own full load, and its latency beside the peer's at rest.
fn print_job(
    name: &str,
    rea: &[Figures],
    job: fn(&Figures) -> Option<Job>,
    target: Target,
    peer_p99: Option<f64>,
) {
    let load = median(&Vec::from_iter(rea.iter().map(|of| of.load)));
    let row = |label: &str, figure: fn(Job) -> f64, base: Option<f64>, target: Target| {
        let ours =
            median(&Vec::from_iter(rea.iter().filter_map(job).map(figure))).unwrap_or(f64::NAN);
        let beside = base.map(|base| format!("{base:>9.0}   {}", target.judge(ours / base)));
        println!("  {:<52}{ours:>9.0}{}", format!("{name} {label}"), beside.unwrap_or_default());
    };
    row("alone, a second (rea's load)", |job| job.alone, load, target);
    row("beside live changes, a second (rea's load)", |job| job.beside_changes, load, target);
    row("and their p99 in ms (PGSync at rest)", |job| job.p99_ms, peer_p99, Target::AtMost(1.0));
}
