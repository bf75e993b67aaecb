//! What all search engines have in common as sinks: the HTTP client, who owns an index, sessions,
//! and the size of requests. An engine adds its own calls, as an [`Engine`] and a [`Writer`].

mod batches;
mod bookmark;
mod client;
pub(super) mod envelope;
mod fields;
pub(super) mod search;
mod session;

use std::sync::Arc;

use async_trait::async_trait;
use sha2::{Digest, Sha256};

use super::meilisearch::Meilisearch;
use super::opensearch::OpenSearch;
use super::{Expectation, IndexReader, SinkError, Write};
use crate::config::{Config, EngineKind, IndexConfig, Location, Placement};
use crate::error::Error;
pub(crate) use bookmark::Bookmark;
pub(super) use client::{Answer, Client, Fault};
pub(crate) use fields::Field;
pub(crate) use session::EngineSink;

pub(super) type Result<T, E = SinkError> = std::result::Result<T, E>;

/// One index in one engine.
#[async_trait]
pub(crate) trait Engine: Send + Sync {
    /// Finds the index or creates it, and brings its mapping up to date.
    async fn open(&self, expectation: &Expectation) -> Result<Box<dyn Writer>>;

    /// Tries what `open` and the writer would need, and changes nothing. Returns advice.
    async fn check(&self, fields: &[Field]) -> Result<Vec<String>>;

    fn reader(&self) -> Arc<dyn IndexReader>;
}

/// One copy of an index. Once that is gone, calls fail with [`SinkError::Lost`].
#[async_trait]
pub(crate) trait Writer: Send + Sync {
    /// Differs between copies of the index, and between mappings.
    fn identity(&self) -> String;

    /// Sends these writes at once. Those that it finds no fault with are durable.
    async fn send(&self, writes: &[Write]) -> Result<Sent>;

    /// Makes all that was sent searchable.
    async fn refresh(&self) -> Result<()>;

    async fn probe(&self) -> Result<()>;

    /// As [`Session::preferred_bytes`](super::Session::preferred_bytes).
    fn preferred_bytes(&self) -> usize;
}

/// What an engine said to some writes.
pub(crate) enum Sent {
    /// Those that failed, each with its place.
    Judged(Vec<(usize, Failure)>),
    TooLarge,
    /// One of them spoils them all, for this reason.
    Spoiled(String),
}

pub(crate) enum Failure {
    /// The document is at fault.
    Rejected(String),
    /// The engine is.
    Passing(SinkError),
}

/// It makes no request.
pub(crate) fn connect(
    config: &Config,
    index: &IndexConfig,
    Placement { sink, mapping }: &Placement,
) -> Result<Arc<dyn Engine>, Error> {
    let (client, owner) = (Client::new(sink)?, Owner::of(config, index));
    let (name, mapping) = (index.name.clone(), mapping.clone());
    Ok(match sink.kind {
        EngineKind::OpenSearch => Arc::new(OpenSearch::new(client, name, owner, mapping)),
        EngineKind::Meilisearch => Arc::new(Meilisearch::new(client, name, owner, mapping)),
    })
}

/// Who created an index. It is stored with the index, so a lost `data_dir` loses no claim.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Owner {
    pub deployment: String,
    /// A digest of the database's address. Most deployments keep the default name, and this keeps
    /// one on a test database from filling the index of one in production.
    pub database: String,
}

impl Owner {
    fn of(config: &Config, index: &IndexConfig) -> Self {
        let sources = config.sources.iter().filter(|source| source.name == index.source);
        let addresses = sources.map(|source| match &source.location {
            Location::Sqlite(path) => format!("{:?}", path.canonicalize().as_ref().unwrap_or(path)),
            server => server.to_string(),
        });
        Self {
            deployment: config.name.clone(),
            database: short_digest(&String::from_iter(addresses)),
        }
    }

    /// Refuses an index that another deployment created, or that has no owner.
    pub fn require_deployment(&self, found: Option<&Self>, index: &str) -> Result<(), String> {
        let whose = match found {
            Some(found) if found.deployment == self.deployment => return Ok(()),
            Some(found) => format!("belongs to the rea named `{}`", found.deployment),
            None => "was not created by rea".into(),
        };
        Err(format!(
            "`{index}` exists and {whose}, so it is left alone; give the index another name in \
             rea.toml, or delete `{index}` in the engine"
        ))
    }

    /// What there is to say if the index was filled from another address.
    pub fn doubt(&self, found: &Self, index: &str) -> Option<String> {
        (found.database != self.database).then(|| {
            format!(
                "`{index}` was created by a rea named `{}` for a database at another address, so only \
                 the data_dir that has followed it may go on; set another `name` and index name in \
                 rea.toml or, if the database has moved, start with `rea run --force`",
                found.deployment
            )
        })
    }
}

/// Says that what is stored with an index is beyond this version.
pub(super) fn newer_format(index: &str, format: u64) -> String {
    format!("`{index}` has format {format}, newer than this rea's; upgrade rea")
}

/// SHA-256, in hexadecimal.
pub(super) fn digest(text: &str) -> String {
    Sha256::digest(text).iter().map(|byte| format!("{byte:02x}")).collect()
}

/// For telling whether something has changed.
pub(super) fn short_digest(text: &str) -> String {
    digest(text)[..10].into()
}
