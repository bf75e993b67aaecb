//! From a changed row's link values up to the rows that hold it, and through all of a table's keys.

use std::sync::Arc;

use async_trait::async_trait;

use super::{Lookup, Paging, Problem, Select, Server};
use crate::build::Row;
use crate::error::{Error, Result};
use crate::plan::{JoinId, Node, Plan, Side};
use crate::resolve::{Found, Resolver};
use crate::sink::Ids;
use crate::value::{Values, id_of, parts_of};

/// Finds a root table's rows by their documents' ids.
pub(super) struct ById<S: Server> {
    pub server: Arc<S>,
    key: Side,
    existing: S::Query,
}

fn by_key(key: &Side) -> Lookup<'_> {
    Lookup { columns: &key.columns, origin: key, refers_to_origin: false }
}

impl<S: Server> ById<S> {
    pub async fn new(server: &Arc<S>, plan: &Plan) -> Result<Self> {
        let key = Side { table: plan.root.table.clone(), columns: plan.key.clone() };
        let (table, lookup, values) = (&*key.table, Some(by_key(&key)), plan.key.clone());
        let select = Select { table, lookup, values, node: None, cursor_columns: 0 };
        Ok(Self { existing: server.compile(select).await?, server: server.clone(), key })
    }

    pub fn lookup(&self) -> Lookup<'_> {
        by_key(&self.key)
    }

    /// Tagged with their places in `ids`. Ids that no key can have are left out.
    pub fn keys(&self, ids: &[String]) -> Vec<(usize, Values)> {
        let Side { table, columns } = &self.key;
        let key = |id: &String| -> Option<Values> {
            let parts = parts_of(id, columns.len())?;
            let parts = columns.iter().zip(&parts);
            parts.map(|(column, part)| self.server.key_value(table, column, part)).collect()
        };
        ids.iter().enumerate().filter_map(|(tag, id)| Some((tag, key(id)?))).collect()
    }

    /// For each id, whether a row has it byte for byte.
    pub async fn exist(&self, ids: &[String]) -> Result<Vec<bool>> {
        let (mut exist, keys) = (vec![false; ids.len()], self.keys(ids));
        if !keys.is_empty() {
            let read = |row: &dyn Row| Ok((row.tag(), row.values(0..self.key.columns.len())?));
            for (tag, key) in rows(&*self.server, &self.existing, &keys, None, read).await? {
                exist[tag] |= id_of(&key) == ids[tag];
            }
        }
        Ok(exist)
    }
}

/// The rows of a query for keys and links. A value that the server refuses, as one from before its
/// column's type was changed, matches none.
async fn rows<S: Server, T: Send>(
    server: &S,
    query: &S::Query,
    wanted: &[(usize, Values)],
    paging: Option<Paging<'_>>,
    read: impl Fn(&dyn Row) -> Result<T, String> + Sync,
) -> Result<Vec<T>> {
    let limit = paging.map_or(usize::MAX, |paging| paging.limit);
    let (mut found, mut unasked) = (Vec::new(), vec![wanted]);
    while let Some(wanted) = unasked.pop().filter(|_| found.len() < limit) {
        let (mut snapshot, before) = (server.snapshot().await?, found.len());
        let mut keep = |row: &dyn Row| {
            found.push(read(row));
            Ok(())
        };
        match server.run(&mut snapshot, query, wanted, paging, &mut keep).await {
            Ok(()) => {}
            Err(Problem::Failed(error)) => return Err(error),
            Err(Problem::Data(problem)) if wanted.is_empty() => found.push(Err(problem)),
            Err(Problem::Data(_)) => {
                found.truncate(before);
                let halves = wanted.chunks(wanted.len().div_ceil(2));
                unasked.extend(halves.rev().filter(|_| wanted.len() > 1));
            }
        }
        server.release(snapshot).await;
    }
    let found = found.into_iter().take(limit).collect::<Result<_, _>>();
    found.map_err(|problem| Error::Transient(format!("a key or a link cannot be read: {problem}")))
}

/// Selects its cursor, and then its values unless they are the same.
struct Paged<S: Server> {
    query: S::Query,
    cursor_columns: usize,
    values: std::ops::Range<usize>,
}

impl<S: Server> Paged<S> {
    async fn new(
        server: &S,
        table: &str,
        lookup: Option<Lookup<'_>>,
        cursor: &[String],
        values: &[String],
    ) -> Result<Self> {
        let selected = if cursor == values { cursor.into() } else { [cursor, values].concat() };
        let (cursor_columns, values) =
            (cursor.len(), selected.len() - values.len()..selected.len());
        let select = Select { table, lookup, values: selected, node: None, cursor_columns };
        Ok(Self { query: server.compile(select).await?, cursor_columns, values })
    }

    async fn read(
        &self,
        server: &S,
        wanted: &[(usize, Values)],
        paging: Paging<'_>,
    ) -> Result<Vec<Found>> {
        let read = |row: &dyn Row| {
            let cursor = row.values(0..self.cursor_columns)?;
            Ok(Found { matched: row.tag(), cursor, values: row.values(self.values.clone())? })
        };
        rows(server, &self.query, wanted, Some(paging), read).await
    }
}

pub(super) struct ServerResolver<S: Server> {
    by_id: Arc<ById<S>>,
    /// By join.
    parents: Vec<Paged<S>>,
    all_keys: Paged<S>,
}

/// `None` for a table that is only ever a `through` table.
fn key_of<'a>(node: &'a Node, table: &str) -> Option<&'a [String]> {
    let nested = || node.relations.iter().find_map(|relation| key_of(&relation.node, table));
    (node.table == table).then_some(&node.key[..]).or_else(nested)
}

impl<S: Server> ServerResolver<S> {
    pub async fn new(by_id: &Arc<ById<S>>, plan: &Plan) -> Result<Self> {
        let (server, mut parents) = (&*by_id.server, Vec::new());
        for (id, join) in plan.joins.iter().enumerate() {
            let (table, above) = (&join.near.table, plan.columns_above(id));
            // Rows that such a cursor cannot tell apart lead to the same parents.
            let cursor = key_of(&plan.root, table).unwrap_or(above);
            parents.push(Paged::new(server, table, Some(Lookup::up(join)), cursor, above).await?);
        }
        let all_keys = Paged::new(server, &plan.root.table, None, &plan.key, &plan.key).await?;
        Ok(Self { by_id: by_id.clone(), parents, all_keys })
    }
}

#[async_trait]
impl<S: Server> Resolver for ServerResolver<S> {
    async fn parents(
        &self,
        join: JoinId,
        links: Vec<Values>,
        after: Option<Values>,
        limit: usize,
    ) -> Result<Vec<Found>> {
        let wanted: Vec<_> = links.into_iter().enumerate().collect();
        let paging = Paging { after: after.as_ref(), limit };
        self.parents[join].read(&self.by_id.server, &wanted, paging).await
    }

    async fn ids(&self, from: Option<Values>, count: usize) -> Result<Ids<Values>> {
        let paging = Paging { after: from.as_ref(), limit: count };
        Ok(Found::listing(self.all_keys.read(&self.by_id.server, &[], paging).await?, count))
    }

    async fn count(&self) -> Result<u64> {
        self.by_id.server.count(&self.by_id.key.table).await
    }

    async fn missing(&self, ids: Vec<String>) -> Result<Vec<String>> {
        let exist = self.by_id.exist(&ids).await?;
        Ok(ids.into_iter().zip(exist).filter_map(|(id, exists)| (!exists).then_some(id)).collect())
    }
}
