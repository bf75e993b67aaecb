//! The last stage: where documents are written, and read back from.

pub mod embedded;

use std::sync::Arc;

use async_trait::async_trait;
use serde::Serialize;
use serde_json::value::RawValue;

/// The new state of one document.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Write {
    /// The document's id.
    pub id: String,
    /// The whole document as a JSON object on one line, or `None` to delete it.
    pub json: Option<String>,
}

/// A document that can never be written as it is. The sink keeps what it held under that id.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Rejected {
    /// The document's id.
    pub id: String,
    /// Why, in words for the operator.
    pub reason: String,
}

/// The writing side of one index.
#[async_trait]
pub trait Sink: Send + Sync {
    /// The current session; or a new one, if that has failed.
    async fn session(&self) -> Result<Arc<dyn Session>, SinkError>;

    /// Names this copy of the index. It changes when the index was lost and made anew, which is how
    /// the service learns that it must load it again.
    fn identity(&self) -> String;
}

/// Writes, applied in the order in which they were accepted.
///
/// A session that loses accepted writes has failed for good. So whoever took it before some writes
/// were made, and then commits it without an error, knows that they are durable.
#[async_trait]
pub trait Session: Send + Sync {
    /// Hands over some writes. Those not rejected are accepted, which is not yet durable.
    ///
    /// Calls may overlap if their ids differ. Cancelling one leaves each write accepted or not.
    async fn write(self: Arc<Self>, writes: Vec<Write>) -> Result<Vec<Rejected>, SinkError>;

    /// Returns once every write that was accepted before the call is durable and searchable.
    async fn commit(self: Arc<Self>) -> Result<(), SinkError>;
}

/// The reading side of one index. Each call sees every commit that returned before it.
#[async_trait]
pub trait IndexReader: Send + Sync {
    /// The documents that match `query`, best first.
    async fn search(&self, query: &str, page: Page) -> Result<Hits, SinkError>;

    /// One document.
    async fn get(&self, id: &str) -> Result<Option<Document>, SinkError>;

    /// Up to `limit` ids that follow `after`, in byte order.
    async fn ids(&self, after: Option<&str>, limit: usize) -> Result<Vec<String>, SinkError>;

    /// Up to `limit` documents whose ids follow `after`, in byte order of id. A page of large
    /// documents may be shorter; only an empty one means the end.
    async fn documents(
        &self,
        after: Option<&str>,
        limit: usize,
    ) -> Result<Vec<Document>, SinkError>;

    /// How many documents there are.
    async fn count(&self) -> Result<u64, SinkError>;
}

/// Which of a search's hits to return.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Page {
    /// How many of the best hits to skip.
    pub offset: usize,
    /// How many to return at most.
    pub limit: usize,
}

/// One page of a search's answer.
#[derive(Debug, Serialize)]
pub struct Hits {
    /// How many documents match, on all pages.
    pub total: u64,
    /// This page, best first.
    pub hits: Vec<Hit>,
}

/// A document that matched.
#[derive(Debug, Serialize)]
pub struct Hit {
    /// The document's id.
    pub id: String,
    /// How well it matched; comparable within one search only.
    pub score: f32,
    /// The document, exactly as it was written.
    pub doc: Box<RawValue>,
}

/// A stored document.
#[derive(Debug, Serialize)]
pub struct Document {
    /// The document's id.
    pub id: String,
    /// The document, exactly as it was written.
    pub doc: Box<RawValue>,
}

/// Why a whole call failed.
#[derive(Debug, Clone, thiserror::Error)]
pub enum SinkError {
    /// The query or its paging is wrong; the message names the fix.
    #[error("{0}")]
    BadQuery(String),
    /// The index cannot be read or written now. Nothing is known about the call's writes.
    #[error("{0}")]
    Unavailable(String),
}
