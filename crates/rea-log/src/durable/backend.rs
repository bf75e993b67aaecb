//! What a place that keeps one topic must do. `tests/durable` holds both to it.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use async_trait::async_trait;

use super::DurableError;
use crate::relay::Cursor;
use crate::{Entry, LogError, Record, lock};

/// Events travel in *pieces*: records whose bodies are [frames](super::frame).
#[async_trait]
pub(super) trait Backend: Send + Sync {
    /// Returns once they are stored, in this order. It waits for room, unless it is to fail instead.
    async fn append(&self, pieces: Vec<Record>, waits: bool) -> Result<(), DurableError>;

    /// Goes on where this subscription left off, or else begins with the oldest event there is.
    async fn follow(
        self: Arc<Self>,
        subscription: &str,
    ) -> Result<Box<dyn Following>, DurableError>;

    /// Forgets where a subscription is, so that nothing is kept for its sake.
    async fn forget(&self, subscription: &str) -> Result<(), DurableError>;

    /// Stores a subscription's dead letters under their keys, and removes those that are `None`.
    async fn change_letters(
        &self,
        subscription: &str,
        changes: &[(String, Option<Vec<u8>>)],
    ) -> Result<(), LogError>;

    /// The first few of them, by key.
    async fn letters(
        &self,
        subscription: &str,
        most: u32,
    ) -> Result<Vec<(String, Vec<u8>)>, LogError>;
}

/// Its entries are pieces.
#[async_trait]
pub(super) trait Following: Cursor {
    /// Returns when what it has handed out may be about to become another member's.
    async fn recalled(&self) {
        std::future::pending().await
    }

    /// Says that none of that is being handled any more. What was not acknowledged is read again.
    async fn release(&self) {}

    /// Returns once what was acknowledged is stored, and another may follow.
    async fn finish(&self) -> Result<(), LogError>;
}

/// Numbers the pieces that are handed out, and remembers the place that follows each.
pub(super) struct Handouts<P>(Mutex<Outstanding<P>>);

struct Outstanding<P> {
    acknowledged: u64,
    places: VecDeque<P>,
}

impl<P> Default for Handouts<P> {
    fn default() -> Self {
        Self(Mutex::new(Outstanding { acknowledged: 0, places: VecDeque::new() }))
    }
}

impl<P> Handouts<P> {
    pub fn add(&self, record: Record, place: P) -> Entry {
        let mut outstanding = lock(&self.0);
        outstanding.places.push_back(place);
        Entry { number: outstanding.acknowledged + outstanding.places.len() as u64, record }
    }

    /// The places that had not been acknowledged before, in order.
    pub fn acknowledge(&self, through: u64) -> Vec<P> {
        let mut outstanding = lock(&self.0);
        let count =
            through.saturating_sub(outstanding.acknowledged).min(outstanding.places.len() as u64);
        outstanding.acknowledged += count;
        outstanding.places.drain(..count as usize).collect()
    }

    #[cfg(feature = "kafka")]
    pub fn is_empty(&self) -> bool {
        lock(&self.0).places.is_empty()
    }
}
