//! Where a source's database is, and how to reach it.

use std::collections::BTreeSet;
use std::fmt;
use std::path::{Path, PathBuf};

use percent_encoding::percent_decode_str;
use url::{Host, Url};

use crate::error::suggest;
use crate::tls::{Tls, TlsMode};

const MODES: [(&str, TlsMode); 9] = [
    ("disable", TlsMode::Disable),
    ("prefer", TlsMode::Prefer),
    ("require", TlsMode::Require),
    ("verify-ca", TlsMode::VerifyCa),
    ("verify-full", TlsMode::VerifyFull),
    // MySQL's words for the same.
    ("disabled", TlsMode::Disable),
    ("preferred", TlsMode::Prefer),
    ("required", TlsMode::Require),
    ("verify-identity", TlsMode::VerifyFull),
];

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Location {
    Sqlite(PathBuf),
    Postgres(Servers),
    /// MariaDB too.
    Mysql(Servers),
    /// There is no database, only the messages in these.
    Topics(BTreeSet<String>),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Servers {
    /// Its log is followed.
    pub primary: Address,
    /// Documents are read from this one, if there is one.
    pub replica: Option<Address>,
}

/// It displays as `host:port/database`, and never shows the password.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Address {
    pub host: String,
    pub port: u16,
    /// A Unix socket to use in the host's place: PostgreSQL's folder, or MySQL's file.
    pub socket: Option<PathBuf>,
    pub user: String,
    pub password: Option<String>,
    pub database: String,
    pub tls: Tls,
}

impl Location {
    /// A relative path is taken from `folder`. The error leaves out the URL, for its password.
    pub fn parse(url: &str, folder: &Path) -> Result<Self, String> {
        let (scheme, rest) = url.trim().split_once(':').unwrap_or_default();
        let servers = |port| {
            Address::parse(url, port, folder).map(|primary| Servers { primary, replica: None })
        };
        match scheme.to_lowercase().as_str() {
            "sqlite" => match rest.strip_prefix("//").unwrap_or(rest) {
                "" | ":memory:" => Err("the URL must name a file, as in `sqlite:shop.db`".into()),
                path => Ok(Self::Sqlite(folder.join(path))),
            },
            "postgres" | "postgresql" => servers(5432).map(Self::Postgres),
            "mysql" | "mariadb" => servers(3306).map(Self::Mysql),
            _ => Err("the URL must start with `postgres://`, `mysql://` or `sqlite:`, as in \
                      `postgres://user:password@host/database` or `sqlite:shop.db`"
                .into()),
        }
    }

    /// Whether it is the same database from every machine.
    pub fn is_a_server(&self) -> bool {
        matches!(self, Self::Postgres(_) | Self::Mysql(_))
    }

    /// The database's own name.
    pub fn database(&self) -> String {
        match self {
            Self::Sqlite(path) => path.file_stem().unwrap_or_default().to_string_lossy().into(),
            Self::Postgres(servers) | Self::Mysql(servers) => servers.primary.database.clone(),
            Self::Topics(_) => String::new(),
        }
    }

    /// The same for each way to spell a path. It holds no password.
    pub fn identity(&self) -> String {
        match self {
            Self::Sqlite(path) => format!("{:?}", path.canonicalize().as_ref().unwrap_or(path)),
            other => other.to_string(),
        }
    }

    pub fn with_replica(mut self, replica: Self) -> Result<Self, &'static str> {
        match (&mut self, replica) {
            (Self::Postgres(own), Self::Postgres(other))
            | (Self::Mysql(own), Self::Mysql(other)) => own.replica = Some(other.primary),
            (Self::Sqlite(_), _) => return Err("SQLite has no replicas; remove `read_url`"),
            _ => return Err("`read_url` must be the same kind of database as `url`"),
        }
        Ok(self)
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Sqlite(path) => write!(f, "{path:?}"),
            Self::Postgres(servers) | Self::Mysql(servers) => servers.primary.fmt(f),
            Self::Topics(topics) => write!(f, "topics {topics:?}"),
        }
    }
}

impl Servers {
    /// The one that documents are read from.
    pub fn reading(&self) -> &Address {
        self.replica.as_ref().unwrap_or(&self.primary)
    }
}

impl Address {
    fn parse(url: &str, default_port: u16, folder: &Path) -> Result<Self, String> {
        let form = "write SCHEME://USER:PASSWORD@HOST:PORT/DATABASE, with any `/`, `?`, `#` or `%` \
                    in the password percent-encoded";
        let url = Url::parse(url).map_err(|error| format!("this is no URL ({error}); {form}"))?;
        let decode = |part: &str| percent_decode_str(part).decode_utf8_lossy().into_owned();
        let database = decode(url.path().trim_start_matches('/'));
        // Such a URL was cut in its password, and its other parts may hold the rest of that.
        let is_cut = url.fragment().is_some() || url[url::Position::BeforePath..].contains('@');
        let (Some(host), false) =
            (url.host(), is_cut || url.username().is_empty() || database.is_empty())
        else {
            return Err(format!("the URL must name a user, a host and a database; {form}"));
        };
        let (mut mode, mut ca_file, mut socket) = (None, None, None);
        for (key, value) in url.query_pairs() {
            match &*key {
                "sslmode" | "ssl-mode" => mode = Some(tls_mode(&value)?),
                "sslrootcert" | "ssl-ca" if value == "system" => {
                    mode = mode.or(Some(TlsMode::VerifyFull))
                }
                "sslrootcert" | "ssl-ca" => ca_file = Some(folder.join(&*value)),
                "socket" => socket = Some(folder.join(&*value)),
                _ => {
                    let fix = suggest(&key, ["sslmode", "sslrootcert", "socket"]);
                    return Err(format!("the URL has the unknown parameter `{key}`; {fix}"));
                }
            }
        }
        // Whoever names a CA means it to be used.
        let mode = match (mode, &ca_file) {
            (None, Some(_)) => TlsMode::VerifyFull,
            (Some(TlsMode::Prefer | TlsMode::Require), Some(_)) => TlsMode::VerifyCa,
            (mode, _) => mode.unwrap_or(TlsMode::Prefer),
        };
        Ok(Self {
            host: if let Host::Ipv6(address) = host {
                address.to_string()
            } else {
                host.to_string()
            },
            port: url.port().unwrap_or(default_port),
            tls: Tls { mode: if socket.is_some() { TlsMode::Disable } else { mode }, ca_file },
            socket,
            user: decode(url.username()),
            password: url.password().map(decode),
            database,
        })
    }

    /// What to tell someone whose connection crosses a network to a server that proves nothing.
    pub fn advice(&self) -> Option<String> {
        let is_local = self.socket.is_some()
            || self.host == "localhost"
            || self.host.parse().is_ok_and(|ip: std::net::IpAddr| ip.is_loopback());
        (!is_local && self.tls.mode < TlsMode::VerifyCa).then(|| {
            format!("the identity of {self} is not checked; add ?sslmode=verify-full to its URL")
        })
    }
}

fn tls_mode(name: &str) -> Result<TlsMode, String> {
    let name = name.to_lowercase().replace('_', "-");
    let found = MODES.iter().find(|(known, _)| *known == name);
    found.map(|(_, mode)| *mode).ok_or_else(|| {
        format!("there is no TLS mode `{name}`; {}", suggest(&name, MODES[..5].iter().map(|m| m.0)))
    })
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}/{}", self.host, self.port, self.database.escape_debug())
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn address(url: &str) -> Result<Address, String> {
        Address::parse(url, 5432, Path::new("/etc"))
    }

    #[test]
    fn the_parts_of_a_url_are_decoded() {
        let found = address("postgres://a%40b:p%2F%23@[::1]/my%20shop?sslrootcert=ca.pem").unwrap();
        assert_eq!((&*found.user, found.password.as_deref()), ("a@b", Some("p/#")));
        assert_eq!(found.to_string(), "::1:5432/my shop");
        assert_eq!(
            found.tls,
            Tls { mode: TlsMode::VerifyFull, ca_file: Some("/etc/ca.pem".into()) }
        );
        assert_eq!(
            address("mysql://a@h/d?ssl-mode=VERIFY_CA").unwrap().tls.mode,
            TlsMode::VerifyCa
        );
    }

    #[test]
    fn no_error_shows_any_of_a_password() {
        for password in ["hunter/2", "12/hunter", "12/x?hunter=2", "hunter#2", "hunter?2"] {
            let error = address(&format!("postgres://rea:{password}@host/db")).unwrap_err();
            assert!(!error.contains("hunter"), "{error}");
        }
    }
}
