//! Running the queries that find and build documents.

mod expression;
mod keys;
mod rows;
mod sql;

use std::sync::Arc;

use async_trait::async_trait;
use mysql_async::Value as Cell;
use mysql_async::prelude::Queryable;

use super::connection::{
    Failure, Flavor, Lease, PATIENCE, Pool, QUERY_PATIENCE, literal, quote, within,
};
use super::form::Form;
use super::key::{self, Argument};
use super::schema::Table;
use super::{Database, visibility};
use crate::config::Text;
use crate::error::{Error, Result};
use crate::plan::{KeysQuery, Rule, Side};
use crate::source::server::{Paging, Problem, Select, Server, Visit};
use crate::value::{Value, Values, write_json};
use rows::Found;
pub(super) use sql::unindexed_join;
use sql::{Query, Slot, Statement};

/// Keeps a query's values well within the smallest usual `max_allowed_packet`.
const MAX_LIST_BYTES: usize = 1 << 20;

pub(super) struct Queries {
    pub database: Arc<Database>,
    pub pool: Pool,
    pub uses_replica: bool,
}

/// What a statement's slots are filled from.
#[derive(Default)]
struct Arguments<'a> {
    list: &'a [u8],
    tag: usize,
    wanted: &'a [Argument],
    cursor: &'a [Argument],
    limit: usize,
}

impl Queries {
    /// Tries a query's SQL, once a replica has the schema too. Returns its computed fields' forms.
    async fn prepare(&self, query: &Query, table: &Table) -> Result<Vec<Form>> {
        let (mut lease, address, name) = (self.snapshot().await?, &self.pool.address, &table.name);
        match within(PATIENCE, lease.session.connection.prep(&*query.one.sql)).await {
            Ok(statement) => {
                self.release(lease).await;
                Ok(query.computed(&statement.columns()))
            }
            Err(failure) if failure.is_denial() => {
                let fix = self.database.settings.grant("SELECT", &table.sql());
                Err(Error::Blocked(format!(
                    "the account may not read `{name}` on {address}; {fix}"
                )))
            }
            Err(Failure::Refused(error)) if expression::is_fault_of_sql(&error) => {
                Err(Error::Invalid(format!("the query for `{name}` is refused: {}", error.message)))
            }
            Err(failure) => Err(failure.at(address)),
        }
    }

    /// Returns the number of rows.
    async fn execute(
        lease: &mut Lease,
        query: &Query,
        statement: &Statement,
        arguments: Arguments<'_>,
        visit: Visit<'_>,
    ) -> Result<usize, Problem> {
        let fill = |slot: &Slot| match *slot {
            Slot::List => Cell::Bytes(arguments.list.into()),
            Slot::Wanted(nth) => arguments.wanted[nth].to_cell(),
            Slot::Cursor(nth) => arguments.cursor[nth].to_cell(),
            Slot::Limit => Cell::UInt(arguments.limit as u64),
        };
        let (cells, session) =
            (Vec::from_iter(statement.slots.iter().map(fill)), &mut lease.session);
        let reading = async {
            let mut rows = session.connection.exec_iter(&*statement.sql, cells).await?;
            let (computed, mut count) = (query.computed(rows.columns_ref()), 0);
            while let Some(row) = rows.next().await? {
                count += 1;
                if let Err(fault) =
                    visit(&Found { row, query, computed: &computed, first_tag: arguments.tag })
                {
                    rows.drop_result().await?;
                    return Ok(Err(fault));
                }
            }
            Ok::<_, Failure>(Ok(count))
        };
        match within(QUERY_PATIENCE, reading).await {
            Ok(outcome) => outcome.map_err(Problem::Data),
            Err(Failure::Refused(error)) if is_fault_of_data(&error) => {
                Err(Problem::Data(format!("the database cannot read it: {}", error.message)))
            }
            Err(failure) => Err(failure.at(&session.address).into()),
        }
    }

    /// Rows above a cursor are those that share all of it but its last column, then all but two, and so
    /// on. Asked for in turn, each is one range of an index, on any optimizer and for any type.
    async fn execute_after(
        lease: &mut Lease,
        query: &Query,
        (tag, wanted): (usize, &[Argument]),
        (after, mut limit): (&Values, usize),
        visit: Visit<'_>,
    ) -> Result<(), Problem> {
        let cursor = arguments(&query.values, after)
            .ok_or_else(|| Problem::Data("the type of a key has changed".into()))?;
        for statement in query.after.iter().rev() {
            let arguments = Arguments { tag, wanted, cursor: &cursor, limit, list: &[] };
            limit -= Self::execute(lease, query, statement, arguments, visit).await?;
            if limit == 0 {
                break;
            }
        }
        Ok(())
    }
}

fn arguments(forms: &[Form], values: &Values) -> Option<Vec<Argument>> {
    forms.iter().zip(values).map(|(form, value)| key::argument(form, value)).collect()
}

/// Most have the SQL state of a data exception. The others: a row too large to sort, text that cannot be
/// converted, a bad argument, and regular expressions that fail or run too long.
fn is_fault_of_data(error: &mysql_async::ServerError) -> bool {
    error.state.starts_with("22")
        || matches!(error.code, 1038 | 1139 | 1210 | 1300 | 1411 | 1525 | 3143 | 3685..=3700 | 3854)
}

#[async_trait]
impl Server for Queries {
    type Query = Query;
    type Snapshot = Lease;
    type IdType = Form;

    async fn compile(&self, select: Select<'_>) -> Result<Query> {
        let Database { schema, settings, .. } = &*self.database;
        let table = &schema.tables[select.table];
        let looked_up = select.lookup.iter().flat_map(|lookup| lookup.columns);
        select
            .values
            .iter()
            .chain(looked_up)
            .try_for_each(|column| key::require_linkable(table, column))?;
        // A replica need not have the primary's indexes.
        let write = |in_arrays| Query::new(schema, &select, !self.uses_replica, in_arrays);
        let query = write(Vec::new());
        let computed = self.prepare(&query, table).await?;
        // MariaDB's results do not tell JSON from text, but `JSON_ARRAY` embeds the one and quotes the other.
        let has_json = table.columns.iter().any(|column| matches!(column.form, Form::Json(_)));
        let may_be_json = |(nth, (_, sql)): &(usize, &(String, Text))| {
            settings.flavor == Flavor::Mariadb
                && matches!(computed[*nth], Form::Text(_))
                && (has_json || sql.text.to_lowercase().contains("json"))
        };
        let written = select.node.iter().flat_map(|node| &node.computed);
        let in_arrays = Vec::from_iter(written.enumerate().filter(may_be_json).map(|(nth, _)| nth));
        Ok(if in_arrays.is_empty() { query } else { write(in_arrays) })
    }

    async fn snapshot(&self) -> Result<Lease> {
        self.database.told.snapshot(&self.pool).await
    }

    async fn run(
        &self,
        lease: &mut Lease,
        query: &Query,
        wanted: &[(usize, Values)],
        paging: Option<Paging<'_>>,
        visit: Visit<'_>,
    ) -> Result<(), Problem> {
        let mut limit = paging.map_or(usize::MAX, |paging| paging.limit);
        if wanted.len() <= 1 {
            let (tag, values) = wanted.first().cloned().unwrap_or_default();
            let Some(wanted) = &arguments(&query.wanted, &values) else { return Ok(()) };
            if let Some(after) = paging.and_then(|paging| paging.after) {
                return Self::execute_after(lease, query, (tag, wanted), (after, limit), visit)
                    .await;
            }
            let arguments = Arguments { tag, wanted, limit, ..Arguments::default() };
            return Self::execute(lease, query, &query.one, arguments, visit).await.map(drop);
        }
        let has_shared_tags = wanted.windows(2).any(|pair| pair[0].0 == pair[1].0);
        let statement =
            query.many_unique.as_ref().filter(|_| !has_shared_tags).unwrap_or(&query.many);
        let (mut list, mut groups) = (Vec::new(), wanted.chunk_by(|a, b| a.0 == b.0).peekable());
        while let Some(group) = groups.next().filter(|_| limit > 0) {
            for (tag, values) in group {
                let Some(arguments) = arguments(&query.wanted, values) else { continue };
                list.extend(if list.is_empty() { b"[[" } else { b",[" });
                write_json(&mut list, tag);
                for argument in arguments {
                    list.push(b',');
                    argument.write_json(&mut list);
                }
                list.push(b']');
            }
            if list.len() >= MAX_LIST_BYTES || groups.peek().is_none() && !list.is_empty() {
                list.push(b']');
                let arguments = Arguments { list: &list, limit, ..Arguments::default() };
                limit -= Self::execute(lease, query, statement, arguments, visit).await?;
                list.clear();
            }
        }
        Ok(())
    }

    async fn check_rule(&self, rule: &Rule) -> Result<Option<Form>> {
        self.try_rule(rule).await
    }

    async fn find_keys(
        &self,
        lease: &mut Lease,
        rule: &Rule,
        query: (&KeysQuery, &Form),
        link: &Values,
        after: Option<&Value>,
        limit: usize,
    ) -> Result<Vec<Value>> {
        self.run_rule(lease, rule, query, link, after, limit).await
    }

    fn position(&self) -> String {
        self.database.told.gtids()
    }

    async fn release(&self, lease: Lease) {
        visibility::release(&self.pool, lease).await;
    }

    fn key_value(&self, table: &str, column: &str, part: &str) -> Option<Value> {
        key::from_id(self.database.schema.tables[table].form(column), part)
    }

    async fn count(&self, table: &str) -> Result<u64> {
        let table = &self.database.schema.tables[table];
        let query = format!(
            "SELECT IFNULL(table_rows, 0) FROM information_schema.tables WHERE table_schema = {} AND table_name = {}",
            literal(&table.database),
            literal(&table.name)
        );
        let (lease, mut rows) = self.pool.lease(|_| query.clone()).await?;
        self.pool.give_back(lease);
        Ok(rows.pop().unwrap_or(0))
    }

    fn missing_index(&self, side: &Side) -> Option<String> {
        let table = &self.database.schema.tables[&side.table];
        let part = |name: &String| {
            let is_long = table
                .column(name)
                .is_some_and(|c| c.declared.ends_with("text") || c.declared.ends_with("blob"));
            format!("{}{}", quote(name), if is_long { "(64)" } else { "" })
        };
        let parts = Vec::from_iter(side.columns.iter().map(part)).join(", ");
        table
            .index_for(&side.columns)
            .is_none()
            .then(|| format!("ALTER TABLE {} ADD INDEX ({parts})", table.sql()))
    }
}
