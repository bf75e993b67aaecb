//! Sending many records, and learning once whether all have arrived.

use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use rdkafka::ClientContext;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::producer::{
    BaseRecord, DeliveryResult, Producer as _, ProducerContext, ThreadedProducer,
};
use tokio::sync::oneshot;

use super::Kafka;
use super::client::{Background, PATIENCE, Troubles};
use crate::{LogError, lock};

const WHILE_FULL: Duration = Duration::from_millis(2);

pub(crate) type Record<'a> = BaseRecord<'a, [u8], [u8], Arc<Sending>>;

pub(crate) struct Producer {
    settings: Kafka,
    troubles: Troubles,
    current: Mutex<Arc<Background<ThreadedProducer<Reports>>>>,
}

/// Each record of one call holds it, so it is dropped when the last has been reported.
pub(crate) struct Sending {
    first_error: OnceLock<KafkaError>,
    done: Option<oneshot::Sender<Option<KafkaError>>>,
}

impl Drop for Sending {
    fn drop(&mut self) {
        // The caller may have stopped waiting.
        let _ = self.done.take().map(|done| done.send(self.first_error.take()));
    }
}

struct Reports(Troubles);

impl ClientContext for Reports {
    fn log(&self, level: RDKafkaLogLevel, facility: &str, line: &str) {
        self.0.log(level, facility, line);
    }

    fn error(&self, error: KafkaError, reason: &str) {
        self.0.error(error, reason);
    }
}

impl ProducerContext for Reports {
    type DeliveryOpaque = Arc<Sending>;

    fn delivery(&self, result: &DeliveryResult<'_>, sending: Arc<Sending>) {
        if let Err((error, _)) = result {
            sending.first_error.get_or_init(|| error.clone());
        }
    }
}

fn open(
    settings: &Kafka,
    troubles: &Troubles,
) -> Result<Arc<Background<ThreadedProducer<Reports>>>, LogError> {
    let defaults =
        [("linger.ms", "1"), ("message.timeout.ms", "30000"), ("partitioner", "murmur2_random")];
    // Idempotence is what keeps records in order across retries.
    let fixed =
        [("enable.idempotence", "true"), ("acks", "all"), ("delivery.report.only.error", "false")];
    let producer =
        settings.config(&defaults, &fixed).create_with_context(Reports(troubles.clone()));
    Ok(Arc::new(Background::new(producer.map_err(|error| troubles.of_settings(error))?)))
}

impl Producer {
    pub fn new(settings: &Kafka, troubles: &Troubles) -> Result<Self, LogError> {
        let current = Mutex::new(open(settings, troubles)?);
        Ok(Self { settings: settings.clone(), troubles: troubles.clone(), current })
    }

    /// After a fatal error, such as a broker that has lost its sequence numbers, a producer takes nothing more.
    fn usable(&self) -> Result<Arc<Background<ThreadedProducer<Reports>>>, LogError> {
        let mut current = lock(&self.current);
        if current.client().fatal_error().is_some() {
            *current = open(&self.settings, &self.troubles)?;
        }
        Ok(current.clone())
    }

    /// The brokers, and a topic's partitions.
    pub async fn describe(&self, topic: &str) -> Result<rdkafka::metadata::Metadata, LogError> {
        let (producer, name) = (self.usable()?, topic.to_owned());
        self.blocking(topic, move || producer.client().fetch_metadata(Some(&name), PATIENCE)).await
    }

    pub async fn cluster_id(&self) -> Result<String, LogError> {
        let producer = self.usable()?;
        let id =
            tokio::task::spawn_blocking(move || producer.client().fetch_cluster_id(PATIENCE)).await;
        id.ok()
            .flatten()
            .ok_or_else(|| self.troubles.explain("it does not say which cluster it is"))
    }

    pub async fn offsets(&self, topic: &str, partition: i32) -> Result<(i64, i64), LogError> {
        let (producer, name) = (self.usable()?, topic.to_owned());
        self.blocking(topic, move || producer.client().fetch_watermarks(&name, partition, PATIENCE))
            .await
    }

    async fn blocking<R: Send + 'static>(
        &self,
        topic: &str,
        call: impl FnOnce() -> Result<R, KafkaError> + Send + 'static,
    ) -> Result<R, LogError> {
        let answer = tokio::task::spawn_blocking(call).await.unwrap_or(Err(KafkaError::Canceled));
        answer.map_err(|error| {
            self.troubles.explain(format_args!("topic `{topic}` cannot be looked at: {error}"))
        })
    }

    /// `fill` gives the record for each item its content.
    pub async fn send<'a, T>(
        &self,
        topic: &'a str,
        items: impl Iterator<Item = T>,
        fill: impl Fn(T, Record<'a>) -> Record<'a>,
    ) -> Result<(), LogError> {
        let (producer, (done, reported)) = (self.usable()?, oneshot::channel());
        let sending = Arc::new(Sending { first_error: OnceLock::new(), done: Some(done) });
        let failed = |error| {
            self.troubles.explain(format_args!("topic `{topic}` cannot be written: {error}"))
        };
        for item in items {
            let mut record = fill(item, BaseRecord::with_opaque_to(topic, sending.clone()));
            while let Err((error, refused)) = producer.send(record) {
                if error.rdkafka_error_code() != Some(RDKafkaErrorCode::QueueFull) {
                    return Err(failed(error));
                }
                record = refused;
                tokio::time::sleep(WHILE_FULL).await;
            }
        }
        drop(sending);
        reported.await.expect("dropping it sends").map_or(Ok(()), |error| Err(failed(error)))
    }
}
