//! The queries of `watch` rules.

use mysql_async::Value as Cell;
use mysql_async::prelude::Queryable;

use super::{Queries, arguments, expression, is_fault_of_data};
use crate::error::{Error, Result};
use crate::plan::{KeysQuery, Rule};
use crate::source::mysql::connection::{Failure, Lease, PATIENCE, QUERY_PATIENCE, quote, within};
use crate::source::mysql::form::Form;
use crate::source::mysql::key;
use crate::source::server::Server;
use crate::value::{Value, Values};

/// The SQLSTATE of a statement that a read-only transaction refuses.
const WRITES: &str = "25006";

/// A value of the column's own type and collation.
fn parameter(form: &Form) -> String {
    match form {
        Form::Text(collation) => {
            format!("{} COLLATE {}", key::operand(form, "?"), quote(&collation.name))
        }
        // By its label, as it may be compared with a column of another type.
        Form::Enum(..) | Form::Set(..) => "?".into(),
        _ => key::operand(form, "?"),
    }
}

fn plain_cell(value: &Value) -> Cell {
    match value {
        Value::Integer(number) => Cell::Int(*number),
        Value::Binary(bytes) | Value::BrokenText(bytes) => bytes.into(),
        Value::Text(text) => text.into(),
        _ => Cell::NULL,
    }
}

impl Queries {
    fn forms(&self, rule: &Rule) -> Vec<Form> {
        let table = &self.database.schema.tables[&rule.table];
        rule.link.iter().map(|column| table.form(column).clone()).collect()
    }

    /// Returns the form of the ids.
    pub(super) async fn try_rule(&self, rule: &Rule) -> Result<Option<Form>> {
        let table = &self.database.schema.tables[&rule.table];
        rule.link.iter().try_for_each(|column| key::require_linkable(table, column))?;
        let Some(query) = &rule.query else { return Ok(None) };
        let (forms, mut lease, mut ids) = (self.forms(rule), self.snapshot().await?, None);
        let parameter = |nth: usize| parameter(&forms[nth]);
        for sql in [query.sql(parameter), query.page(parameter, None, 1)] {
            let columns = match within(PATIENCE, lease.session.connection.prep(sql)).await {
                Ok(statement) => statement.columns().to_vec(),
                Err(Failure::Refused(error))
                    if expression::is_fault_of_sql(&error)
                        || ["42S02", WRITES].contains(&&*error.state) =>
                {
                    return Err(query.error(&error.message).into());
                }
                Err(failure) => return Err(failure.at(&self.pool.address)),
            };
            query.require_one_column(columns.len())?;
            ids = Some(Form::of_result(&columns[0]));
        }
        self.release(lease).await;
        Ok(ids)
    }

    pub(super) async fn run_rule(
        &self,
        lease: &mut Lease,
        rule: &Rule,
        (query, ids): (&KeysQuery, &Form),
        link: &Values,
        after: Option<&Value>,
        limit: usize,
    ) -> Result<Vec<Value>> {
        let forms = self.forms(rule);
        let Some(arguments) = arguments(&forms, link) else { return Ok(Vec::new()) };
        let cells =
            forms.iter().zip(link).zip(arguments).map(|((form, value), argument)| match form {
                Form::Enum(..) | Form::Set(..) => plain_cell(value),
                _ => argument.to_cell(),
            });
        let cells = Vec::from_iter(cells.chain(after.map(plain_cell)));
        let sql = query.page(|nth| parameter(&forms[nth]), after.map(|_| "?"), limit);
        let rows = within(
            QUERY_PATIENCE,
            lease.session.connection.exec::<mysql_async::Row, _, _>(sql, cells),
        )
        .await;
        let rows = rows.map_err(|failure| match failure {
            Failure::Refused(error) if is_fault_of_data(&error) => {
                query.fails_on_a_row(&error.message).into()
            }
            failure => failure.at(&self.pool.address),
        })?;
        let id = |row: mysql_async::Row| match &row[0] {
            cell @ (Cell::Int(_) | Cell::UInt(_)) => key::read(&Form::Year, cell),
            cell => key::read(ids, cell),
        };
        rows.into_iter().map(id).collect::<Option<_>>().ok_or_else(|| {
            Error::from(
                query.error(
                    "its ids are neither numbers nor text; select them with CAST(… AS CHAR)",
                ),
            )
        })
    }
}
