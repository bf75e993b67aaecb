//! `watch` rules, bound to a database's tables.

use std::collections::BTreeSet;

use serde::Serialize;

use super::{Catalog, Watched, joins};
use crate::config::{ConfigError, RuleConfig, Text};
use crate::source::{Dialect, Parameterized};

/// Its serialised form is stored, to tell when changes may have been missed.
#[derive(Debug, Serialize)]
pub(crate) struct Watch {
    source: String,
    pub rules: Vec<Rule>,
    /// SQLite's triggers can tell that a column has changed only by carrying its values.
    #[serde(skip)]
    carries_columns: bool,
}

#[derive(Debug, Serialize)]
pub(crate) struct Rule {
    pub table: String,
    /// The id's columns, or else those of the query's parameters, in their order.
    pub link: Vec<String>,
    pub query: Option<KeysQuery>,
    columns: Option<BTreeSet<String>>,
    /// A change to any of these counts.
    #[serde(skip)]
    pub used: BTreeSet<String>,
}

#[derive(Debug, Serialize)]
pub(crate) struct KeysQuery {
    pub written: Text,
    /// The SQL before, between and after its parameters.
    pieces: Vec<String>,
}

impl Watch {
    pub fn new(
        source: &str,
        rules: &[RuleConfig],
        catalog: &Catalog,
        dialect: Dialect,
    ) -> Result<Self, ConfigError> {
        let rules = rules.iter().map(|rule| Rule::new(rule, catalog, dialect));
        let carries_columns = dialect == Dialect::Sqlite;
        Ok(Self { source: source.into(), rules: rules.collect::<Result<_, _>>()?, carries_columns })
    }

    pub fn watched(&self) -> Watched {
        let mut watched = Watched::new();
        for Rule { table, link, columns, .. } in &self.rules {
            let carried = columns.iter().flatten().filter(|_| self.carries_columns);
            watched.entry(table.clone()).or_default().extend(link.iter().chain(carried).cloned());
        }
        watched
    }
}

impl Rule {
    fn new(config: &RuleConfig, catalog: &Catalog, dialect: Dialect) -> Result<Self, ConfigError> {
        let find = if config.key.is_some() || config.keys_query.is_some() {
            Catalog::table
        } else {
            Catalog::keyed_table
        };
        let table =
            find(catalog, &config.table.text).map_err(|problem| config.table.error(problem))?;
        let names = |names: &Vec<Text>| -> Result<Vec<String>, ConfigError> {
            names.iter().map(|name| Ok(joins::column(table, name)?.name.clone())).collect()
        };
        let (link, query) = match &config.keys_query {
            None => (config.key.as_ref().map_or(Ok(table.key.clone()), names)?, None),
            Some(written) => {
                let refuse = |problem: String| unusable(written, &problem);
                let Parameterized { pieces, names } =
                    dialect.parameterized(&written.text).map_err(refuse)?;
                let link =
                    names.iter().map(|name| table.column(name).map(|column| column.name.clone()));
                let link = link.collect::<Result<_, _>>().map_err(refuse)?;
                (link, Some(KeysQuery { written: written.clone(), pieces }))
            }
        };
        let columns = config.columns.as_ref().map(names).transpose()?.map(BTreeSet::from_iter);
        let all = || table.columns.iter().map(|column| column.name.clone()).collect();
        let mut used: BTreeSet<_> = columns.clone().unwrap_or_else(all);
        used.extend(link.iter().cloned());
        Ok(Self { table: table.name.clone(), link, query, columns, used })
    }
}

fn unusable(written: &Text, problem: &str) -> ConfigError {
    written.error(format!("this `keys_query` cannot be used: {problem}"))
}

impl KeysQuery {
    pub fn error(&self, problem: &str) -> ConfigError {
        unusable(&self.written, problem)
    }

    /// As `Watcher::keys` gives it.
    pub fn fails_on_a_row(&self, problem: &str) -> ConfigError {
        self.written.error(format!("this `keys_query` fails on a changed row: {problem}"))
    }

    pub fn require_one_column(&self, columns: usize) -> Result<(), ConfigError> {
        let problem = format!("it selects {columns} columns; select the documents' ids alone");
        if columns == 1 { Ok(()) } else { Err(self.error(&problem)) }
    }

    /// With the SQL that `parameter` gives for each of its parameters.
    pub fn sql(&self, parameter: impl Fn(usize) -> String) -> String {
        let (last, others) = self.pieces.split_last().expect("there is one more than parameters");
        let filled =
            others.iter().enumerate().map(|(nth, piece)| format!("{piece}({})", parameter(nth)));
        String::from_iter(filled) + last
    }

    /// The first `limit` ids above `after`, which is SQL. Every database takes this form.
    pub fn page(
        &self,
        parameter: impl Fn(usize) -> String,
        after: Option<&str>,
        limit: usize,
    ) -> String {
        let follows = after.map_or("IS NOT NULL".into(), |after| format!("> {after}"));
        format!(
            "WITH _rea_keys (_rea_id) AS ({}\n) SELECT _rea_id FROM _rea_keys WHERE _rea_id {follows} \
             ORDER BY _rea_id LIMIT {limit}",
            self.sql(parameter)
        )
    }
}
