//! Messages with no database. The latest of each row is kept in the log, and documents are read from
//! there; so loads, rebuilds and verifying work as on any table.

mod rows;
mod upkeep;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use super::feed::MessageFeed;
use super::topics::{Partition, Topics};
use crate::error::{Error, Result};
use crate::plan::{Catalog, Column, ColumnKind, Plan, Table, Watch, Watched};
use crate::source::{
    Dialect, Feed, Following, IndexAccess, Position, Source, WatchAccess, nowhere,
};
use rows::Rows;
use upkeep::Upkeep;

/// Stands for a table's key, whose columns only the messages name. Its value is a document's id.
const KEY: &str = "_rea";

pub(super) struct Mirror {
    topics: Topics,
    catalog: Catalog,
}

/// A row as it is stored, with where its last message came from. A TRUNCATE concerns only those of its own origin.
#[derive(Serialize, Deserialize)]
struct Stored<'a> {
    origin: Origin,
    json: &'a str,
}

#[derive(Clone, Serialize, Deserialize)]
struct Origin {
    /// The database, and the qualifier.
    home: [Option<String>; 2],
    partition: Partition,
}

/// A space: each `Stored` row of a table, by its id.
fn rows_space(source: &str, table: &str) -> String {
    format!("{source}/rows/{table}")
}

impl Mirror {
    pub fn new(topics: Topics, tables: &BTreeMap<String, BTreeSet<String>>) -> Self {
        let column =
            |name: &String| Column { name: name.clone(), kind: ColumnKind::Plain, is_array: false };
        let table = |(name, fields): (&String, &BTreeSet<String>)| {
            let columns = fields.iter().map(column).collect();
            Arc::new(Table {
                name: name.clone(),
                columns,
                key: vec![KEY.into()],
                foreign_keys: Vec::new(),
            })
        };
        Self {
            topics,
            catalog: Catalog {
                tables: tables.iter().map(table).collect(),
                is_untyped: true,
                ..Catalog::default()
            },
        }
    }
}

#[async_trait]
impl Source for Mirror {
    fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    fn dialect(&self) -> Dialect {
        Dialect::Sqlite
    }

    /// It has no rules, as the file allows none.
    async fn open_watch(&self, watch: Arc<Watch>) -> Result<WatchAccess> {
        nowhere().open_watch(watch).await
    }

    async fn open_index(&self, plan: Arc<Plan>) -> Result<IndexAccess> {
        let root = &plan.root;
        if !plan.joins.is_empty() || root.filter.is_some() || !root.computed.is_empty() {
            return Err(Error::Invalid(format!(
                "its definition needs a database; give source `{}` a `url`",
                self.topics.source
            )));
        }
        let rows = Arc::new(Rows {
            journal: self.topics.journal.clone(),
            space: rows_space(&self.topics.source, &root.table),
            fields: root.fields.iter().map(|field| field.name.clone()).collect(),
        });
        Ok(IndexAccess {
            resolver: rows.clone(),
            builder: rows,
            advice: Vec::new(),
            footing: Vec::new(),
        })
    }

    fn obstacles(&self, _: &Watched) -> Vec<Error> {
        Vec::new()
    }

    fn advice(&self) -> Vec<String> {
        vec![format!(
            "source `{}` has no `url`, so its indexes have only the rows that its topics tell of",
            self.topics.source
        )]
    }

    async fn follow(
        &self,
        watched: &Watched,
        saved: Option<Position>,
        _: bool,
    ) -> Result<Following> {
        let told = saved.and_then(|saved| self.topics.offsets(&saved));
        let is_continuous = told.is_some();
        let (upkeep, offsets) =
            Upkeep::resume(&self.topics, watched, told.unwrap_or_default()).await?;
        let position = self.topics.position(&offsets);
        Ok(Following {
            feed: MessageFeed::start(&self.topics, offsets, upkeep)?,
            position,
            is_continuous,
        })
    }

    async fn tail(&self, _: &Watched) -> Result<Box<dyn Feed>> {
        Err(self.topics.has_no_tail())
    }
}
