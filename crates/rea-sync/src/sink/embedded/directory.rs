//! The directory as one tantivy writer sees it. It differs from tantivy's own in three ways:
//!
//! - A commit is durable when it returns: tantivy does not sync the rename of `meta.json`.
//! - The list of files to collect is read from the directory. tantivy rewrites and syncs such a list
//!   before each file that it creates, which is half the syncs of a small commit.
//! - It can be fenced. Merges outlive their writer, and must not touch the next writer's files, nor
//!   publish a part of a commit that failed.

use std::path::{Path, PathBuf};
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard};
use std::{fs, io};

use tantivy::Directory;
use tantivy::directory::error::{DeleteError, LockError, OpenReadError, OpenWriteError};
use tantivy::directory::{
    DirectoryLock, FileHandle, Lock, MmapDirectory, WatchCallback, WatchHandle, WritePtr,
};
use tantivy::index::SegmentId;

const FILE_LIST: &str = ".managed.json";

#[derive(Debug, Clone)]
pub struct WriterDirectory {
    root: PathBuf,
    files: MmapDirectory,
    /// Why no more changes are allowed. Held for reading during each change, so that none is under
    /// way once the fence is up.
    fence: Arc<RwLock<Option<String>>>,
}

impl WriterDirectory {
    pub fn open(root: &Path) -> tantivy::Result<Self> {
        Ok(Self { root: root.to_owned(), files: MmapDirectory::open(root)?, fence: Arc::default() })
    }

    /// Refuses every later change, through any clone.
    pub fn fence(&self, cause: &str) {
        self.fence
            .write()
            .unwrap_or_else(PoisonError::into_inner)
            .get_or_insert_with(|| cause.to_owned());
    }

    fn permit(&self) -> io::Result<RwLockReadGuard<'_, Option<String>>> {
        let fence = self.fence.read().unwrap_or_else(PoisonError::into_inner);
        match &*fence {
            Some(cause) => Err(io::Error::other(cause.clone())),
            None => Ok(fence),
        }
    }

    /// Takes a step in publishing. If it fails, tantivy's idea of what is committed is ahead of the disk.
    fn publish(&self, step: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        let result = self.permit().and_then(|_permit| step());
        result.inspect_err(|error| self.fence(&error.to_string()))
    }

    /// Segment files, and the temporary files that a crash left behind.
    fn list_collectable(&self) -> io::Result<Vec<u8>> {
        let mut names = Vec::new();
        for entry in fs::read_dir(&self.root)? {
            let name = entry?.file_name().to_string_lossy().into_owned();
            let of_segment = name
                .split_once('.')
                .is_some_and(|(stem, _)| SegmentId::from_uuid_string(stem).is_ok());
            if of_segment || name.starts_with(".tmp") {
                names.push(name);
            }
        }
        Ok(serde_json::to_vec(&names)?)
    }
}

impl Directory for WriterDirectory {
    fn get_file_handle(&self, path: &Path) -> Result<Arc<dyn FileHandle>, OpenReadError> {
        self.files.get_file_handle(path)
    }

    fn delete(&self, path: &Path) -> Result<(), DeleteError> {
        let _permit = self.permit().map_err(|error| DeleteError::IoError {
            io_error: error.into(),
            filepath: path.into(),
        })?;
        self.files.delete(path)
    }

    fn exists(&self, path: &Path) -> Result<bool, OpenReadError> {
        self.files.exists(path)
    }

    fn open_write(&self, path: &Path) -> Result<WritePtr, OpenWriteError> {
        let _permit =
            self.permit().map_err(|error| OpenWriteError::wrap_io_error(error, path.into()))?;
        self.files.open_write(path)
    }

    fn atomic_read(&self, path: &Path) -> Result<Vec<u8>, OpenReadError> {
        if path == Path::new(FILE_LIST) {
            return self
                .list_collectable()
                .map_err(|error| OpenReadError::wrap_io_error(error, self.root.clone()));
        }
        self.files.atomic_read(path)
    }

    fn atomic_write(&self, path: &Path, data: &[u8]) -> io::Result<()> {
        if path == Path::new(FILE_LIST) {
            return Ok(());
        }
        // Only this call makes tantivy forget the files that it once mapped; without it they add up for ever.
        self.files.get_cache_info();
        self.publish(|| {
            self.files.atomic_write(path, data)?;
            self.files.sync_directory()
        })
    }

    fn sync_directory(&self) -> io::Result<()> {
        self.publish(|| self.files.sync_directory())
    }

    fn acquire_lock(&self, lock: &Lock) -> Result<DirectoryLock, LockError> {
        self.files.acquire_lock(lock)
    }

    fn watch(&self, callback: WatchCallback) -> tantivy::Result<WatchHandle> {
        self.files.watch(callback)
    }
}
