//! What all search engines have in common as sinks: the HTTP client, who owns an index, sessions,
//! and the size of requests. An engine adds its own calls, as an [`Engine`] and a [`Writer`].

mod batches;
mod bookmark;
mod client;
pub(super) mod envelope;
mod fields;
pub(super) mod search;
mod session;

use async_trait::async_trait;
use sha2::{Digest, Sha256};

use super::{Delegation, Expectation, SinkError, Vouch, Write};
use crate::config::{Config, IndexConfig, Location};
pub(super) use batches::Batches;
pub(crate) use bookmark::Bookmark;
pub(super) use client::{Answer, Client, Fault};
pub(crate) use fields::Field;
pub(crate) use session::EngineSink;

pub(super) type Result<T, E = SinkError> = std::result::Result<T, E>;

pub(super) const OUTDATED: &str = "its mapping has changed, so `rea run` rebuilds it";

/// One index in one engine.
#[async_trait]
pub(crate) trait Engine: Send + Sync {
    /// Finds a generation, or creates it. The mapping of one that exists is never changed.
    async fn open(&self, generation: u32, expectation: &Expectation) -> Result<Box<dyn Writer>>;
}

#[async_trait]
pub(crate) trait Sender: Send + Sync {
    /// Sends these writes at once. Those that it finds no fault with are durable.
    async fn send(&self, writes: &[Write]) -> Result<Sent>;
}

/// One copy of a generation. Once that is gone, calls fail with [`SinkError::Lost`].
#[async_trait]
pub(crate) trait Writer: Sender {
    /// Differs between copies. Its first word is the one that [`Owner::claim`] takes.
    fn identity(&self) -> String;

    /// As [`Session::is_outdated`](super::Session::is_outdated).
    fn is_outdated(&self) -> bool;

    /// As [`Session::delegate`](super::Session::delegate). `None` if the engine cannot fence.
    async fn delegate<'a>(&'a self, _: &[String]) -> Option<Result<Box<dyn Delegation + 'a>>> {
        None
    }

    /// As [`Session::has_few_threads`](super::Session::has_few_threads).
    fn has_few_threads(&self) -> bool {
        false
    }

    /// Makes all that was sent searchable.
    async fn refresh(&self) -> Result<()>;

    /// As [`Session::probe`](super::Session::probe).
    async fn probe(&self) -> Result<bool>;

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

/// The name in an engine of one of the real indexes behind `index`.
pub(super) fn generation_name(index: &str, number: u32) -> String {
    format!("{index}_rea{number}")
}

/// The reverse of [`generation_name`].
pub(crate) fn generation_in(name: &str) -> Option<(&str, u32)> {
    let (index, number) = name.rsplit_once("_rea")?;
    let number = number.parse().ok()?;
    (generation_name(index, number) == name).then_some((index, number))
}

/// Who created an index. It is stored with the index, so a lost `data_dir` loses no claim.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Owner {
    pub deployment: String,
    /// A digest of the address of the database, or else of the owner's API or the `data_dir`. Most deployments keep the default name, and this keeps
    /// one on a test database from filling the index of one in production.
    pub database: String,
}

impl Owner {
    pub fn of(config: &Config, index: &IndexConfig) -> Self {
        let source = config.sources.iter().find(|source| source.name == index.source());
        let api = index.pull.as_ref().and_then(|pull| pull.api.as_ref());
        let address = match (source.map(|source| &source.location), api) {
            (Some(location), _) => location.identity(),
            (None, Some(api)) => api.url.to_string(),
            (None, None) => Location::Sqlite(config.data_dir.clone()).identity(),
        };
        Self { deployment: config.name.clone(), database: short_digest(&address) }
    }

    /// Refuses an index that has no owner, that another deployment created, or that was filled from
    /// another address unless the log has followed this very `copy`.
    pub fn claim(
        &self,
        found: Option<&Self>,
        index: &str,
        copy: &str,
        vouch: &Vouch,
    ) -> Result<(), String> {
        let found = found.ok_or_else(|| unowned(index))?;
        if found.deployment != self.deployment {
            return Err(taken(index, &format!("belongs to the rea named `{}`", found.deployment)));
        }
        self.doubt(found, index).filter(|_| !vouch.covers(copy)).map_or(Ok(()), Err)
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

pub(super) fn unowned(index: &str) -> String {
    taken(index, "was not created by rea")
}

fn taken(index: &str, whose: &str) -> String {
    format!(
        "`{index}` exists and {whose}, so it is left alone; give the index another name in \
         rea.toml, delete `{index}` in the engine, or take its name with `rea rebuild --adopt`"
    )
}

/// Says that what is stored with an index is beyond this version.
pub(super) fn newer_format(index: &str, format: u64) -> String {
    format!("`{index}` has format {format}, newer than this rea's; upgrade rea")
}

/// SHA-256, in hexadecimal.
pub(super) fn digest(text: impl AsRef<[u8]>) -> String {
    Sha256::digest(text).iter().map(|byte| format!("{byte:02x}")).collect()
}

/// For telling whether something has changed.
pub(crate) fn short_digest(text: impl AsRef<[u8]>) -> String {
    digest(text)[..10].into()
}
