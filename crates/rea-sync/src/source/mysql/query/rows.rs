//! A query's rows, as the shared builder and resolver read them.

use std::ops::Range;

use mysql_async::Value as Cell;

use super::sql::Query;
use crate::build::Row;
use crate::source::mysql::form::Form;
use crate::source::mysql::{json, key};
use crate::value::Values;

/// Its cells are its tag, its values, its fields and its computed fields.
pub(super) struct Found<'a> {
    pub row: mysql_async::Row,
    pub query: &'a Query,
    pub computed: &'a [Form],
    /// What its own tag is counted from.
    pub first_tag: usize,
}

impl Query {
    /// The forms of the computed fields, from all of a result's columns.
    pub(super) fn computed(&self, columns: &[mysql_async::Column]) -> Vec<Form> {
        columns
            .iter()
            .skip(1 + self.values.len() + self.fields.len())
            .map(Form::of_result)
            .collect()
    }
}

impl Row for Found<'_> {
    fn tag(&self) -> usize {
        self.first_tag + self.row.get::<usize, _>(0).unwrap_or(0)
    }

    fn values(&self, range: Range<usize>) -> Result<Values, String> {
        let read = |nth: usize| key::read(&self.query.values[nth], &self.row[1 + nth]);
        range.map(read).collect::<Option<_>>().ok_or_else(|| "has changed its type".into())
    }

    fn write_field(&self, nth: usize, json: &mut Vec<u8>) -> Result<(), String> {
        let Query { values, fields, in_arrays, .. } = self.query;
        let cell = &self.row[1 + values.len() + nth];
        Ok(match nth.checked_sub(fields.len()) {
            None => json::write(json, &fields[nth], cell),
            Some(nth) if !in_arrays.contains(&nth) => json::write(json, &self.computed[nth], cell),
            Some(_) => match cell {
                Cell::Bytes(array) if array.len() > 2 => {
                    json::write(json, &Form::Json(None), &array[1..array.len() - 1].into())
                }
                _ => Err("is longer than the server's max_allowed_packet"),
            },
        }?)
    }
}
