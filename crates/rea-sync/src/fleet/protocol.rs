//! The topics between a capturing process and its workers, and what is said in them.

use std::collections::BTreeSet;
use std::time::Duration;

use rea_log::kafka::{Cluster, Message, Outgoing, Place};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::config::{Config, Definition};
use crate::error::{Error, Result};
use crate::journal::encode;
use crate::sink::Rejected;
use crate::source::Position;

/// The first byte of each record. Those with another are passed over, so processes of two versions
/// wait for each other rather than misread. Raise it on any change here, or to a sink's permit.
const VERSION: u8 = 1;
/// Nothing in these topics matters for longer than it takes to read it.
const RETENTION: [(&str, &str); 2] = [("retention.ms", "3600000"), ("segment.ms", "3600000")];

/// A worker says this often that it is there.
pub(super) const BEAT: Duration = Duration::from_secs(1);
/// One that has not for this long is taken to be gone.
pub(super) const SILENCE: Duration = Duration::from_secs(6);

/// A worker, from when it has taken some partitions until it takes others.
pub(super) type Tenure = u64;

#[derive(Clone)]
pub(super) struct Topics {
    pub prefix: String,
    /// Of [`Beat`]s.
    pub workers: String,
    /// Of [`Reply`]s.
    pub answers: String,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(super) struct Beat {
    pub worker: u64,
    pub name: String,
    pub tenure: Tenure,
    /// It is the `nth` of `of` workers, and reads each partition whose number leaves that remainder.
    /// `None` until it reads any.
    pub share: Option<(u32, u32)>,
    pub indexes: BTreeSet<String>,
    /// The jobs that it has read, and not answered.
    pub jobs: BTreeSet<u64>,
    pub is_leaving: bool,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Job {
    pub number: u64,
    pub tenure: Tenure,
    pub index: String,
    pub is_live: bool,
    pub order: Order,
}

/// All that a worker needs beyond its own file, which has the addresses and the secrets.
#[derive(Serialize, Deserialize)]
pub(crate) struct Order {
    pub definition: Definition,
    /// Digests of the database's address, and of its schema as the capturing process has read it.
    pub database: String,
    pub footing: String,
    /// The commits that a read must see.
    pub told: Position,
    pub permit: Vec<u8>,
    pub ids: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Reply {
    pub job: u64,
    pub answer: Answer,
}

/// The first `reached` ids are written, but for those that have failed or are `unwritten`.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Answer {
    pub reached: usize,
    pub failed: Vec<Rejected>,
    pub unwritten: Vec<String>,
    pub problem: Option<Error>,
    pub receipt: Option<Vec<u8>>,
}

impl Beat {
    pub fn reads(&self, index: &str, partition: u32) -> bool {
        self.share.is_some_and(|(nth, of)| partition.checked_rem(of) == Some(nth))
            && self.indexes.contains(index)
    }
}

impl Topics {
    pub fn of(config: &Config) -> Self {
        let prefix = super::prefix(config);
        Self { workers: format!("{prefix}.workers"), answers: format!("{prefix}.answers"), prefix }
    }

    /// Live changes travel apart, so that they never queue behind a load.
    pub fn jobs(&self, index: &str, is_live: bool) -> String {
        format!("{}.index.{index}.{}", self.prefix, if is_live { "live" } else { "bulk" })
    }
}

/// Creates a topic unless it exists. Returns how many partitions it has.
pub(super) async fn ensure(cluster: &dyn Cluster, topic: &str, partitions: u32) -> Result<u32> {
    Ok(cluster.ensure_topic(topic, partitions, &RETENTION).await?)
}

/// Where the next record of a partition will be.
pub(super) async fn end_of(cluster: &dyn Cluster, topic: &str, partition: u32) -> Result<Place> {
    Ok(Place {
        topic: topic.into(),
        partition,
        offset: cluster.offsets(topic, partition).await?.end,
    })
}

pub(super) async fn send(
    cluster: &dyn Cluster,
    topic: &str,
    partition: u32,
    said: &(impl Serialize + Sync),
) -> Result<()> {
    Ok(cluster.send(topic, &[Outgoing::to(partition, &encode(&(VERSION, said)))]).await?)
}

pub(super) fn read<T: DeserializeOwned>(message: &Message) -> Option<T> {
    postcard::from_bytes(message.value.as_deref()?.strip_prefix(&[VERSION])?).ok()
}
