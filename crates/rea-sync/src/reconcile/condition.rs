//! Which untouched documents a refill deletes. They have no rows, so the `cleanup` condition is
//! tried on the stored documents, by SQLite in memory: it means the same for every source and sink.

use std::sync::Mutex;

use rusqlite::{Connection, named_params};

use crate::config::{Cleanup, IndexConfig};
use crate::error::Result;
use crate::index::Generation;
use crate::lock;
use crate::sink::Field;

/// Their size is not known before they are read.
const DOCUMENTS_AT_ONCE: usize = 256;

/// Without a query it chooses all.
pub(crate) struct Condition(Option<(Mutex<Connection>, String)>);

impl Condition {
    /// `None` if nothing is ever to be deleted.
    pub fn of(index: &IndexConfig, fields: Vec<Field>) -> Result<Option<Self>> {
        let sql = match &index.upkeep.standby {
            None | Some(Cleanup::None) => return Ok(None),
            Some(Cleanup::All) => return Ok(Some(Self(None))),
            Some(Cleanup::Where(sql)) => sql,
        };
        let mut names = Vec::from_iter(fields.into_iter().map(|mut f| f.path.remove(0)));
        names.dedup();
        let columns = names.iter().map(|name| {
            let (text, column) = (name.replace('\'', "''"), name.replace('"', "\"\""));
            format!(", (SELECT value FROM json_each(:doc) WHERE key = '{text}') AS \"{column}\"")
        });
        let columns = String::from_iter(columns);
        let query = format!(
            "SELECT (\n{}\n) IS TRUE FROM (SELECT :id AS _id, :doc AS _doc{columns})",
            sql.text
        );
        let open = || {
            let connection = Connection::open_in_memory()?;
            // A misspelt name in double quotes would otherwise be taken for text.
            connection.set_db_config(rusqlite::config::DbConfig::SQLITE_DBCONFIG_DQS_DML, false)?;
            holds(&connection, &query, "", "{}").map(|_| connection)
        };
        let connection = open().map_err(|error| {
            let cause = match error {
                rusqlite::Error::SqlInputError { msg, .. } => msg,
                other => other.to_string(),
            };
            sql.error(format!(
                "`cleanup` must be \"stale\", \"none\", or a condition in SQLite's SQL on the \
                 document's fields ({}), `_id` and `_doc`: {cause}",
                names.join(", ")
            ))
        })?;
        Ok(Some(Self(Some((Mutex::new(connection), query)))))
    }

    /// Those of `ids` that are to go. One for which the condition fails stays.
    pub async fn choose(&self, ids: Vec<String>, generation: &Generation) -> Result<Vec<String>> {
        let Some((connection, query)) = &self.0 else { return Ok(ids) };
        let (mut chosen, mut failure) = (Vec::new(), None);
        for ids in ids.chunks(DOCUMENTS_AT_ONCE) {
            for (id, document) in ids.iter().zip(generation.reader.get_many(ids).await?) {
                match document.map(|document| holds(&lock(connection), query, id, document.get())) {
                    Some(Ok(true)) => chosen.push(id.clone()),
                    Some(Err(error)) => failure = Some((id, error)),
                    Some(Ok(false)) | None => {}
                }
            }
        }
        if let Some((id, error)) = failure {
            generation
                .warn(format_args!("`cleanup` fails for document {id:?}, which stays: {error}"));
        }
        Ok(chosen)
    }
}

fn holds(connection: &Connection, query: &str, id: &str, json: &str) -> rusqlite::Result<bool> {
    let mut statement = connection.prepare_cached(query)?;
    statement.query_row(named_params! { ":id": id, ":doc": json }, |row| row.get(0))
}
