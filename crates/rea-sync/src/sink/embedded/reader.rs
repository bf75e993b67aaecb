//! The reading side: finds the latest commit, and answers from it.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use serde_json::value::RawValue;
use tantivy::TantivyError;
use tantivy::directory::MmapDirectory;

use super::error::{blocking, explain};
use super::snapshot::{ReadError, Snapshot};
use super::{format, serving};
use crate::lock;
use crate::sink::{Document, Hits, Ids, IndexReader, Page, SinkError};

const MAX_LIMIT: usize = 10_000;
const MAX_OFFSET: usize = 100_000;

/// The reading side of an embedded index, in the writer's process or in another.
///
/// It runs no thread: each call looks at the commit on disk, and opens it if it is a new one.
#[derive(Clone)]
pub struct EmbeddedReader {
    shared: Arc<Shared>,
}

struct Shared {
    dir: PathBuf,
    /// Whether `dir` holds generations, of which the one that is served is to be read.
    is_shelf: bool,
    latest: Mutex<Option<Opened>>,
}

struct Opened {
    dir: PathBuf,
    /// tantivy's list of segments as it was just before `snapshot` was opened, so never newer than it.
    meta: Vec<u8>,
    snapshot: Arc<Snapshot>,
}

impl EmbeddedReader {
    /// Opens the index in `dir`, or gives `None` if there is none yet. Blocks.
    pub fn open(dir: &Path) -> Result<Option<Self>, SinkError> {
        if !format::exists(dir)? {
            return Ok(None);
        }
        let reader = Self::new(dir);
        reader.shared.snapshot()?;
        Ok(Some(reader))
    }

    pub(super) fn new(dir: &Path) -> Self {
        Self::at(dir, false)
    }

    pub(super) fn of_shelf(dir: &Path) -> Self {
        Self::at(dir, true)
    }

    fn at(dir: &Path, is_shelf: bool) -> Self {
        Self {
            shared: Arc::new(Shared { dir: dir.to_owned(), is_shelf, latest: Mutex::default() }),
        }
    }

    async fn read<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Snapshot) -> Result<T, ReadError> + Send + 'static,
    ) -> Result<T, SinkError> {
        let shared = self.shared.clone();
        blocking(&self.shared.dir, move || {
            read(&*shared.snapshot()?).map_err(|error| match error {
                ReadError::BadQuery(message) => SinkError::BadQuery(message),
                ReadError::Index(error) => explain(&shared.dir, error),
            })
        })
        .await
    }
}

impl Shared {
    fn snapshot(&self) -> Result<Arc<Snapshot>, SinkError> {
        if !self.is_shelf {
            return self.snapshot_of(&self.dir);
        }
        // A generation that readers have left may be ahead of its successor, or deleted.
        let mut served = serving::require(&self.dir)?;
        loop {
            let snapshot = self.snapshot_of(&serving::folder(&self.dir, served));
            if std::mem::replace(&mut served, serving::require(&self.dir)?) == served {
                return snapshot;
            }
        }
    }

    fn snapshot_of(&self, dir: &Path) -> Result<Arc<Snapshot>, SinkError> {
        let failed = |error: TantivyError| explain(dir, error);
        let mut latest = lock(&self.latest);
        let meta =
            std::fs::read(dir.join(format::META_FILE)).map_err(|error| failed(error.into()))?;
        if let Some(opened) =
            latest.as_ref().filter(|opened| opened.meta == meta && opened.dir == dir)
        {
            return Ok(opened.snapshot.clone());
        }
        let (index, _) =
            format::open(dir, MmapDirectory::open(dir).map_err(|error| failed(error.into()))?)?;
        let snapshot = Arc::new(Snapshot::open(&index).map_err(failed)?);
        *latest = Some(Opened { dir: dir.to_owned(), meta, snapshot: snapshot.clone() });
        Ok(snapshot)
    }
}

#[async_trait]
impl IndexReader for EmbeddedReader {
    async fn search(&self, query: &str, page: Page) -> Result<Hits, SinkError> {
        if page.limit > MAX_LIMIT {
            let message =
                format!("the limit {} is above {MAX_LIMIT}; ask for several pages", page.limit);
            return Err(SinkError::BadQuery(message));
        }
        if page.offset > MAX_OFFSET {
            let message = format!(
                "the offset {} is above {MAX_OFFSET}; narrow the query, or use dump",
                page.offset
            );
            return Err(SinkError::BadQuery(message));
        }
        let query = query.to_owned();
        self.read(move |snapshot| snapshot.search(&query, page)).await
    }

    async fn get(&self, id: &str) -> Result<Option<Document>, SinkError> {
        let id = id.to_owned();
        self.read(move |snapshot| snapshot.get(&id)).await
    }

    async fn get_many(&self, ids: &[String]) -> Result<Vec<Option<Box<RawValue>>>, SinkError> {
        let ids = ids.to_vec();
        self.read(move |snapshot| snapshot.get_many(&ids)).await
    }

    async fn ids(&self, from: Option<&str>, count: usize) -> Result<Ids, SinkError> {
        let after = from.map(str::to_owned);
        let ids = self.read(move |snapshot| snapshot.ids(after.as_deref(), count)).await?;
        Ok(Ids { next: ids.last().filter(|_| ids.len() == count).cloned(), ids })
    }

    async fn documents(
        &self,
        after: Option<&str>,
        limit: usize,
    ) -> Result<Vec<Document>, SinkError> {
        let after = after.map(str::to_owned);
        self.read(move |snapshot| snapshot.documents(after.as_deref(), limit)).await
    }

    async fn count(&self) -> Result<u64, SinkError> {
        self.read(|snapshot| Ok(snapshot.count())).await
    }
}
