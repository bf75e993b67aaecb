//! Runs the queries of `watch` rules.

use std::sync::Arc;

use async_trait::async_trait;
use rusqlite::params_from_iter;

use super::database::{Database, is_the_querys_fault, message, values};
use crate::error::Result;
use crate::plan::{JoinId, Watch};
use crate::resolve::Found;
use crate::source::Watcher;
use crate::value::Values;

pub(super) struct SqliteWatcher {
    database: Arc<Database>,
    watch: Arc<Watch>,
}

impl SqliteWatcher {
    pub async fn open(database: &Arc<Database>, watch: Arc<Watch>) -> Result<Self> {
        for query in watch.rules.iter().filter_map(|rule| rule.query.as_ref()) {
            let statements = [query.sql(|_| "?".into()), query.page(|_| "?".into(), None, 1)];
            for sql in statements {
                let columns = database.read(move |connection| match connection.prepare(&sql) {
                    Err(error) if is_the_querys_fault(&error) => Ok(Err(message(&error))),
                    prepared => Ok(Ok(prepared?.column_count())),
                });
                query
                    .require_one_column(columns.await?.map_err(|problem| query.error(&problem))?)?;
            }
        }
        Ok(Self { database: database.clone(), watch })
    }
}

#[async_trait]
impl Watcher for SqliteWatcher {
    async fn keys(
        &self,
        rule: JoinId,
        links: Vec<Values>,
        after: Option<Values>,
        limit: usize,
    ) -> Result<Vec<Found>> {
        let query = self.watch.rules[rule].query.as_ref().expect("other rules need no query");
        let sql = query.page(|_| "?".into(), after.as_ref().map(|_| "?"), limit);
        let read = move |connection: &rusqlite::Connection| {
            let (mut statement, mut found) = (connection.prepare_cached(&sql)?, Vec::new());
            for (matched, link) in links.iter().enumerate() {
                let mut rows =
                    statement.query(params_from_iter(link.iter().chain(after.iter().flatten())))?;
                while let Some(row) = rows.next()? {
                    found.push(Found::id(matched, values::<Values>(row, 0..1)?.remove(0)));
                    if found.len() == limit {
                        return Ok(found);
                    }
                }
            }
            Ok(found)
        };
        let judged = self.database.read(move |connection| match read(connection) {
            Err(error) if is_the_querys_fault(&error) => Ok(Err(message(&error))),
            found => found.map(Ok),
        });
        Ok(judged.await?.map_err(|problem| query.fails_on_a_row(&problem))?)
    }
}
