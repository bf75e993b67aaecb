//! What can go wrong with a log.

use std::path::{Path, PathBuf};

use rusqlite::ErrorCode;

/// A call that failed. A commit to a file that fails has changed nothing.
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
    /// Kafka cannot be reached, or has refused.
    #[error("Kafka at {brokers}: {cause}")]
    Kafka {
        /// The addresses that it was looked for at.
        brokers: String,
        /// What went wrong.
        cause: String,
    },
    /// The cargo feature `kafka` is off.
    #[error(
        "this program was built without Kafka; build it with that cargo feature, as in \
         `cargo install --path crates/rea-cli --features kafka`"
    )]
    NoKafka,
    /// Another process has the log, or has taken it over.
    #[error("{0}")]
    Taken(String),
    /// A shared log and its copy cannot be made to agree without a person.
    #[error("{0}")]
    Conflict(String),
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
