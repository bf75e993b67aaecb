//! How fast inserted rows are read from a database's log.
//!
//! Each sample inserts all of the catalog's tracks in one transaction, so that they reach the log
//! together and the writer is done before the clock starts. rea is the real service, whose engine is
//! down: every id then stays in its durable log, and `GET /status` counts them once they are on disk.

use std::net::Ipv4Addr;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use tokio::net::TcpListener;

use super::database::{Database, Dialect};
use super::debezium::Debezium;
use super::phases::Syncer;
use super::rea::{Rea, find_binary};
use super::{Options, until};
use crate::report::{Target, median};
use crate::sync::catalog::{Catalog, TRACKS_PER_ALBUM};

pub const TABLE: &str = "arrival";
const TARGET: Target = Target::AtLeast(2.0);
const POLL: Duration = Duration::from_millis(5);
/// Far longer than a single row takes to arrive.
const QUIET: Duration = Duration::from_millis(500);

pub trait LogReader {
    /// How many rows it has taken from the log so far.
    async fn rows(&mut self) -> anyhow::Result<u64>;

    fn peak_megabytes(&mut self) -> anyhow::Result<f64>;
}

impl LogReader for Rea {
    async fn rows(&mut self) -> anyhow::Result<u64> {
        self.backlog().await
    }

    fn peak_megabytes(&mut self) -> anyhow::Result<f64> {
        self.process()?.peak_megabytes()
    }
}

pub async fn run(name: &str, dialect: Dialect, options: &Options) -> anyhow::Result<()> {
    let (server, binary) = (Database::server(dialect)?, find_binary(options)?);
    let rows = u64::from(options.albums * TRACKS_PER_ALBUM);
    println!("\n{name}: {rows} inserted rows, from the log of {}", server.describe().await?);
    let peer = options.peer("debezium");
    let contest = async |database: &Database| {
        create_table(database).await?;
        let rea = start_rea(&binary, database).await?;
        let ours = time("rea, into its durable log", rea, database, rows, options.samples).await?;
        let Some(installed) = peer else { return Ok(()) };
        create_table(database).await?;
        let debezium = Debezium::start(&installed, database)?;
        let theirs =
            time("Debezium, to nothing", debezium, database, rows, options.samples).await?;
        println!("  {}", TARGET.judge(ours / theirs));
        Ok(())
    };
    server.with_copy_of(&Catalog::create(options.albums)?, contest).await
}

async fn create_table(database: &Database) -> anyhow::Result<()> {
    let mut session = database.connect().await?;
    session.run(&format!("DROP TABLE IF EXISTS {TABLE}")).await?;
    session.run(&format!("CREATE TABLE {TABLE} AS SELECT * FROM track WHERE false")).await?;
    session.run(&format!("ALTER TABLE {TABLE} ADD PRIMARY KEY (track_id)")).await.map(drop)
}

async fn start_rea(binary: &Path, database: &Database) -> anyhow::Result<Rea> {
    let engine = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    let config = format!(
        "[sink.down]\nkind = 'opensearch'\nurl = 'http://{}'\n\
         [index.arrivals]\ntable = '{TABLE}'\nsink = 'down'",
        engine.local_addr()?
    );
    // It hangs up on every caller.
    tokio::spawn(async move { while engine.accept().await.is_ok() {} });
    let mut rea = Rea::set_up(binary, database, &config)?;
    rea.serve().await?;
    Ok(rea)
}

/// Prints and returns the median of rows a second. One more sample comes first, to warm a JVM.
async fn time(
    label: &str,
    mut reader: impl LogReader,
    database: &Database,
    rows: u64,
    samples: u32,
) -> anyhow::Result<f64> {
    let (mut session, mut probes) = (database.connect().await?, 0);
    until("the log is being read", QUIET, async || {
        probes += 1;
        session.run(&format!("INSERT INTO {TABLE} (track_id) VALUES (-{probes})")).await?;
        Ok(reader.rows().await? > 0)
    })
    .await?;
    tokio::time::sleep(QUIET).await;

    let (mut expected, mut rates) = (reader.rows().await?, Vec::new());
    for sample in 0..=u64::from(samples) {
        let insert = format!(
            "INSERT INTO {TABLE} SELECT track_id + {}, name, milliseconds, unit_price, album_id, genre_id FROM track",
            sample * rows
        );
        let reading = rate(&mut reader, expected, expected + rows);
        rates.push(tokio::try_join!(session.run(&insert), reading)?.1);
        expected += rows;
    }
    tokio::time::sleep(QUIET).await;
    let found = reader.rows().await?;
    ensure!(found == expected, "{label}: {found} rows were read, and {expected} inserted");
    let rate = median(&rates[1..]).context("no samples")?;
    println!("  {label:<28}{rate:>10.0} rows a second, in {:.0} MB", reader.peak_megabytes()?);
    Ok(rate)
}

/// The clock starts when the first rows are seen, so those are not counted.
async fn rate(reader: &mut impl LogReader, before: u64, after: u64) -> anyhow::Result<f64> {
    let mut first = None;
    until("all rows are read", POLL, async || {
        let rows = reader.rows().await?;
        first = first.or((rows > before).then(|| (rows, Instant::now())));
        Ok(rows >= after)
    })
    .await?;
    let (uncounted, began) = first
        .filter(|(rows, _)| *rows < after)
        .context("all rows came at once; use more --albums")?;
    Ok((after - uncounted) as f64 / began.elapsed().as_secs_f64())
}
