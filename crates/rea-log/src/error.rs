//! What can go wrong with a log.

use std::path::{Path, PathBuf};

use rusqlite::ErrorCode;

/// A call that failed. A commit that fails has changed nothing.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum LogError {
    /// The file is not a log, or no longer a whole one.
    #[error("the log {} is damaged ({cause}); delete it to start afresh", .path.display())]
    Damaged {
        /// The file.
        path: PathBuf,
        /// What SQLite said.
        cause: String,
    },
    /// A later version wrote the file.
    #[error("the log {} has format {found}, newer than this program's; upgrade it", .path.display())]
    NewerFormat {
        /// The file.
        path: PathBuf,
        /// Its format version.
        found: u32,
    },
    /// The file cannot be used now.
    #[error("the log {} cannot be used: {cause}; check its permissions and the free disk space", .path.display())]
    Unavailable {
        /// The file.
        path: PathBuf,
        /// What SQLite or the system said.
        cause: String,
    },
    /// A relayed event was not handled, so its entry stays in the log.
    #[error("an event of topic {0:?} was not handled; it stays in the log, to be relayed again")]
    NotHandled(String),
}

impl LogError {
    pub(crate) fn unavailable(path: &Path, cause: impl ToString) -> Self {
        Self::Unavailable { path: path.into(), cause: cause.to_string() }
    }

    pub(crate) fn from_sqlite(path: &Path, error: &rusqlite::Error) -> Self {
        match error.sqlite_error_code() {
            Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase) => {
                Self::Damaged { path: path.into(), cause: error.to_string() }
            }
            _ => Self::unavailable(path, error),
        }
    }
}
