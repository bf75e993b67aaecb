//! Connections to one SQLite file, and what their errors mean.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rusqlite::config::DbConfig;
use rusqlite::types::{Assign, ValueRef};
use rusqlite::{Connection, ErrorCode, OpenFlags, Row, ToSql};

use super::schema::Schema;
use crate::error::{Error, Result};
use crate::lock;
use crate::value::Value;

pub(super) const BUSY_TIMEOUT: Duration = Duration::from_secs(5);
const CACHED_STATEMENTS: usize = 128;
const IDLE_CONNECTIONS: usize = 4;

pub(super) struct Database {
    pub path: PathBuf,
    pub schema: Schema,
    /// Which file the path named when the schema was read.
    file: Option<FileId>,
    wal_file: Option<FileId>,
    idle: Mutex<Vec<Connection>>,
}

pub(super) type FileId = (u64, u64);

/// Opens nothing: closing any handle to a database would drop this process's locks on it.
pub(super) fn file_id(metadata: std::io::Result<std::fs::Metadata>) -> Option<FileId> {
    #[cfg(unix)]
    return metadata.ok().map(|file| {
        use std::os::unix::fs::MetadataExt;
        (file.dev(), file.ino())
    });
    // Elsewhere an open file cannot be replaced.
    #[cfg(not(unix))]
    metadata.ok().map(|_| (0, 0))
}

pub(super) async fn blocking<R: Send + 'static>(
    work: impl FnOnce() -> Result<R> + Send + 'static,
) -> Result<R> {
    tokio::task::spawn_blocking(work).await.map_err(|error| Error::Transient(error.to_string()))?
}

impl Database {
    pub async fn open(path: &Path) -> Result<Arc<Self>> {
        let path = path.to_owned();
        blocking(move || {
            let file = file_id(path.metadata());
            let mut connection = connect(&path)?;
            let schema = Schema::read(&mut connection).map_err(|error| explain(&path, &error))?;
            Ok(Arc::new(Self {
                wal_file: wal_file(&path),
                path,
                schema,
                file,
                idle: Mutex::new(vec![connection]),
            }))
        })
        .await
    }

    pub fn connect(&self) -> Result<Connection> {
        connect(&self.path)
    }

    pub fn explain(&self, error: &rusqlite::Error) -> Error {
        explain(&self.path, error)
    }

    /// Whether `schema` still describes what `connection` reads, and what the path names.
    pub fn is_current(&self, connection: &Connection) -> rusqlite::Result<bool> {
        Ok(Schema::version(connection)? == self.schema.version
            && file_id(self.path.metadata()) == self.file)
    }

    /// Fails if the file was replaced and its WAL was not. Whoever opens it next mixes the two.
    pub fn refuse_stale_wal(&self) -> Result<()> {
        if file_id(self.path.metadata()) == self.file
            || self.wal_file.is_none()
            || wal_file(&self.path) != self.wal_file
        {
            return Ok(());
        }
        Err(Error::Blocked(format!(
            "{0} was replaced while it was open, and {0}-wal still belongs to the old file; stop rea and all else \
             that has it open, delete {0}-wal and {0}-shm, put the new file in place again, and start rea",
            self.path.display(),
        )))
    }

    /// Runs `read` on one snapshot. Its errors therefore come from data, never from a changed schema.
    pub async fn read<R: Send + 'static>(
        self: &Arc<Self>,
        read: impl FnOnce(&Connection) -> rusqlite::Result<R> + Send + 'static,
    ) -> Result<R> {
        let this = self.clone();
        blocking(move || {
            let idle = lock(&this.idle).pop();
            let mut connection = idle.map_or_else(|| this.connect(), Ok)?;
            let answer = connection.transaction().and_then(|snapshot| {
                let answer = this.is_current(&snapshot)?.then(|| read(&snapshot)).transpose()?;
                // Committing keeps the temporary tables, and with them the prepared statements.
                snapshot.commit().map(|()| answer)
            });
            let answer = answer.map_err(|error| this.explain(&error))?;
            let mut idle = lock(&this.idle);
            if idle.len() < IDLE_CONNECTIONS {
                idle.push(connection);
            }
            answer.ok_or_else(|| {
                Error::Transient(format!(
                    "the schema of {} has changed; it is being read again",
                    this.path.display()
                ))
            })
        })
        .await
    }

    pub async fn execute(self: &Arc<Self>, script: String) -> Result<()> {
        let this = self.clone();
        blocking(move || {
            this.connect()?.execute_batch(&script).map_err(|error| this.explain(&error))
        })
        .await
    }
}

fn wal_file(database: &Path) -> Option<FileId> {
    let mut path = database.canonicalize().unwrap_or_else(|_| database.into()).into_os_string();
    path.push("-wal");
    file_id(std::fs::metadata(path))
}

/// Never creates the file. It is opened for writing, which even a reader of a WAL file needs.
fn connect(path: &Path) -> Result<Connection> {
    if !path.is_file() {
        return Err(Error::Blocked(format!(
            "there is no database file {}; correct the path in the `sqlite:` URL",
            path.display()
        )));
    }
    let open = || {
        let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
        let connection = Connection::open_with_flags(path, flags)?;
        connection.busy_timeout(BUSY_TIMEOUT)?;
        connection.set_prepared_statement_cache_capacity(CACHED_STATEMENTS);
        // Otherwise a quoted name that is no column would silently be read as a string.
        connection.set_db_config(DbConfig::SQLITE_DBCONFIG_DQS_DML, false)?;
        connection.pragma_update(None, "temp_store", "MEMORY")?;
        Ok(connection)
    };
    open().map_err(|error| explain(path, &error))
}

fn explain(path: &Path, error: &rusqlite::Error) -> Error {
    let (path, cause) = (path.display(), message(error));
    match error.sqlite_error_code() {
        Some(ErrorCode::DatabaseBusy | ErrorCode::DatabaseLocked) => Error::Transient(format!(
            "the database {path} is locked by another process; end that process's transaction, and try again"
        )),
        Some(ErrorCode::NotADatabase) => Error::Blocked(format!(
            "{path} is not a SQLite database, or is encrypted; correct the path in the `sqlite:` URL"
        )),
        Some(ErrorCode::DatabaseCorrupt) => Error::Blocked(format!(
            "the database {path} is damaged ({cause}); restore it from a backup"
        )),
        Some(ErrorCode::ReadOnly | ErrorCode::CannotOpen | ErrorCode::PermissionDenied) => {
            Error::Blocked(format!(
                "the database {path} cannot be used ({cause}); let this user write to the file and to its folder"
            ))
        }
        _ => Error::Transient(format!("the database {path} failed: {cause}")),
    }
}

/// SQLite's own words, without the statement that rusqlite appends.
pub(super) fn message(error: &rusqlite::Error) -> String {
    match error {
        rusqlite::Error::SqlInputError { msg, .. } => msg.clone(),
        other => other.to_string(),
    }
}

/// Whether the statement or the data is at fault, so that trying again cannot help.
pub(super) fn is_the_querys_fault(error: &rusqlite::Error) -> bool {
    matches!(error, rusqlite::Error::SqlInputError { .. })
        || matches!(
            error.sqlite_error_code(),
            Some(ErrorCode::Unknown | ErrorCode::TooBig | ErrorCode::TypeMismatch)
        )
}

pub(super) fn values<C: FromIterator<Value>>(
    row: &Row<'_>,
    columns: impl Iterator<Item = usize>,
) -> rusqlite::Result<C> {
    let value = |column| {
        Ok(match row.get_ref(column)? {
            ValueRef::Null => Value::Null,
            ValueRef::Integer(number) => Value::Integer(number),
            ValueRef::Real(number) => Value::Real(number.to_bits()),
            ValueRef::Text(bytes) => String::from_utf8(bytes.into())
                .map_or_else(|e| Value::BrokenText(e.into_bytes()), Value::Text),
            ValueRef::Blob(bytes) => Value::Binary(bytes.into()),
        })
    };
    columns.map(value).collect()
}

impl ToSql for Value {
    fn to_sql(&self, parameter: Assign<'_>) -> rusqlite::Result<()> {
        let value = match self {
            Self::Null => ValueRef::Null,
            Self::Integer(number) => ValueRef::Integer(*number),
            Self::Real(bits) => ValueRef::Real(f64::from_bits(*bits)),
            Self::Text(text) | Self::Json(text) => ValueRef::Text(text.as_bytes()),
            Self::BrokenText(bytes) => ValueRef::Text(bytes),
            Self::Binary(bytes) => ValueRef::Blob(bytes),
        };
        value.to_sql(parameter)
    }
}
