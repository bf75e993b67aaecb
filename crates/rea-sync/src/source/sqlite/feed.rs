//! Reading the change table, and pruning it.
//!
//! The row at the saved position is never pruned, and its nonce is saved with the position. If that
//! row is gone or different, changes may be missing: the table overflowed or was made anew, or the
//! file was restored from a backup. Any change of schema counts the same, since a migration can
//! rewrite a table while its triggers are off; but for a setup that has only added triggers.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use rusqlite::{Connection, ErrorCode, OptionalExtension};

use super::claim::Claim;
use super::database::{BUSY_TIMEOUT, Database, blocking, values};
use super::json::shown;
use super::sql;
use super::triggers::{LEADING_COLUMNS, SETUP, parse_shape};
use crate::error::{Error, Result};
use crate::lock;
use crate::source::{Change, Detail, Feed, Following, Page, Position, RowChange, Shape};

const PAGE_ROWS: usize = 4_096;
const POLL_WHILE_BUSY: Duration = Duration::from_millis(5);
const POLL_WHILE_QUIET: Duration = Duration::from_millis(25);

/// Pruning is rea's only write, and could make one of the application's wait or fail. So it waits
/// for a lull in which no transaction is open, takes small steps, and leaves a few rows be for longer.
const LULL: Duration = Duration::from_secs(1);
const LULL_FOR_FEW_ROWS: Duration = Duration::from_secs(10);
/// Long, as a second try in one lull cannot see the transactions that began after the first.
const TRY_AGAIN: Duration = Duration::from_secs(5);
const FEW_ROWS: u64 = 200;
const ROWS_PER_PRUNE: u64 = 5_000;

struct SqliteFeed {
    database: Arc<Database>,
    reader: Arc<Mutex<Reader>>,
    is_quiet: bool,
    has_more: bool,
    confirmed: u64,
    last_read: u64,
}

struct Reader {
    database: Arc<Database>,
    connection: Connection,
    table: String,
    seq: u64,
    nonce: i64,
    shapes: HashMap<String, Option<Arc<Shape>>>,
    /// Changes when another connection commits, to any table.
    data_version: i64,
    last_commit: Instant,
    pruned_below: u64,
    /// When pruning last found a transaction open, in this lull.
    gave_way: Option<Instant>,
    /// Without one nothing is pruned.
    claim: Option<Claim>,
    detail: Detail,
}

pub(super) async fn follow(
    database: Arc<Database>,
    table: String,
    claim: Option<Claim>,
    saved: Option<Position>,
    detail: Detail,
) -> Result<Following> {
    blocking(move || {
        let mut reader = Reader {
            connection: database.connect()?,
            database: database.clone(),
            table: sql::name(&table),
            seq: 0,
            nonce: 0,
            shapes: HashMap::new(),
            data_version: 0,
            last_commit: Instant::now(),
            pruned_below: 0,
            gave_way: None,
            claim,
            detail,
        };
        let has_rows = reader.start(saved.as_ref()).map_err(|error| database.explain(&error))?;
        if !has_rows {
            return Err(Error::Blocked(format!(
                "table `{table}` has been emptied; run `rea setup`"
            )));
        }
        let position = reader.position();
        let resumed = reader.after_setups(saved).map_err(|error| database.explain(&error))?;
        let feed = SqliteFeed {
            database,
            reader: Arc::new(Mutex::new(reader)),
            is_quiet: false,
            has_more: false,
            confirmed: 0,
            last_read: 0,
        };
        Ok(Following {
            feed: Box::new(feed),
            is_continuous: resumed.as_ref() == Some(&position),
            position,
        })
    })
    .await
}

impl Reader {
    fn position(&self) -> Position {
        Position::new(&(self.seq, self.nonce, self.database.schema.version))
    }

    /// Returns whether the table has any row. Resumes at `saved` if its row is there, and else at the newest row.
    fn start(&mut self, saved: Option<&Position>) -> rusqlite::Result<bool> {
        if let Some((seq, nonce, _version)) = saved.and_then(Position::read::<(u64, i64, i64)>) {
            (self.seq, self.nonce) = (seq, nonce);
        }
        if !self.is_anchored()? {
            let Some(newest) = self.newest()? else { return Ok(false) };
            (self.seq, self.nonce) = newest;
        }
        Ok(true)
    }

    /// `saved`, with the version of the schema that the setups since then have led to.
    fn after_setups(&self, saved: Option<Position>) -> rusqlite::Result<Option<Position>> {
        let Some((seq, nonce, mut version)) = saved.and_then(|it| it.read::<(u64, i64, i64)>())
        else {
            return Ok(None);
        };
        if version != self.database.schema.version {
            let query = format!(
                "SELECT old1, new1 FROM {} WHERE seq > ? AND op = ? ORDER BY seq",
                self.table
            );
            for setup in
                self.connection.prepare(&query)?.query_map((seq, SETUP), |row| row.try_into())?
            {
                let (before, after): (i64, Option<i64>) = setup?;
                version = after.filter(|_| before == version).unwrap_or(version);
            }
        }
        Ok(Some(Position::new(&(seq, nonce, version))))
    }

    fn is_anchored(&self) -> rusqlite::Result<bool> {
        let query = format!("SELECT 1 FROM {} WHERE seq = ? AND nonce = ?", self.table);
        self.connection.prepare_cached(&query)?.exists((self.seq, self.nonce))
    }

    fn newest(&self) -> rusqlite::Result<Option<(u64, i64)>> {
        let query = format!("SELECT seq, nonce FROM {} ORDER BY seq DESC LIMIT 1", self.table);
        self.connection.prepare_cached(&query)?.query_row([], |row| row.try_into()).optional()
    }

    fn read(&mut self) -> rusqlite::Result<Option<Page>> {
        let snapshot = self.connection.unchecked_transaction()?;
        if !self.database.is_current(&snapshot)? || !self.is_anchored()? {
            return Ok(None);
        }
        let data_version =
            snapshot.prepare_cached("PRAGMA data_version")?.query_row([], |row| row.get(0))?;
        if std::mem::replace(&mut self.data_version, data_version) != data_version {
            (self.last_commit, self.gave_way) = (Instant::now(), None);
        }
        let query =
            format!("SELECT * FROM {} WHERE seq > ? ORDER BY seq LIMIT {PAGE_ROWS}", self.table);
        let mut statement = snapshot.prepare_cached(&query)?;
        let mut rows = statement.query([self.seq])?;
        let (mut changes, from) = (Vec::new(), self.seq);
        while let Some(row) = rows.next()? {
            (self.seq, self.nonce) = (row.get(0)?, row.get(1)?);
            let op = row.get_ref(3)?.as_str()?;
            if op == SETUP {
                continue;
            }
            let json = row.get_ref(2)?.as_str()?;
            let shape = match self.shapes.get(json) {
                Some(known) => known,
                None => self.shapes.entry(json.into()).or_insert(parse_shape(json).map(Arc::new)),
            };
            let shape = shape.clone().ok_or(rusqlite::Error::InvalidColumnName(json.into()))?;
            for &is_shown in self.detail.forms() {
                let image = |first| {
                    let columns = (LEADING_COLUMNS + first..).step_by(2).take(shape.columns.len());
                    match is_shown {
                        false => values(row, columns),
                        true => columns.map(|column| Ok(shown(row.get_ref(column)?))).collect(),
                    }
                };
                let (before, after) = (
                    (op != "I").then(|| image(0)).transpose()?,
                    (op != "D").then(|| image(1)).transpose()?,
                );
                let (shape, changed, committed_ms) = (shape.clone(), None, None);
                changes.push(Change::Row(RowChange {
                    shape,
                    before,
                    after,
                    changed,
                    committed_ms,
                    is_shown,
                }));
            }
        }
        let position = (self.seq > from).then(|| self.position());
        Ok(Some(Page { changes, position, offset: self.seq }))
    }

    fn is_time_to_prune(&self, below: u64) -> bool {
        let lull = if below.saturating_sub(self.pruned_below) > FEW_ROWS {
            LULL
        } else {
            LULL_FOR_FEW_ROWS
        };
        self.last_commit.elapsed() >= lull
    }

    /// Takes one step, and returns whether there is another to take.
    fn prune(&mut self, below: u64) -> bool {
        if self.claim.is_none()
            || below <= self.pruned_below
            || self.gave_way.is_some_and(|at| at.elapsed() < TRY_AGAIN)
        {
            return false;
        }
        let _ = self.connection.busy_timeout(Duration::ZERO);
        let deleted = self.delete_some(below);
        let _ = self.connection.busy_timeout(BUSY_TIMEOUT);
        match deleted {
            Ok(Some(end)) => self.pruned_below = end,
            Ok(None) => self.gave_way = Some(Instant::now()),
            Err(error) if error.sqlite_error_code() == Some(ErrorCode::DatabaseBusy) => {
                self.gave_way = Some(Instant::now())
            }
            Err(error) => {
                tracing::warn!("old changes cannot be pruned: {}", self.database.explain(&error));
                self.pruned_below = below;
            }
        }
        self.pruned_below < below
    }

    /// Returns the `seq` below which nothing is left, or `None` if the database is in use.
    fn delete_some(&self, below: u64) -> rusqlite::Result<Option<u64>> {
        let (connection, table) = (&self.connection, &self.table);
        let oldest: u64 =
            connection.query_row(&format!("SELECT min(seq) FROM {table}"), [], |row| row.get(0))?;
        let end = below.min(oldest + ROWS_PER_PRUNE);
        if oldest >= end {
            return Ok(Some(end));
        }
        // A transaction that has read before our commit and writes after it would fail, whatever its
        // timeout. RESTART is busy while any is open; PASSIVE first does its slow part, with no lock.
        for mode in ["PASSIVE", "RESTART"] {
            if connection
                .query_row(&format!("PRAGMA wal_checkpoint({mode})"), [], |row| row.get(0))?
            {
                return Ok(None);
            }
        }
        // The anchor is checked again, in case the table has just been made anew.
        let is_anchored = format!("EXISTS (SELECT 1 FROM {table} WHERE seq = ? AND nonce = ?)");
        connection.execute(
            &format!("DELETE FROM {table} WHERE seq < ? AND {is_anchored}"),
            (end, self.seq, self.nonce),
        )?;
        Ok(Some(end))
    }
}

impl SqliteFeed {
    async fn with_reader<R: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Reader) -> rusqlite::Result<R> + Send + 'static,
    ) -> Result<R> {
        let reader = self.reader.clone();
        blocking(move || {
            let mut reader = lock(&reader);
            work(&mut reader).map_err(|error| reader.database.explain(&error))
        })
        .await
    }
}

#[async_trait]
impl Feed for SqliteFeed {
    async fn next(&mut self) -> Result<Option<Page>> {
        let confirmed = self.confirmed;
        let page;
        (page, self.is_quiet) = self
            .with_reader(move |reader| {
                let page = reader.read()?;
                if page.is_some() && reader.is_time_to_prune(confirmed) {
                    reader.prune(confirmed);
                }
                Ok((page, reader.last_commit.elapsed() >= LULL))
            })
            .await?;
        if page.is_none() {
            self.database.refuse_stale_wal()?;
        }
        self.last_read = page.as_ref().map_or(self.last_read, |page| page.offset);
        self.has_more = page.as_ref().is_some_and(|page| page.changes.len() >= PAGE_ROWS);
        Ok(page)
    }

    async fn newest_offset(&mut self) -> Result<u64> {
        self.with_reader(|reader| {
            let snapshot = reader.connection.unchecked_transaction()?;
            let newest =
                if reader.database.is_current(&snapshot)? { reader.newest()? } else { None };
            Ok(newest.map_or(u64::MAX, |(seq, _)| seq))
        })
        .await
    }

    fn confirm(&mut self) {
        self.confirmed = self.last_read;
    }

    async fn pause(&mut self) {
        if !self.has_more {
            let pause = if self.is_quiet { POLL_WHILE_QUIET } else { POLL_WHILE_BUSY };
            tokio::time::sleep(pause).await;
        }
    }

    async fn finish(self: Box<Self>) {
        let confirmed = self.confirmed;
        let prune = move |reader: &mut Reader| {
            // Reading tells whether the application is writing just now.
            while reader.read()?.is_some_and(|page| page.changes.is_empty())
                && reader.prune(confirmed)
            {}
            Ok(())
        };
        // What is left is pruned by the next run.
        let _ = self.with_reader(prune).await;
    }
}
