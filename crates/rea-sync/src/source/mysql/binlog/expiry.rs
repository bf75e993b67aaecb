//! An early word that the server may soon purge what has yet to be read.

use std::collections::BTreeSet;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use crate::error::Result;
use crate::source::mysql::Database;

const BETWEEN_LOOKS: Duration = Duration::from_secs(60);

/// The servers that have been warned of, and not caught up with since. It outlasts a feed, as one
/// that keeps failing is started again and again.
static WARNED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

/// A transaction's file, and a time at which that file was still being written.
#[derive(Clone, Copy)]
pub(super) struct Written {
    pub file: u64,
    pub seconds: i64,
}

#[derive(Default)]
pub(super) struct ExpiryAlarm {
    /// The last file that was found to be the newest, which is never purged, and when.
    newest: Option<(u64, Instant)>,
}

impl ExpiryAlarm {
    /// Warns if a transaction that was just read has used up half of its time in the binlog.
    pub async fn check(&mut self, database: &Database, read: Written) -> Result<()> {
        let Database { primary, settings, .. } = database;
        let Some(kept) = settings.binlog_kept_seconds() else { return Ok(()) };
        let age = u64::try_from(jiff::Timestamp::now().as_second() - read.seconds).unwrap_or(0);
        let server = primary.address.to_string();
        if age <= kept / 4 {
            crate::lock(&WARNED).remove(&server);
        }
        let is_newest =
            |(file, when): (u64, Instant)| file == read.file && when.elapsed() < BETWEEN_LOOKS;
        if age <= kept / 2
            || self.newest.is_some_and(is_newest)
            || crate::lock(&WARNED).contains(&server)
        {
            return Ok(());
        }
        if database.binlog_end().await?.0 <= read.file {
            self.newest = Some((read.file, Instant::now()));
            return Ok(());
        }
        tracing::warn!(
            "rea is {age} s behind in the binlog of {server}, which is purged after {kept} s; past that, every \
             document must be loaded again; keep rea running, or {}",
            settings.keep_binlog_for(4 * age)
        );
        crate::lock(&WARNED).insert(server);
        Ok(())
    }
}
