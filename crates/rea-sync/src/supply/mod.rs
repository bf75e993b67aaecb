//! Documents that rea does not build itself: their owner is asked for them, or sends them.
//!
//! rea keeps no copy of them beyond its backlog. So an index that cannot ask for all ids is its own
//! record of which documents there are, and one that cannot ask at all, of their content too.

mod api;
mod document;
mod functions;
mod puller;
mod recall;
mod record;
mod records;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use serde_json::value::RawValue;

use crate::build::{Builder, Built};
use crate::error::{Error, Result};
use crate::plan::JoinId;
use crate::resolve::{Found, Resolver};
use crate::sink::{Ids, IndexReader};
use crate::source::Watcher;
use crate::value::{Value, Values, id_of};
pub use functions::{FunctionError, Functions, Wanted};
pub(crate) use puller::{Puller, UNANSWERED};
pub(crate) use recall::{Recall, as_readers_see};
pub(crate) use record::require_id;
pub use record::{Action, Record, parse_ids};
pub use records::read_records;

/// By id. `None` deletes.
type Documents = HashMap<String, Option<Box<RawValue>>>;

/// Whoever builds an index's documents.
#[async_trait]
trait Owner: std::fmt::Display + Send + Sync {
    async fn documents(&self, wanted: Wanted) -> Result<Documents, Trouble>;

    /// Whether it can be asked for `ids`.
    fn lists(&self) -> bool;

    async fn ids(&self, from: Option<&str>) -> Result<Ids, Trouble>;
}

/// Each says what the owner did, as in "answered 500".
enum Trouble {
    /// No id is to blame. It may have said how long to stay away.
    Outage(String, Option<Duration>),
    /// One of the ids may be.
    Fault(String),
    Timeout,
}

/// The resolver and the builder of an index that has an owner to ask.
pub(crate) struct Supply {
    /// `None` if documents are only pushed.
    pub puller: Option<Arc<Puller>>,
    pub watcher: Arc<dyn Watcher>,
    /// What readers see.
    pub readers: Arc<dyn IndexReader>,
}

impl Supply {
    fn lister(&self) -> Option<&Puller> {
        self.puller.as_deref().filter(|puller| puller.lists())
    }
}

#[async_trait]
impl Builder for Supply {
    async fn build(&self, ids: &[String]) -> Result<Built> {
        let nobody = || Error::Blocked("it has no owner to ask for documents".into());
        let puller = self.puller.as_ref().ok_or_else(nobody)?;
        puller.build(ids, self.watcher.visible_position().await?).await
    }

    fn best_batch(&self) -> usize {
        self.puller.as_ref().map_or(1, |puller| puller.ids_at_once())
    }
}

#[async_trait]
impl Resolver for Supply {
    async fn parents(
        &self,
        rule: JoinId,
        links: Vec<Values>,
        after: Option<Values>,
        limit: usize,
    ) -> Result<Vec<Found>> {
        self.watcher.keys(rule, links, after, limit).await
    }

    async fn ids(&self, from: Option<Values>, count: usize) -> Result<Ids<Values>> {
        let from = from.map(|cursor| id_of(&cursor));
        let Ids { ids, next } = match self.lister() {
            Some(lister) => lister.ids(from.as_deref()).await?,
            None => self.readers.ids(from.as_deref(), count).await.map_err(Error::from_opening)?,
        };
        Ok(Ids { ids, next: next.map(|cursor| [Value::Text(cursor)].into()) })
    }

    /// Only an estimate, for showing progress.
    async fn count(&self) -> Result<u64> {
        Ok(self.readers.count().await.unwrap_or(0))
    }

    async fn missing(&self, ids: Vec<String>) -> Result<Vec<String>> {
        // A sweep only has them asked for again, which parks those that fail rather than forgets them.
        (self as &dyn Builder).absent(&ids, true).await
    }
}
