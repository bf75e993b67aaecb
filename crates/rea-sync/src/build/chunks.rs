//! How many documents are read at once, and which of them made a query fail.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use async_trait::async_trait;

use super::{Builder, Built};
use crate::error::Result;
use crate::sink::{Rejected, Write};

/// A chunk is one read transaction, so it is kept short; its size follows the documents'.
const CHUNK_BYTES: usize = 4 << 20;
const FIRST_CHUNK: usize = 64;
const MAX_CHUNK: usize = 1_024;
/// Where each chunk costs a read of some whole table.
const MAX_UNINDEXED_CHUNK: usize = 4_096;

#[async_trait]
pub(crate) trait ChunkReader: Send + Sync {
    /// All of these documents, from one snapshot. The inner error is the fault of one of them.
    async fn read(&self, ids: &[String]) -> Result<Result<Vec<Write>, String>>;
}

pub(crate) struct Chunked<R> {
    reader: R,
    chunk: AtomicUsize,
    is_indexed: bool,
}

impl<R> Chunked<R> {
    pub fn new(reader: R, is_indexed: bool) -> Self {
        Self { reader, chunk: AtomicUsize::new(FIRST_CHUNK), is_indexed }
    }
}

#[async_trait]
impl<R: ChunkReader> Builder for Chunked<R> {
    fn best_batch(&self) -> usize {
        if self.is_indexed { 1 } else { MAX_UNINDEXED_CHUNK }
    }

    /// A database does not say which row made a query fail, so the chunk is halved until it is alone.
    async fn build(&self, ids: &[String]) -> Result<Built> {
        let max_chunk = if self.is_indexed { MAX_CHUNK } else { MAX_UNINDEXED_CHUNK };
        let mut chunk = self.chunk.load(Relaxed);
        loop {
            let ids = &ids[..chunk.min(ids.len())];
            match (self.reader.read(ids).await?, ids) {
                (Ok(writes), _) => {
                    let sizes = writes.iter().filter_map(|write| write.json.as_ref());
                    let bytes: usize = sizes.map(String::len).sum();
                    let fitting = CHUNK_BYTES * ids.len() / bytes.max(1);
                    self.chunk.store(fitting.min(2 * chunk).clamp(1, max_chunk), Relaxed);
                    return Ok(Built { writes, failed: Vec::new() });
                }
                (Err(reason), [id]) => {
                    self.chunk.store(chunk, Relaxed);
                    let failed = vec![Rejected { id: id.clone(), reason }];
                    return Ok(Built { writes: Vec::new(), failed });
                }
                (Err(_), _) => chunk = ids.len() / 2,
            }
        }
    }
}
