//! Durable topics in Kafka: a record for each event, and a consumer group for each subscription.

mod member;
mod record;

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use rdkafka::error::RDKafkaErrorCode;
use rea_bus::SubscribeError;

use super::DurableError;
use super::backend::{Backend, Following};
use super::frame::frames;
use crate::kafka::client::Client;
use crate::kafka::{Cluster, Kafka, Outgoing, Scan};
use crate::{LogError, Record};
use member::Member;

/// Each has a producer to itself, so one that is stuck fills no other's queue.
struct KafkaTopic {
    client: Client,
    name: String,
}

pub(super) async fn topic(settings: &Kafka, name: &str) -> Result<Arc<dyn Backend>, LogError> {
    let client = Client::new(settings)?;
    client.ensure_topic(name, settings.new_partitions(), &[]).await?;
    Ok(Arc::new(KafkaTopic { client, name: name.into() }))
}

impl KafkaTopic {
    fn group(&self, subscription: &str) -> String {
        format!("{}.{subscription}", self.name)
    }

    fn letters_topic(&self, subscription: &str) -> String {
        format!("{}.dead", self.group(subscription))
    }
}

#[async_trait]
impl Backend for KafkaTopic {
    /// The cluster's retention is the limit, so there is always room.
    async fn append(&self, pieces: Vec<Record>, _: bool) -> Result<(), DurableError> {
        let frames = Vec::from_iter(pieces.iter().flat_map(|piece| frames(&piece.body)));
        let keys = record::Keys::of(&frames);
        let events = frames.iter().zip(keys.iter());
        Ok(self.client.producer.send(&self.name, events, record::write).await?)
    }

    async fn follow(
        self: Arc<Self>,
        subscription: &str,
    ) -> Result<Box<dyn Following>, DurableError> {
        Ok(Box::new(Member::join(&self.client, &self.name, &self.group(subscription))?))
    }

    async fn forget(&self, subscription: &str) -> Result<(), DurableError> {
        let (group, (admin, options)) = (self.group(subscription), self.client.admin()?);
        let failed = |cause: String| {
            self.client.error(&format!("group `{group}` cannot be deleted: {cause}"))
        };
        let deleted = admin
            .delete_groups(&[&group], &options)
            .await
            .map_err(|error| failed(error.to_string()))?;
        match deleted.into_iter().find_map(Result::err) {
            None | Some((_, RDKafkaErrorCode::GroupIdNotFound)) => Ok(()),
            Some((_, RDKafkaErrorCode::NonEmptyGroup)) => {
                Err(SubscribeError::NameInUse(group.clone()).into())
            }
            Some((_, code)) => Err(failed(code.to_string()).into()),
        }
    }

    async fn change_letters(
        &self,
        subscription: &str,
        changes: &[(String, Option<Vec<u8>>)],
    ) -> Result<(), LogError> {
        let topic = self.letters_topic(subscription);
        self.client.ensure_topic(&topic, 1, &[("cleanup.policy", "compact")]).await?;
        let records = changes.iter().map(|(key, letter)| Outgoing {
            partition: Some(0),
            key: Some(key.as_bytes()),
            value: letter.as_deref(),
        });
        self.client.send(&topic, &Vec::from_iter(records)).await
    }

    async fn letters(
        &self,
        subscription: &str,
        most: u32,
    ) -> Result<Vec<(String, Vec<u8>)>, LogError> {
        let (topic, mut letters) = (self.letters_topic(subscription), BTreeMap::new());
        if self.client.partitions(&topic).await?.is_some() {
            let mut scan = Scan::begin(&self.client, &topic).await?;
            while let Some(message) = scan.next().await? {
                let key = String::from_utf8_lossy(&message.key.unwrap_or_default()).into_owned();
                match message.value {
                    Some(letter) => letters.insert(key, letter),
                    None => letters.remove(&key),
                };
            }
        }
        Ok(letters.into_iter().take(most as usize).collect())
    }
}
