//! What is done to the catalog, and how the end of each phase is seen: alike for every contestant.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use futures::future::try_join_all;
use rusqlite::Connection;

use super::database::Database;
use super::engine::{Album, Index};
use super::process::Process;
use super::rea::Api;
use super::{per_second, until};
use crate::report::percentile;
use crate::sync::catalog::{self, Catalog, GENRES, RENAME_TRACK, TRACKS_PER_ALBUM};
use crate::sync::latency::{self, TIMED_CHANGES};

/// A burst changes one track in each of a fifth of the albums.
pub const ALBUMS_PER_BURST_CHANGE: u32 = 5;
const BURST_WRITERS: usize = 4;
/// Longer than any of the catalog's own words.
const BURST_WORD: &str = "burstmarker";
const GENRE_WORD: &str = "genremarker";
const SAMPLED_ALBUMS: usize = 50;
const POLL: Duration = Duration::from_millis(10);
/// Beyond ten times the contestant's p99.
const MOVE_PATIENCE: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Tuning {
    Throughput,
    Latency,
}

/// A contestant whose database is set up.
pub trait Syncer {
    /// Starts the process, which begins its full load.
    fn start(&mut self) -> anyhow::Result<()>;

    /// Returns once it follows changes, with its best settings for this.
    async fn follow(&mut self, tuning: Tuning) -> anyhow::Result<()>;

    fn process(&mut self) -> anyhow::Result<&mut Process>;

    /// `None` if it can neither rebuild nor verify.
    fn api(&self) -> anyhow::Result<Option<Api>> {
        Ok(None)
    }
}

/// The first three are rates a second.
pub struct Figures {
    pub load: f64,
    pub burst: f64,
    pub fan_out: f64,
    pub p50_ms: f64,
    pub p99_ms: f64,
    pub peak_megabytes: f64,
    pub rebuild: Option<Job>,
    pub verify: Option<Job>,
    /// After all the timed phases.
    pub wrong_documents: usize,
    pub follows_a_move: bool,
}

/// Work on the whole index, in documents a second.
#[derive(Clone, Copy)]
pub struct Job {
    pub alone: f64,
    pub beside_changes: f64,
    /// Of those changes.
    pub p99_ms: f64,
}

struct Round<'a, S> {
    syncer: S,
    albums: u32,
    database: &'a Database,
    index: &'a Index<'a>,
    /// The catalog's own file, which gets the same changes in a transaction that is never committed.
    mirror: Connection,
}

pub async fn run(
    syncer: impl Syncer,
    catalog: &Catalog,
    database: &Database,
    index: &Index<'_>,
) -> anyhow::Result<Figures> {
    let mirror = catalog.connect()?;
    mirror.execute_batch("BEGIN")?;
    let mut round = Round { syncer, albums: catalog.albums, database, index, mirror };
    let load = round.load().await?;
    round.prepare(Tuning::Throughput).await?;
    let burst = round.burst().await?;
    round.prepare(Tuning::Throughput).await?;
    let fan_out = round.rename_genre().await?;
    // Other settings may take another process.
    let peak_so_far = round.syncer.process()?.peak_megabytes()?;
    round.prepare(Tuning::Latency).await?;
    let millis = round.latencies(0, || true).await?;
    let p99_ms = percentile(&millis, 0.99).context("no samples")?;
    let patience = MOVE_PATIENCE + 10 * Duration::from_secs_f64(p99_ms / 1e3);
    let peak_megabytes = round.syncer.process()?.peak_megabytes()?.max(peak_so_far);
    Ok(Figures {
        load,
        burst,
        fan_out,
        p50_ms: percentile(&millis, 0.5).context("no samples")?,
        p99_ms,
        peak_megabytes,
        verify: round.job("verify", 1).await?,
        rebuild: round.job("rebuild", 2).await?,
        wrong_documents: round.wrong_documents().await?,
        follows_a_move: round.move_track(patience).await?,
    })
}

/// One track each of `count` different albums, in no order.
fn scattered_tracks(albums: u32, count: u32, seed: u64) -> Vec<u32> {
    let (mut random, mut ids) = (fastrand::Rng::with_seed(seed), Vec::from_iter(0..albums));
    random.shuffle(&mut ids);
    let track = |album| album * TRACKS_PER_ALBUM + random.u32(..TRACKS_PER_ALBUM);
    ids.into_iter().take(count as usize).map(track).collect()
}

/// Tracks with their new names.
pub fn burst_changes(albums: u32) -> Vec<(u32, String)> {
    let tracks = scattered_tracks(albums, albums / ALBUMS_PER_BURST_CHANGE, 2);
    tracks.into_iter().map(|track| (track, format!("{BURST_WORD} {track}"))).collect()
}

/// Commits each by itself, as fast as a few connections can. Returns when the first was sent.
pub async fn commit_burst(
    database: &Database,
    changes: &[(u32, String)],
) -> anyhow::Result<Instant> {
    let sessions = try_join_all((0..BURST_WRITERS).map(|_| database.connect())).await?;
    let began = Instant::now();
    let writers = sessions.into_iter().enumerate().map(async |(first, mut session)| {
        for (track, name) in changes.iter().skip(first).step_by(BURST_WRITERS) {
            session.rename_track(*track, name).await?;
        }
        anyhow::Ok(())
    });
    try_join_all(writers).await?;
    Ok(began)
}

/// Returns the changes, of which each `phase` has its own, and the milliseconds until each was readable.
pub async fn time_changes(
    albums: u32,
    database: &Database,
    index: &Index<'_>,
    phase: u64,
    goes_on: impl Fn() -> bool + Send + 'static,
) -> anyhow::Result<(Vec<(u32, String)>, Vec<f64>)> {
    let tracks = scattered_tracks(albums, TIMED_CHANGES.min(albums / 10), 3 + phase);
    let renamed = |track| (track, format!("marker{phase}x{track}"));
    let mut changes = Vec::from_iter(tracks.into_iter().map(renamed));
    let (to_commit, mut session) = (changes.clone(), database.connect().await?);
    let runtime = tokio::runtime::Handle::current();
    let commit = move |change: u32| {
        let (track, word) = to_commit[change as usize].clone();
        runtime.block_on(session.rename_track(track, &word))?;
        Ok((track / TRACKS_PER_ALBUM, word))
    };
    let is_readable = async |(id, word): &(u32, String)| {
        Ok(index.album(*id).await?.is_some_and(|album| album.mentions(word)))
    };
    let numbers = (0..changes.len() as u32).take_while(move |_| goes_on());
    let millis = latency::measure(numbers, commit, is_readable).await?;
    changes.truncate(millis.len());
    Ok((changes, millis))
}

impl<S: Syncer> Round<'_, S> {
    async fn prepare(&mut self, tuning: Tuning) -> anyhow::Result<()> {
        self.syncer.follow(tuning).await?;
        self.index.until_idle().await
    }

    /// Returns once a search finds all of `albums`, by `word` if there is one. A refresh would slow
    /// the contestant, so none is asked for until a sample of them can be read by their ids.
    async fn until_searchable(&mut self, albums: &[u32], word: Option<&str>) -> anyhow::Result<()> {
        let (index, process) = (self.index, self.syncer.process()?);
        let is_right = |album: Album| word.is_none_or(|word| album.mentions(word));
        for &id in albums.iter().rev().step_by(albums.len().div_ceil(SAMPLED_ALBUMS)).rev() {
            until(&format!("album {id} is right"), POLL, async || {
                process.require_running()?;
                Ok(index.album(id).await?.is_some_and(is_right))
            })
            .await?;
        }
        let are_all_found = async || Ok(index.count(word).await? == albums.len() as u64);
        until("a search finds all the albums", POLL, are_all_found).await
    }

    async fn load(&mut self) -> anyhow::Result<f64> {
        let (all, began) = (Vec::from_iter(0..self.albums), Instant::now());
        self.syncer.start()?;
        self.until_searchable(&all, None).await?;
        Ok(per_second(self.albums, began))
    }

    fn mirror_renames(&self, changes: &[(u32, String)]) -> anyhow::Result<()> {
        for (track, name) in changes {
            self.mirror.prepare_cached(RENAME_TRACK)?.execute((name, track))?;
        }
        Ok(())
    }

    async fn burst(&mut self) -> anyhow::Result<f64> {
        let changes = burst_changes(self.albums);
        let albums = Vec::from_iter(changes.iter().map(|(track, _)| track / TRACKS_PER_ALBUM));
        self.mirror_renames(&changes)?;
        let began = commit_burst(self.database, &changes).await?;
        self.until_searchable(&albums, Some(BURST_WORD)).await?;
        Ok(per_second(albums.len() as u32, began))
    }

    async fn rename_genre(&mut self) -> anyhow::Result<f64> {
        let rename = format!("UPDATE genre SET name = '{GENRE_WORD}' WHERE genre_id = 0");
        let albums = Vec::from_iter((0..self.albums).step_by(GENRES as usize));
        self.mirror.execute(&rename, [])?;
        let (mut session, began) = (self.database.connect().await?, Instant::now());
        session.run(&rename).await?;
        self.until_searchable(&albums, Some(GENRE_WORD)).await?;
        Ok(per_second(albums.len() as u32, began))
    }

    /// Has it done twice: beside live changes, and alone.
    async fn job(&self, name: &str, phase: u64) -> anyhow::Result<Option<Job>> {
        let Some(api) = self.syncer.api()? else { return Ok(None) };
        let timed = async |_running: Arc<()>| {
            let began = Instant::now();
            api.run(&self.index.name, name).await?;
            anyhow::Ok(per_second(self.albums, began))
        };
        self.index.until_idle().await?;
        let running = Arc::new(());
        let is_running = Arc::downgrade(&running);
        let (beside_changes, millis) = tokio::try_join!(
            timed(running),
            self.latencies(phase, move || is_running.strong_count() > 0)
        )?;
        self.index.until_idle().await?;
        let p99_ms = percentile(&millis, 0.99).context("no samples")?;
        Ok(Some(Job { alone: timed(Arc::default()).await?, beside_changes, p99_ms }))
    }

    async fn latencies(
        &self,
        phase: u64,
        goes_on: impl Fn() -> bool + Send + 'static,
    ) -> anyhow::Result<Vec<f64>> {
        let (changes, millis) =
            time_changes(self.albums, self.database, self.index, phase, goes_on).await?;
        self.mirror_renames(&changes)?;
        Ok(millis)
    }

    /// Those that differ in any field, are missing, or should not be there.
    async fn wrong_documents(&self) -> anyhow::Result<usize> {
        let (found, mut right) = (self.index.albums(self.albums).await?, 0);
        let expected = catalog::documents(&self.mirror)?;
        for album in found {
            if let Some((_, json)) = expected.get(album.album_id as usize) {
                right += usize::from(album == serde_json::from_str(json)?);
            }
        }
        Ok(expected.len().max(self.index.count(None).await? as usize) - right)
    }

    /// Whether the track leaves its old album's document and joins its new one's.
    async fn move_track(&self, patience: Duration) -> anyhow::Result<bool> {
        let (track, from, to) = (0, 0, self.albums - 1);
        let update = format!("UPDATE track SET album_id = {to} WHERE track_id = {track}");
        self.database.connect().await?.run(&update).await?;
        let has_it = async |id| {
            let album = self.index.album(id).await?.context("an album is gone")?;
            anyhow::Ok(album.tracks.iter().any(|found| found.track_id == track))
        };
        let has_moved = async || Ok(!has_it(from).await? && has_it(to).await?);
        let moved = tokio::time::timeout(patience, until("it has moved", POLL, has_moved));
        Ok(moved.await.ok().transpose()?.is_some())
    }
}
