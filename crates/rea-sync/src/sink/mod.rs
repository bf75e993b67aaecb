//! The last stage: where documents are written, and read back from.

pub mod embedded;
pub(crate) mod engine;
mod meilisearch;
mod opensearch;
mod shelf;
mod syntax;

use std::sync::Arc;
use std::time::Instant;

use async_trait::async_trait;
use futures::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

pub(crate) use engine::{Bookmark, Field};
pub(crate) use shelf::{Holder, Shelf, Survey, Vouch, shelf};

/// For a sink that gives one document to a request.
const GETS_AT_ONCE: usize = 8;

const NOT_SHARED: &str = "this sink cannot keep out a late write, so no worker may write to it";

/// The new state of one document.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Write {
    /// The document's id.
    pub id: String,
    /// The whole document as a JSON object on one line, or `None` to delete it.
    pub json: Option<String>,
}

impl Write {
    /// About how much of a request to an engine it takes.
    pub(crate) fn request_bytes(&self) -> usize {
        const FRAME_BYTES: usize = 112;
        FRAME_BYTES + 2 * self.id.len() + self.json.as_ref().map_or(0, String::len)
    }
}

/// What the service knows of a generation before it writes to it.
#[derive(Debug, Clone, Default)]
pub struct Expectation {
    pub(crate) fields: Vec<Field>,
    pub(crate) bookmark: Bookmark,
    pub(crate) vouch: Vouch,
}

/// A document that can never be written as it is. The sink keeps what it held under that id.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rejected {
    /// The document's id.
    pub id: String,
    /// Why, in words for the operator.
    pub reason: String,
}

/// The writing side of one generation of an index.
#[async_trait]
pub trait Sink: Send + Sync {
    /// Says what later sessions are for. A sink that takes any document has no use for it.
    fn expect(&self, _: Expectation) {}

    /// Lets go of what would keep another sink from opening the same index.
    fn close(&self) {}

    /// The current session; or a new one, if that has failed. An engine's is replaced only after
    /// another call to `expect`, so whoever makes those decides when writing goes on.
    async fn session(&self) -> Result<Arc<dyn Session>, SinkError>;

    /// Names this copy of the index. It changes when the index was lost and made anew, which is how
    /// the service learns that it must load it again. It is that of the latest session.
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

    /// When another commit is worth its cost, for a caller that is in no hurry.
    fn rests_until(&self) -> Option<Instant> {
        None
    }

    /// Lets another process make one write of these ids, through the index's [`Deputy`].
    async fn delegate<'a>(&'a self, _: &[String]) -> Result<Box<dyn Delegation + 'a>, SinkError> {
        Err(SinkError::Refused(NOT_SHARED.into()))
    }

    /// Whether a load should send one request at a time beside live changes, as two could take all the
    /// sink's write threads.
    fn has_few_threads(&self) -> bool {
        false
    }

    /// Makes searchable what others have written.
    async fn reveal(&self) -> Result<(), SinkError> {
        Ok(())
    }

    /// Looks whether the index is still the one that was written to. Returns whether readers use it.
    async fn probe(&self) -> Result<bool, SinkError>;

    /// Whether the index was created with another mapping than it would get now.
    fn is_outdated(&self) -> bool {
        false
    }

    /// How many bytes of documents are worth collecting for one call to `write`.
    fn preferred_bytes(&self) -> usize {
        0
    }
}

/// A write that another process makes. If this is dropped, whatever is still to come of that write is
/// fenced off before the session's next one.
pub trait Delegation: Send + Sync {
    /// For [`Deputy::write`].
    fn permit(&self) -> Vec<u8>;

    /// Whether the permit has been fenced off, for another write's sake.
    fn is_withdrawn(&self) -> bool;

    /// Takes what that has returned, or `None` if the permit was not used.
    fn conclude(self: Box<Self>, receipt: Option<&[u8]>);
}

/// Writes to an index for another process's session.
#[async_trait]
pub trait Deputy: Send + Sync {
    /// As [`Session::write`], and once for each permit. Also returns the receipt.
    async fn write(
        &self,
        permit: &[u8],
        writes: Vec<Write>,
    ) -> (Result<Vec<Rejected>, SinkError>, Vec<u8>);
}

/// The reading side of one index. Each call sees every commit that returned before it.
#[async_trait]
pub trait IndexReader: Send + Sync {
    /// The documents that match `query`, best first.
    async fn search(&self, query: &str, page: Page) -> Result<Hits, SinkError>;

    /// One document.
    async fn get(&self, id: &str) -> Result<Option<Document>, SinkError>;

    /// For each id, its document if there is one.
    async fn get_many(&self, ids: &[String]) -> Result<Vec<Option<Box<RawValue>>>, SinkError> {
        let gets = Vec::from_iter(ids.iter().map(|id| self.get(id)));
        let found = stream::iter(gets).buffered(GETS_AT_ONCE);
        found.map_ok(|found| Some(found?.doc)).try_collect().await
    }

    /// Whether numbers come back as the nearest double, unless they are integers of 64 bits.
    fn rounds_numbers(&self) -> bool {
        false
    }

    /// About `count` ids, from where an earlier page has ended. Paging misses no document that is
    /// there throughout, whoever wrote it.
    async fn ids(&self, from: Option<&str>, count: usize) -> Result<Ids, SinkError>;

    /// Up to `limit` documents whose ids follow `after`, in the sink's own order. A page of large
    /// documents may be shorter; only an empty one means the end.
    async fn documents(
        &self,
        after: Option<&str>,
        limit: usize,
    ) -> Result<Vec<Document>, SinkError>;

    /// How many documents there are.
    async fn count(&self) -> Result<u64, SinkError>;
}

/// One page of a listing.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Ids<Cursor = String> {
    /// There may be none, though another page follows.
    pub ids: Vec<String>,
    /// Where the next page begins, if there is one.
    pub next: Option<Cursor>,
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
    /// As `Unavailable`, until a person does what the message says.
    #[error("{0}")]
    Refused(String),
    /// The session has failed for good, as its copy of the index cannot be found. The identity of the
    /// next one tells whether that is really gone: an engine that is starting may know no index.
    #[error("{0}")]
    Lost(String),
    /// The session has failed for good, as something else has written to its copy, or taken it back.
    /// No new one opens until the bookmark is forgotten, which calls for a load.
    #[error("{0}")]
    Disturbed(String),
    /// Some writes must be made again later. The others were accepted or rejected.
    #[error("{cause}")]
    Partial {
        /// Why, in words for the operator.
        cause: String,
        /// The ids of the writes to make again.
        unwritten: Vec<String>,
        /// As from a call that succeeds.
        rejected: Vec<Rejected>,
    },
}

impl SinkError {
    pub(crate) fn ends_session(&self) -> bool {
        matches!(self, Self::Lost(_) | Self::Disturbed(_))
    }
}
