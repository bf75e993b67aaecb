//! A source's topics, and places in them.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use futures::future::try_join_all;
use rea_log::kafka::{Cluster, Place};

use crate::config::{Format, Messages};
use crate::error::{Error, Result};
use crate::journal::Journal;
use crate::source::Position;

/// A topic, and one of its partitions.
pub(super) type Partition = (String, u32);
/// Where to go on in each. Stored in the log.
pub(super) type Offsets = BTreeMap<Partition, i64>;

#[derive(Clone)]
pub(super) struct Topics {
    pub source: String,
    pub cluster: Arc<dyn Cluster>,
    cluster_id: String,
    pub format: Format,
    /// For the cluster's ACLs.
    pub group: String,
    /// `None` if they are only looked at.
    pub journal: Option<Journal>,
    names: BTreeSet<String>,
    pub partitions: Vec<Partition>,
}

impl Topics {
    pub async fn find(
        source: &str,
        messages: &Messages,
        deployment: &str,
        journal: Option<&Journal>,
    ) -> Result<Self> {
        let topics = Self {
            source: source.into(),
            cluster: messages.kafka.connect()?,
            cluster_id: String::new(),
            format: messages.format,
            group: format!("rea.{deployment}"),
            journal: journal.cloned(),
            names: messages.topics.clone(),
            partitions: Vec::new(),
        };
        Ok(Self {
            partitions: topics.partitions_now().await?,
            cluster_id: topics.cluster.id().await?,
            ..topics
        })
    }

    pub async fn partitions_now(&self) -> Result<Vec<Partition>> {
        let mut all = Vec::new();
        for topic in &self.names {
            let count = self.cluster.partitions(topic).await?.ok_or_else(|| {
                Error::Blocked(format!(
                    "source `{}` has no topic `{topic}` in its Kafka; correct the name, or start what writes it",
                    self.source
                ))
            })?;
            all.extend((0..count).map(|partition| (topic.clone(), partition)));
        }
        Ok(all)
    }

    pub fn position(&self, offsets: &Offsets) -> Position {
        Position::new(&(&self.cluster_id, offsets))
    }

    /// `None` unless it is a position in this cluster.
    pub fn offsets(&self, position: &Position) -> Option<Offsets> {
        let (cluster_id, offsets): (String, _) = position.read()?;
        (cluster_id == self.cluster_id).then_some(offsets)
    }

    pub fn has_no_tail(&self) -> Error {
        Error::Invalid(format!(
            "the changes of source `{}` are in Kafka; read its topics with any Kafka client",
            self.source
        ))
    }

    /// What each partition holds now.
    pub async fn kept(&self) -> Result<BTreeMap<Partition, Range<i64>>> {
        let each = self
            .partitions
            .iter()
            .map(|(topic, partition)| self.cluster.offsets(topic, *partition));
        Ok(self.partitions.iter().cloned().zip(try_join_all(each).await?).collect())
    }

    pub async fn ends(&self) -> Result<Offsets> {
        Ok(self.kept().await?.into_iter().map(|(partition, kept)| (partition, kept.end)).collect())
    }

    /// Where `saved` goes on, and the partitions in which it cannot: those begin with their oldest
    /// message, as do those of which it knows nothing.
    pub async fn resume(&self, saved: &Offsets) -> Result<(Offsets, Vec<Place>)> {
        let (mut offsets, mut gaps) = (Offsets::new(), Vec::new());
        for ((topic, partition), kept) in self.kept().await? {
            let known = saved.get(&(topic.clone(), partition)).copied();
            let lost = known.filter(|offset| !(kept.start..=kept.end).contains(offset));
            gaps.extend(lost.map(|offset| Place { topic: topic.clone(), partition, offset }));
            offsets
                .insert((topic, partition), known.filter(|_| lost.is_none()).unwrap_or(kept.start));
        }
        Ok((offsets, gaps))
    }
}
