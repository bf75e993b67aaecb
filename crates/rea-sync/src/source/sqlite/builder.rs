//! Builds many documents from one snapshot, with one query for each table in them.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use async_trait::async_trait;
use indexmap::IndexSet;
use rusqlite::{Connection, Row};

use super::database::{Database, is_the_querys_fault, message, values};
use super::json;
use super::lookup::{Lookup, NUMBER, TAG};
use super::resolver::ById;
use super::schema::Schema;
use super::sql;
use crate::build::{Builder, Built, MAX_DOCUMENT_BYTES};
use crate::error::{Error, Result};
use crate::plan::{ColumnKind, Node, Plan, Relation};
use crate::sink::{Rejected, Write};
use crate::value::{Value, Values, id_of};

/// A chunk is one read transaction, so it is kept short; its size follows the documents'.
const CHUNK_BYTES: usize = 4 << 20;
const FIRST_CHUNK: usize = 64;
const MAX_CHUNK: usize = 1_024;
/// Where each chunk costs a read of some whole table.
const MAX_UNINDEXED_CHUNK: usize = 4_096;
/// SQLite's mark on a value that its JSON functions made.
const JSON_SUBTYPE: i64 = b'J' as i64;

pub(super) struct SqliteBuilder {
    database: Arc<Database>,
    root: Arc<Root>,
    chunk: AtomicUsize,
}

struct Root {
    by_id: ById,
    query: Query,
    key: Range<usize>,
}

/// Selects a tag, the fields, and the columns that lead to each relation.
struct Query {
    table: String,
    sql: String,
    fields: Vec<Field>,
    relations: Vec<Nested>,
}

struct Field {
    name: String,
    /// `"name":`, with a comma before it unless it is the first.
    label: Vec<u8>,
    column: usize,
    kind: ColumnKind,
    /// Whether the next column says if this computed value is JSON.
    has_subtype: bool,
}

struct Nested {
    label: Vec<u8>,
    is_many: bool,
    link: Range<usize>,
    /// The lookup and the query of a `through` table.
    through: Option<(Lookup, String)>,
    lookup: Lookup,
    query: Query,
}

/// For each tag, its rows as JSON objects with commas between them.
struct Rendered {
    json: Vec<u8>,
    by_tag: Vec<Range<usize>>,
}

enum Problem {
    /// Some document of the chunk cannot be built.
    Data(String),
    Database(rusqlite::Error),
}

impl From<rusqlite::Error> for Problem {
    fn from(error: rusqlite::Error) -> Self {
        if is_the_querys_fault(&error) {
            Self::Data(message(&error))
        } else {
            Self::Database(error)
        }
    }
}

impl Query {
    /// `columns` are selected first, after the tag.
    fn new(
        schema: &Schema,
        plan: &Plan,
        node: &Node,
        lookup: &Lookup,
        mut columns: Vec<String>,
        order_first_by: &str,
    ) -> Self {
        let table = &node.table;
        let mut labelled = 0;
        let mut label = |name: &str| {
            let mut label = if labelled > 0 { vec![b','] } else { vec![] };
            labelled += 1;
            json::write(&mut label, name);
            [label, vec![b':']].concat()
        };
        let plain = node
            .fields
            .iter()
            .map(|field| (&field.name, json::selection(table, field), field.kind, false));
        let computed = node.computed.iter().map(|(name, sql)| {
            let may_be_json = sql.text.contains("->") || sql.text.to_lowercase().contains("json");
            (name, sql::operand(&sql.text), ColumnKind::Plain, may_be_json)
        });
        let mut fields = Vec::new();
        for (name, selection, kind, has_subtype) in plain.chain(computed) {
            fields.push(Field {
                name: name.clone(),
                label: label(name),
                column: columns.len() + 1,
                kind,
                has_subtype,
            });
            let subtype = has_subtype.then(|| format!("subtype({selection})"));
            columns.extend([selection].into_iter().chain(subtype));
        }
        let mut nest = |relation: &Relation| {
            let start = columns.len() + 1;
            columns.extend(sql::columns(table, &plan.joins[relation.join].near.columns));
            Nested::new(schema, plan, relation, label(&relation.name), start..columns.len() + 1)
        };
        let relations = node.relations.iter().map(&mut nest).collect();
        let chosen_order =
            node.order_by.as_ref().map_or(String::new(), |order| format!("{}\n, ", order.text));
        let order = format!(
            "ORDER BY {order_first_by}, {chosen_order}{}",
            sql::columns(table, &node.key).join(", ")
        );
        let sql = lookup.select(&columns, node.filter.as_ref().map(|filter| &*filter.text), &order);
        Self { table: table.clone(), sql, fields, relations }
    }

    /// Runs on the values that were loaded last, whose tags are below `tags`. `keep` sees each row,
    /// with whether its tag already has one.
    fn render(
        &self,
        connection: &Connection,
        tags: usize,
        mut keep: impl FnMut(&Row<'_>, usize, bool) -> Result<bool, Problem>,
    ) -> Result<Rendered, Problem> {
        let mut own = Vec::new();
        // For each row: its tag and the end of its own fields; and for each relation, its link's number.
        let (mut rows, mut link_numbers) = (Vec::<(usize, usize)>::new(), Vec::new());
        let mut links =
            vec![IndexSet::<Values, foldhash::fast::RandomState>::default(); self.relations.len()];
        let mut statement = connection.prepare_cached(&self.sql)?;
        let mut found = statement.query([])?;
        while let Some(row) = found.next()? {
            let tag = row.get(0)?;
            if !keep(row, tag, rows.last().is_some_and(|(last, _)| *last == tag))? {
                continue;
            }
            self.write_fields(row, &mut own)?;
            rows.push((tag, own.len()));
            for (nested, links) in self.relations.iter().zip(&mut links) {
                link_numbers.push(links.insert_full(values(row, nested.link.clone())?).0);
            }
        }
        drop(found);

        let children = self
            .relations
            .iter()
            .zip(&links)
            .map(|(nested, links)| nested.render(connection, links));
        let children = children.collect::<Result<Vec<_>, _>>()?;
        let (mut json, mut by_tag) = (Vec::with_capacity(own.len()), vec![0..0; tags]);
        let (mut start, mut link_numbers) = (0, link_numbers.into_iter());
        for (tag, end) in rows {
            if by_tag[tag].is_empty() {
                by_tag[tag].start = json.len();
            } else {
                json.push(b',');
            }
            json.push(b'{');
            json.extend_from_slice(&own[std::mem::replace(&mut start, end)..end]);
            for ((nested, child), link) in
                self.relations.iter().zip(&children).zip(&mut link_numbers)
            {
                nested.write(&child.json[child.by_tag[link].clone()], &mut json);
            }
            json.push(b'}');
            by_tag[tag].end = json.len();
            check_size(&json)?;
        }
        Ok(Rendered { json, by_tag })
    }

    fn write_fields(&self, row: &Row<'_>, json: &mut Vec<u8>) -> Result<(), Problem> {
        for field in &self.fields {
            let is_json = field.has_subtype && row.get::<_, i64>(field.column + 1)? == JSON_SUBTYPE;
            let value = row.get_ref(field.column)?;
            let kind =
                if is_json && value.as_str().is_ok() { ColumnKind::Json } else { field.kind };
            json.extend_from_slice(&field.label);
            json::write_value(json, value, kind).map_err(|problem| {
                Problem::Data(format!("`{}` of a row of `{}` {problem}", field.name, self.table))
            })?;
        }
        check_size(json)
    }

    fn walk<'a>(&'a self, visit: &mut impl FnMut(&'a Lookup, &'a str)) {
        for nested in &self.relations {
            nested.through.iter().for_each(|(lookup, sql)| visit(lookup, sql));
            visit(&nested.lookup, &nested.query.sql);
            nested.query.walk(visit);
        }
    }
}

fn check_size(json: &[u8]) -> Result<(), Problem> {
    if json.len() <= MAX_DOCUMENT_BYTES {
        return Ok(());
    }
    Err(Problem::Data(format!(
        "it is over {} MiB; leave out some fields or rows",
        MAX_DOCUMENT_BYTES >> 20
    )))
}

impl Nested {
    fn new(
        schema: &Schema,
        plan: &Plan,
        relation: &Relation,
        label: Vec<u8>,
        link: Range<usize>,
    ) -> Self {
        let through = relation.onward.map(|onward| {
            let (lookup, near) =
                (Lookup::down(schema, &plan.joins[relation.join]), &plan.joins[onward].near);
            let sql = lookup.select(&sql::columns(&near.table, &near.columns), None, "");
            (lookup, sql)
        });
        let lookup = Lookup::down(schema, &plan.joins[relation.onward.unwrap_or(relation.join)]);
        let query = Query::new(
            schema,
            plan,
            &relation.node,
            &lookup,
            vec![],
            if through.is_some() { TAG } else { NUMBER },
        );
        Self { label, is_many: relation.is_many, link, through, lookup, query }
    }

    fn render(
        &self,
        connection: &Connection,
        links: &IndexSet<Values, foldhash::fast::RandomState>,
    ) -> Result<Rendered, Problem> {
        let tagged = links.iter().map(|link| &link[..]).enumerate();
        if let Some((lookup, sql)) = &self.through {
            lookup.load(connection, tagged)?;
            let mut statement = connection.prepare_cached(sql)?;
            let columns = 1..statement.column_count();
            let onward =
                statement.query_map([], |row| Ok((row.get(0)?, values(row, columns.clone())?)))?;
            let onward: Vec<(usize, Values)> = onward.collect::<rusqlite::Result<_>>()?;
            self.lookup.load(connection, onward.iter().map(|(tag, link)| (*tag, &link[..])))?;
        } else {
            self.lookup.load(connection, tagged)?;
        }
        self.query.render(connection, links.len(), |_, _, has_one| Ok(self.is_many || !has_one))
    }

    fn write(&self, rows: &[u8], json: &mut Vec<u8>) {
        json.extend_from_slice(&self.label);
        if self.is_many {
            json.push(b'[');
            json.extend_from_slice(rows);
            json.push(b']');
        } else {
            json.extend_from_slice(if rows.is_empty() { b"null" } else { rows });
        }
    }
}

impl Root {
    fn build(&self, connection: &Connection, ids: &[String]) -> Result<Vec<Write>, Problem> {
        self.by_id.load(connection, ids)?;
        let rendered = self.query.render(connection, ids.len(), |row, tag, has_one| {
            let key: Values = values(row, self.key.clone())?;
            // The collation may think a key equal that spells another id.
            if id_of(&key) != ids[tag] {
                return Ok(false);
            }
            let problem = if has_one {
                "two rows have this id, as keys of different types; change one of them"
            } else if key.iter().any(|value| matches!(value, Value::Null | Value::BrokenText(_))) {
                "its primary key holds NULL, or text that is not UTF-8; give the row another key"
            } else {
                return Ok(true);
            };
            Err(Problem::Data(problem.into()))
        })?;
        let write = |(id, span): (&String, Range<usize>)| {
            let json = (!span.is_empty()).then(|| String::from_utf8(rendered.json[span].to_vec()));
            Write { id: id.clone(), json: json.map(|json| json.expect("each value was checked")) }
        };
        Ok(ids.iter().zip(rendered.by_tag.iter().cloned()).map(write).collect())
    }
}

impl SqliteBuilder {
    pub fn new(database: &Arc<Database>, plan: &Plan) -> Self {
        let (schema, by_id) = (&database.schema, ById::new(&database.schema, plan));
        let key = sql::columns(&plan.root.table, &plan.key);
        let query = Query::new(schema, plan, &plan.root, &by_id.lookup, key, NUMBER);
        let root = Arc::new(Root { by_id, query, key: 1..1 + plan.key.len() });
        Self { database: database.clone(), root, chunk: AtomicUsize::new(FIRST_CHUNK) }
    }

    pub fn lookups(&self) -> Vec<&Lookup> {
        let mut lookups = vec![&self.root.by_id.lookup];
        self.root.query.walk(&mut |lookup, _| lookups.push(lookup));
        lookups
    }

    /// Runs every query on no rows, so that one which cannot work is not blamed on a document.
    pub async fn prepare(&self) -> Result<()> {
        let outcome = self.attempt(Vec::new()).await?;
        outcome.map(drop).map_err(|problem| {
            Error::Invalid(format!(
                "table `{}` and its relations cannot be read: {problem}; leave out the columns or relations that cause it",
                self.root.query.table
            ))
        })
    }

    /// The inner error is some document's.
    async fn attempt(&self, ids: Vec<String>) -> Result<Result<Vec<Write>, String>> {
        let root = self.root.clone();
        let attempt = move |connection: &Connection| match root.build(connection, &ids) {
            Ok(writes) => Ok(Ok(writes)),
            Err(Problem::Data(problem)) => Ok(Err(problem)),
            Err(Problem::Database(error)) => Err(error),
        };
        self.database.read(attempt).await
    }
}

#[async_trait]
impl Builder for SqliteBuilder {
    /// SQLite does not say which row made a query fail, so the chunk is halved until it is alone.
    async fn build(&self, ids: &[String]) -> Result<Built> {
        let is_indexed = self.lookups().iter().all(|lookup| lookup.advice().is_none());
        let max_chunk = if is_indexed { MAX_CHUNK } else { MAX_UNINDEXED_CHUNK };
        let mut chunk = self.chunk.load(Relaxed);
        loop {
            let ids = &ids[..chunk.min(ids.len())];
            match (self.attempt(ids.to_vec()).await?, ids) {
                (Ok(writes), _) => {
                    let bytes: usize = writes
                        .iter()
                        .filter_map(|write| write.json.as_ref())
                        .map(String::len)
                        .sum();
                    let fitting = CHUNK_BYTES * ids.len() / bytes.max(1);
                    self.chunk.store(fitting.min(2 * chunk).clamp(1, max_chunk), Relaxed);
                    return Ok(Built { writes, failed: Vec::new() });
                }
                (Err(reason), [id]) => {
                    self.chunk.store(chunk, Relaxed);
                    return Ok(Built {
                        writes: Vec::new(),
                        failed: vec![Rejected { id: id.clone(), reason }],
                    });
                }
                (Err(_), _) => chunk = ids.len() / 2,
            }
        }
    }
}
