//! Where a cluster is, and how to be let in.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use super::Cluster;
use crate::LogError;

/// Enough for as many workers; more cannot be added later without changing the keys' partitions.
const DEFAULT_PARTITIONS: u32 = 12;

/// The settings for a Kafka cluster. Printing them shows only the brokers.
///
/// ```
/// use rea_log::kafka::{Kafka, Mechanism};
///
/// let kafka = Kafka::new("kafka-1:9093,kafka-2:9093")
///     .tls()
///     .sasl(Mechanism::ScramSha512, "shop", "secret");
/// assert!(!format!("{kafka:?}").contains("secret"));
/// ```
#[derive(Clone, PartialEq, Eq)]
#[must_use]
pub struct Kafka {
    brokers: String,
    partitions: u32,
    uses_tls: bool,
    /// As librdkafka names them.
    properties: BTreeMap<String, String>,
}

/// How a password is proved.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mechanism {
    /// It is sent as it is, so use TLS.
    Plain,
    /// SCRAM-SHA-256.
    ScramSha256,
    /// SCRAM-SHA-512.
    ScramSha512,
}

impl Kafka {
    /// `brokers` are some of the cluster's, as `host:port`, with commas between them.
    pub fn new(brokers: &str) -> Self {
        let (brokers, properties) = (brokers.into(), BTreeMap::new());
        Self { brokers, partitions: DEFAULT_PARTITIONS, uses_tls: false, properties }
    }

    /// Uses TLS, and checks the brokers' certificates and names against the system's authorities.
    pub fn tls(self) -> Self {
        Self { uses_tls: true, ..self }
    }

    /// Uses TLS, and trusts only the authorities in this PEM file.
    pub fn ca_file(self, path: &Path) -> Self {
        self.tls().property("ssl.ca.location", &path.to_string_lossy())
    }

    /// Uses TLS, and shows the brokers this certificate. Both files are PEM.
    pub fn client_certificate(self, certificate: &Path, key: &Path) -> Self {
        self.tls()
            .property("ssl.certificate.location", &certificate.to_string_lossy())
            .property("ssl.key.location", &key.to_string_lossy())
    }

    /// Logs in with a password.
    pub fn sasl(self, mechanism: Mechanism, user: &str, password: &str) -> Self {
        let mechanism = match mechanism {
            Mechanism::Plain => "PLAIN",
            Mechanism::ScramSha256 => "SCRAM-SHA-256",
            Mechanism::ScramSha512 => "SCRAM-SHA-512",
        };
        self.property("sasl.mechanisms", mechanism)
            .property("sasl.username", user)
            .property("sasl.password", password)
    }

    /// How many partitions a topic gets that does not exist yet. The default is 12.
    pub fn partitions(self, partitions: u32) -> Self {
        Self { partitions, ..self }
    }

    /// Any other setting of librdkafka. Those that keep events from being lost cannot be changed.
    pub fn property(mut self, name: &str, value: &str) -> Self {
        self.properties.insert(name.into(), value.into());
        self
    }

    /// As given to [`new`](Self::new).
    pub fn brokers(&self) -> &str {
        &self.brokers
    }

    /// As given to [`partitions`](Self::partitions).
    pub fn new_partitions(&self) -> u32 {
        self.partitions
    }

    /// It makes no request. Without the cargo feature `kafka` it fails, and says how to get that.
    pub fn connect(&self) -> Result<Arc<dyn Cluster>, LogError> {
        #[cfg(feature = "kafka")]
        return Ok(Arc::new(super::client::Client::new(self)?));
        #[cfg(not(feature = "kafka"))]
        Err(LogError::NoKafka)
    }

    /// librdkafka's settings: `defaults`, unless the user has changed them, and `fixed` in any case.
    #[cfg(feature = "kafka")]
    pub(crate) fn config(
        &self,
        defaults: &[(&str, &str)],
        fixed: &[(&str, &str)],
    ) -> rdkafka::ClientConfig {
        let protocol = match (self.uses_tls, self.properties.contains_key("sasl.mechanisms")) {
            (false, false) => "plaintext",
            (true, false) => "ssl",
            (false, true) => "sasl_plaintext",
            (true, true) => "sasl_ssl",
        };
        let common = [
            ("bootstrap.servers", &*self.brokers),
            ("security.protocol", protocol),
            ("client.id", "rea"),
            ("socket.keepalive.enable", "true"),
            ("reconnect.backoff.max.ms", "1000"),
            ("allow.auto.create.topics", "false"),
        ];
        let own = self.properties.iter().map(|(name, value)| (&**name, &**value));
        let all = common
            .into_iter()
            .chain(defaults.iter().copied())
            .chain(own)
            .chain(fixed.iter().copied());
        let mut config = rdkafka::ClientConfig::new();
        all.for_each(|(name, value)| _ = config.set(name, value));
        config.set_log_level(rdkafka::config::RDKafkaLogLevel::Warning);
        config
    }
}

impl fmt::Debug for Kafka {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Kafka").field("brokers", &self.brokers).finish_non_exhaustive()
    }
}
