//! What a log holds, and the changes that can be made to it.

use serde::{Deserialize, Serialize};

/// The content of an entry: usually a whole batch, as a row costs far more than a byte.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    /// When the work that it stands for began, on any clock that only goes up, below 2^63. Work
    /// derived from an entry keeps its origin, so the oldest one left tells how far all has got.
    pub origin: u64,
    /// How many pieces of work it stands for.
    pub items: u64,
    /// The work itself.
    #[serde(with = "serde_bytes")]
    pub body: Vec<u8>,
}

/// A record in a topic.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Entry {
    /// Above 0, and above that of every earlier entry. Numbers are never used twice.
    pub number: u64,
    /// What was appended.
    pub record: Record,
}

/// Changes that become durable together or not at all, in the order given. No topic may have the
/// name of a space.
#[derive(Debug, Default)]
pub struct Commit(pub(crate) Vec<Change>);

/// A shared log stores these, so their variants keep their order.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Change {
    Append {
        topic: String,
        record: Record,
    },
    Acknowledge {
        topic: String,
        through: u64,
    },
    Put {
        space: String,
        key: String,
        #[serde(with = "serde_bytes")]
        value: Vec<u8>,
    },
    Remove {
        space: String,
        key: String,
    },
    Copy {
        from: String,
        to: String,
    },
    Clear {
        name: String,
    },
}

impl Commit {
    /// Adds an entry to the end of a topic.
    pub fn append(&mut self, topic: &str, record: Record) {
        self.0.push(Change::Append { topic: topic.into(), record });
    }

    /// Removes a topic's entries up to and including the one with this number.
    pub fn acknowledge(&mut self, topic: &str, through: u64) {
        self.0.push(Change::Acknowledge { topic: topic.into(), through });
    }

    /// Removes all that a topic or a space holds.
    pub fn clear(&mut self, name: &str) {
        self.0.push(Change::Clear { name: name.into() });
    }

    /// Sets the value of a key.
    pub fn put(&mut self, space: &str, key: &str, value: Vec<u8>) {
        self.0.push(Change::Put { space: space.into(), key: key.into(), value });
    }

    /// Removes a key, if it is there.
    pub fn remove(&mut self, space: &str, key: &str) {
        self.0.push(Change::Remove { space: space.into(), key: key.into() });
    }

    /// Adds all that a topic or a space holds to another.
    pub fn copy(&mut self, from: &str, to: &str) {
        self.0.push(Change::Copy { from: from.into(), to: to.into() });
    }

    /// Whether it changes nothing.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The topics and spaces that it changes.
    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|change| match change {
            Change::Append { topic: name, .. }
            | Change::Acknowledge { topic: name, .. }
            | Change::Put { space: name, .. }
            | Change::Remove { space: name, .. }
            | Change::Clear { name }
            | Change::Copy { to: name, .. } => name.as_str(),
        })
    }
}
