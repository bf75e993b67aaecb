//! How two tables are joined: as `on` says, or else by the one foreign key between them.

use super::{Column, ForeignKey, Join, Side, Table};
use crate::config::{ConfigError, RelationConfig, Text};

type Result<T> = std::result::Result<T, ConfigError>;

pub(super) fn column<'a>(table: &'a Table, name: &Text) -> Result<&'a Column> {
    table.column(&name.text).map_err(|problem| name.error(problem))
}

pub(super) fn direct(relation: &RelationConfig, parent: &Table, child: &Table) -> Result<Join> {
    if let Some(pairs) = &relation.on {
        return spelled_out(pairs, parent, child, !relation.is_many);
    }
    let mut candidates = if relation.is_many { Vec::new() } else { outward(parent, child) };
    if candidates.is_empty() {
        candidates = inward(parent, child);
    }
    if candidates.is_empty() && parent.keys_to(child).next().is_some() {
        let (parent, child) = (&parent.name, &child.name);
        return Err(relation.name.error(format!(
            "a row of `{parent}` refers to one row of `{child}`; write `one` in place of `many`"
        )));
    }
    the_only(candidates, relation, "on", parent, child)
}

pub(super) fn through(
    relation: &RelationConfig,
    parent: &Table,
    through: &Table,
    child: &Table,
) -> Result<(Join, Join)> {
    let first =
        relation.on.as_ref().map(|pairs| spelled_out(pairs, parent, through, false)).transpose()?;
    let second = relation
        .through_on
        .as_ref()
        .map(|pairs| spelled_out(pairs, through, child, true))
        .transpose()?;
    // When a table is linked to itself, naming either join leaves one foreign key for the other.
    let first = first.map(Ok).unwrap_or_else(|| {
        let mut candidates = inward(parent, through);
        candidates.retain(|join| second.as_ref().is_none_or(|second| second.near != join.far));
        the_only(candidates, relation, "on", parent, through)
    })?;
    let second = second.map(Ok).unwrap_or_else(|| {
        let mut candidates = outward(through, child);
        candidates.retain(|join| join.near != first.far);
        the_only(candidates, relation, "through_on", through, child)
    })?;
    Ok((first, second))
}

fn join(
    near: &Table,
    near_columns: &[String],
    far: &Table,
    far_columns: &[String],
    refers_to_far: bool,
) -> Join {
    let side = |table: &Table, columns: &[String]| Side {
        table: table.name.clone(),
        columns: columns.into(),
    };
    Join { near: side(near, near_columns), far: side(far, far_columns), refers_to_far, up: None }
}

/// The joins by foreign keys of `near`.
fn outward(near: &Table, far: &Table) -> Vec<Join> {
    near.keys_to(far)
        .map(|key: &ForeignKey| join(near, &key.columns, far, &key.referenced, true))
        .collect()
}

/// The joins by foreign keys of `far`.
fn inward(near: &Table, far: &Table) -> Vec<Join> {
    far.keys_to(near).map(|key| join(near, &key.referenced, far, &key.columns, false)).collect()
}

fn spelled_out(
    pairs: &[(Text, Text)],
    near: &Table,
    far: &Table,
    refers_to_far: bool,
) -> Result<Join> {
    let names = |(own, other): &(Text, Text)| {
        Ok((column(near, own)?.name.clone(), column(far, other)?.name.clone()))
    };
    let (near_columns, far_columns): (Vec<_>, Vec<_>) =
        pairs.iter().map(names).collect::<Result<_>>()?;
    let spelled = join(near, &near_columns, far, &far_columns, refers_to_far);
    let mut declared = outward(near, far).into_iter().chain(inward(near, far));
    Ok(declared
        .find(|join| join.near == spelled.near && join.far == spelled.far)
        .unwrap_or(spelled))
}

fn the_only(
    mut candidates: Vec<Join>,
    relation: &RelationConfig,
    setting: &str,
    near: &Table,
    far: &Table,
) -> Result<Join> {
    if candidates.len() == 1 {
        return Ok(candidates.remove(0));
    }
    let spell = |join: &Join| {
        let pairs = join
            .near
            .columns
            .iter()
            .zip(&join.far.columns)
            .map(|(own, other)| format!("{own:?} = {other:?}"));
        format!("{setting} = {{ {} }}", pairs.collect::<Vec<_>>().join(", "))
    };
    let (near, far) = (&near.name, &far.name);
    Err(relation.name.error(if candidates.is_empty() {
        format!("no foreign key joins `{near}` and `{far}`; add {setting} = {{ column_of_{near} = \"column_of_{far}\" }}")
    } else {
        let choices: Vec<_> = candidates.iter().map(spell).collect();
        format!("several foreign keys join `{near}` and `{far}`; add {}", choices.join(" or "))
    }))
}
