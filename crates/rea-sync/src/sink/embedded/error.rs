//! Turns tantivy's failures into advice for the operator.

use std::fmt::Display;
use std::io::{self, ErrorKind};
use std::path::Path;

use tantivy::TantivyError;
use tantivy::directory::error::OpenReadError;

use crate::sink::SinkError;

/// Some of tantivy's messages quote a whole file.
const MAX_CAUSE_CHARS: usize = 300;

pub fn damaged(dir: &Path, cause: impl Display) -> SinkError {
    SinkError::Refused(format!(
        "the index in {} is damaged ({:.MAX_CAUSE_CHARS$}); run `rea rebuild`, or delete that \
         directory and rea loads it again",
        dir.display(),
        cause.to_string(),
    ))
}

/// Tells damage, which only a new load mends, from trouble with the disk, which passes.
pub fn explain(dir: &Path, error: impl Into<TantivyError>) -> SinkError {
    let error = error.into();
    let is_damage = match &error {
        TantivyError::IoError(io_error)
        | TantivyError::OpenReadError(OpenReadError::IoError { io_error, .. }) => {
            is_bad_content(io_error)
        }
        TantivyError::OpenReadError(_)
        | TantivyError::DataCorruption(_)
        | TantivyError::DeserializeError(_)
        | TantivyError::IncompatibleIndex(_)
        | TantivyError::SchemaError(_) => true,
        _ => false,
    };
    if is_damage {
        return damaged(dir, error);
    }
    SinkError::Unavailable(format!(
        "the index in {} cannot be used ({error}); check that the directory exists, that rea may write \
         to it and that its disk has room",
        dir.display(),
    ))
}

fn is_bad_content(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::InvalidData | ErrorKind::UnexpectedEof)
}

/// Runs `work` off the async threads. tantivy trusts its files, so it may panic on damaged ones.
pub async fn blocking<T: Send + 'static>(
    dir: &Path,
    work: impl FnOnce() -> Result<T, SinkError> + Send + 'static,
) -> Result<T, SinkError> {
    tokio::task::spawn_blocking(work).await.map_err(|error| {
        if error.is_panic() {
            damaged(dir, error)
        } else {
            SinkError::Unavailable(format!("the index in {} is closing", dir.display()))
        }
    })?
}
