//! A `Select` in PostgreSQL's SQL.
//!
//! Queries go as simple ones, with their values quoted into them: that takes one round trip, is
//! planned for the values at hand, and gives each value in the very text that the log has.

use std::fmt::Write;

use postgres_protocol::escape::{escape_identifier, escape_literal};

use super::form::{Form, Type, input};
use super::schema::{Relation, Schema};
use crate::source::server::{Lookup, Paging, Select};
use crate::source::tokens::operand;
use crate::value::Values;

/// Selects a tag, the values, and then the fields.
pub(super) struct Query {
    /// Up to the values that are looked for.
    head: String,
    lookup_columns: usize,
    condition: String,
    /// Each column with its type's cast.
    cursor: Vec<(String, String)>,
    order: String,
    pub values: Vec<Type>,
    pub fields: Vec<Type>,
    pub has_users_sql: bool,
}

/// The table under its bare name, which is how users' SQL may refer to it.
pub(super) fn aliased(table: &Relation) -> String {
    format!("{} AS {}", table.sql_name, escape_identifier(&table.bare_name))
}

fn column(table: &Relation, name: &str) -> String {
    format!("{}.{}", escape_identifier(&table.bare_name), escape_identifier(name))
}

fn matches(schema: &Schema, table: &Relation, lookup: Lookup<'_>) -> String {
    let origin = schema.table(&lookup.origin.table);
    let equal = |(nth, (own, other)): (usize, (&String, &String))| {
        let (target, source) = (table.column(own), origin.column(other));
        // All other collations agree on what is equal, and naming one would keep an index from use.
        let collate = match if lookup.refers_to_origin { source } else { target } {
            judge if target.is_loose || source.is_loose => format!(" COLLATE {}", judge.collation),
            _ => String::new(),
        };
        format!("{} = _rea_{nth}::{}{collate}", column(table, own), source.of_type.cast)
    };
    let pairs = lookup.columns.iter().zip(&lookup.origin.columns).enumerate();
    pairs.map(equal).collect::<Vec<_>>().join(" AND ")
}

impl Query {
    /// `computed` has the types of the node's computed fields.
    pub fn new(schema: &Schema, select: &Select<'_>, computed: Vec<Type>) -> Self {
        let table = schema.table(select.table);
        let typed = |name: &String| (column(table, name), table.column(name).of_type.clone());
        let values: Vec<_> = select.values.iter().map(typed).collect();
        let cursor = values[..select.cursor_columns].iter();
        let cursor: Vec<_> =
            cursor.map(|(sql, of_type)| (sql.clone(), of_type.cast.clone())).collect();
        let mut order: Vec<_> = cursor.iter().map(|(sql, _)| sql.clone()).collect();
        let matches = select.lookup.map_or("true".into(), |lookup| matches(schema, table, lookup));
        let mut condition = matches.clone();
        condition.extend(order.iter().map(|column| format!(" AND {column} IS NOT NULL")));

        let mut fields = Vec::new();
        if let Some(node) = select.node {
            fields.extend(node.fields.iter().map(|field| typed(&field.name)));
            fields.extend(node.computed.iter().map(|(_, sql)| operand(&sql.text)).zip(computed));
            order.extend(node.order_by.iter().map(|order| format!("{}\n", order.text)));
            order.extend(node.key.iter().map(|name| column(table, name)));
            // The CASE keeps the filter from being tried, and perhaps failing, on rows that do not match.
            let filter = node.filter.iter().map(|filter| operand(&filter.text));
            condition
                .extend(filter.map(|filter| format!(" AND CASE WHEN {matches} THEN {filter} END")));
        }
        for (sql, of_type) in fields.iter_mut().filter(|(_, of_type)| of_type.form == Form::Money) {
            *sql += if of_type.delimiter.is_some() { "::numeric[]" } else { "::numeric" };
            of_type.form = Form::Numeric;
        }
        // Named, so that none can stand in for a column in the user's `order_by`.
        let outputs = values.iter().chain(&fields).enumerate();
        let outputs: String =
            outputs.map(|(nth, (sql, _))| format!(", {sql} AS _rea_out_{nth}")).collect();
        let types =
            |typed: Vec<(String, Type)>| typed.into_iter().map(|(_, of_type)| of_type).collect();
        Self {
            head: format!("SELECT _rea_tag{outputs} FROM {}, ", aliased(table)),
            lookup_columns: select.lookup.map_or(0, |lookup| lookup.columns.len()),
            condition,
            cursor,
            order: order.iter().map(|term| format!(", {term}")).collect(),
            values: types(values),
            fields: types(fields),
            has_users_sql: select.node.is_some_and(|node| {
                !node.computed.is_empty() || node.filter.is_some() || node.order_by.is_some()
            }),
        }
    }

    pub fn sql(&self, wanted: &[(usize, Values)], paging: Option<Paging<'_>>) -> String {
        let Self { head, condition, order, .. } = self;
        let columns = 0..self.lookup_columns;
        let names: String = columns.clone().map(|nth| format!(", _rea_{nth}")).collect();
        let looked_for = match wanted {
            [] if columns.is_empty() => "(SELECT 0)".into(),
            // As a constant, a value shows the planner how many rows have it.
            [(tag, values)] => {
                let texts =
                    values.iter().map(|value| format!(", {}::text", escape_literal(&input(value))));
                format!("(SELECT {tag}{})", texts.collect::<String>())
            }
            _ => {
                let tags = array(wanted.iter().map(|(tag, _)| tag.to_string()));
                let of_column =
                    |nth: usize| array(wanted.iter().map(|(_, values)| input(&values[nth])));
                let texts: String =
                    columns.map(|nth| format!(", {}::text[]", of_column(nth))).collect();
                format!("unnest({tags}::int[]{texts})")
            }
        };
        let mut sql =
            format!("{head}{looked_for} AS _rea_keys (_rea_tag{names}) WHERE {condition}");
        if let Some(after) = paging.and_then(|paging| paging.after) {
            let bound = |((column, cast), value): (&(String, String), _)| {
                (column.clone(), format!("{}::{cast}", escape_literal(&input(value))))
            };
            let (columns, bounds): (Vec<_>, Vec<_>) =
                self.cursor.iter().zip(after).map(bound).unzip();
            let _ = write!(sql, " AND ({}) > ({})", columns.join(", "), bounds.join(", "));
        }
        let limit = paging.map_or(String::new(), |paging| format!(" LIMIT {}", paging.limit));
        sql + " ORDER BY _rea_tag" + order + &limit
    }
}

fn array(elements: impl Iterator<Item = impl AsRef<str>>) -> String {
    let mut text = String::from("{");
    for element in elements {
        text += if text.len() > 1 { ",\"" } else { "\"" };
        for letter in element.as_ref().chars() {
            text.extend(matches!(letter, '"' | '\\').then_some('\\'));
            text.push(letter);
        }
        text.push('"');
    }
    escape_literal(&(text + "}"))
}
