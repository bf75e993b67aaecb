//! What foreign keys do to other rows. InnoDB does it below the binlog, which shows only the first cause.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::{Action, Reference, Schema, Table};
use crate::plan::{Cascades, Effect, Unlogged, Watched};

/// A table, and the columns that were changed, or `None` where rows were deleted.
type Cause<'a> = (&'a str, Option<&'a [String]>);

impl Schema {
    /// The watched tables, and those whose changes can cascade to them, as far as the account sees them.
    pub fn tables_around<'a>(&'a self, watched: &'a Watched) -> Vec<(&'a str, &'a Arc<Table>)> {
        let (mut found, mut open) =
            (BTreeSet::new(), Vec::from_iter(watched.keys().map(String::as_str)));
        while let Some(name) = open.pop() {
            if found.insert(name) {
                let references =
                    self.tables.get(name).into_iter().flat_map(|table| &table.references);
                open.extend(
                    references
                        .filter(|reference| reference.acts())
                        .map(|reference| &*reference.key.table),
                );
            }
        }
        found.into_iter().filter_map(|name| Some((name, self.tables.get(name)?))).collect()
    }

    pub fn cascades(&self, table: &str, watched: &Watched) -> Cascades {
        let of_columns = |(_, reference): (&str, &Reference)| {
            let columns = &reference.key.referenced;
            (columns.clone(), self.effects((table, Some(columns)), watched))
        };
        let of_update =
            self.references_to(table).map(of_columns).filter(|(_, effects)| !effects.is_empty());
        Cascades { of_delete: self.effects((table, None), watched), of_update: of_update.collect() }
    }

    fn references_to<'a>(
        &'a self,
        target: &'a str,
    ) -> impl Iterator<Item = (&'a str, &'a Reference)> {
        let all = self
            .tables
            .iter()
            .flat_map(|(name, table)| table.references.iter().map(move |one| (&**name, one)));
        all.filter(move |(_, reference)| reference.key.table == target)
    }

    fn effects<'a>(&'a self, first: Cause<'a>, watched: &Watched) -> Vec<Effect> {
        let (mut effects, mut seen, mut open) = (Vec::new(), BTreeSet::new(), vec![first]);
        while let Some(cause @ (table, changed)) = open.pop() {
            if !seen.insert(cause) {
                continue;
            }
            for (child, Reference { key, on_delete, on_update, .. }) in self.references_to(table) {
                let is_touched = |columns: &[String]| {
                    key.referenced.iter().any(|column| columns.contains(column))
                };
                let (deletes, updates) = match changed {
                    None => (
                        matches!(on_delete, Action::Cascade | Action::Hidden),
                        matches!(on_delete, Action::Set | Action::Hidden),
                    ),
                    Some(columns) => (false, *on_update != Action::Refuse && is_touched(columns)),
                };
                open.extend(deletes.then_some((child, None)));
                open.extend(updates.then_some((child, Some(&key.columns[..]))));
                if (deletes || updates) && watched.contains_key(child) {
                    let has_one_parent =
                        self.tables.get(table).is_some_and(|own| own.is_unique(&key.referenced));
                    effects.push((
                        child.into(),
                        Unlogged::Cascaded {
                            key: key.clone(),
                            has_one_parent,
                            only_deletes: !updates,
                        },
                    ));
                }
            }
        }
        effects
    }
}

impl Reference {
    pub fn acts(&self) -> bool {
        self.on_delete != Action::Refuse || self.on_update != Action::Refuse
    }
}
