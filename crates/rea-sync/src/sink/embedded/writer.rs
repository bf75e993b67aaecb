//! One tantivy writer, from its opening to its first failure, and the grouping of its commits.
//!
//! Groups of changes are numbered as they are queued, and a commit covers all those before it. A
//! writer that fails has lost an unknown part of what it held, so it refuses everything from then on.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use tantivy::indexer::{IndexWriterOptions, UserOperation};
use tantivy::{Index, IndexWriter};

use super::backlog::Backlog;
use super::directory::WriterDirectory;
use super::error::explain;
use super::group::{Group, Queued};
use super::merge::TieredMerges;
use crate::lock;
use crate::sink::SinkError;

const MAX_INDEXING_THREADS: usize = 4;
/// For each thread. tantivy takes no less, and gains little from more.
const SMALLEST_ARENA: usize = 15_000_000;
const LARGEST_ARENA: usize = 64 << 20;

struct Queue {
    tantivy: IndexWriter<Queued>,
    last_group: u64,
}

pub struct Writer {
    pub dir: PathBuf,
    directory: WriterDirectory,
    backlog: Arc<Backlog>,
    queue: Mutex<Result<Queue, SinkError>>,
    /// The last durable group. Held throughout a commit, so that those who wait share the next one.
    committed: Mutex<u64>,
}

impl Writer {
    pub fn start(
        dir: &Path,
        directory: WriterDirectory,
        index: &Index,
        buffer_bytes: usize,
    ) -> tantivy::Result<Self> {
        let most = (buffer_bytes / SMALLEST_ARENA).clamp(1, MAX_INDEXING_THREADS);
        let threads = std::thread::available_parallelism()?.get().min(most);
        let options = IndexWriterOptions::builder()
            .num_worker_threads(threads)
            // Each index keeps its threads while idle, and a process may hold dozens of indexes.
            .num_merge_threads(1)
            .memory_budget_per_thread((buffer_bytes / threads).clamp(SMALLEST_ARENA, LARGEST_ARENA))
            .build();
        let tantivy = index.writer_with_options(options)?;
        tantivy.set_merge_policy(Box::new(TieredMerges));
        // An unfinished commit leaves files under names that the next one may choose again.
        tantivy.garbage_collect_files().wait()?;
        // tantivy stamps a writer's first operation like the last commit, so a merge would take a first
        // delete for committed. An empty operation uses that stamp up.
        tantivy.run([])?;
        let queue = Mutex::new(Ok(Queue { tantivy, last_group: 0 }));
        Ok(Self {
            dir: dir.to_owned(),
            directory,
            backlog: Arc::default(),
            queue,
            committed: Mutex::new(0),
        })
    }

    pub fn has_failed(&self) -> bool {
        lock(&self.queue).is_err()
    }

    /// `is_wanted` is asked while nothing else can be queued.
    pub fn queue(&self, group: Group, is_wanted: impl FnOnce() -> bool) -> Result<(), SinkError> {
        let old_versions = group.old_versions();
        let adds = group.into_documents(&self.backlog).into_iter().map(UserOperation::Add);
        self.with_queue(|queue| {
            if !is_wanted() {
                return Ok(());
            }
            // One delete for the group: each delete is kept, and run against every segment.
            queue.tantivy.delete_query(Box::new(old_versions))?;
            if let Err(vague) = queue.tantivy.run(adds) {
                // The cause is with the indexing thread that died, and preparing a commit joins it.
                return Err(queue.tantivy.prepare_commit().err().unwrap_or(vague));
            }
            queue.last_group += 1;
            Ok(())
        })
    }

    /// Returns once the groups that are queued now are durable.
    pub fn commit_queued(&self) -> Result<(), SinkError> {
        let group = self.with_queue(|queue| Ok(queue.last_group))?;
        let mut committed = lock(&self.committed);
        if *committed >= group {
            return Ok(());
        }
        let (last_group, publishing) = self.with_queue(|queue| {
            Ok((queue.last_group, queue.tantivy.prepare_commit()?.commit_future()))
        })?;
        // Indexing goes on while this commit waits for the disk.
        let published = publishing.wait();
        // A commit that is under way when the writer stops reports success without having been saved.
        self.with_queue(|_| published)?;
        *committed = last_group;
        Ok(())
    }

    /// Stops all changes to the directory. What was not committed is lost.
    pub fn close(&self) {
        let closed =
            SinkError::Unavailable(format!("the index in {} is closed", self.dir.display()));
        self.stop(&mut lock(&self.queue), closed);
    }

    fn with_queue<T>(
        &self,
        step: impl FnOnce(&mut Queue) -> tantivy::Result<T>,
    ) -> Result<T, SinkError> {
        let mut queue = lock(&self.queue);
        let result = step(queue.as_mut().map_err(|failure| failure.clone())?);
        result
            .map_err(|error| explain(&self.dir, error))
            .inspect_err(|failure| self.stop(&mut queue, failure.clone()))
    }

    fn stop(&self, queue: &mut Result<Queue, SinkError>, cause: SinkError) {
        self.directory.fence(&cause.to_string());
        *queue = Err(cause);
    }
}
