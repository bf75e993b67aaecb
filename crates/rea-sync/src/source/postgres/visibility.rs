//! The commits that the feed has told of, and a reader may not see yet.
//!
//! PostgreSQL streams a commit once it is in the log. Other sessions see it later: a moment later as a
//! rule, and only after its answer if there is a synchronous standby. A replica sees it once replayed.

use std::sync::Mutex;

use serde::{Deserialize, Serialize};

use crate::lock;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(super) struct Commits {
    /// A replica must have replayed this far.
    pub lsn: u64,
    /// The primary's snapshot must show these.
    pub xids: Vec<u32>,
}

pub(super) struct Visibility(Mutex<Commits>);

impl From<u64> for Visibility {
    fn from(lsn: u64) -> Self {
        Self(Mutex::new(Commits { lsn, xids: Vec::new() }))
    }
}

impl Visibility {
    pub fn add(&self, more: Commits) {
        let mut commits = lock(&self.0);
        commits.lsn = commits.lsn.max(more.lsn);
        commits.xids.extend(more.xids);
    }

    /// For a process with no feed, which is told of each commit until someone has seen it. Reads from a
    /// replica forget none, so the oldest must go.
    pub fn add_repeated(&self, more: Commits) {
        const KEPT: usize = 16_384;
        let mut commits = lock(&self.0);
        let surplus = commits.xids.len().saturating_sub(KEPT);
        commits.xids.drain(..surplus);
        drop(commits);
        self.add(more);
    }

    pub fn pending(&self) -> Commits {
        lock(&self.0).clone()
    }

    /// What one snapshot of the primary shows, every later one does.
    pub fn forget_shown(&self, snapshot: &Snapshot) {
        lock(&self.0).xids.retain(|xid| !snapshot.shows(*xid));
    }
}

/// As `pg_current_snapshot()` gives it, but in the 32 bits that the log has.
pub(super) struct Snapshot {
    next: u32,
    open: Vec<u32>,
}

impl Snapshot {
    pub fn parse(text: &str) -> Option<Self> {
        let mut xids = text
            .split_terminator([':', ','])
            .skip(1)
            .map(|xid| Some(xid.parse::<u64>().ok()? as u32));
        Some(Self { next: xids.next()??, open: xids.collect::<Option<_>>()? })
    }

    pub fn shows(&self, xid: u32) -> bool {
        (xid.wrapping_sub(self.next) as i32) < 0 && !self.open.contains(&xid)
    }
}

#[cfg(test)]
mod tests {
    use super::Snapshot;

    #[test]
    fn a_snapshot_is_read_rightly_where_transaction_ids_wrap_around() {
        let snapshot = Snapshot::parse("4294967290:4294967301:4294967290,4294967299").unwrap();
        let shown = [u32::MAX - 6, u32::MAX - 5, u32::MAX, 3, 4, 5].map(|xid| snapshot.shows(xid));
        assert_eq!(shown, [true, false, true, false, true, false]);
        assert!(Snapshot::parse("10:10:").unwrap().shows(9));
    }
}
