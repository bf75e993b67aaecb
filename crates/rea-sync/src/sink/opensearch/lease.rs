//! What keeps a late request from taking a document back to an older state.
//!
//! Writes go through an alias that names an *epoch*, and carry an external version that begins with
//! it. Each start, and each request whose fate is unknown, ends the epoch and removes its alias. So a
//! request that is still on its way finds no target, however late it is; and one that is already
//! inside the engine loses by its version.
//!
//! The alias has a capital, which no index may have. So no write can create an index in the place of
//! a deleted one; `require_alias` alone would not stop a versioned delete from doing that.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::SystemTime;

use reqwest::StatusCode;
use serde_json::{Value, json};
use tokio::sync::Mutex;

use super::generation::Generation;
use crate::sink::SinkError;
use crate::sink::engine::{Bookmark, Client, Result};

/// A version is its epoch, and then this many bits that count requests.
const COUNTER_BITS: u32 = 30;
/// Versions are below 2^63. Half of the epochs are kept for those that follow.
const LAST_EPOCH_TO_OVERTAKE: u64 = 1 << (62 - COUNTER_BITS);

pub(super) fn alias(generation: &str, epoch: u64) -> String {
    format!("{generation}_W{epoch}")
}

pub(super) fn write_aliases(generation: &Generation) -> impl Iterator<Item = (&String, u64)> {
    generation.aliases.keys().filter_map(|alias| {
        Some((alias, alias.strip_prefix(&generation.name)?.strip_prefix("_W")?.parse().ok()?))
    })
}

/// All of the actions take effect in one step.
pub(super) async fn change_aliases(client: &Client, actions: Vec<Value>) -> Result<()> {
    let answer = client.post("_aliases", &json!({ "actions": actions })).await?;
    // Unlike a block on writes, one on metadata does not pass by itself.
    if answer.status == StatusCode::FORBIDDEN {
        return Err(SinkError::Refused(answer.failure().to_string()));
    }
    if answer.read::<Value>()?["acknowledged"] != true {
        return Err(client.unavailable("not all of its nodes answer; check the cluster's health"));
    }
    Ok(())
}

/// Epochs only rise, so an index that lacks one that it had has been taken back.
fn require_reached(client: &Client, generation: &Generation, epoch: u64) -> Result<()> {
    if write_aliases(generation).map(|(_, epoch)| epoch).max().unwrap_or(0) < epoch {
        return Err(client.disturbed(format!(
            "the alias `{}` is gone: the engine was restored from a backup, or the alias was removed",
            alias(&generation.name, epoch)
        )));
    }
    Ok(())
}

/// The highest epoch that this process has used or asked for, or 0.
#[derive(Default)]
pub(super) struct Epochs(AtomicU64);

impl Epochs {
    /// Of two processes, the later start keeps the index; they would otherwise take turns for ever.
    pub fn require_latest(&self, client: &Client, generation: &Generation) -> Result<()> {
        let own = self.0.load(SeqCst);
        if own > 0 && write_aliases(generation).any(|(_, epoch)| epoch > own) {
            return Err(client.refused(format!(
                "another rea of the same `name` has begun to write `{}`; stop one of the two, and \
                 restart the other",
                generation.name
            )));
        }
        Ok(())
    }

    /// The clock is only a floor, for when the aliases were removed.
    fn next(&self, generation: &Generation, above: u64) -> u64 {
        let clock = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let used = write_aliases(generation).map(|(_, epoch)| epoch);
        let next = clock.max(used.fold(above.max(self.0.load(SeqCst)), u64::max) + 1);
        self.0.store(next, SeqCst);
        next
    }
}

pub(super) struct Lease {
    generation: String,
    copy: String,
    bookmark: Bookmark,
    /// The last epoch that the engine has acknowledged.
    begun: AtomicU64,
    epochs: Arc<Epochs>,
    /// The last version given out.
    version: Mutex<u64>,
    /// Epochs up to this one must not be used again.
    ended: AtomicU64,
}

/// The right to make some requests. Dropping it ends its epoch, unless it is `settled`.
pub(super) struct Turn<'a> {
    lease: &'a Lease,
    pub alias: String,
    pub version: u64,
    is_settled: bool,
}

impl Lease {
    pub async fn take(
        client: &Client,
        generation: &Generation,
        epochs: Arc<Epochs>,
        bookmark: Bookmark,
    ) -> Result<Self> {
        let copy = generation.copy();
        require_reached(client, generation, bookmark.read(&copy).await?.unwrap_or(0))?;
        let lease = Self {
            generation: generation.name.clone(),
            copy,
            bookmark,
            begun: AtomicU64::new(0),
            epochs,
            version: Mutex::new(0),
            ended: AtomicU64::new(0),
        };
        *lease.version.lock().await = lease.begin_epoch(client, generation).await?;
        lease.remember().await?;
        Ok(lease)
    }

    /// Puts the epoch in the bookmark. Turns do not, so that no write waits for the log.
    pub async fn remember(&self) -> Result<()> {
        self.bookmark.keep(&self.copy, &self.begun.load(SeqCst)).await
    }

    /// Returns its first version.
    async fn begin_epoch(&self, client: &Client, generation: &Generation) -> Result<u64> {
        let (index, epoch) =
            (&self.generation, self.epochs.next(generation, self.ended.load(SeqCst)));
        let action = |verb: &str, alias: &str| json!({ verb: { "index": index, "alias": alias } });
        let mut actions = vec![action("add", &alias(index, epoch))];
        actions.extend(write_aliases(generation).map(|(old, _)| action("remove", old)));
        // A process that was frozen and replaced would otherwise go beyond its successor, or write beside it.
        self.bookmark.require_lead().await?;
        change_aliases(client, actions).await?;
        self.bookmark.require_lead().await?;
        self.begun.store(epoch, SeqCst);
        Ok(epoch << COUNTER_BITS)
    }

    /// The generation as it is now, if it is still the same one, and still this process's.
    pub async fn verify(&self, client: &Client) -> Result<Generation> {
        // Read first, as an epoch may begin while the answer is on its way.
        let begun = self.begun.load(SeqCst);
        let found = Generation::all_behind(client, &self.generation).await?.pop();
        let found = found.filter(|found| found.copy() == self.copy);
        let found = found.ok_or_else(|| client.lost(&self.generation))?;
        self.epochs.require_latest(client, &found)?;
        require_reached(client, &found, begun)?;
        Ok(found)
    }

    /// For this many requests, whose versions count up from its own. That is above every earlier turn's.
    pub async fn turn(&self, client: &Client, requests: u64) -> Result<Turn<'_>> {
        let mut version = self.version.lock().await;
        let epoch = *version >> COUNTER_BITS;
        if epoch <= self.ended.load(SeqCst) || (*version + requests) >> COUNTER_BITS > epoch {
            *version = self.begin_epoch(client, &self.verify(client).await?).await?;
        }
        let first = *version + 1;
        *version += requests;
        let alias = alias(&self.generation, *version >> COUNTER_BITS);
        Ok(Turn { lease: self, alias, version: first, is_settled: false })
    }

    /// Has later turns go beyond `version`, for which there must be [room](can_overtake).
    pub fn overtake(&self, version: u64) {
        self.ended.fetch_max(version >> COUNTER_BITS, SeqCst);
    }
}

pub(super) fn can_overtake(version: u64) -> bool {
    version >> COUNTER_BITS <= LAST_EPOCH_TO_OVERTAKE
}

impl Turn<'_> {
    /// Whether its alias is gone, or about to be.
    pub fn is_outlived(&self) -> bool {
        self.version >> COUNTER_BITS <= self.lease.ended.load(SeqCst)
    }

    /// Says that nothing more can come of the request, and that the alias is still there.
    pub fn settled(mut self) {
        self.is_settled = true;
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        if !self.is_settled {
            self.lease.ended.fetch_max(self.version >> COUNTER_BITS, SeqCst);
        }
    }
}
