//! The generations of one index in its sink, and which of them has the name that readers use.

use std::collections::BTreeSet;
use std::sync::Arc;

use async_trait::async_trait;

use super::embedded::EmbeddedShelf;
use super::engine::{Client, Owner};
use super::meilisearch::Meilisearch;
use super::opensearch::OpenSearch;
use super::{Deputy, Field, IndexReader, Sink, SinkError};
use crate::config::{Config, EngineKind, IndexConfig, Placement};
use crate::data_dir::index_folder;
use crate::error::Error;

/// Generations are numbered from 1. The caller never lets `survey` and `serve` overlap.
#[async_trait]
pub(crate) trait Shelf: Send + Sync {
    /// The two sides of a generation, which its first session creates. It makes no request.
    fn generation(self: Arc<Self>, number: u32) -> (Arc<dyn Sink>, Arc<dyn IndexReader>);

    /// What readers see.
    fn reader(&self) -> Arc<dyn IndexReader>;

    /// `None` unless the sink can be shared safely.
    fn deputy(&self) -> Option<Arc<dyn Deputy>> {
        None
    }

    async fn survey(&self, vouch: &Vouch) -> Result<Survey, SinkError>;

    /// Gives a generation the readers' name in one step, unless it has that. A stranger loses the
    /// name only if this `adopts`, and keeps its documents even then.
    ///
    /// After [`SinkError::Unavailable`] it may or may not have happened; after any other error, not.
    async fn serve(&self, number: u32, adopts: bool, vouch: &Vouch) -> Result<(), SinkError>;

    /// Deletes a generation if it exists, is this deployment's, and is not the readers'.
    async fn delete(&self, number: u32, vouch: &Vouch) -> Result<(), SinkError>;

    /// Tries what the other calls and the sessions would need, and changes nothing. Returns advice.
    async fn check(&self, fields: &[Field]) -> Result<Vec<String>, SinkError>;
}

pub(crate) struct Survey {
    pub holder: Holder,
    /// This deployment's generations.
    pub own: BTreeSet<u32>,
    /// No higher number is in use, by anyone.
    pub last_number: u32,
}

/// Who has the readers' name.
pub(crate) enum Holder {
    Nobody,
    Generation(u32),
    /// With the refusal to touch it.
    Stranger(SinkError),
}

/// Why a copy is to be used though it was filled from a database at another address.
#[derive(Debug, Clone, Default)]
pub(crate) struct Vouch {
    /// The identities of the copies that the log has followed.
    pub known: Vec<String>,
    pub force: bool,
}

impl Vouch {
    /// For looking only.
    pub const ANY: Self = Self { known: Vec::new(), force: true };

    pub fn covers(&self, copy: &str) -> bool {
        self.force || self.known.iter().any(|identity| identity.split(' ').next() == Some(copy))
    }
}

/// It makes no request.
pub(crate) fn shelf(config: &Config, index: &IndexConfig) -> Result<Arc<dyn Shelf>, Error> {
    let Some(Placement { sink, mapping }) = &index.placement else {
        let folder = index_folder(&config.data_dir, &index.name);
        return Ok(Arc::new(EmbeddedShelf::new(folder, index.share.memory as usize / 2)));
    };
    let (client, owner) = (Client::new(sink)?, Owner::of(config, index));
    let (name, mapping) = (index.name.clone(), mapping.clone());
    Ok(match sink.kind {
        EngineKind::OpenSearch => Arc::new(OpenSearch::new(client, name, owner, mapping)),
        EngineKind::Meilisearch => Arc::new(Meilisearch::new(client, name, owner, mapping)),
    })
}
