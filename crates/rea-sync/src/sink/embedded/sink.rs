//! The sink, which holds the directory, and its sessions, each of which is one writer.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};

use async_trait::async_trait;
use tantivy::Index;

use super::directory::WriterDirectory;
use super::document::Builder;
use super::error::{blocking, damaged, explain};
use super::group::Group;
use super::reader::EmbeddedReader;
use super::writer::Writer;
use super::{format, serving};
use crate::lock;
use crate::sink::{Rejected, Session, Sink, SinkError, Write};

const LOCK_FILE: &str = ".rea.lock";

/// The writing side of an embedded index. Dropping it ends its session, and frees the directory.
pub struct EmbeddedSink {
    shared: Arc<Shared>,
}

struct Shared {
    dir: PathBuf,
    identity: String,
    buffer_bytes: usize,
    writer: Mutex<Arc<Writer>>,
    /// Unlike tantivy's lock, this also covers creation, and the time between two writers.
    _lock: File,
}

impl EmbeddedSink {
    /// Opens the index in `dir`, or creates it. Blocks, and reads the whole index once to check it.
    pub fn open(dir: &Path) -> Result<Self, SinkError> {
        Self::with_buffer(dir, usize::MAX)
    }

    /// As [`open`](Self::open), with about this much memory at most for documents between commits.
    pub fn with_buffer(dir: &Path, buffer_bytes: usize) -> Result<Self, SinkError> {
        let _lock = claim(dir)?;
        let directory = WriterDirectory::open(dir).map_err(|error| explain(dir, error))?;
        if !format::exists(dir)? {
            format::create(dir, directory.clone())?;
        }
        let (index, identity) = format::open(dir, directory.clone())?;
        check_files(dir, &index)?;
        let writer = Writer::start(dir, directory, &index, buffer_bytes)
            .map_err(|error| explain(dir, error))?;
        let writer = Mutex::new(Arc::new(writer));
        Ok(Self {
            shared: Arc::new(Shared { dir: dir.to_owned(), identity, buffer_bytes, writer, _lock }),
        })
    }

    /// A reader of this index. It does not keep the sink open.
    pub fn reader(&self) -> EmbeddedReader {
        EmbeddedReader::new(&self.shared.dir)
    }
}

/// Makes the directory and locks it. The system releases the lock however the process ends.
fn claim(dir: &Path) -> Result<File, SinkError> {
    let file = fs::create_dir_all(dir).and_then(|()| File::create(dir.join(LOCK_FILE)));
    let file = file.map_err(|error| explain(dir, error))?;
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(TryLockError::Error(error)) => Err(explain(dir, error)),
        Err(TryLockError::WouldBlock) => Err(SinkError::Unavailable(format!(
            "the index in {} is being written by another rea; stop that one, or use another data_dir",
            dir.display(),
        ))),
    }
}

/// Finds damage before a merge can copy it into a file with a good checksum.
fn check_files(dir: &Path, index: &Index) -> Result<(), SinkError> {
    if let Some(file) =
        index.validate_checksum().map_err(|error| explain(dir, error))?.iter().next()
    {
        return Err(damaged(dir, format!("{} fails its checksum", file.display())));
    }
    let open_segments = || {
        for segment in index.searchable_segments()? {
            tantivy::SegmentReader::open(&segment)?.inverted_index(format::WORDS)?;
        }
        tantivy::Result::Ok(())
    };
    open_segments().map_err(|error| explain(dir, error))
}

#[async_trait]
impl Sink for EmbeddedSink {
    async fn session(&self) -> Result<Arc<dyn Session>, SinkError> {
        let shared = self.shared.clone();
        Ok(blocking(&self.shared.dir, move || shared.working_writer()).await?)
    }

    fn identity(&self) -> String {
        self.shared.identity.clone()
    }
}

impl Shared {
    /// The writer; if it has failed, a new one that starts from the last commit.
    fn working_writer(&self) -> Result<Arc<Writer>, SinkError> {
        let dir = &self.dir;
        let mut writer = lock(&self.writer);
        if writer.has_failed() {
            let directory = WriterDirectory::open(dir).map_err(|error| explain(dir, error))?;
            let (index, identity) = format::open(dir, directory.clone())?;
            if identity != self.identity {
                return Err(damaged(dir, "it was replaced while rea ran"));
            }
            *writer = Arc::new(
                Writer::start(dir, directory, &index, self.buffer_bytes)
                    .map_err(|error| explain(dir, error))?,
            );
        }
        Ok(writer.clone())
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        lock(&self.writer).close();
    }
}

#[async_trait]
impl Session for Writer {
    async fn write(self: Arc<Self>, writes: Vec<Write>) -> Result<Vec<Rejected>, SinkError> {
        let waiting = Arc::new(());
        let (writer, caller) = (self.clone(), Arc::downgrade(&waiting));
        blocking(&self.dir, move || queue_in_groups(&writer, writes, &caller)).await
    }

    async fn commit(self: Arc<Self>) -> Result<(), SinkError> {
        let writer = self.clone();
        blocking(&self.dir, move || writer.commit_queued()).await
    }

    async fn probe(&self) -> Result<bool, SinkError> {
        let dir = self.dir.clone();
        blocking(&self.dir, move || match format::exists(&dir)? {
            true => serving::is_served(&dir),
            false => Err(SinkError::Lost(format!("the index in {} was deleted", dir.display()))),
        })
        .await
    }
}

/// Stops when `caller` is gone: a later call may by then hold newer states of the same ids.
fn queue_in_groups(
    writer: &Writer,
    writes: Vec<Write>,
    caller: &Weak<()>,
) -> Result<Vec<Rejected>, SinkError> {
    let (mut builder, mut rejected) = (Builder::default(), Vec::new());
    let mut writes = writes.into_iter();
    while !writes.as_slice().is_empty() {
        let mut group = Group::sized_for(writes.as_slice());
        while !group.is_full()
            && let Some(write) = writes.next()
        {
            rejected.extend(group.push(write, &mut builder).err());
        }
        if !group.is_empty() {
            writer.queue(group, || caller.strong_count() > 0)?;
        }
    }
    Ok(rejected)
}
