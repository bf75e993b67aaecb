//! A [`Cluster`] through librdkafka.

use std::fmt::Display;
use std::ops::{Deref, Range};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, TopicReplication};
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{Consumer, ConsumerContext, StreamConsumer};
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::{ClientContext, Message as _, Offset, TopicPartitionList};

use super::producer::Producer;
use super::{Cluster, Kafka, Message, Outgoing, Place, Reader};
use crate::{LogError, lock};

pub(crate) const PATIENCE: Duration = Duration::from_secs(5);
const ADMIN_PATIENCE: Duration = Duration::from_secs(20);
const LOOK_AGAIN: Duration = Duration::from_millis(100);
const MAX_REPLICAS: usize = 3;
/// Trouble that is older explains nothing.
const RECENT: Duration = Duration::from_secs(60);
/// A fetch that is waiting holds up partitions that were not in it, and the default is half a second.
pub(crate) const CONSUMER_DEFAULTS: [(&str, &str); 3] = [
    ("fetch.wait.max.ms", "10"),
    ("fetch.queue.backoff.ms", "10"),
    ("queued.max.messages.kbytes", "16384"),
];

/// Closing a client waits for brokers, for ever if they are away. So another thread does that.
pub(crate) struct Background<T: Send + 'static>(Option<T>);

impl<T: Send> Background<T> {
    pub fn new(client: T) -> Self {
        Self(Some(client))
    }
}

impl<T: Send> Deref for Background<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("only dropping takes it")
    }
}

impl<T: Send> Drop for Background<T> {
    fn drop(&mut self) {
        let client = self.0.take();
        drop(
            std::thread::Builder::new().name("rea-kafka-close".into()).spawn(move || drop(client)),
        );
    }
}

/// A call that fails says only that it timed out. Why, librdkafka has said before, and apart from it.
#[derive(Clone)]
pub(crate) struct Troubles {
    brokers: Arc<str>,
    last: Arc<Mutex<Option<(Instant, String)>>>,
}

impl Troubles {
    pub fn explain(&self, what: impl Display) -> LogError {
        let last = lock(&self.last).clone().filter(|(at, _)| at.elapsed() < RECENT);
        let cause = last.map_or_else(|| what.to_string(), |(_, why)| format!("{what} ({why})"));
        LogError::Kafka { brokers: self.brokers.to_string(), cause }
    }

    /// The library's own words would quote the value, which may be a password.
    pub fn of_settings(&self, error: KafkaError) -> LogError {
        match error {
            KafkaError::ClientConfig(_, _, name, _) => self
                .explain(format_args!("the property `{name}` is unknown, or its value is wrong")),
            other => self.explain(other),
        }
    }
}

impl ClientContext for Troubles {
    fn log(&self, _: RDKafkaLogLevel, facility: &str, line: &str) {
        match facility {
            "OFFSET" => tracing::warn!("Kafka at {}: {line}", self.brokers),
            _ => tracing::debug!("Kafka at {}: {line}", self.brokers),
        }
    }

    fn error(&self, error: KafkaError, reason: &str) {
        if error.rdkafka_error_code() != Some(Code::AllBrokersDown) {
            // What follows is a duration and a count, and would make each repeat look like news.
            let reason = reason.split(" (after ").next().unwrap_or(reason);
            *lock(&self.last) = Some((Instant::now(), reason.into()));
        }
    }
}

impl ConsumerContext for Troubles {}

pub(crate) struct Client {
    pub settings: Kafka,
    pub troubles: Troubles,
    pub producer: Producer,
}

impl Client {
    pub fn new(settings: &Kafka) -> Result<Self, LogError> {
        // Left to itself, OpenSSL frees its state when the process exits, under librdkafka's threads.
        openssl_sys::init();
        let troubles = Troubles { brokers: settings.brokers().into(), last: Arc::default() };
        Ok(Self {
            producer: Producer::new(settings, &troubles)?,
            settings: settings.clone(),
            troubles,
        })
    }

    /// It is needed too seldom to be kept.
    pub fn admin(&self) -> Result<(Background<AdminClient<Troubles>>, AdminOptions), LogError> {
        let admin = self.settings.config(&[], &[]).create_with_context(self.troubles.clone());
        let options = AdminOptions::new()
            .request_timeout(Some(ADMIN_PATIENCE))
            .operation_timeout(Some(PATIENCE));
        Ok((Background::new(admin.map_err(|error| self.troubles.of_settings(error))?), options))
    }

    /// Also returns how many brokers there are.
    async fn describe(&self, topic: &str) -> Result<(Option<u32>, usize), LogError> {
        let metadata = self.producer.describe(topic).await?;
        let found = metadata.topics().iter().find(|found| found.name() == topic);
        let partitions = match found.and_then(|found| found.error()).map(Code::from) {
            None => found.map(|found| found.partitions().len() as u32).filter(|count| *count > 0),
            Some(Code::UnknownTopicOrPartition | Code::UnknownTopic | Code::LeaderNotAvailable) => {
                None
            }
            Some(code) => {
                return Err(self.error(&format!("topic `{topic}` cannot be used: {code}")));
            }
        };
        Ok((partitions, metadata.brokers().len()))
    }
}

#[async_trait]
impl Cluster for Client {
    async fn id(&self) -> Result<String, LogError> {
        self.producer.cluster_id().await
    }

    async fn partitions(&self, topic: &str) -> Result<Option<u32>, LogError> {
        Ok(self.describe(topic).await?.0)
    }

    async fn ensure_topic(
        &self,
        topic: &str,
        partitions: u32,
        settings: &[(&str, &str)],
    ) -> Result<u32, LogError> {
        let brokers = match self.describe(topic).await? {
            (Some(partitions), _) => return Ok(partitions),
            (None, brokers) => brokers,
        };
        let replicas = TopicReplication::Fixed(brokers.clamp(1, MAX_REPLICAS) as i32);
        let new = NewTopic {
            config: settings.to_vec(),
            ..NewTopic::new(topic, partitions as i32, replicas)
        };
        let failed = |cause: &dyn Display| {
            self.error(&format!(
                "topic `{topic}` cannot be created: {cause}; allow that, or create it yourself"
            ))
        };
        let (admin, options) = self.admin()?;
        for created in
            admin.create_topics([&new], &options).await.map_err(|error| failed(&error))?
        {
            match created {
                Ok(_) | Err((_, Code::TopicAlreadyExists)) => {}
                Err((_, code)) => return Err(failed(&code)),
            }
        }
        // The brokers hear of it one by one.
        let began = Instant::now();
        while began.elapsed() < ADMIN_PATIENCE {
            match self.partitions(topic).await? {
                Some(partitions) => return Ok(partitions),
                None => tokio::time::sleep(LOOK_AGAIN).await,
            }
        }
        Err(failed(&"it does not appear"))
    }

    async fn offsets(&self, topic: &str, partition: u32) -> Result<Range<i64>, LogError> {
        let (start, end) = self.producer.offsets(topic, partition as i32).await?;
        Ok(start..end)
    }

    async fn send(&self, topic: &str, records: &[Outgoing<'_>]) -> Result<(), LogError> {
        let sent = self.producer.send(topic, records.iter(), |outgoing, mut record| {
            (record.key, record.payload) = (outgoing.key, outgoing.value);
            record.partition = outgoing.partition.map(|partition| partition as i32);
            record
        });
        sent.await
    }

    async fn trim(&self, before: &Place) -> Result<(), LogError> {
        let (admin, options) = self.admin()?;
        let trimmed = async {
            let answer =
                admin.delete_records(&list(std::slice::from_ref(before))?, &options).await?;
            answer.elements().iter().try_for_each(|partition| partition.error())
        };
        let cause = |error| format!("old records of `{}` cannot be deleted: {error}", before.topic);
        trimmed.await.map_err(|error: KafkaError| self.error(&cause(error)))
    }

    fn read(&self, name: &str, from: &[Place]) -> Result<Box<dyn Reader>, LogError> {
        let fixed =
            [("group.id", name), ("enable.auto.commit", "false"), ("auto.offset.reset", "error")];
        let consumer = self
            .settings
            .config(&CONSUMER_DEFAULTS, &fixed)
            .create_with_context(self.troubles.clone());
        let consumer: StreamConsumer<_> =
            consumer.map_err(|error| self.troubles.of_settings(error))?;
        let consumer = Background::new(consumer);
        list(from)
            .and_then(|from| consumer.assign(&from))
            .map_err(|error| self.troubles.explain(error))?;
        Ok(Box::new(consumer))
    }

    fn error(&self, cause: &str) -> LogError {
        self.troubles.explain(cause)
    }
}

fn list(places: &[Place]) -> Result<TopicPartitionList, KafkaError> {
    let mut list = TopicPartitionList::new();
    for Place { topic, partition, offset } in places {
        list.add_partition_offset(topic, *partition as i32, Offset::Offset(*offset))?;
    }
    Ok(list)
}

/// librdkafka reports these, and goes on trying.
pub(crate) fn passes_by_itself(error: &KafkaError) -> bool {
    matches!(
        error.rdkafka_error_code(),
        Some(
            Code::BrokerTransportFailure
                | Code::AllBrokersDown
                | Code::Resolve
                | Code::OperationTimedOut
                | Code::GroupAuthorizationFailed
        )
    )
}

#[async_trait]
impl Reader for Background<StreamConsumer<Troubles>> {
    fn positions(&self) -> Vec<Place> {
        let place = |((topic, partition), offset): ((String, i32), Offset)| match offset {
            Offset::Offset(offset) => Some(Place { topic, partition: partition as u32, offset }),
            _ => None,
        };
        self.position().unwrap_or_default().to_topic_map().into_iter().filter_map(place).collect()
    }

    async fn next(&self) -> Result<Message, LogError> {
        loop {
            match self.recv().await {
                Ok(found) => {
                    let (topic, partition) = (found.topic().into(), found.partition() as u32);
                    return Ok(Message {
                        place: Place { topic, partition, offset: found.offset() },
                        key: found.key().map(Vec::from),
                        value: found.payload().map(Vec::from),
                    });
                }
                Err(error) if passes_by_itself(&error) => {}
                Err(error) => {
                    return Err(self.context().explain(format_args!("it cannot be read: {error}")));
                }
            }
        }
    }
}
