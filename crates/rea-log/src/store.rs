//! The file's format, and every statement that touches it.

use std::collections::HashMap;
use std::path::Path;

use rusqlite::{Connection, MAIN_DB, OptionalExtension, Result, params};

use crate::commit::{Change, Commit};
use crate::{Amount, Backlog, Entry, LogError, Record};

/// Stored as `user_version`. Raise it, with a migration here, when `SCHEMA` changes.
const FORMAT: u32 = 1;

pub(crate) const PAGE: u64 = 4_096;
const CHECKPOINT_BYTES: u64 = 1_000 * PAGE;

const SCHEMA: &str = "
    CREATE TABLE entry (
        number INTEGER PRIMARY KEY AUTOINCREMENT,
        topic TEXT NOT NULL,
        origin INTEGER NOT NULL,
        items INTEGER NOT NULL,
        body BLOB NOT NULL
    ) STRICT;
    CREATE INDEX entry_in_order ON entry (topic);
    CREATE INDEX entry_by_origin ON entry (topic, origin);

    CREATE TABLE state (
        space TEXT NOT NULL,
        key TEXT NOT NULL,
        value BLOB NOT NULL,
        bytes INTEGER NOT NULL,
        PRIMARY KEY (space, key)
    ) STRICT, WITHOUT ROWID;

    -- Of each topic and each space. The bytes allow for a row's place in the indexes.
    CREATE TABLE total (name TEXT PRIMARY KEY, items INTEGER NOT NULL, bytes INTEGER NOT NULL)
        STRICT, WITHOUT ROWID;
    CREATE TRIGGER appended AFTER INSERT ON entry BEGIN
        INSERT INTO total VALUES (NEW.topic, NEW.items, 128 + length(NEW.body))
            ON CONFLICT DO UPDATE SET items = items + excluded.items, bytes = bytes + excluded.bytes;
    END;
    CREATE TRIGGER acknowledged AFTER DELETE ON entry BEGIN
        UPDATE total SET items = items - OLD.items, bytes = bytes - 128 - length(OLD.body)
            WHERE name = OLD.topic;
    END;
    CREATE TRIGGER added AFTER INSERT ON state BEGIN
        INSERT INTO total VALUES (NEW.space, 1, NEW.bytes)
            ON CONFLICT DO UPDATE SET items = items + 1, bytes = bytes + excluded.bytes;
    END;
    CREATE TRIGGER replaced AFTER UPDATE ON state BEGIN
        UPDATE total SET bytes = bytes + NEW.bytes - OLD.bytes WHERE name = NEW.space;
    END;
    CREATE TRIGGER removed AFTER DELETE ON state BEGIN
        UPDATE total SET items = items - 1, bytes = bytes - OLD.bytes WHERE name = OLD.space;
    END;
";

/// About what a key takes on disk, with this value.
pub fn key_bytes(key: &str, value: &[u8]) -> u64 {
    let bytes = 64 + (key.len() + value.len()) as u64;
    // SQLite moves the rest of a longer row to pages of its own.
    if bytes > PAGE / 4 - 64 { bytes + PAGE } else { bytes }
}

pub(crate) struct Store(Connection);

impl Store {
    pub(crate) fn open(path: &Path) -> std::result::Result<Self, LogError> {
        Self::open_with_pages(path, PAGE)
    }

    /// A file keeps the size of pages that it was created with.
    pub(crate) fn open_with_pages(
        path: &Path,
        page_bytes: u64,
    ) -> std::result::Result<Self, LogError> {
        let failed = |error| LogError::from_sqlite(path, &error);
        let connection = Connection::open(path).map_err(failed)?;
        let found = connection
            .pragma_query_value(None, "user_version", |row| row.get(0))
            .map_err(failed)?;
        if found > FORMAT {
            return Err(LogError::NewerFormat { path: path.into(), found });
        }
        // FULL, because a source forgets its changes once they are here. An entry is written once and
        // read once, so a small cache does.
        let settings = format!(
            "PRAGMA page_size = {page_bytes}; PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;
             PRAGMA cache_size = -512; PRAGMA wal_autocheckpoint = {}",
            CHECKPOINT_BYTES / page_bytes
        );
        connection.execute_batch(&settings).map_err(failed)?;
        if found == 0 {
            let create = format!("BEGIN; {SCHEMA} PRAGMA user_version = {FORMAT}; COMMIT");
            connection.execute_batch(&create).map_err(failed)?;
        }
        Ok(Self(connection))
    }

    /// From now on it sees the log as it is now, whatever is committed.
    pub(crate) fn freeze(&self) -> Result<()> {
        self.0.execute_batch("BEGIN")?;
        self.0.query_row("SELECT count(*) FROM total", [], |_| Ok(()))
    }

    pub(crate) fn copy_to(&self, path: &Path) -> Result<()> {
        self.0.backup(MAIN_DB, path, None::<fn(_)>)
    }

    /// In one transaction.
    pub(crate) fn replace_with(&mut self, path: &Path) -> Result<()> {
        self.0.restore(MAIN_DB, path, None::<fn(_)>)
    }

    pub(crate) fn apply<'a>(&mut self, commits: impl Iterator<Item = &'a Commit>) -> Result<()> {
        let transaction = self.0.transaction()?;
        let run =
            |sql, params: &[&dyn rusqlite::ToSql]| transaction.prepare_cached(sql)?.execute(params);
        for change in commits.flat_map(|commit| &commit.0) {
            match change {
                Change::Append { topic, record: Record { origin, items, body } } => run(
                    "INSERT INTO entry (topic, origin, items, body) VALUES (?, ?, ?, ?)",
                    params![topic, origin, items, body],
                ),
                Change::Acknowledge { topic, through } => run(
                    "DELETE FROM entry WHERE topic = ? AND number <= ?",
                    params![topic, through],
                ),
                Change::Put { space, key, value } => run(
                    "INSERT INTO state VALUES (?, ?, ?, ?)
                     ON CONFLICT DO UPDATE SET value = excluded.value, bytes = excluded.bytes",
                    params![space, key, value, key_bytes(key, value)],
                ),
                Change::Copy { from, to } => run(
                    "INSERT INTO entry (topic, origin, items, body)
                     SELECT ?2, origin, items, body FROM entry WHERE topic = ?1 ORDER BY number",
                    params![from, to],
                )
                .and_then(|_| {
                    run(
                        "INSERT INTO state SELECT ?2, key, value, bytes FROM state WHERE space = ?1
                         ON CONFLICT DO UPDATE SET value = excluded.value, bytes = excluded.bytes",
                        params![from, to],
                    )
                }),
                Change::Clear { name } => run("DELETE FROM entry WHERE topic = ?", params![name])
                    .and_then(|_| run("DELETE FROM state WHERE space = ?", params![name])),
                Change::Remove { space, key } => {
                    run("DELETE FROM state WHERE space = ? AND key = ?", params![space, key])
                }
            }?;
        }
        transaction.commit()
    }

    pub(crate) fn read(&self, topic: &str, after: u64, enough: Amount) -> Result<Vec<Entry>> {
        let mut statement = self.0.prepare_cached(
            "SELECT number, origin, items, body FROM entry INDEXED BY entry_in_order
             WHERE topic = ? AND number > ? ORDER BY number",
        )?;
        let mut rows = statement.query(params![topic, after])?;
        let (mut entries, mut items, mut bytes) = (Vec::new(), 0, 0);
        while items < enough.items
            && bytes < enough.bytes
            && let Some(row) = rows.next()?
        {
            let record = Record { origin: row.get(1)?, items: row.get(2)?, body: row.get(3)? };
            items += record.items.max(1);
            bytes += record.body.len() as u64;
            entries.push(Entry { number: row.get(0)?, record });
        }
        Ok(entries)
    }

    /// In one transaction, so that work which moves between the topics is seen in one of them.
    pub(crate) fn backlog(&self, topics: &[String]) -> Result<Backlog> {
        let transaction = self.0.unchecked_transaction()?;
        let mut statement = transaction.prepare_cached(
            "SELECT items, bytes, (SELECT min(origin) FROM entry WHERE topic = name) FROM total WHERE name = ?",
        )?;
        let mut backlog = Backlog::default();
        for topic in topics {
            let found = statement.query_row([topic], |row| row.try_into()).optional()?;
            let (items, bytes, oldest): (u64, u64, Option<u64>) = found.unwrap_or_default();
            backlog.bytes += bytes;
            backlog.items += items;
            backlog.oldest_origin = backlog.oldest_origin.into_iter().chain(oldest).min();
        }
        Ok(backlog)
    }

    pub(crate) fn newest_origin(&self) -> Result<Option<u64>> {
        let sql = "SELECT max((SELECT max(origin) FROM entry WHERE topic = name)) FROM total";
        self.0.query_row(sql, [], |row| row.get(0))
    }

    pub(crate) fn get(&self, space: &str, key: &str) -> Result<Option<Vec<u8>>> {
        let mut statement =
            self.0.prepare_cached("SELECT value FROM state WHERE space = ? AND key = ?")?;
        statement.query_row([space, key], |row| row.get(0)).optional()
    }

    pub(crate) fn list(
        &self,
        space: &str,
        after: Option<&str>,
        limit: u32,
        with_values: bool,
    ) -> Result<Vec<(String, Vec<u8>)>> {
        let mut statement = self.0.prepare_cached(
            "SELECT key, iif(?4, value, x'') FROM state
             WHERE space = ?1 AND key >= coalesce(?2, '') AND key IS NOT ?2 ORDER BY key LIMIT ?3",
        )?;
        statement
            .query_map(params![space, after, limit, with_values], |row| {
                Ok((row.get(0)?, row.get(1)?))
            })?
            .collect()
    }

    pub(crate) fn total(&self, name: &str) -> Result<Amount> {
        let mut statement =
            self.0.prepare_cached("SELECT items, bytes FROM total WHERE name = ?")?;
        let found = statement
            .query_row([name], |row| Ok(Amount { items: row.get(0)?, bytes: row.get(1)? }));
        Ok(found.optional()?.unwrap_or_default())
    }

    pub(crate) fn totals(&self) -> Result<HashMap<String, Amount>> {
        let mut statement =
            self.0.prepare("SELECT name, items, bytes FROM total WHERE bytes > 0")?;
        statement
            .query_map([], |row| {
                Ok((row.get(0)?, Amount { items: row.get(1)?, bytes: row.get(2)? }))
            })?
            .collect()
    }
}
