//! Reaching Kafka, and the few calls that rea makes of it. Only [`Kafka::connect`] depends on the
//! cargo feature, so what is built on [`Cluster`] needs no switch of its own.

#[cfg(feature = "kafka")]
pub(crate) mod client;
#[cfg(feature = "kafka")]
pub(crate) mod producer;
mod settings;

use std::ops::Range;
use std::time::Duration;

use async_trait::async_trait;

use crate::LogError;
pub use settings::{Kafka, Mechanism};

/// The most that a record's key and value may take. Brokers refuse a little over a million by default.
pub const MAX_RECORD_BYTES: usize = 900_000;
/// How long a record that is known to be there is waited for.
const READ_WITHIN: Duration = Duration::from_secs(30);

/// A connection to a cluster. Each call gives up after some seconds, and may be cancelled.
#[async_trait]
pub trait Cluster: Send + Sync {
    /// Tells clusters apart, in which the same offset is another record.
    async fn id(&self) -> Result<String, LogError>;

    /// How many partitions a topic has, if it exists.
    async fn partitions(&self, topic: &str) -> Result<Option<u32>, LogError>;

    /// Creates a topic unless it exists, with up to three replicas. Returns how many partitions it has.
    async fn ensure_topic(
        &self,
        topic: &str,
        partitions: u32,
        settings: &[(&str, &str)],
    ) -> Result<u32, LogError>;

    /// The offsets that a partition holds.
    async fn offsets(&self, topic: &str, partition: u32) -> Result<Range<i64>, LogError>;

    /// Returns once all replicas have these records. After an error they may yet have some.
    async fn send(&self, topic: &str, records: &[Outgoing<'_>]) -> Result<(), LogError>;

    /// Deletes the records that come before a place.
    async fn trim(&self, before: &Place) -> Result<(), LogError>;

    /// Reads these partitions, in no group. `name` is what the cluster's ACLs take for its group.
    fn read(&self, name: &str, from: &[Place]) -> Result<Box<dyn Reader>, LogError>;

    /// An error that names the cluster, and what last went wrong with the connection.
    fn error(&self, cause: &str) -> LogError;
}

/// It waits out a broker's absence.
#[async_trait]
pub trait Reader: Send + Sync {
    /// The next record. It fails if that is gone, or may not be read. Cancelling it loses nothing.
    async fn next(&self) -> Result<Message, LogError>;

    /// Where it goes on, in those partitions that it has read from. That can be beyond the last record
    /// that it gave, as a transaction's end takes an offset too.
    fn positions(&self) -> Vec<Place>;
}

/// Where a record is.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Place {
    /// Its topic.
    pub topic: String,
    /// Its partition.
    pub partition: u32,
    /// Its offset.
    pub offset: i64,
}

/// A record that was read.
#[derive(Debug, Clone)]
pub struct Message {
    /// Where it is.
    pub place: Place,
    /// Its key.
    pub key: Option<Vec<u8>>,
    /// `None` for a tombstone.
    pub value: Option<Vec<u8>>,
}

/// A record to be sent.
#[derive(Debug, Clone, Copy, Default)]
pub struct Outgoing<'a> {
    /// Without one the key decides, as it does in Kafka's Java client.
    pub partition: Option<u32>,
    /// Its key.
    pub key: Option<&'a [u8]>,
    /// `None` for a tombstone.
    pub value: Option<&'a [u8]>,
}

impl<'a> Outgoing<'a> {
    /// One with no key.
    pub fn to(partition: u32, value: &'a [u8]) -> Self {
        Self { partition: Some(partition), key: None, value: Some(value) }
    }
}

impl Place {
    /// In a topic's first partition.
    pub fn first(topic: &str, offset: i64) -> Self {
        Self { topic: topic.into(), partition: 0, offset }
    }
}

/// What a topic's first partition holds at one moment, in order.
pub(crate) struct Scan<'a> {
    cluster: &'a dyn Cluster,
    /// `None` at the end.
    reader: Option<Box<dyn Reader>>,
    end: i64,
}

impl<'a> Scan<'a> {
    pub async fn begin(cluster: &'a dyn Cluster, topic: &str) -> Result<Self, LogError> {
        let Range { start, end } = cluster.offsets(topic, 0).await?;
        let reader = (start < end).then(|| cluster.read(topic, &[Place::first(topic, start)]));
        Ok(Self { cluster, reader: reader.transpose()?, end })
    }

    pub async fn next(&mut self) -> Result<Option<Message>, LogError> {
        let Some(reader) = &self.reader else { return Ok(None) };
        let read = tokio::time::timeout(READ_WITHIN, reader.next()).await;
        let message = read.map_err(|_| self.cluster.error("it does not send its records"))??;
        self.reader.take_if(|_| message.place.offset + 1 >= self.end);
        Ok(Some(message))
    }
}
