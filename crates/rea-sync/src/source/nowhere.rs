//! The source of indexes that follow no database. It has no tables, and never a change.

use std::sync::Arc;

use async_trait::async_trait;

use super::{Dialect, Feed, Following, IndexAccess, Page, Position, Source, WatchAccess, Watcher};
use crate::error::{Error, Result};
use crate::plan::{Catalog, JoinId, Plan, Watch, Watched};
use crate::resolve::Found;
use crate::value::Values;

#[derive(Default)]
pub(super) struct Nowhere(Catalog);

#[async_trait]
impl Source for Nowhere {
    fn catalog(&self) -> &Catalog {
        &self.0
    }

    fn dialect(&self) -> Dialect {
        Dialect::Sqlite
    }

    async fn open_index(&self, _: Arc<Plan>) -> Result<IndexAccess> {
        unreachable!("a plan needs a table")
    }

    async fn open_watch(&self, _: Arc<Watch>) -> Result<WatchAccess> {
        Ok(WatchAccess { watcher: Arc::new(Self::default()), footing: Vec::new() })
    }

    fn obstacles(&self, _: &Watched) -> Vec<Error> {
        Vec::new()
    }

    fn advice(&self) -> Vec<String> {
        Vec::new()
    }

    async fn follow(&self, watched: &Watched, _: Option<Position>, _: bool) -> Result<Following> {
        Ok(Following {
            feed: self.tail(watched).await?,
            position: Position::new(&()),
            is_continuous: true,
        })
    }

    async fn tail(&self, _: &Watched) -> Result<Box<dyn Feed>> {
        Ok(Box::new(Self::default()))
    }
}

#[async_trait]
impl Watcher for Nowhere {
    async fn keys(
        &self,
        _: JoinId,
        _: Vec<Values>,
        _: Option<Values>,
        _: usize,
    ) -> Result<Vec<Found>> {
        unreachable!("a rule needs a table")
    }
}

#[async_trait]
impl Feed for Nowhere {
    async fn next(&mut self) -> Result<Option<Page>> {
        Ok(Some(Page { changes: Vec::new(), position: None, offset: 0 }))
    }

    async fn newest_offset(&mut self) -> Result<u64> {
        Ok(0)
    }

    fn confirm(&mut self) {}

    async fn pause(&mut self) {
        std::future::pending().await
    }

    async fn finish(self: Box<Self>) {}
}
