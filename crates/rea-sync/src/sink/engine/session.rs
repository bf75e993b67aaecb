//! An engine as a sink. A session lasts as long as one copy of the index does, through any outage.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use tokio::sync::{Mutex, watch};

use super::batches::Batches;
use super::{Engine, Result, Writer};
use crate::sink::{Delegation, Expectation, NOT_SHARED, Rejected, Session, Sink, SinkError, Write};

/// A refresh costs the engine far more than a small write, so refreshes get a twentieth of the time.
const REST_PER_REFRESH: u32 = 19;
/// As long as the engines' own interval.
const LONGEST_REST: Duration = Duration::from_secs(1);

pub(crate) struct EngineSink {
    engine: Arc<dyn Engine>,
    generation: u32,
    expectation: watch::Sender<Expectation>,
    identity: watch::Sender<String>,
    /// Whether no session has been handed out since the last expectation.
    is_expected: AtomicBool,
    current: Mutex<Option<Arc<EngineSession>>>,
}

struct EngineSession {
    writer: Box<dyn Writer>,
    opened_for: Expectation,
    batches: Batches,
    lost: OnceLock<SinkError>,
    /// How many calls to write have returned.
    written: AtomicU64,
    refreshing: Mutex<()>,
    refreshed: watch::Sender<Refreshed>,
}

struct Refreshed {
    written: u64,
    rests_until: Instant,
}

impl EngineSink {
    pub fn new(engine: Arc<dyn Engine>, generation: u32) -> Self {
        let (expectation, identity, is_expected, current) = Default::default();
        Self { engine, generation, expectation, identity, is_expected, current }
    }
}

#[async_trait]
impl Sink for EngineSink {
    fn expect(&self, expectation: Expectation) {
        self.expectation.send_replace(expectation);
        self.is_expected.store(true, SeqCst);
    }

    async fn session(&self) -> Result<Arc<dyn Session>> {
        let mut current = self.current.lock().await;
        let expectation = self.expectation.borrow().clone();
        if let Some(session) = &*current {
            match session.lost.get() {
                Some(lost) if !self.is_expected.load(SeqCst) => return Err(lost.clone()),
                None if session.opened_for.fields == expectation.fields => {
                    self.is_expected.store(false, SeqCst);
                    return Ok(session.clone());
                }
                _ => {}
            }
        }
        let writer = self.engine.open(self.generation, &expectation).await?;
        self.identity.send_replace(writer.identity());
        let session = Arc::new(EngineSession {
            writer,
            opened_for: expectation,
            batches: Batches::new(),
            lost: OnceLock::new(),
            written: AtomicU64::new(0),
            refreshing: Mutex::new(()),
            refreshed: watch::Sender::new(Refreshed { written: 0, rests_until: Instant::now() }),
        });
        *current = Some(session.clone());
        self.is_expected.store(false, SeqCst);
        Ok(session)
    }

    fn identity(&self) -> String {
        self.identity.borrow().clone()
    }
}

impl EngineSession {
    async fn unless_lost<T>(&self, call: impl Future<Output = Result<T>>) -> Result<T> {
        if let Some(lost) = self.lost.get() {
            return Err(lost.clone());
        }
        let outcome = call.await;
        if let Some(error) = outcome.as_ref().err().filter(|error| error.ends_session()) {
            self.lost.get_or_init(|| error.clone());
        }
        outcome
    }

    async fn refresh(&self) -> Result<()> {
        let needed = self.written.load(SeqCst);
        let _refreshing = self.refreshing.lock().await;
        if self.refreshed.borrow().written < needed {
            let (written, began) = (self.written.load(SeqCst), Instant::now());
            self.writer.refresh().await?;
            let rest = (began.elapsed() * REST_PER_REFRESH).min(LONGEST_REST);
            self.refreshed.send_replace(Refreshed { written, rests_until: Instant::now() + rest });
        }
        Ok(())
    }
}

#[async_trait]
impl Session for EngineSession {
    async fn write(self: Arc<Self>, writes: Vec<Write>) -> Result<Vec<Rejected>> {
        let outcome = self.unless_lost(self.batches.write(&*self.writer, &writes)).await;
        self.written.fetch_add(1, SeqCst);
        outcome
    }

    async fn delegate<'a>(&'a self, ids: &[String]) -> Result<Box<dyn Delegation + 'a>> {
        let refused = || Err(SinkError::Refused(NOT_SHARED.into()));
        let inner = self
            .unless_lost(async { self.writer.delegate(ids).await.unwrap_or_else(refused) })
            .await?;
        Ok(Box::new(Counted { inner, written: &self.written }))
    }

    fn has_few_threads(&self) -> bool {
        self.writer.has_few_threads()
    }

    async fn commit(self: Arc<Self>) -> Result<()> {
        self.unless_lost(self.refresh()).await
    }

    fn rests_until(&self) -> Option<Instant> {
        let refreshed = self.refreshed.borrow();
        (refreshed.written < self.written.load(SeqCst)).then_some(refreshed.rests_until)
    }

    async fn reveal(&self) -> Result<()> {
        self.unless_lost(self.writer.refresh()).await
    }

    async fn probe(&self) -> Result<bool> {
        self.unless_lost(self.writer.probe()).await
    }

    fn is_outdated(&self) -> bool {
        self.writer.is_outdated()
    }

    fn preferred_bytes(&self) -> usize {
        self.writer.preferred_bytes()
    }
}

/// Has the next commit refresh what a deputy has written.
struct Counted<'a> {
    inner: Box<dyn Delegation + 'a>,
    written: &'a AtomicU64,
}

impl Delegation for Counted<'_> {
    fn permit(&self) -> Vec<u8> {
        self.inner.permit()
    }

    fn is_withdrawn(&self) -> bool {
        self.inner.is_withdrawn()
    }

    fn conclude(self: Box<Self>, receipt: Option<&[u8]>) {
        self.written.fetch_add(receipt.is_some().into(), SeqCst);
        self.inner.conclude(receipt);
    }
}
