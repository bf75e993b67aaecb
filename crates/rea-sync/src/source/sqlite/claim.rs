//! Keeps two running deployments of one name from pruning each other's changes.

use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};

use super::database::file_id;
use crate::error::{Error, Result};

/// A locked file beside the database. The lock ends with the process, however that ends.
pub(super) struct Claim {
    path: PathBuf,
    _locked: File,
}

impl Claim {
    pub fn take(database: &Path, deployment: &str) -> Result<Self> {
        let unusable = |error: std::io::Error| {
            Error::Blocked(format!(
                "no lock file can be made beside {}: {error}; let this user write to its folder",
                database.display()
            ))
        };
        let mut path = database.canonicalize().map_err(unusable)?.into_os_string();
        path.push(format!("-rea-{}.lock", deployment.to_lowercase()));
        let path = PathBuf::from(path);
        loop {
            let file = File::options().create(true).append(true).open(&path).map_err(unusable)?;
            match file.try_lock() {
                // Its last holder may have removed it in between; a lock on that would exclude nobody.
                Ok(()) if file_id(file.metadata()) != file_id(path.metadata()) => {}
                Ok(()) => return Ok(Self { path, _locked: file }),
                Err(TryLockError::Error(error)) => return Err(unusable(error)),
                Err(TryLockError::WouldBlock) => {
                    return Err(Error::Blocked(format!(
                        "another rea named `{deployment}` is following {}; stop it, or give this one its own \
                         `name` at the top of rea.toml and run `rea setup`",
                        database.display(),
                    )));
                }
            }
        }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        // A file that stays does no harm.
        let _ = std::fs::remove_file(&self.path);
    }
}
