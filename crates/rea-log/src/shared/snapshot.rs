//! A whole copy of the log's file in Kafka, with the place in the journal that it stands for.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use tokio::fs::File;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::Shared;
use super::line::{Reign, decode, encode};
use crate::LogError;
use crate::kafka::{MAX_RECORD_BYTES, Outgoing, Place, Scan};
use crate::store::Store;

const PART_BYTES: u64 = MAX_RECORD_BYTES as u64 - 1_000;
/// The extension of a folder.
const FETCHED: &str = "fetched";

/// A place in the journal, and what the lines before it come to.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(super) struct Mark {
    /// Tells a log from one that was begun anew in the same topics.
    pub log: u64,
    pub offset: i64,
    pub reign: Reign,
}

/// What comes before these places can be deleted.
pub(super) type Needless = [Place; 2];

#[derive(Serialize, Deserialize)]
struct Part<'a> {
    /// Those of a leader that has been replaced may come between another's.
    snapshot: u64,
    /// Where in the file it begins.
    at: u64,
    #[serde(with = "serde_bytes")]
    bytes: &'a [u8],
    /// Only the last part has it.
    mark: Option<Mark>,
}

async fn blocking(
    path: &Path,
    work: impl FnOnce() -> rusqlite::Result<()> + Send + 'static,
) -> Result<(), LogError> {
    let done = tokio::task::spawn_blocking(work)
        .await
        .map_err(|error| LogError::unavailable(path, error))?;
    done.map_err(|error| LogError::from_sqlite(path, &error))
}

/// Of the file as it is at this call, while commits go on.
pub(super) fn store(
    shared: Shared,
    mark: Mark,
) -> Result<impl Future<Output = Result<Needless, LogError>> + Send, LogError> {
    let frozen = Store::open(&shared.path)?;
    frozen.freeze().map_err(|error| LogError::from_sqlite(&shared.path, &error))?;
    Ok(async move {
        let (path, topic) = (shared.beside("snapshot"), shared.snapshots());
        let failed = |error| LogError::unavailable(&path, error);
        // A crash may have left half of one.
        drop(tokio::fs::remove_file(&path).await);
        let target = path.clone();
        blocking(&path, move || frozen.copy_to(&target)).await?;
        let first = shared.cluster.offsets(&topic, 0).await?.end;
        let (mut file, snapshot, mut at) =
            (File::open(&path).await.map_err(failed)?, fastrand::u64(..), 0);
        loop {
            let mut bytes = Vec::new();
            let count =
                (&mut file).take(PART_BYTES).read_to_end(&mut bytes).await.map_err(failed)?;
            let part = encode(&Part {
                snapshot,
                at,
                bytes: &bytes,
                mark: (count == 0).then(|| mark.clone()),
            });
            shared.cluster.send(&topic, &[Outgoing::to(0, &part)]).await?;
            if count == 0 {
                break;
            }
            at += count as u64;
        }
        drop(file);
        tokio::fs::remove_file(&path).await.map_err(failed)?;
        Ok([Place::first(&topic, first), Place::first(&shared.journal(), mark.offset)])
    })
}

/// The newest snapshot, if there is one, in a file beside the log.
pub(super) async fn fetch(shared: &Shared) -> Result<Option<(Mark, PathBuf)>, LogError> {
    let (folder, topic) = (shared.beside(FETCHED), shared.snapshots());
    let failed = |error| LogError::unavailable(&folder, error);
    drop(tokio::fs::remove_dir_all(&folder).await);
    tokio::fs::create_dir(&folder).await.map_err(failed)?;
    let (mut open, mut newest) = (HashMap::new(), None::<(Mark, u64)>);
    let mut scan = Scan::begin(&*shared.cluster, &topic).await?;
    while let Some(message) = scan.next().await? {
        let Part { snapshot, at, bytes, mark } = decode(message.value.as_deref())
            .map_err(|problem| LogError::Conflict(format!("topic `{topic}` {problem}")))?;
        if at == 0 {
            open.insert(
                snapshot,
                (File::create(folder.join(snapshot.to_string())).await.map_err(failed)?, 0),
            );
        }
        // Its first parts may have been trimmed away.
        let Some((file, length)) = open.get_mut(&snapshot).filter(|(_, length)| *length == at)
        else {
            continue;
        };
        file.write_all(bytes).await.map_err(failed)?;
        file.flush().await.map_err(failed)?;
        *length += bytes.len() as u64;
        if let Some(mark) =
            mark.filter(|mark| newest.as_ref().is_none_or(|(it, _)| it.offset < mark.offset))
            && let Some((_, older)) = newest.replace((mark, snapshot))
        {
            open.remove(&older);
            tokio::fs::remove_file(folder.join(older.to_string())).await.map_err(failed)?;
        }
    }
    Ok(newest.map(|(mark, snapshot)| (mark, folder.join(snapshot.to_string()))))
}

/// Makes the process's own file equal to one that was fetched, in one transaction.
pub(super) async fn put_in_place(shared: &Shared, fetched: PathBuf) -> Result<(), LogError> {
    let mut store = Store::open(&shared.path)?;
    blocking(&shared.path, move || store.replace_with(&fetched)).await?;
    // The next fetch clears what is left.
    drop(tokio::fs::remove_dir_all(shared.beside(FETCHED)).await);
    Ok(())
}
