//! What a tenant's indexes draw on together: connections to databases, and lines of the log.

use std::fmt;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use async_trait::async_trait;
use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use tokio::sync::Semaphore;

use crate::build::{Builder, Built};
use crate::config::{Budget, DEFAULT_LOG_LINES};
use crate::error::Result;
use crate::plan::JoinId;
use crate::resolve::{Found, Resolver};
use crate::sink::Ids;
use crate::source::Watcher;
use crate::value::Values;

/// For all indexes of a source that have no tenant.
pub(crate) const SHARED_CONNECTIONS: usize = 8;

pub(crate) struct Tenant {
    /// `None` for an index that has no tenant, and so a log budget to itself.
    pub budget: Option<Budget>,
    connections: Option<Arc<Semaphore>>,
    lines: DefaultDirectRateLimiter,
    lines_left_out: AtomicU64,
}

impl Tenant {
    pub fn new(budget: Option<&Budget>) -> Arc<Self> {
        let lines: NonZeroU32 =
            budget.map_or(DEFAULT_LOG_LINES, |budget| budget.log_lines_per_minute);
        Arc::new(Self {
            budget: budget.cloned(),
            connections: budget
                .map(|budget| Arc::new(Semaphore::new(budget.connections.get() as usize))),
            lines: RateLimiter::direct(Quota::per_minute(lines)),
            lines_left_out: AtomicU64::new(0),
        })
    }

    /// Has each call of `inner` take one of its connections, or else one of those `shared`.
    pub fn ration<T: ?Sized>(&self, inner: Arc<T>, shared: &Arc<Semaphore>) -> Arc<Rationed<T>> {
        Arc::new(Rationed {
            inner,
            connections: self.connections.as_ref().unwrap_or(shared).clone(),
        })
    }

    pub fn info(&self, line: fmt::Arguments<'_>) {
        if let Some(note) = self.take_line() {
            tracing::info!("{line}{note}");
        }
    }

    pub fn warn(&self, line: fmt::Arguments<'_>) {
        if let Some(note) = self.take_line() {
            tracing::warn!("{line}{note}");
        }
    }

    /// What to add to a line, if there is room for one.
    fn take_line(&self) -> Option<String> {
        if self.lines.check().is_err() {
            self.lines_left_out.fetch_add(1, Relaxed);
            return None;
        }
        Some(match self.lines_left_out.swap(0, Relaxed) {
            0 => String::new(),
            count => format!(" ({count} earlier lines were over the budget; see `rea status`)"),
        })
    }
}

pub(crate) struct Rationed<T: ?Sized> {
    inner: Arc<T>,
    connections: Arc<Semaphore>,
}

impl<T: ?Sized> Rationed<T> {
    async fn run<R>(&self, call: impl Future<Output = R>) -> R {
        let _connection = self.connections.acquire().await.expect("it is never closed");
        call.await
    }
}

#[async_trait]
impl Builder for Rationed<dyn Builder> {
    async fn build(&self, ids: &[String]) -> Result<Built> {
        self.run(self.inner.build(ids)).await
    }

    fn best_batch(&self) -> usize {
        self.inner.best_batch()
    }
}

#[async_trait]
impl Resolver for Rationed<dyn Resolver> {
    async fn parents(
        &self,
        join: JoinId,
        links: Vec<Values>,
        after: Option<Values>,
        limit: usize,
    ) -> Result<Vec<Found>> {
        self.run(self.inner.parents(join, links, after, limit)).await
    }

    async fn ids(&self, from: Option<Values>, count: usize) -> Result<Ids<Values>> {
        self.run(self.inner.ids(from, count)).await
    }

    async fn count(&self) -> Result<u64> {
        self.run(self.inner.count()).await
    }

    async fn missing(&self, ids: Vec<String>) -> Result<Vec<String>> {
        self.run(self.inner.missing(ids)).await
    }
}

#[async_trait]
impl Watcher for Rationed<dyn Watcher> {
    async fn keys(
        &self,
        rule: JoinId,
        links: Vec<Values>,
        after: Option<Values>,
        limit: usize,
    ) -> Result<Vec<Found>> {
        self.run(self.inner.keys(rule, links, after, limit)).await
    }

    async fn visible_position(&self) -> Result<Option<String>> {
        self.run(self.inner.visible_position()).await
    }
}
