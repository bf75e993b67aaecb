//! Live changes: how soon one is searchable, and how fast many are.

use std::time::Instant;

use rea_sync::Service;
use rea_sync::sink::Page;

use super::catalog::{Catalog, GENRES, INDEX, RENAME_TRACK, TRACKS_PER_ALBUM};
use super::latency::{self, CHANGES_PER_SECOND, TIMED_CHANGES};
use crate::report::{percentile, verdict};

const TARGET_P99_MS: f64 = 250.0;
const BURST: u32 = 20_000;

pub async fn time_changes(catalog: &Catalog) -> anyhow::Result<()> {
    let service = Catalog::load(&catalog.fresh_config().await?).await?;
    println!(
        "\nchanges: one-row transactions on {} albums, into the embedded index",
        catalog.albums
    );

    let millis = latencies(catalog, &service).await?;
    let [p50, p99, worst] =
        [0.5, 0.99, 1.0].map(|fraction| percentile(&millis, fraction).unwrap_or(f64::NAN));
    println!(
        "  commit to searchable at {CHANGES_PER_SECOND} a second: p50 {p50:.0} ms, p99 {p99:.0} ms, worst {worst:.0} ms"
    );
    println!("  target p99 under {TARGET_P99_MS} ms: {}", verdict(p99 < TARGET_P99_MS));

    let database = catalog.connect()?;
    database.pragma_update(None, "synchronous", "NORMAL")?;
    let (began, mut random) = (Instant::now(), fastrand::Rng::with_seed(2));
    for change in 0..BURST {
        let track = random.u32(..catalog.albums * TRACKS_PER_ALBUM);
        database.prepare_cached(RENAME_TRACK)?.execute((format!("burst {change}"), track))?;
    }
    service.wait(&[]).await?;
    println!(
        "  a burst of {BURST}: {:.0} changes a second",
        f64::from(BURST) / began.elapsed().as_secs_f64()
    );

    let (began, touched) = (Instant::now(), catalog.albums / GENRES);
    database.execute("UPDATE genre SET name = 'renamed' WHERE genre_id = 0", [])?;
    service.wait(&[]).await?;
    println!(
        "  one genre renamed, in {touched} albums: {:.0} documents a second",
        f64::from(touched) / began.elapsed().as_secs_f64()
    );

    catalog.verify(&service).await?;
    service.stop().await;
    Ok(())
}

/// Each change puts a new word in a track; the clock stops when a search finds it.
async fn latencies(catalog: &Catalog, service: &Service) -> anyhow::Result<Vec<f64>> {
    let (database, reader) = (catalog.connect()?, service.reader(INDEX)?);
    let mut tracks = Vec::from_iter(0..catalog.albums * TRACKS_PER_ALBUM);
    fastrand::Rng::with_seed(3).shuffle(&mut tracks);
    let commit = move |change: u32| {
        let word = format!("marker{change}");
        database.prepare_cached(RENAME_TRACK)?.execute((&word, tracks[change as usize]))?;
        Ok(word)
    };
    let is_found = async |word: &String| {
        Ok(reader.search(word, Page { offset: 0, limit: 1 }).await?.total > 0)
    };
    latency::measure(0..TIMED_CHANGES, commit, is_found).await
}
