//! `rea.toml`: what it may say, and where it said it.

mod kafka;
mod location;
mod pull;
mod read;
mod section;
mod sinks;
mod sources;
mod starter;
mod tenants;
mod upkeep;

use std::fmt;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rea_log::kafka::Kafka;
use serde::{Deserialize, Serialize};

use crate::error::{Error, suggest};
pub(crate) use location::{Address, Location, Servers};
pub(crate) use pull::{Api, Pull, RuleConfig};
pub(crate) use sinks::{Credentials, EngineKind, Placement, SinkConfig};
pub(crate) use sources::{Format, Messages, Publishing};
pub use starter::starter;
pub(crate) use tenants::{Budget, DEFAULT_LOG_LINES, MAX_CONNECTIONS, Share};
pub use tenants::{TenantConfig, Token};
pub(crate) use upkeep::{Cleanup, Schedule, Upkeep};

/// The source of an index that follows no database. No name in the file can be this.
pub(crate) const NO_SOURCE: &str = "~";

/// A whole configuration. Its settings are checked; its tables and columns are not yet.
#[derive(Debug, Clone, PartialEq)]
pub struct Config {
    /// Keeps deployments apart that share a database.
    pub name: String,
    /// Where the HTTP API listens.
    pub listen: SocketAddr,
    /// Whether a proxy in front provides TLS, which listening beyond loopback requires.
    pub behind_tls_proxy: bool,
    /// Where the log, the embedded indexes and the token are kept.
    pub data_dir: PathBuf,
    /// Opens everything. Without one, it is drawn and kept in the `data_dir`.
    pub token: Option<Token>,
    /// Opens every index, for reading only.
    pub read_token: Option<Token>,
    /// The teams that have indexes of their own.
    pub tenants: Vec<TenantConfig>,
    /// The file itself, and the mapping files that it names.
    pub files: Vec<PathBuf>,
    /// Where the log is kept, unless that is the `data_dir` alone.
    pub(crate) kafka: Option<Kafka>,
    pub(crate) sources: Vec<SourceConfig>,
    pub(crate) indexes: Vec<IndexConfig>,
    /// The names of the indexes that `only` has taken out.
    pub(crate) left_out: Vec<String>,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct SourceConfig {
    pub name: String,
    pub location: Location,
    /// What tells of its changes, if not its own log.
    pub messages: Option<Messages>,
    pub publishing: Option<Publishing>,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct IndexConfig {
    pub name: String,
    pub definition: Definition,
    /// `None` for the embedded index.
    pub placement: Option<Placement>,
    pub upkeep: Upkeep,
    pub pull: Option<Pull>,
    /// `None` without a tenant.
    pub budget: Option<Budget>,
    pub share: Share,
}

/// What an index's documents are made of. Each generation's is stored, and outlives an edit.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Definition {
    Tables {
        source: String,
        root: Box<NodeConfig>,
    },
    /// They are pulled or pushed. How, the file says for all generations alike.
    Supplied,
}

impl Definition {
    pub fn source<'a>(&'a self, index: &'a IndexConfig) -> &'a str {
        match self {
            Self::Tables { source, .. } => source,
            Self::Supplied => {
                index.pull.as_ref().and_then(|pull| pull.source.as_deref()).unwrap_or(NO_SOURCE)
            }
        }
    }
}

impl IndexConfig {
    pub fn source(&self) -> &str {
        self.definition.source(self)
    }

    /// Whether its owner can say which documents there are.
    fn can_list(&self) -> bool {
        self.pull
            .as_ref()
            .is_some_and(|pull| pull.api.as_ref().is_none_or(|api| api.ids_url.is_some()))
    }
}

/// One table's part in a document.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct NodeConfig {
    pub table: Text,
    pub fields: Option<Vec<Text>>,
    pub computed: Vec<(Text, Text)>,
    pub filter: Option<Text>,
    pub order_by: Option<Text>,
    pub relations: Vec<RelationConfig>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct RelationConfig {
    pub name: Text,
    pub is_many: bool,
    /// The parent's columns, each with its match in the next table.
    pub on: Option<Vec<(Text, Text)>>,
    pub through: Option<Text>,
    /// The `through` table's columns, each with its match in this relation's table.
    pub through_on: Option<Vec<(Text, Text)>>,
    pub node: NodeConfig,
}

/// A string from the file, which remembers its line for errors that are found later.
#[derive(Debug, Clone, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct Text {
    pub text: String,
    #[serde(skip, default = "Place::before_an_edit")]
    place: Place,
}

impl PartialEq for Text {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text
    }
}

impl Text {
    pub fn error(&self, message: impl Into<String>) -> ConfigError {
        self.place.error(message)
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
struct Place {
    file: Arc<Path>,
    line: Option<usize>,
}

impl Place {
    fn before_an_edit() -> Self {
        Self { file: Path::new("its earlier definition").into(), line: None }
    }

    fn error(&self, message: impl Into<String>) -> ConfigError {
        ConfigError { place: self.clone(), message: message.into() }
    }
}

/// A mistake in the configuration. It names the line and never quotes it, as it may hold a secret.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ConfigError {
    place: Place,
    message: String,
}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { place: Place { file, line }, message } = self;
        match line {
            Some(line) => write!(f, "{}:{line}: {message}", file.display()),
            None => write!(f, "{}: {message}", file.display()),
        }
    }
}

impl std::error::Error for ConfigError {}

impl Config {
    /// Reads a file. `${NAME}` in its settings comes from the environment.
    pub fn load(path: &Path) -> Result<Self, ConfigError> {
        let text = std::fs::read_to_string(path).map_err(|error| {
            let fix = match error.kind() {
                std::io::ErrorKind::InvalidData => "save it as UTF-8",
                _ => "write one with `rea init URL --table TABLE`, or name another with --config",
            };
            Place { file: path.into(), line: None }.error(format!("cannot be read: {error}; {fix}"))
        })?;
        Self::parse(&text, path)
    }

    /// As [`load`](Self::load), for text that stands in for the file at `path`.
    pub fn parse(text: &str, path: &Path) -> Result<Self, ConfigError> {
        read::config(text, path)
    }

    /// Leaves out all but these tenants and their indexes.
    pub fn only(mut self, tenants: &[String]) -> Result<Self, Error> {
        let names = tenants.iter().map(|name| Ok(self.tenant(name)?.name.clone()));
        let names = names.collect::<Result<Vec<_>, Error>>()?;
        self.tenants.retain(|tenant| names.contains(&tenant.name));
        let is_out = |index: &mut IndexConfig| {
            index.budget.as_ref().is_none_or(|it| !names.contains(&it.tenant))
        };
        self.left_out.extend(self.indexes.extract_if(.., is_out).map(|index| index.name));
        Ok(self)
    }

    /// Whether [`only`](Self::only) has left out some indexes.
    pub fn is_partial(&self) -> bool {
        !self.left_out.is_empty()
    }

    /// Fails, with a suggestion, unless the file defines this tenant.
    pub fn tenant(&self, name: &str) -> Result<&TenantConfig, Error> {
        self.tenants.iter().find(|tenant| tenant.name.eq_ignore_ascii_case(name)).ok_or_else(|| {
            let fix = suggest(name, self.tenants.iter().map(|tenant| tenant.name.as_str()));
            Error::Invalid(format!("there is no tenant `{name}`; {fix}"))
        })
    }

    /// The names of a tenant's indexes.
    pub fn indexes_of_tenant(&self, tenant: &str) -> impl Iterator<Item = &str> {
        let is_its =
            move |index: &&IndexConfig| index.budget.as_ref().is_some_and(|it| it.tenant == tenant);
        self.indexes.iter().filter(is_its).map(|index| index.name.as_str())
    }

    /// The indexes' names, in the order of the file.
    pub fn index_names(&self) -> impl Iterator<Item = &str> {
        self.indexes.iter().map(|index| index.name.as_str())
    }

    /// Fails, with a suggestion, unless the file defines this index.
    pub fn require_index(&self, name: &str) -> Result<(), Error> {
        self.index(name).map(drop)
    }

    pub(crate) fn index(&self, name: &str) -> Result<&IndexConfig, Error> {
        self.indexes.iter().find(|index| index.name == name).ok_or_else(|| {
            let fix = suggest(name, self.index_names());
            Error::Invalid(format!("there is no index `{name}`; {fix}"))
        })
    }

    /// Fails if going on under an `edited` file would take a restart.
    pub fn require_compatible(&self, edited: &Self) -> Result<(), Error> {
        let fixed = |it: &Self| {
            (it.name.clone(), it.listen, it.behind_tls_proxy, it.data_dir.clone(), it.kafka.clone())
        };
        if fixed(self) == fixed(edited) {
            return Ok(());
        }
        Err(Error::Invalid(
            "`name`, `listen`, `behind_tls_proxy`, `data_dir` and [log] are read only at the start; undo \
             that edit, or restart rea"
                .into(),
        ))
    }

    /// Whether the log is kept in Kafka, where another process may be using it.
    pub fn shares_its_log(&self) -> bool {
        self.kafka.is_some()
    }

    /// The sources that some index is built from.
    pub(crate) fn used_sources(&self) -> impl Iterator<Item = &SourceConfig> {
        self.sources.iter().filter(|source| self.indexes_of(source).next().is_some())
    }

    pub(crate) fn indexes_of(&self, source: &SourceConfig) -> impl Iterator<Item = &IndexConfig> {
        self.indexes.iter().filter(|index| index.source() == source.name)
    }
}
