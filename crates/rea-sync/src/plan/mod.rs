//! An index's definition, bound to a database's tables: what a document is made of, and so which
//! documents a changed row touches.

mod catalog;
mod joins;
mod outline;
mod touch;
mod watch;

use std::collections::{BTreeMap, BTreeSet, HashSet};

use serde::Serialize;

use crate::config::{ConfigError, NodeConfig, RelationConfig, Text};
use crate::value::Value;
pub(crate) use catalog::{Catalog, Column, ColumnKind, ForeignKey, Table};
pub(crate) use outline::{Outline, Tap};
pub(crate) use touch::{Cascades, Effect, Unlogged};
pub(crate) use watch::{KeysQuery, Rule, Watch};

/// Reserved in documents, for rea's own bookkeeping.
pub(crate) const RESERVED_FIELD: &str = "_rea";

/// Its serialised form is stored, to tell when documents must be built anew.
#[derive(Debug, Serialize)]
pub(crate) struct Plan {
    pub root: Node,
    /// The root table's primary key.
    pub key: Vec<String>,
    /// Every join in the document, parents before their children.
    pub joins: Vec<Join>,
    /// By table, the columns that documents may depend on.
    #[serde(skip)]
    pub used: BTreeMap<String, BTreeSet<String>>,
    #[serde(skip)]
    has_integer_key: bool,
    #[serde(skip)]
    is_untyped: bool,
}

/// One table's part in a document.
#[derive(Debug, Serialize)]
pub(crate) struct Node {
    pub table: String,
    /// Its primary key, which settles the order of rows that `order_by` leaves open.
    pub key: Vec<String>,
    pub fields: Vec<Column>,
    pub computed: Vec<(String, Text)>,
    pub filter: Option<Text>,
    pub order_by: Option<Text>,
    pub relations: Vec<Relation>,
}

#[derive(Debug, Serialize)]
pub(crate) struct Relation {
    pub name: String,
    pub is_many: bool,
    /// The join that leaves the parent.
    pub join: JoinId,
    /// If that one leads to a `through` table, the join that goes on from there.
    pub onward: Option<JoinId>,
    pub node: Node,
}

/// An index into `Plan::joins`.
pub(crate) type JoinId = usize;

#[derive(Debug, Clone, Serialize)]
pub(crate) struct Join {
    /// The side closer to the root.
    pub near: Side,
    pub far: Side,
    /// Whether `far` is the side that is referred to, whose collation decides what is equal.
    pub refers_to_far: bool,
    /// The join by which `near` itself is reached; `None` if it is the root.
    pub up: Option<JoinId>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub(crate) struct Side {
    pub table: String,
    pub columns: Vec<String>,
}

/// By table, the columns whose old and new values a change must carry.
pub(crate) type Watched = BTreeMap<String, BTreeSet<String>>;

impl Plan {
    pub fn new(root: &NodeConfig, catalog: &Catalog) -> Result<Self, ConfigError> {
        let mut planner = Planner { catalog, joins: Vec::new() };
        let root = planner.node(root, None)?;
        let (key, joins) = (root.key.clone(), planner.joins);
        let columns = catalog.table(&root.table).into_iter().flat_map(|table| &table.columns);
        let mut key_columns = columns.filter(|column| key.contains(&column.name));
        let has_integer_key = key_columns.all(|c| c.kind == ColumnKind::Integer && !c.is_array);
        let mut plan = Self {
            key,
            root,
            joins,
            used: BTreeMap::new(),
            has_integer_key,
            is_untyped: catalog.is_untyped,
        };
        for name in plan.watched().into_keys() {
            let columns = catalog.table(&name).into_iter().flat_map(|table| &table.columns);
            let used = columns.map(|column| column.name.clone()).filter(|c| plan.uses(&name, c));
            let used = used.collect();
            plan.used.insert(name, used);
        }
        Ok(plan)
    }

    /// The columns that lead on from the near side of `join`: its parent's link, or the root's key.
    pub fn columns_above(&self, join: JoinId) -> &[String] {
        self.joins[join].up.map_or(&self.key, |up| &self.joins[up].far.columns)
    }

    /// Whether this link is a root row's key as it stands, so that no query need look for that row.
    /// Only integers are equal in every database exactly when they are spelled alike.
    pub fn is_key(&self, join: JoinId, link: &[Value]) -> bool {
        let Join { near, up, .. } = &self.joins[join];
        self.has_integer_key
            && up.is_none()
            && near.columns == self.key
            && link.iter().all(|value| matches!(value, Value::Integer(_)))
    }

    pub fn watched(&self) -> Watched {
        let mut watched = Watched::new();
        let links = self.joins.iter().map(|join| (&join.far.table, &join.far.columns));
        for (table, columns) in links.chain([(&self.root.table, &self.key)]) {
            watched.entry(table.clone()).or_default().extend(columns.iter().cloned());
        }
        watched
    }
}

struct Planner<'a> {
    catalog: &'a Catalog,
    joins: Vec<Join>,
}

impl<'a> Planner<'a> {
    fn keyed_table(&self, name: &Text) -> Result<&'a Table, ConfigError> {
        Ok(self.catalog.keyed_table(&name.text).map_err(|problem| name.error(problem))?)
    }

    fn node(&mut self, config: &NodeConfig, up: Option<JoinId>) -> Result<Node, ConfigError> {
        let table = self.keyed_table(&config.table)?;
        let fields: Vec<(&Column, &Text)> = match &config.fields {
            None => table.columns.iter().map(|column| (column, &config.table)).collect(),
            Some(names) => names
                .iter()
                .map(|name| Ok((joins::column(table, name)?, name)))
                .collect::<Result<_, _>>()?,
        };
        let columns = fields.iter().map(|(column, source)| (&column.name, *source));
        let computed = config.computed.iter().map(|(name, _)| name);
        let others = computed.chain(config.relations.iter().map(|relation| &relation.name));
        check_names(columns.chain(others.map(|name| (&name.text, name))))?;
        Ok(Node {
            table: table.name.clone(),
            key: table.key.clone(),
            fields: fields.into_iter().map(|(column, _)| column.clone()).collect(),
            computed: config
                .computed
                .iter()
                .map(|(name, sql)| (name.text.clone(), sql.clone()))
                .collect(),
            filter: config.filter.clone(),
            order_by: config.order_by.clone(),
            relations: config
                .relations
                .iter()
                .map(|r| self.relation(r, table, up))
                .collect::<Result<_, _>>()?,
        })
    }

    fn relation(
        &mut self,
        config: &RelationConfig,
        parent: &Table,
        up: Option<JoinId>,
    ) -> Result<Relation, ConfigError> {
        let child = self.keyed_table(&config.node.table)?;
        let mut add = |join, up| {
            self.joins.push(Join { up, ..join });
            self.joins.len() - 1
        };
        let (join, onward) = match &config.through {
            None => (add(joins::direct(config, parent, child)?, up), None),
            Some(name) => {
                let through =
                    self.catalog.table(&name.text).map_err(|problem| name.error(problem))?;
                let (first, second) = joins::through(config, parent, through, child)?;
                let join = add(first, up);
                (join, Some(add(second, Some(join))))
            }
        };
        let node = self.node(&config.node, onward.or(Some(join)))?;
        Ok(Relation { name: config.name.text.clone(), is_many: config.is_many, join, onward, node })
    }
}

fn check_names<'a>(
    fields: impl Iterator<Item = (&'a String, &'a Text)>,
) -> Result<(), ConfigError> {
    let mut seen = HashSet::new();
    for (name, source) in fields {
        if name == RESERVED_FIELD {
            return Err(source.error(
                "the field name `_rea` is reserved; leave it out, or use `computed` to rename it",
            ));
        }
        if !seen.insert(name) {
            return Err(source.error(format!("the document would have two fields named `{name}`; rename one, or leave the column out of `fields`")));
        }
    }
    Ok(())
}
