//! The SQL of a [`Select`]. Many values come as one JSON list, which is joined with the table; so a
//! statement is prepared once, and only the server compares.

use super::super::connection::quote;
use super::super::form::{Collation, Form};
use super::super::key;
use super::super::schema::{Schema, Table};
use crate::plan::Join;
use crate::source::server::{Lookup, Select};
use crate::source::tokens::operand;

pub(in crate::source) struct Query {
    /// The forms of the values looked for, of the key and link columns selected, and of the fields.
    pub(super) wanted: Vec<Form>,
    pub(super) values: Vec<Form>,
    pub(super) fields: Vec<Form>,
    /// The computed fields that are each selected as a JSON array of one.
    pub(super) in_arrays: Vec<usize>,
    /// For one value, or for every row.
    pub(super) one: Statement,
    /// The same, for the rows that share 0, 1, ... columns with a cursor and are above it in the next.
    pub(super) after: Vec<Statement>,
    pub(super) many: Statement,
    /// Where a value finds one row at most, this spares the server a sort of whole rows.
    pub(super) many_unique: Option<Statement>,
}

pub(super) struct Statement {
    pub sql: String,
    /// What each `?` stands for.
    pub slots: Vec<Slot>,
}

#[derive(Clone, Copy)]
pub(super) enum Slot {
    List,
    Wanted(usize),
    Cursor(usize),
    Limit,
}

/// Stands for an argument in a condition. No name can hold it.
const HOLE: &str = "\0";
const LIST: &str = "_rea_wanted";

struct Writer<'a> {
    select: &'a Select<'a>,
    table: &'a Table,
    /// For each column of the lookup, a condition with holes.
    matches: Vec<String>,
    wanted: Vec<Form>,
    hint: String,
    in_arrays: Vec<usize>,
}

impl Query {
    pub(super) fn new(
        schema: &Schema,
        select: &Select<'_>,
        may_name_indexes: bool,
        in_arrays: Vec<usize>,
    ) -> Self {
        let table = &*schema.tables[select.table];
        let mut writer = Writer {
            select,
            table,
            matches: vec![],
            wanted: vec![],
            hint: String::new(),
            in_arrays,
        };
        let mut is_unique = false;
        if let Some(lookup) = select.lookup {
            let origin = &schema.tables[&lookup.origin.table];
            let pairs = lookup.columns.iter().zip(&lookup.origin.columns);
            pairs
                .clone()
                .for_each(|(column, from)| writer.add_match(column, origin.form(from), lookup));
            let is_alike =
                pairs.clone().all(|(column, from)| is_alike(table.form(column), origin.form(from)));
            is_unique = is_alike
                && !table.key().is_empty()
                && table.key().iter().all(|c| lookup.columns.contains(c));
            // The optimizer guesses the list's length, and with stale statistics may prefer to read the whole table.
            if let Some(index) =
                table.index_for(lookup.columns).filter(|_| may_name_indexes && is_alike)
            {
                writer.hint = format!(" FORCE INDEX ({})", quote(&index.name));
            }
        }
        let fields = select.node.iter().flat_map(|node| &node.fields);
        Self {
            values: select.values.iter().map(|column| table.form(column).clone()).collect(),
            fields: fields.map(|field| table.form(&field.name).clone()).collect(),
            one: writer.one(None),
            after: (0..select.cursor_columns).map(|shared| writer.one(Some(shared))).collect(),
            many: writer.many(true),
            many_unique: is_unique.then(|| writer.many(false)),
            wanted: writer.wanted,
            in_arrays: writer.in_arrays,
        }
    }
}

/// Whether an index on one finds values of the other, and agrees on which are equal.
fn is_alike(one: &Form, other: &Form) -> bool {
    one == other || matches!((one, other), (Form::Integer { .. }, Form::Integer { .. }))
}

/// Says so if a join compares text by a collation that one side's index does not have.
pub(in crate::source::mysql) fn unindexed_join(schema: &Schema, join: &Join) -> Option<String> {
    let (own, referred) =
        if join.refers_to_far { (&join.near, &join.far) } else { (&join.far, &join.near) };
    own.columns.iter().zip(&referred.columns).find_map(|(column, target)| {
        let has = schema.tables[&own.table].form(column).collation()?;
        let needs = schema.tables[&referred.table].form(target).collation()?;
        (has != needs).then(|| {
            format!(
                "`{column}` of `{}` has another collation than `{target}` of `{}`, so their join reads the whole \
                 table; give it the collation {}",
                own.table, referred.table, needs.name
            )
        })
    })
}

fn collated(text: &str, collation: &Collation) -> String {
    format!(
        "CONVERT({text} USING {}) COLLATE {}",
        quote(&collation.charset_name),
        quote(&collation.name)
    )
}

/// Compares by the collation of `deciding`. A letter that its character set lacks would become `?`.
fn equal_text(deciding: (&str, &Collation), other: (&str, &Collation)) -> String {
    let converted = collated(other.0, deciding.1);
    let mut condition = format!("{} = {converted}", deciding.0);
    if deciding.1.charset_name != other.1.charset_name {
        let [there, here] = [&*converted, other.0]
            .map(|text| format!("CAST(CONVERT({text} USING utf8mb4) AS BINARY)"));
        condition += &format!(" AND {there} = {here}");
    }
    condition
}

impl Writer<'_> {
    fn column(&self, name: &str) -> String {
        format!("{}.{}", quote(&self.table.name), quote(name))
    }

    fn add_match(&mut self, name: &str, origin: &Form, lookup: Lookup<'_>) {
        let (column, form) = (self.column(name), self.table.form(name));
        // Labels are compared by number only where the numbers mean the same.
        let origin = match origin {
            Form::Enum(collation, _) | Form::Set(collation, _) if origin != form => {
                Form::Text(collation.clone())
            }
            other => other.clone(),
        };
        let value = key::operand(&origin, HOLE);
        self.matches.push(match (&origin, form.collation()) {
            (Form::Text(theirs), Some(own)) if lookup.refers_to_origin && theirs != own => {
                equal_text((&collated(&value, theirs), theirs), (&column, own))
            }
            (Form::Text(theirs), Some(own)) => equal_text((&column, own), (&value, theirs)),
            _ => format!("{column} = {value}"),
        });
        self.wanted.push(origin);
    }

    fn one(&self, shared_with_cursor: Option<usize>) -> Statement {
        let sql =
            format!("SELECT 0{} FROM {}{} WHERE ", self.selection(), self.table.sql(), self.hint);
        let mut statement = Statement { sql, slots: Vec::new() };
        self.write_conditions(&mut statement, |statement, nth| {
            statement.push(&self.matches[nth], Slot::Wanted(nth))
        });
        for nth in shared_with_cursor.into_iter().flat_map(|shared| 0..=shared) {
            let name = &self.select.values[nth];
            let (form, relation) =
                (self.table.form(name), if Some(nth) == shared_with_cursor { ">" } else { "=" });
            let value = match (form, key::operand(form, HOLE)) {
                (Form::Text(collation), value) => collated(&value, collation),
                (_, value) => value,
            };
            statement
                .push(&format!(" AND {} {relation} {value}", self.column(name)), Slot::Cursor(nth));
        }
        self.finish(statement, self.order().split_off(shared_with_cursor.unwrap_or(0)))
    }

    fn many(&self, orders_rows: bool) -> Statement {
        let column = |(nth, form)| {
            format!(", _rea_{nth} {} PATH '$[{}]'", key::argument_type(form), nth + 1)
        };
        let columns: String = self.wanted.iter().enumerate().map(column).collect();
        let sql = format!(
            "SELECT STRAIGHT_JOIN {LIST}._rea_tag{} FROM JSON_TABLE(?, '$[*]' COLUMNS (_rea_tag INT PATH '$[0]'{columns})) \
             AS {LIST}, {}{} WHERE ",
            self.selection(),
            self.table.sql(),
            self.hint
        );
        let mut statement = Statement { sql, slots: vec![Slot::List] };
        self.write_conditions(&mut statement, |statement, nth| {
            statement.sql += &self.matches[nth].replace(HOLE, &format!("{LIST}._rea_{nth}"));
        });
        let rows = if orders_rows { self.order() } else { Vec::new() };
        self.finish(statement, [vec![format!("{LIST}._rea_tag")], rows].concat())
    }

    /// Each is named, so that no name in an `order_by` means one of these.
    fn selection(&self) -> String {
        let values = self
            .select
            .values
            .iter()
            .map(|name| key::selection(self.table.form(name), &self.column(name)));
        let of_node = self.select.node.iter().flat_map(|node| {
            let fields = node.fields.iter().map(|field| self.column(&field.name));
            fields.chain(node.computed.iter().enumerate().map(|(nth, (_, sql))| {
                let function = if self.in_arrays.contains(&nth) { "JSON_ARRAY" } else { "" };
                format!("{function}{}", operand(&sql.text))
            }))
        });
        values
            .chain(of_node)
            .enumerate()
            .map(|(nth, sql)| format!(", {sql} AS _rea_cell_{nth}"))
            .collect()
    }

    fn write_conditions(
        &self,
        statement: &mut Statement,
        write_match: impl Fn(&mut Statement, usize),
    ) {
        let write_lookup = |statement: &mut Statement| {
            statement.sql += "TRUE";
            for nth in 0..self.matches.len() {
                statement.sql += " AND ";
                write_match(statement, nth);
            }
        };
        write_lookup(statement);
        // By itself, the optimizer could try the filter first, and on any row.
        if let Some(filter) = self.select.node.and_then(|node| node.filter.as_ref()) {
            statement.sql += " AND CASE WHEN ";
            write_lookup(statement);
            statement.sql += &format!(" THEN {} IS TRUE END", operand(&filter.text));
        }
        for name in self.cursor().iter().filter(|name| !self.table.key().contains(name)) {
            statement.sql += &format!(" AND {} IS NOT NULL", self.column(name));
        }
    }

    fn cursor(&self) -> &[String] {
        &self.select.values[..self.select.cursor_columns]
    }

    fn order(&self) -> Vec<String> {
        let Some(node) = self.select.node else {
            return self.cursor().iter().map(|name| self.column(name)).collect();
        };
        let own = node.order_by.iter().map(|sql| format!("{}\n", sql.text));
        own.chain(node.key.iter().map(|name| self.column(name))).collect()
    }

    fn finish(&self, mut statement: Statement, order: Vec<String>) -> Statement {
        if !order.is_empty() {
            statement.sql += &format!(" ORDER BY {}", order.join(", "));
        }
        if self.select.cursor_columns > 0 {
            statement.push(&format!(" LIMIT {HOLE}"), Slot::Limit);
        }
        statement
    }
}

impl Statement {
    fn push(&mut self, sql: &str, slot: Slot) {
        self.slots.extend(sql.matches(HOLE).map(|_| slot));
        self.sql += &sql.replace(HOLE, "?");
    }
}
