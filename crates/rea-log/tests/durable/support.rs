//! A topic of a test's own, in either store.

use std::time::Duration;

use rea_log::{Durable, DurableSubscription, Store, StoredLetter};
use serde::de::DeserializeOwned;
use tempfile::TempDir;
use tokio::sync::mpsc::UnboundedReceiver;

/// Only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(90);

/// Makes a module named after `$test`, with a test for each store.
macro_rules! in_both_stores {
    ($test:ident) => {
        mod $test {
            #[tokio::test(flavor = "multi_thread")]
            async fn file() {
                super::$test(crate::support::Home::file()).await;
            }

            #[cfg(feature = "kafka")]
            #[tokio::test(flavor = "multi_thread")]
            async fn kafka() {
                if let Some(brokers) = crate::support::brokers() {
                    super::$test(crate::support::Home::at(&brokers, None)).await;
                }
            }
        }
    };
}
pub(crate) use in_both_stores;

/// `None` if the broker is not running, which under CI is a failure.
#[cfg(feature = "kafka")]
pub fn brokers() -> Option<String> {
    use std::io::Write;
    let brokers = std::env::var("REA_KAFKA_BROKERS").ok();
    if brokers.is_none() {
        assert!(std::env::var_os("CI").is_none(), "kafka is not running; use scripts/test");
        // Not `eprintln!`, which the test harness hides.
        let _ = writeln!(
            std::io::stderr(),
            "NOT RUN, as kafka is not running: {:?}",
            std::thread::current().name()
        );
    }
    brokers
}

pub fn unique_name() -> String {
    format!("test.{:012x}", fastrand::u64(..1 << 48))
}

pub struct Home {
    /// The brokers, or the path of the file.
    pub place: String,
    pub topic: String,
    _folder: Option<TempDir>,
}

impl Home {
    pub fn file() -> Self {
        let folder = TempDir::new().unwrap();
        Self::at(folder.path().join("events.db").to_str().unwrap(), Some(folder))
    }

    pub fn at(place: &str, _folder: Option<TempDir>) -> Self {
        Self { place: place.into(), topic: unique_name(), _folder }
    }

    pub fn store(&self) -> Store {
        #[cfg(feature = "kafka")]
        if !self.place.ends_with(".db") {
            let kafka = rea_log::kafka::Kafka::new(&self.place).partitions(3);
            return Store::kafka(kafka.property("session.timeout.ms", "6000"));
        }
        Store::file(&self.place).unwrap()
    }

    pub async fn open<T>(&self) -> Durable<T> {
        self.store().topic(&self.topic).await.unwrap()
    }
}

pub async fn take<T>(told: &mut UnboundedReceiver<T>, count: usize) -> Vec<T> {
    let mut taken = Vec::new();
    while taken.len() < count {
        let next = tokio::time::timeout(PATIENCE, told.recv()).await;
        taken
            .push(next.unwrap_or_else(|_| panic!("only {} of {count} came", taken.len())).unwrap());
    }
    taken
}

pub async fn eventually(holds: impl AsyncFn() -> bool) {
    let began = std::time::Instant::now();
    while !holds().await {
        assert!(began.elapsed() < PATIENCE, "it never came true");
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

pub async fn letters<T: rea_bus::Payload + DeserializeOwned>(
    of: &DurableSubscription<T>,
    count: usize,
) -> Vec<StoredLetter> {
    eventually(async || of.dead_letters(100).await.unwrap().len() == count).await;
    of.dead_letters(100).await.unwrap()
}
