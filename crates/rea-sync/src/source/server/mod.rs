//! What PostgreSQL and MySQL share: finding and building documents with a few kinds of query, each
//! of which a [`Server`] spells in its own SQL.

mod builder;
mod resolver;
mod watcher;

use std::sync::Arc;

use async_trait::async_trait;

use super::IndexAccess;
use crate::build::{Chunked, Row};
use crate::error::{Error, Result};
use crate::plan::{Join, KeysQuery, Node, Plan, Rule, Side};
use crate::value::{Value, Values};
use builder::ServerBuilder;
use resolver::{ById, ServerResolver};
pub(super) use watcher::open_watch;

/// One query. Its rows are grouped by tag, in rising order.
pub(super) struct Select<'a> {
    pub table: &'a str,
    /// Without one, every row is selected, with the tag 0.
    pub lookup: Option<Lookup<'a>>,
    /// The key and link columns to select.
    pub values: Vec<String>,
    /// Its fields are selected too, its `where` applies, and each tag's rows come in the order of
    /// its `order_by` and then its key. Its SQL must not be tried on rows that were not looked for.
    pub node: Option<&'a Node>,
    /// If not 0, each tag's rows are ordered by this many of the first `values`, and the query is
    /// run with a [`Paging`]. Rows with NULL in one of those columns are left out.
    pub cursor_columns: usize,
}

/// Finds the rows whose `columns` equal some tagged values, exactly as a join with `origin` would.
#[derive(Clone, Copy)]
pub(super) struct Lookup<'a> {
    pub columns: &'a [String],
    /// The columns that the values were read from, which give them their types.
    pub origin: &'a Side,
    /// Whether `origin` is the side that is referred to, whose collation decides what is equal.
    pub refers_to_origin: bool,
}

impl<'a> Lookup<'a> {
    fn down(join: &'a Join) -> Self {
        Self {
            columns: &join.far.columns,
            origin: &join.near,
            refers_to_origin: !join.refers_to_far,
        }
    }

    fn up(join: &'a Join) -> Self {
        Self {
            columns: &join.near.columns,
            origin: &join.far,
            refers_to_origin: join.refers_to_far,
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Paging<'a> {
    /// Only rows whose cursor is above this. With it, one value is looked for at most.
    pub after: Option<&'a Values>,
    pub limit: usize,
}

pub(super) enum Problem {
    /// Some row or value is at fault, so that trying the same again cannot help.
    Data(String),
    Failed(Error),
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// Sees each row. Its error ends the query, as `Problem::Data`.
pub(super) type Visit<'a> = &'a mut (dyn FnMut(&dyn Row) -> Result<(), String> + Send);

#[async_trait]
pub(super) trait Server: Send + Sync + 'static {
    type Query: Send + Sync;
    type Snapshot: Send;
    /// Of the ids that a `keys_query` selects.
    type IdType: Send + Sync;

    /// Fails, with `Error::Invalid` or `Error::Blocked`, if the query could never work.
    async fn compile(&self, select: Select<'_>) -> Result<Self::Query>;

    /// A read-only transaction that sees every commit of which the feed has told, in this process
    /// or before its saved position. It waits a while for that, and then fails rather than go on.
    async fn snapshot(&self) -> Result<Self::Snapshot>;

    /// `wanted` holds no NULL, and is empty only for a query without a lookup.
    async fn run(
        &self,
        snapshot: &mut Self::Snapshot,
        query: &Self::Query,
        wanted: &[(usize, Values)],
        paging: Option<Paging<'_>>,
        visit: Visit<'_>,
    ) -> Result<(), Problem>;

    /// Fails as `compile` does. `None` if the rule has no query.
    async fn check_rule(&self, rule: &Rule) -> Result<Option<Self::IdType>>;

    /// The first `limit` ids above `after` that a rule's query gives for one link.
    async fn find_keys(
        &self,
        snapshot: &mut Self::Snapshot,
        rule: &Rule,
        query: (&KeysQuery, &Self::IdType),
        link: &Values,
        after: Option<&Value>,
        limit: usize,
    ) -> Result<Vec<Value>>;

    /// How far the feed has told, in the form that the database's own functions take.
    fn position(&self) -> String;

    /// Ends the transaction. A snapshot that is dropped instead must not be used again.
    async fn release(&self, snapshot: Self::Snapshot);

    /// The value that this part of an id stands for. `None` if the column can hold no such value.
    fn key_value(&self, table: &str, column: &str, part: &str) -> Option<Value>;

    /// About how many rows the table has.
    async fn count(&self, table: &str) -> Result<u64>;

    /// If no index serves a lookup by these columns, the statement that makes one.
    fn missing_index(&self, side: &Side) -> Option<String>;
}

/// `footing` is as in [`IndexAccess`].
pub(super) async fn open_index<S: Server>(
    server: &Arc<S>,
    plan: &Plan,
    footing: Vec<u8>,
) -> Result<IndexAccess> {
    let advise = |side: &Side| {
        Some(format!(
            "no index serves the join on `{}` ({}), so each use reads the whole table; run: {};",
            side.table,
            side.columns.join(", "),
            server.missing_index(side)?
        ))
    };
    let sides = plan.joins.iter().flat_map(|join| [&join.near, &join.far]);
    let mut advice: Vec<_> = sides.filter_map(advise).collect();
    advice.sort();
    advice.dedup();
    let is_indexed = plan.joins.iter().all(|join| advise(&join.far).is_none());
    let by_id = Arc::new(ById::new(server, plan).await?);
    Ok(IndexAccess {
        builder: Arc::new(Chunked::new(ServerBuilder::new(&by_id, plan).await?, is_indexed)),
        resolver: Arc::new(ServerResolver::new(&by_id, plan).await?),
        advice,
        footing,
    })
}
