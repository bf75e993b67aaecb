//! From a changed row's link values up to the rows that hold it, and through all of a table's keys.

use std::sync::Arc;

use async_trait::async_trait;
use rusqlite::{Connection, Row, params_from_iter};
use smallvec::SmallVec;

use super::database::{Database, values};
use super::lookup::{Lookup, NUMBER};
use super::schema::{Affinity, Schema};
use super::sql;
use crate::error::Result;
use crate::plan::{JoinId, Plan, Side};
use crate::resolve::{Found, Resolver};
use crate::sink::Ids;
use crate::value::{Value, Values, id_of, parts_of};

pub(super) struct SqliteResolver {
    database: Arc<Database>,
    queries: Arc<Queries>,
}

struct Queries {
    /// By join.
    parents: Vec<(Lookup, Paged)>,
    all_keys: Paged,
    count: String,
    by_id: ById,
    existing: String,
}

/// A query that returns a tag, a row's identity and some of its columns, a page at a time.
struct Paged {
    first_page: String,
    later_page: String,
    identity_len: usize,
}

impl Paged {
    /// `query` is given the columns to select, and all that is to follow its condition.
    fn new(
        schema: &Schema,
        table: &str,
        columns: &[String],
        order_first_by: &str,
        query: impl Fn(&[String], &str) -> String,
    ) -> Self {
        let (identity, collations): (Vec<_>, Vec<_>) =
            schema.tables[table].row_identity.iter().cloned().unzip();
        let identity = sql::columns(table, &identity);
        let selected = [identity.clone(), sql::columns(table, columns)].concat();
        let collated = |terms: &[String]| {
            let terms = terms
                .iter()
                .zip(&collations)
                .map(|(term, collation)| format!("{term} COLLATE {}", sql::name(collation)));
            terms.collect::<Vec<_>>().join(", ")
        };
        // On the marks' side, a collation does not keep the comparison from using the index.
        let (listed, marks) = (identity.join(", "), collated(&vec!["?".into(); identity.len()]));
        // The rowid has no collation, and naming one would hide that an index is already in its order.
        let sorted =
            if schema.tables[table].has_rowid { listed.clone() } else { collated(&identity) };
        let order = format!("ORDER BY {order_first_by}{sorted} LIMIT ?");
        Self {
            first_page: query(&selected, &order),
            later_page: query(&selected, &format!("AND ({listed}) > ({marks}) {order}")),
            identity_len: identity.len(),
        }
    }

    fn read(
        &self,
        connection: &Connection,
        after: Option<Values>,
        limit: usize,
    ) -> rusqlite::Result<Vec<Found>> {
        let mut statement = connection.prepare_cached(if after.is_some() {
            &self.later_page
        } else {
            &self.first_page
        })?;
        let (columns_start, end) = (1 + self.identity_len, statement.column_count());
        let found = |row: &Row<'_>| {
            Ok(Found {
                matched: row.get(0)?,
                cursor: values(row, 1..columns_start)?,
                values: values(row, columns_start..end)?,
            })
        };
        let parameters = after.into_iter().flatten().chain([Value::Integer(limit as i64)]);
        statement.query_map(params_from_iter(parameters), found)?.collect()
    }
}

/// Finds a root table's rows by their documents' ids.
pub(super) struct ById {
    pub lookup: Lookup,
    affinities: Vec<Affinity>,
    key_is_rowid: bool,
}

impl ById {
    pub fn new(schema: &Schema, plan: &Plan) -> Self {
        let table = &plan.root.table;
        Self {
            lookup: Lookup::by_key(
                schema,
                Side { table: table.clone(), columns: plan.key.clone() },
            ),
            affinities: plan
                .key
                .iter()
                .map(|column| schema.column(table, column).affinity)
                .collect(),
            key_is_rowid: schema.tables[table].key_is_rowid,
        }
    }

    /// An id does not say its values' types, and a SQLite column may hold any, so every reading is
    /// looked for. The caller keeps only the rows whose ids come back exactly.
    pub fn load(&self, connection: &Connection, ids: &[String]) -> rusqlite::Result<()> {
        let keys = ids
            .iter()
            .enumerate()
            .flat_map(|(tag, id)| self.keys(id).into_iter().map(move |key| (tag, key)));
        let keys: Vec<_> = keys.collect();
        self.lookup.load(connection, keys.iter().map(|(tag, key)| (*tag, &key[..])))
    }

    fn keys(&self, id: &str) -> SmallVec<Values, 1> {
        if self.key_is_rowid {
            return id
                .parse()
                .into_iter()
                .map(|rowid| Values::from([Value::Integer(rowid)]))
                .collect();
        }
        let Some(parts) = parts_of(id, self.affinities.len()) else { return SmallVec::new() };
        parts.iter().zip(&self.affinities).fold(
            SmallVec::from([Values::new()]),
            |keys, (part, affinity)| {
                let mut readings = Value::readings(part);
                // A numeric column would convert the text to the number, and find its row twice.
                let is_finite = |value: &Value| match value {
                    Value::Real(bits) => f64::from_bits(*bits).is_finite(),
                    other => matches!(other, Value::Integer(_)),
                };
                if *affinity == Affinity::Numeric && readings.iter().any(is_finite) {
                    readings.retain(|value| !matches!(value, Value::Text(_)));
                }
                let extended =
                    |key: &Values, value: &Value| key.iter().chain([value]).cloned().collect();
                keys.iter()
                    .flat_map(|key| readings.iter().map(|value| extended(key, value)))
                    .collect()
            },
        )
    }
}

impl SqliteResolver {
    pub fn new(database: &Arc<Database>, plan: &Plan) -> Self {
        let (schema, root) = (&database.schema, &plan.root.table);
        let parents = plan.joins.iter().enumerate().map(|(id, join)| {
            let lookup = Lookup::up(schema, join);
            let select = |columns: &[String], rest: &str| lookup.select(columns, None, rest);
            let paged = Paged::new(
                schema,
                &join.near.table,
                plan.columns_above(id),
                &format!("{NUMBER}, "),
                select,
            );
            (lookup, paged)
        });
        let table = sql::name(root);
        let scan = |columns: &[String], rest: &str| {
            format!("SELECT 0, {} FROM main.{table} WHERE 1 {rest}", columns.join(", "))
        };
        let by_id = ById::new(schema, plan);
        let queries = Queries {
            parents: parents.collect(),
            all_keys: Paged::new(schema, root, &plan.key, "", scan),
            count: format!("SELECT count(*) FROM main.{table}"),
            existing: by_id.lookup.select(&sql::columns(root, &plan.key), None, ""),
            by_id,
        };
        Self { database: database.clone(), queries: Arc::new(queries) }
    }

    pub fn lookups(&self) -> impl Iterator<Item = &Lookup> {
        self.queries.parents.iter().map(|(lookup, _)| lookup)
    }

    async fn read<R: Send + 'static>(
        &self,
        read: impl FnOnce(&Queries, &Connection) -> rusqlite::Result<R> + Send + 'static,
    ) -> Result<R> {
        let queries = self.queries.clone();
        self.database.read(move |connection| read(&queries, connection)).await
    }
}

#[async_trait]
impl Resolver for SqliteResolver {
    async fn parents(
        &self,
        join: JoinId,
        links: Vec<Values>,
        after: Option<Values>,
        limit: usize,
    ) -> Result<Vec<Found>> {
        self.read(move |queries, connection| {
            let (lookup, paged) = &queries.parents[join];
            lookup.load(connection, links.iter().map(|link| &link[..]).enumerate())?;
            paged.read(connection, after, limit)
        })
        .await
    }

    async fn ids(&self, from: Option<Values>, count: usize) -> Result<Ids<Values>> {
        let page =
            self.read(move |queries, connection| queries.all_keys.read(connection, from, count));
        Ok(Found::listing(page.await?, count))
    }

    async fn count(&self) -> Result<u64> {
        self.read(|queries, connection| connection.query_row(&queries.count, [], |row| row.get(0)))
            .await
    }

    async fn missing(&self, ids: Vec<String>) -> Result<Vec<String>> {
        self.read(move |queries, connection| {
            queries.by_id.load(connection, &ids)?;
            let mut exists = vec![false; ids.len()];
            let mut statement = connection.prepare_cached(&queries.existing)?;
            let key_columns = 1..statement.column_count();
            let mut rows = statement.query([])?;
            while let Some(row) = rows.next()? {
                let tag: usize = row.get(0)?;
                exists[tag] |= id_of(&values::<Values>(row, key_columns.clone())?) == ids[tag];
            }
            Ok(ids
                .into_iter()
                .zip(exists)
                .filter_map(|(id, exists)| (!exists).then_some(id))
                .collect())
        })
        .await
    }
}
