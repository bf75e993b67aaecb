//! Bounds the bytes that wait for tantivy's indexing threads. Its own queue is bounded by count only.

use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use crate::lock;

/// Enough that indexing does not run dry while the next documents are read. A live change waits
/// behind it, so it is no more than a tenth of a second's work.
const MAX_BYTES: usize = 14 << 20;
/// Threads that have died give no room back. The next attempt to queue finds that out.
const PATIENCE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Backlog {
    bytes: Mutex<usize>,
    shrunk: Condvar,
}

/// A part of the backlog, until it is dropped.
pub struct Room(Arc<Backlog>, usize);

impl Backlog {
    pub fn wait_for_room(self: &Arc<Self>, bytes: usize) -> Room {
        let waited = self
            .shrunk
            .wait_timeout_while(lock(&self.bytes), PATIENCE, |queued| *queued >= MAX_BYTES);
        *waited.unwrap_or_else(PoisonError::into_inner).0 += bytes;
        Room(self.clone(), bytes)
    }
}

impl Drop for Room {
    fn drop(&mut self) {
        *lock(&self.0.bytes) -= self.1;
        self.0.shrunk.notify_all();
    }
}
