//! What the stages before `build` need to know of a generation, whoever builds its documents.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::Serialize;

use super::touch::Repair;
use super::{JoinId, Plan, Unlogged, Watch, Watched};
use crate::config::{ConfigError, Definition, IndexConfig};
use crate::sink::Field;
use crate::source::Source;
use crate::value::Value;

#[derive(Clone)]
pub(crate) enum Outline {
    Tables(Arc<Plan>),
    /// It has no rules if documents are only pushed.
    Watch(Arc<Watch>),
}

/// Values that are taken from a table's changed rows.
pub(crate) struct Tap<'a> {
    pub table: &'a str,
    pub columns: &'a [String],
    /// A change to none of these is passed over.
    pub used: &'a BTreeSet<String>,
    /// The join, or the rule, that leads from them to ids. `None` if they are ids.
    pub join: Option<JoinId>,
}

impl Outline {
    pub fn new(
        definition: &Definition,
        index: &IndexConfig,
        source: &dyn Source,
    ) -> Result<Self, ConfigError> {
        let (name, catalog) = (definition.source(index), source.catalog());
        let rules = index.pull.as_ref().map_or(&[][..], |pull| &pull.watch);
        Ok(match definition {
            Definition::Tables { root, .. } => Self::Tables(Plan::new(root, catalog)?.into()),
            Definition::Supplied => {
                Self::Watch(Watch::new(name, rules, catalog, source.dialect())?.into())
            }
        })
    }

    pub fn watched<'a>(outlines: impl IntoIterator<Item = &'a Self>) -> Watched {
        let mut all = Watched::new();
        let each = outlines.into_iter().flat_map(|outline| match outline {
            Self::Tables(plan) => plan.watched(),
            Self::Watch(watch) => watch.watched(),
        });
        each.for_each(|(table, columns)| all.entry(table).or_default().extend(columns));
        all
    }

    /// None are known of documents that are supplied, or made of messages.
    pub fn fields(&self) -> Vec<Field> {
        match self {
            Self::Tables(plan) if !plan.is_untyped => Field::all_of(&plan.root),
            _ => Vec::new(),
        }
    }

    pub fn taps(&self) -> Vec<Tap<'_>> {
        match self {
            Self::Tables(plan) => {
                let links = plan.joins.iter().enumerate();
                let links =
                    links.map(|(nth, join)| (&join.far.table, &join.far.columns, Some(nth)));
                let all = [(&plan.root.table, &plan.key, None)].into_iter().chain(links);
                all.map(|(table, columns, join)| Tap {
                    table,
                    columns,
                    used: &plan.used[table],
                    join,
                })
                .collect()
            }
            Self::Watch(watch) => {
                Vec::from_iter(watch.rules.iter().enumerate().map(|(nth, rule)| Tap {
                    table: &rule.table,
                    columns: &rule.link,
                    used: &rule.used,
                    join: Some(nth),
                }))
            }
        }
    }

    /// Whether this link is a document's key as it stands, so that no query is needed.
    pub fn is_key(&self, join: JoinId, link: &[Value]) -> bool {
        match self {
            Self::Tables(plan) => plan.is_key(join, link),
            Self::Watch(watch) => watch.rules[join].query.is_none() && !link.contains(&Value::Null),
        }
    }

    /// The join that leads on from the rows which `join` finds, unless they are documents.
    pub fn up(&self, join: JoinId) -> Option<JoinId> {
        match self {
            Self::Tables(plan) => plan.joins[join].up,
            Self::Watch(_) => None,
        }
    }

    pub fn repair(&self, table: &str, cause: &Unlogged) -> Repair {
        match self {
            Self::Tables(plan) => plan.repair(table, cause),
            Self::Watch(watch) => {
                let is_watched = watch.rules.iter().any(|rule| rule.table == table);
                Repair { reloads: is_watched, sweeps: is_watched }
            }
        }
    }
}

impl Serialize for Outline {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Tables(plan) => plan.serialize(serializer),
            Self::Watch(watch) => watch.serialize(serializer),
        }
    }
}
