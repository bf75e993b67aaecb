//! Sessions with known settings, a bounded pool of them, and what their errors mean.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use mysql_async::prelude::{FromRow, Queryable};
use mysql_async::{Conn, DriverError, IoError, Opts, OptsBuilder, SslOpts};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::ALL_SESSIONS;
use crate::config::Address;
use crate::error::{Error, Result};
use crate::source::tokens::Dialect;
use crate::tls::TlsMode;

/// For whatever a healthy server answers at once.
pub(super) const PATIENCE: Duration = Duration::from_secs(15);
/// For a query that may read a whole table, or a whole catalog.
pub(super) const QUERY_PATIENCE: Duration = Duration::from_secs(600);
/// The protocol's limit. A binlog event can be larger than the server's `max_allowed_packet`.
pub(super) const MAX_PACKET_BYTES: usize = 1 << 30;

/// No default of the server's may alter what a query returns. The mode lets any stored date be looked up.
const SESSION: &str = "SET NAMES utf8mb4, time_zone = '+00:00', sql_mode = 'ALLOW_INVALID_DATES', \
    autocommit = 1, completion_type = 0, sql_select_limit = 18446744073709551615, sql_big_selects = 1, \
    sql_auto_is_null = 0, sql_quote_show_create = 1, max_sort_length = 16384, lock_wait_timeout = 60; \
    SET SESSION TRANSACTION ISOLATION LEVEL REPEATABLE READ";
/// MySQL sorts whole rows, and fails if one does not fit. It takes the memory only as needed.
const MYSQL_SESSION: &str = "SET sort_buffer_size = 134217728";
/// The shortest wait that MySQL has.
const GIVING_WAY: &str = "SET lock_wait_timeout = 1";

pub(super) mod code {
    pub const DATABASE_DENIED: u16 = 1044;
    pub const LOGIN_DENIED: u16 = 1045;
    pub const NO_DATABASE: u16 = 1049;
    pub const HOST_DENIED: u16 = 1130;
    pub const TABLE_DENIED: u16 = 1142;
    pub const COLUMN_DENIED: u16 = 1143;
    pub const NO_TABLE: u16 = 1146;
    pub const TOO_MANY_CONNECTIONS: u16 = 1203;
    pub const QUOTA_SPENT: u16 = 1226;
    pub const RIGHT_NEEDED: u16 = 1227;
    pub const BINLOG_UNREADABLE: u16 = 1236;
    pub const FUNCTION_DENIED: u16 = 1370;
    pub const TLS_NEEDED: u16 = 3159;
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Flavor {
    Mysql,
    Mariadb,
}

/// Why a statement has no result.
#[derive(Debug)]
pub(super) enum Failure {
    /// The server refused it, and the session can go on.
    Refused(mysql_async::ServerError),
    Broken(String),
}

impl Failure {
    pub fn code(&self) -> Option<u16> {
        if let Self::Refused(error) = self { Some(error.code) } else { None }
    }

    /// Whether the account lacks a right on a table or a column.
    pub fn is_denial(&self) -> bool {
        matches!(self.code(), Some(code::TABLE_DENIED | code::COLUMN_DENIED))
    }

    pub fn at(self, address: &Address) -> Error {
        Error::Transient(match self {
            Self::Refused(error) => {
                let fix = lift_quota(&error, &quote(&address.user));
                let fix = fix.map(|fix| format!("; {fix}")).unwrap_or_default();
                format!("{address} answers: {} ({}){fix}", error.message, error.code)
            }
            Self::Broken(cause) => format!("the connection to {address} failed: {cause}"),
        })
    }
}

/// It leaves room for commands such as `check` beside the service.
pub(super) fn allow_connections(account: &str) -> String {
    format!("run: ALTER USER {account} WITH MAX_USER_CONNECTIONS {};", 2 * ALL_SESSIONS)
}

fn lift_quota(error: &mysql_async::ServerError, account: &str) -> Option<String> {
    let lift = |quota| format!("run: ALTER USER {account} WITH {quota} 0;");
    Some(match error.code {
        code::QUOTA_SPENT if error.message.contains("'max_connections_per_hour'") => {
            lift("MAX_CONNECTIONS_PER_HOUR")
        }
        code::QUOTA_SPENT if error.message.contains("'max_que") => lift("MAX_QUERIES_PER_HOUR"),
        code::QUOTA_SPENT | code::TOO_MANY_CONNECTIONS => allow_connections(account),
        _ => return None,
    })
}

impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Self {
        Self::Broken(error.to_string())
    }
}

impl From<mysql_async::Error> for Failure {
    fn from(error: mysql_async::Error) -> Self {
        match error {
            mysql_async::Error::Server(error) => Self::Refused(error),
            mysql_async::Error::Io(IoError::Io(error)) => error.into(),
            // The library would print the packet, and rows with it.
            mysql_async::Error::Driver(DriverError::UnexpectedPacket { .. }) => {
                Self::Broken("the server sent an unexpected packet".into())
            }
            other => Self::Broken(other.to_string()),
        }
    }
}

pub(super) async fn within<T, E: Into<Failure>>(
    patience: Duration,
    work: impl Future<Output = Result<T, E>>,
) -> Result<T, Failure> {
    match tokio::time::timeout(patience, work).await {
        Ok(outcome) => outcome.map_err(Into::into),
        Err(_) => Err(Failure::Broken(format!("no answer in {} s", patience.as_secs()))),
    }
}

/// Text as a literal that cannot be taken for SQL.
pub(super) fn literal(text: &str) -> String {
    format!("_utf8mb4 X'{}'", hex(text.as_bytes()))
}

pub(super) fn hex(bytes: &[u8]) -> String {
    let digits = bytes.iter().flat_map(|byte| [byte >> 4, byte & 15]);
    digits.map(|digit| char::from(b"0123456789abcdef"[usize::from(digit)])).collect()
}

pub(super) fn quote(name: &str) -> String {
    Dialect::Mysql.name(name)
}

pub(super) struct Session {
    pub connection: Conn,
    pub address: Arc<Address>,
    pub flavor: Flavor,
    /// Which running server this is.
    pub server: String,
    /// The last version of what the feed has told that this connection is known to see.
    pub sees: u64,
}

impl Session {
    pub async fn open(address: &Arc<Address>) -> Result<Self> {
        let (plain, tls) = (options(address), tls_options(address)?);
        let connect = async {
            match Conn::new(plain.clone().ssl_opts(tls.clone())).await {
                // The library waives a wrong name only if the error's text holds this word. rustls no
                // longer uses it, but quotes the name that was asked for, once the chain is found sound.
                Err(error)
                    if address.tls.mode == TlsMode::VerifyCa
                        && error.to_string().contains("not valid for name") =>
                {
                    let tls = tls
                        .map(|tls| tls.with_danger_tls_hostname_override(Some("NotValidForName")));
                    Conn::new(plain.ssl_opts(tls)).await
                }
                Err(mysql_async::Error::Driver(DriverError::NoClientSslFlagFromServer))
                    if address.tls.mode == TlsMode::Prefer =>
                {
                    Conn::new(Opts::from(plain)).await
                }
                outcome => outcome,
            }
        };
        let connection = within(PATIENCE, connect).await.map_err(|f| explain(f, address))?;
        let (address, flavor) = (address.clone(), Flavor::Mysql);
        let mut session = Self { connection, address, flavor, server: String::new(), sees: 0 };
        session.run(SESSION).await?;
        let version: String;
        (version, session.server) = session
            .value("SELECT @@version, CONCAT_WS(' ', @@server_id, @@hostname, @@port)")
            .await?;
        if version.contains("MariaDB") {
            session.flavor = Flavor::Mariadb;
        } else {
            session.run(MYSQL_SESSION).await?;
        }
        Ok(session)
    }

    /// The rows of the last of these statements that gives any.
    pub async fn try_rows<T: FromRow + Send + 'static>(
        &mut self,
        patience: Duration,
        statements: &str,
    ) -> Result<Vec<T>, Failure> {
        within(patience, async {
            let (mut results, mut rows) = (self.connection.query_iter(statements).await?, vec![]);
            // The error of a later statement shows only when its result is read.
            while !results.is_empty() {
                let found = results.try_collect::<T>().await?;
                rows = if found.is_empty() { rows } else { found };
            }
            results.drop_result().await?;
            let unreadable =
                |_| Failure::Broken(format!("the answer to `{statements:.60}` is odd"));
            rows.into_iter().map(|row| row.map_err(unreadable)).collect::<Result<_, Failure>>()
        })
        .await
    }

    pub async fn rows<T: FromRow + Send + 'static>(&mut self, query: &str) -> Result<Vec<T>> {
        self.try_rows(PATIENCE, query).await.map_err(|failure| failure.at(&self.address))
    }

    pub async fn value<T: FromRow + Send + 'static>(&mut self, query: &str) -> Result<T> {
        let missing = || Failure::Broken(format!("`{query:.60}` gave no row"));
        self.rows(query).await?.pop().ok_or_else(|| missing().at(&self.address))
    }

    pub async fn run(&mut self, statements: &str) -> Result<()> {
        self.rows::<mysql_async::Row>(statements).await.map(drop)
    }
}

fn options(address: &Address) -> OptsBuilder {
    OptsBuilder::default()
        .ip_or_hostname(&address.host)
        .tcp_port(address.port)
        .socket(address.socket.as_ref().map(|path| path.to_string_lossy()))
        .prefer_socket(false)
        .user(Some(&address.user))
        .pass(address.password.as_ref())
        .db_name(Some(&address.database))
        .tcp_keepalive(Some(PATIENCE))
        .max_allowed_packet(Some(MAX_PACKET_BYTES))
        .stmt_cache_size(128)
}

fn tls_options(address: &Address) -> Result<Option<SslOpts>> {
    let (mode, options) = (address.tls.mode, SslOpts::default());
    Ok(match mode {
        TlsMode::Disable => None,
        TlsMode::Prefer | TlsMode::Require => Some(options.with_danger_accept_invalid_certs(true)),
        TlsMode::VerifyCa | TlsMode::VerifyFull => {
            // The library fails on any authority that it cannot parse, and a system's may hold one.
            let mut authorities = address.tls.authorities()?;
            authorities.retain(|one| rustls::RootCertStore::empty().add(one.clone()).is_ok());
            let roots = authorities.iter().map(|one| one.to_vec().into()).collect();
            let options = options.with_root_certs(roots).with_disable_built_in_roots(true);
            Some(options.with_danger_skip_domain_validation(mode == TlsMode::VerifyCa))
        }
    })
}

fn explain(failure: Failure, address: &Address) -> Error {
    let (user, database) = (&address.user, quote(&address.database));
    let (cause, fix) = match &failure {
        Failure::Refused(error) => (&error.message, match error.code {
            code::LOGIN_DENIED | code::HOST_DENIED => {
                "check the URL's user and password, and the host and TLS that the account requires".into()
            }
            code::DATABASE_DENIED => format!("run: GRANT SELECT ON {database}.* TO {};", quote(user)),
            code::NO_DATABASE => "correct the name at the end of the URL".into(),
            code::TLS_NEEDED => "add ?sslmode=require to the URL".into(),
            _ => return failure.at(address),
        }),
        Failure::Broken(cause) if cause.contains("certificate") => {
            (cause, "name its authority with ?sslrootcert=FILE, and the host as the certificate does".into())
        }
        Failure::Broken(cause) if cause.contains(&DriverError::NoClientSslFlagFromServer.to_string()) => {
            (&"it offers no TLS".into(), "give it a certificate, or use ?sslmode=prefer".into())
        }
        Failure::Broken(cause) if cause.contains("Unknown authentication plugin") => {
            // The server has not yet said what it is, but these plugins are MariaDB's.
            let is_mariadb = ["ed25519", "parsec", "dialog", "gssapi"].iter().any(|name| cause.contains(name));
            let plugin = if is_mariadb { "" } else { " WITH caching_sha2_password" };
            let fix = format!("run: ALTER USER {} IDENTIFIED{plugin} BY '<its password>';", quote(user));
            (&cause.trim_end_matches('.').into(), fix)
        }
        Failure::Broken(cause) => {
            return Error::Transient(format!("{address} cannot be reached: {cause}; check that it runs, and the URL"));
        }
    };
    Error::Blocked(format!("cannot log in to {address}: {cause}; {fix}"))
}

pub(super) struct Pool {
    pub address: Arc<Address>,
    idle: Mutex<Vec<Session>>,
    room: Arc<Semaphore>,
    gives_way: bool,
}

/// Dropping it closes the session, whose state is then unknown.
pub(super) struct Lease {
    pub session: Session,
    _room: OwnedSemaphorePermit,
}

impl Pool {
    pub fn new(address: &Address, size: usize) -> Self {
        let room = Arc::new(Semaphore::new(size));
        Self { address: Arc::new(address.clone()), idle: Mutex::default(), room, gives_way: false }
    }

    /// Its statements soon fail on a locked table, so that those who wait for one cannot keep every session.
    pub fn giving_way(self) -> Self {
        Self { gives_way: true, ..self }
    }

    async fn open(&self) -> Result<Session> {
        let mut session = Session::open(&self.address).await?;
        if self.gives_way {
            session.run(GIVING_WAY).await?;
        }
        Ok(session)
    }

    /// A session on which `first` has just run, which proves it alive, and the rows of that.
    pub async fn lease<T: FromRow + Send + 'static>(
        &self,
        first: impl Fn(&Session) -> String,
    ) -> Result<(Lease, Vec<T>)> {
        let room = self.room.clone().acquire_owned().await.expect("it is never closed");
        let mut reused = self.idle().pop();
        loop {
            let is_new = reused.is_none();
            let mut session = match reused.take() {
                Some(session) => session,
                None => self.open().await?,
            };
            match session.try_rows(PATIENCE, &first(&session)).await {
                Ok(rows) => return Ok((Lease { session, _room: room }, rows)),
                Err(failure) if is_new => return Err(failure.at(&self.address)),
                // What ended one has most likely ended them all.
                Err(_) => self.idle().clear(),
            }
        }
    }

    pub async fn live(&self) -> Result<Lease> {
        Ok(self.lease::<u8>(|_| "DO 0".into()).await?.0)
    }

    pub fn give_back(&self, lease: Lease) {
        self.idle().push(lease.session);
    }

    fn idle(&self) -> std::sync::MutexGuard<'_, Vec<Session>> {
        crate::lock(&self.idle)
    }
}
