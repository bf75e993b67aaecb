//! What MariaDB's `SHOW CREATE TABLE` adds to its catalog.

use super::{Action, Column, Table};
use crate::source::mysql::connection::quote;
use crate::source::mysql::form::Form;
use crate::source::tokens::{Dialect, Kind};

/// Its JSON is this type, with a check.
pub(super) fn may_be_json(column: &Column) -> bool {
    column.declared.starts_with("longtext")
}

pub(super) fn read(table: &mut Table, definition: &str) {
    let tokens = Dialect::Mysql.tokens(definition).unwrap_or_default();
    let Some(Kind::Parentheses(parts)) = tokens.get(3).map(|token| &token.kind) else { return };
    for column in table.columns.iter_mut().filter(|column| may_be_json(column)) {
        let check = format!("(json_valid({}))", quote(&column.name));
        if parts.windows(2).any(|pair| pair[0].is("check") && pair[1].text == check) {
            column.form = Form::Json(column.form.collation().cloned());
        }
    }
    for part in parts.split(|token| token.is(",")) {
        let [_constraint, name, kind, rest @ ..] = part else { continue };
        let on = |event| {
            let rule = rest.windows(2).find(|pair| pair[0].is(event));
            rule.map_or(Action::Refuse, |pair| Action::named(pair[1].text))
        };
        let mut references = table.references.iter_mut().filter(|_| kind.is("foreign"));
        if let Some(reference) = references.find(|one| name.as_name() == Some(&one.name)) {
            (reference.on_delete, reference.on_update) = (on("delete"), on("update"));
        }
    }
}
