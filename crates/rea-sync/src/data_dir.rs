//! The folder that a service keeps its state in, and the lock that makes it the only one there.

use std::fs::{DirBuilder, File, TryLockError};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::config::Config;
use crate::error::{Error, Result};
use crate::sink::{IndexReader, shelf};

/// A `data_dir` that this process alone may write. The lock ends with the process, however that ends.
#[derive(Debug)]
pub struct DataDir {
    path: PathBuf,
    _locked: File,
}

impl DataDir {
    /// Creates the folder if need be, and locks it.
    pub fn lock(config: &Config) -> Result<Self> {
        let path = &config.data_dir;
        let unusable = |error| {
            Error::Blocked(format!(
                "the data_dir {} cannot be used: {error}; choose a folder that this user may write",
                path.display()
            ))
        };
        let mut folder = DirBuilder::new();
        // It holds copies of the database's rows.
        #[cfg(unix)]
        std::os::unix::fs::DirBuilderExt::mode(&mut folder, 0o700);
        folder.recursive(true).create(path).map_err(unusable)?;
        let file =
            File::options().create(true).append(true).open(path.join("lock")).map_err(unusable)?;
        match file.try_lock() {
            Ok(()) => Ok(Self { path: path.clone(), _locked: file }),
            Err(TryLockError::Error(error)) => Err(unusable(error)),
            Err(TryLockError::WouldBlock) => Err(Error::Blocked(format!(
                "the data_dir {} is in use by another `rea run`; stop that one, or set another data_dir in rea.toml",
                path.display(),
            ))),
        }
    }

    /// Opens an index for reading. This needs no lock, and works whether or not the service runs.
    pub fn read_index(config: &Config, index: &str) -> Result<Arc<dyn IndexReader>> {
        Ok(shelf(config, config.index(index)?)?.reader())
    }

    pub(crate) fn log(&self) -> PathBuf {
        log_file(&self.path)
    }
}

pub(crate) fn log_file(data_dir: &Path) -> PathBuf {
    data_dir.join("log.db")
}

pub(crate) fn index_folder(data_dir: &Path, index: &str) -> PathBuf {
    data_dir.join("indexes").join(index)
}
