//! Reads many documents from one snapshot, with one query for each table in them.

use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use rusqlite::Connection;

use super::database::{Database, is_the_querys_fault, message, values};
use super::json;
use super::lookup::{Lookup, NUMBER, TAG};
use super::resolver::ById;
use super::sql;
use crate::build::{Assembly, ChunkReader, Layout, Part, Row};
use crate::error::Result;
use crate::plan::{ColumnKind, Plan};
use crate::sink::Write;
use crate::value::Values;

/// SQLite's mark on a value that its JSON functions made.
const JSON_SUBTYPE: i64 = b'J' as i64;

pub(super) struct SqliteBuilder {
    database: Arc<Database>,
    queries: Arc<Queries>,
}

struct Queries {
    layout: Layout,
    by_id: ById,
    root: Query,
    others: Vec<(Lookup, Query)>,
}

/// Selects a tag, the part's values, and its fields.
struct Query {
    sql: String,
    fields: Vec<Field>,
}

struct Field {
    column: usize,
    kind: ColumnKind,
    /// Whether the next column says if this computed value is JSON.
    has_subtype: bool,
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
    fn new(part: &Part<'_>, lookup: &Lookup) -> Self {
        let (table, mut fields) = (part.table, Vec::new());
        let mut columns = sql::columns(table, &part.values);
        let Some(node) = part.node else {
            return Self { sql: lookup.select(&columns, None, ""), fields };
        };
        let plain = node.fields.iter().map(|f| (json::selection(table, f), f.kind, false));
        let computed = node.computed.iter().map(|(_, sql)| {
            let may_be_json = sql.text.contains("->") || sql.text.to_lowercase().contains("json");
            (sql::operand(&sql.text), ColumnKind::Plain, may_be_json)
        });
        for (selection, kind, has_subtype) in plain.chain(computed) {
            fields.push(Field { column: columns.len() + 1, kind, has_subtype });
            let subtype = has_subtype.then(|| format!("subtype({selection})"));
            columns.extend([selection].into_iter().chain(subtype));
        }
        let chosen_order =
            node.order_by.as_ref().map_or(String::new(), |order| format!("{}\n, ", order.text));
        let order = format!(
            "ORDER BY {}, {chosen_order}{}",
            if part.follows_through { TAG } else { NUMBER },
            sql::columns(table, &node.key).join(", ")
        );
        let sql = lookup.select(&columns, node.filter.as_ref().map(|filter| &*filter.text), &order);
        Self { sql, fields }
    }

    /// Runs on the values that were loaded last.
    fn run(&self, connection: &Connection, assembly: &mut Assembly<'_>) -> Result<(), Problem> {
        let mut statement = connection.prepare_cached(&self.sql)?;
        let mut found = statement.query([])?;
        while let Some(row) = found.next()? {
            let row = Found { row, tag: row.get(0)?, fields: &self.fields };
            assembly.add(&row).map_err(Problem::Data)?;
        }
        Ok(())
    }
}

struct Found<'a> {
    row: &'a rusqlite::Row<'a>,
    tag: usize,
    fields: &'a [Field],
}

impl Row for Found<'_> {
    fn tag(&self) -> usize {
        self.tag
    }

    fn values(&self, range: Range<usize>) -> Result<Values, String> {
        values(self.row, range.start + 1..range.end + 1).map_err(|error| message(&error))
    }

    fn write_field(&self, nth: usize, json: &mut Vec<u8>) -> Result<(), String> {
        let Field { column, kind, has_subtype } = self.fields[nth];
        let value = self.row.get_ref(column).map_err(|error| message(&error))?;
        let is_json = has_subtype
            && self.row.get::<_, i64>(column + 1).is_ok_and(|subtype| subtype == JSON_SUBTYPE)
            && value.as_str().is_ok();
        Ok(json::write_value(json, value, if is_json { ColumnKind::Json } else { kind })?)
    }
}

impl Queries {
    fn build(&self, connection: &Connection, ids: &[String]) -> Result<Vec<Write>, Problem> {
        let mut assembly = Assembly::new(&self.layout, ids);
        self.by_id.load(connection, ids)?;
        self.root.run(connection, &mut assembly)?;
        for (lookup, query) in &self.others {
            let wanted = assembly.next_part();
            lookup.load(connection, wanted.iter().map(|(tag, values)| (*tag, &values[..])))?;
            query.run(connection, &mut assembly)?;
        }
        assembly.finish().map_err(Problem::Data)
    }
}

impl SqliteBuilder {
    pub fn new(database: &Arc<Database>, plan: &Plan) -> Self {
        let (schema, (layout, parts)) = (&database.schema, Layout::new(plan));
        let by_id = ById::new(schema, plan);
        let joined = |part: &Part<'_>| {
            let lookup = Lookup::down(schema, &plan.joins[part.join?]);
            let query = Query::new(part, &lookup);
            Some((lookup, query))
        };
        let others = parts.iter().filter_map(joined).collect();
        let root = Query::new(&parts[0], &by_id.lookup);
        let queries = Arc::new(Queries { layout, by_id, root, others });
        Self { database: database.clone(), queries }
    }

    pub fn lookups(&self) -> impl Iterator<Item = &Lookup> {
        let others = self.queries.others.iter().map(|(lookup, _)| lookup);
        others.chain([&self.queries.by_id.lookup])
    }
}

#[async_trait]
impl ChunkReader for SqliteBuilder {
    async fn read(&self, ids: &[String]) -> Result<Result<Vec<Write>, String>> {
        let (queries, ids) = (self.queries.clone(), ids.to_vec());
        let attempt = move |connection: &Connection| match queries.build(connection, &ids) {
            Ok(writes) => Ok(Ok(writes)),
            Err(Problem::Data(problem)) => Ok(Err(problem)),
            Err(Problem::Database(error)) => Err(error),
        };
        self.database.read(attempt).await
    }
}
