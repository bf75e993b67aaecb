//! XA transactions. The binlog has their rows when they are prepared, and their fate at any later time.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use crate::error::{Error, Result};
use crate::source::Change;
use crate::source::mysql::connection::{PATIENCE, Pool, hex};

/// Of all prepared transactions together. One that does not fit has its tables loaded again when it commits.
pub(super) const MAX_HELD_CHANGES: usize = 65_536;

/// An XA transaction that is being read.
pub(super) struct Branch {
    pub xid: String,
    /// `None` once they are too many.
    pub changes: Option<Vec<Change>>,
    /// The interesting ones that it writes to.
    pub tables: BTreeSet<String>,
}

impl Branch {
    pub fn new() -> Self {
        Self { xid: String::new(), changes: Some(Vec::new()), tables: BTreeSet::new() }
    }

    pub fn hold(&mut self, changes: impl Iterator<Item = Change>, room: usize) {
        if let Some(held) = &mut self.changes {
            held.extend(changes);
        }
        self.changes.take_if(|held| held.len() > room);
    }
}

/// MariaDB counts an `XA COMMIT` into a snapshot's place in the binlog before InnoDB has carried it out.
pub(super) async fn wait_until_committed(primary: &Pool, xid: &str) -> Result<()> {
    let is_it = |(format, first_length, _, both): &(i64, usize, usize, Vec<u8>)| {
        both.split_at_checked(*first_length).is_some_and(|(first, second)| {
            xid.eq_ignore_ascii_case(&format!("X'{}',X'{}',{format}", hex(first), hex(second)))
        })
    };
    let began = Instant::now();
    while began.elapsed() < PATIENCE {
        let (lease, prepared) = primary.lease(|_| "XA RECOVER".into()).await?;
        primary.give_back(lease);
        if !prepared.iter().any(is_it) {
            return Ok(());
        }
        tokio::time::sleep((began.elapsed() / 4).min(Duration::from_millis(100))).await;
    }
    Err(Error::Transient(format!(
        "{} has logged the commit of the XA transaction {xid}, and still lists it as prepared; commit it or roll it back",
        primary.address
    )))
}
