//! An index's folder holds a numbered folder for each generation, and a file with the number of the
//! one that readers use.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use tantivy::Directory;
use tantivy::directory::MmapDirectory;

use super::error::explain;
use crate::sink::SinkError;

const FILE: &str = "serving";

pub fn folder(shelf: &Path, generation: u32) -> PathBuf {
    shelf.join(generation.to_string())
}

fn number(folder: &Path) -> Option<u32> {
    folder.file_name()?.to_str()?.parse().ok()
}

fn unless_missing<T>(shelf: &Path, read: io::Result<T>) -> Result<Option<T>, SinkError> {
    match read {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        read => read.map(Some).map_err(|error| explain(shelf, error)),
    }
}

pub fn generations(shelf: &Path) -> Result<Vec<u32>, SinkError> {
    let entries = unless_missing(shelf, std::fs::read_dir(shelf))?.into_iter().flatten();
    Ok(entries.filter_map(|entry| number(&entry.ok()?.path())).collect())
}

pub fn read(shelf: &Path) -> Result<Option<u32>, SinkError> {
    let bytes = unless_missing(shelf, std::fs::read(shelf.join(FILE)))?;
    Ok(bytes.and_then(|bytes| String::from_utf8_lossy(&bytes).trim().parse().ok()))
}

pub fn require(shelf: &Path) -> Result<u32, SinkError> {
    let name = shelf.file_name().unwrap_or_default().display();
    let not_built = || format!("index `{name}` has not been built yet; start `rea run`");
    read(shelf)?.ok_or_else(|| SinkError::Unavailable(not_built()))
}

pub fn is_served(folder: &Path) -> Result<bool, SinkError> {
    let served = folder.parent().map(read).transpose()?.flatten();
    Ok(served.is_some() && served == number(folder))
}

/// In one step, and durable when it returns.
pub fn write(shelf: &Path, generation: u32) -> Result<(), SinkError> {
    let write = || {
        let files = MmapDirectory::open(shelf)?;
        files.atomic_write(Path::new(FILE), format!("{generation}\n").as_bytes())?;
        tantivy::Result::Ok(files.sync_directory()?)
    };
    write().map_err(|error| explain(shelf, error))
}

pub fn delete(shelf: &Path, generation: u32) -> Result<(), SinkError> {
    unless_missing(shelf, std::fs::remove_dir_all(folder(shelf, generation))).map(drop)
}
