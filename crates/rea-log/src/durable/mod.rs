//! Topics whose events are stored before a publish returns, and the subscriptions that resume them.

mod backend;
mod error;
mod file;
mod frame;
#[cfg(feature = "kafka")]
mod kafka;
mod letters;
mod publish;
mod subscription;

use std::marker::PhantomData;
use std::path::Path;
use std::sync::Arc;

use tokio::runtime::Handle;

use backend::Backend;
pub use error::DurableError;
use file::LogFile;
pub use letters::StoredLetter;
pub use publish::DurableDraft;
pub use subscription::DurableSubscription;

const DEFAULT_TOPIC_BYTES: u64 = 1 << 30;
const MAX_NAME_BYTES: usize = 100;

/// Where durable topics are kept: in a file, or in Kafka. Clones share it.
#[derive(Clone)]
pub struct Store(Home);

#[derive(Clone)]
enum Home {
    File(Arc<LogFile>),
    #[cfg(feature = "kafka")]
    Kafka(crate::kafka::Kafka),
}

/// A durable topic, whose payloads are stored as JSON. Clones share it.
pub struct Durable<T> {
    name: Arc<str>,
    backend: Arc<dyn Backend>,
    runtime: Handle,
    payload: PhantomData<fn(T) -> T>,
}

impl Store {
    /// A SQLite file, which is created if need be. Only one store can have it open. Each topic may
    /// take 1 GiB of it.
    pub fn file(path: impl AsRef<Path>) -> Result<Self, DurableError> {
        Self::file_with_limit(path, DEFAULT_TOPIC_BYTES)
    }

    /// As [`file`](Self::file). Publishers wait while their topic's events and dead letters take
    /// `topic_bytes`.
    pub fn file_with_limit(path: impl AsRef<Path>, topic_bytes: u64) -> Result<Self, DurableError> {
        Ok(Self(Home::File(Arc::new(LogFile::open(path.as_ref(), topic_bytes)?))))
    }

    /// A Kafka cluster. It makes no request.
    #[cfg(feature = "kafka")]
    pub fn kafka(settings: crate::kafka::Kafka) -> Self {
        Self(Home::Kafka(settings))
    }

    /// Opens a topic, or creates it. Its work is done on the tokio runtime that this is called on.
    pub async fn topic<T>(&self, name: &str) -> Result<Durable<T>, DurableError> {
        if name.len() > MAX_NAME_BYTES || !name.split('.').all(is_plain) {
            return Err(DurableError::InvalidName(name.into()));
        }
        let backend = match &self.0 {
            Home::File(file) => file.topic(name).await?,
            #[cfg(feature = "kafka")]
            Home::Kafka(settings) => kafka::topic(settings, name).await?,
        };
        Ok(Durable { name: name.into(), backend, runtime: Handle::current(), payload: PhantomData })
    }
}

/// Kafka allows no more in a name.
fn is_plain(name: &str) -> bool {
    (1..=MAX_NAME_BYTES).contains(&name.len())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte))
}

impl<T> Durable<T> {
    /// The topic, as handlers see it.
    pub fn name(&self) -> &str {
        &self.name
    }
}

impl<T> Clone for Durable<T> {
    fn clone(&self) -> Self {
        let Self { name, backend, runtime, payload } = self;
        Self {
            name: name.clone(),
            backend: backend.clone(),
            runtime: runtime.clone(),
            payload: *payload,
        }
    }
}

impl std::fmt::Debug for Store {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Store").finish_non_exhaustive()
    }
}

impl<T> std::fmt::Debug for Durable<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Durable").field(&self.name).finish()
    }
}
