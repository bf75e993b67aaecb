//! A database's changed rows, in the order of their commits.

use std::sync::Arc;

use async_trait::async_trait;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::error::Result;
use crate::journal::encode;
use crate::plan::Unlogged;
use crate::value::Value;

pub(crate) struct Following {
    pub feed: Box<dyn Feed>,
    pub position: Position,
    /// Whether the feed holds every change since the saved position. If not, the indexes must be
    /// compared with the tables.
    pub is_continuous: bool,
}

/// After any error, or `None`, it is dropped, and another starts from the saved position.
#[async_trait]
pub(crate) trait Feed: Send {
    /// The committed changes that have arrived, perhaps none; it does not wait for more. `None` if
    /// the schema has changed, so that the source must be connected anew.
    async fn next(&mut self) -> Result<Option<Page>>;

    /// An offset that a page reaches once it follows all that is committed now. If the schema has
    /// changed by now, no page reaches it.
    async fn newest_offset(&mut self) -> Result<u64>;

    /// Says that the last page is safely stored, so the database may forget it.
    fn confirm(&mut self);

    /// Returns when it is worth asking for another page. It may be cancelled.
    async fn pause(&mut self);

    /// About how much log the database keeps for this feed's sake, if it does so at all.
    fn retained_bytes(&self) -> Option<u64> {
        None
    }

    /// Tidies up before the service stops.
    async fn finish(self: Box<Self>);
}

/// A few thousand changes at most, so a large transaction takes many.
pub(crate) struct Page {
    pub changes: Vec<Change>,
    /// Where to resume once these are stored, if that is worth saving. Never within a transaction.
    pub position: Option<Position>,
    /// How far the feed has come, on a scale of its own.
    pub offset: u64,
}

/// A place in a feed, in its source's own terms. Stored in the log.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Position(Vec<u8>);

impl Position {
    pub fn new(place: &impl Serialize) -> Self {
        Self(encode(place))
    }

    /// `None` if another kind of source wrote it.
    pub fn read<T: DeserializeOwned>(&self) -> Option<T> {
        let (place, rest) = postcard::take_from_bytes(&self.0).ok()?;
        rest.is_empty().then_some(place)
    }
}

#[derive(Debug, Clone)]
pub(crate) enum Change {
    Row(RowChange),
    /// Rows of this table have changed, and the log does not say which.
    Unlogged {
        table: String,
        cause: Unlogged,
        committed_ms: Option<i64>,
    },
}

/// A row that was inserted, updated or deleted.
#[derive(Debug, Clone)]
pub(crate) struct RowChange {
    pub shape: Arc<Shape>,
    pub before: Option<Vec<Value>>,
    pub after: Option<Vec<Value>>,
    /// Of an update whose old row is known: the places in `Shape::compared` that differ.
    pub changed: Option<SmallVec<u16, 8>>,
    /// Since 1970, if the log says.
    pub committed_ms: Option<i64>,
    /// Whether it is as a source's `tail` gives it, and so of no use to an index.
    pub is_shown: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Shape {
    /// As the catalog names it.
    pub table: String,
    /// The columns whose values the change carries.
    pub columns: Vec<String>,
    /// The columns that the log holds. Any other may have changed whenever one of these has.
    pub compared: Vec<String>,
}

impl Change {
    pub fn table(&self) -> &str {
        match self {
            Self::Row(row) => &row.shape.table,
            Self::Unlogged { table, .. } => table,
        }
    }
}

/// What a feed's changes carry.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Detail {
    /// The watched columns, as keys and links.
    Links,
    /// Every column, as JSON.
    Rows,
    /// Each change comes twice.
    Both,
}

impl Detail {
    pub fn of_following(shows: bool) -> Self {
        if shows { Self::Both } else { Self::Links }
    }

    /// `is_shown`, for each time that a change comes.
    pub fn forms(self) -> &'static [bool] {
        match self {
            Self::Links => &[false],
            Self::Rows => &[true],
            Self::Both => &[false, true],
        }
    }
}
