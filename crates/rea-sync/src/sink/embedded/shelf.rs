//! The generations of an embedded index.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use async_trait::async_trait;

use super::error::blocking;
use super::{EmbeddedReader, EmbeddedSink, format, serving};
use crate::lock;
use crate::sink::{
    Expectation, Field, Holder, IndexReader, Session, Shelf, Sink, SinkError, Survey, Vouch,
};

type Result<T, E = SinkError> = std::result::Result<T, E>;

pub struct EmbeddedShelf {
    dir: PathBuf,
    buffer_bytes: usize,
    /// By generation.
    open: Arc<Mutex<BTreeMap<u32, Arc<EmbeddedSink>>>>,
}

/// It opens its folder only once a session is expected, so a damaged one holds up nothing else.
struct GenerationSink {
    shelf: Arc<EmbeddedShelf>,
    number: u32,
    is_expected: AtomicBool,
}

impl EmbeddedShelf {
    pub fn new(dir: PathBuf, buffer_bytes: usize) -> Self {
        Self { dir, buffer_bytes, open: Arc::default() }
    }

    fn sink(&self, number: u32) -> Option<Arc<EmbeddedSink>> {
        lock(&self.open).get(&number).cloned()
    }

    /// Blocks.
    fn ensure_open(&self, number: u32) -> Result<()> {
        let folder = serving::folder(&self.dir, number);
        if self.sink(number).is_none() || !format::exists(&folder)? {
            let deleted = lock(&self.open).remove(&number);
            drop(deleted);
            let sink = Arc::new(EmbeddedSink::with_buffer(&folder, self.buffer_bytes)?);
            lock(&self.open).insert(number, sink);
        }
        Ok(())
    }
}

#[async_trait]
impl Sink for GenerationSink {
    fn expect(&self, _: Expectation) {
        self.is_expected.store(true, SeqCst);
    }

    fn close(&self) {
        let sink = lock(&self.shelf.open).remove(&self.number);
        drop(sink);
    }

    async fn session(&self) -> Result<Arc<dyn Session>> {
        let (shelf, number) = (self.shelf.clone(), self.number);
        if self.is_expected.swap(false, SeqCst) {
            blocking(&self.shelf.dir, move || shelf.ensure_open(number)).await?;
        }
        let closed = || SinkError::Unavailable("its index is not open".into());
        self.shelf.sink(number).ok_or_else(closed)?.session().await
    }

    fn identity(&self) -> String {
        self.shelf.sink(self.number).map(|sink| sink.identity()).unwrap_or_default()
    }
}

#[async_trait]
impl Shelf for EmbeddedShelf {
    fn generation(self: Arc<Self>, number: u32) -> (Arc<dyn Sink>, Arc<dyn IndexReader>) {
        let reader = EmbeddedReader::new(&serving::folder(&self.dir, number));
        let sink = GenerationSink { shelf: self, number, is_expected: AtomicBool::new(false) };
        (Arc::new(sink), Arc::new(reader))
    }

    fn reader(&self) -> Arc<dyn IndexReader> {
        Arc::new(EmbeddedReader::of_shelf(&self.dir))
    }

    async fn survey(&self, _: &Vouch) -> Result<Survey> {
        let dir = self.dir.clone();
        blocking(&self.dir, move || {
            let own = std::collections::BTreeSet::from_iter(serving::generations(&dir)?);
            let served = serving::read(&dir)?.filter(|number| own.contains(number));
            let holder = served.map_or(Holder::Nobody, Holder::Generation);
            Ok(Survey { holder, last_number: own.last().copied().unwrap_or(0), own })
        })
        .await
    }

    async fn serve(&self, number: u32, _: bool, _: &Vouch) -> Result<()> {
        let (dir, folder) = (self.dir.clone(), serving::folder(&self.dir, number));
        blocking(&self.dir, move || match format::exists(&folder)? {
            true => serving::write(&dir, number),
            false => Err(SinkError::Lost(format!("the index in {} was deleted", folder.display()))),
        })
        .await
    }

    async fn delete(&self, number: u32, _: &Vouch) -> Result<()> {
        let (dir, open) = (self.dir.clone(), self.open.clone());
        blocking(&self.dir, move || {
            if serving::read(&dir)? == Some(number) {
                return Ok(());
            }
            let sink = lock(&open).remove(&number);
            drop(sink);
            serving::delete(&dir, number)
        })
        .await
    }

    async fn check(&self, _: &[Field]) -> Result<Vec<String>> {
        Ok(Vec::new())
    }
}
