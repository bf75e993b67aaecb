//! A log in Kafka, which one process after another leads.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rea_log::kafka::{Cluster, Kafka, Outgoing, Place, Reader};
use rea_log::{Amount, Commit, Log, LogError, Record, Shared};
use tempfile::TempDir;

use crate::support::*;

struct Fleet {
    kafka: Kafka,
    prefix: String,
    folder: TempDir,
}

impl Fleet {
    fn new() -> Option<Self> {
        Some(Self {
            kafka: Kafka::new(&brokers()?),
            prefix: unique_name(),
            folder: TempDir::new().unwrap(),
        })
    }

    fn process(&self, name: &str) -> Shared {
        let (cluster, path) = (self.kafka.connect().unwrap(), self.folder.path().join(name));
        Shared {
            cluster,
            prefix: self.prefix.clone(),
            path,
            name: name.into(),
            trim_bytes: 1 << 20,
        }
    }
}

/// The broker of the tests cannot delete records, so this hides them.
struct Trimming {
    inner: Arc<dyn Cluster>,
    /// By topic.
    starts: Mutex<HashMap<String, i64>>,
}

impl Trimming {
    fn start(&self, topic: &str) -> i64 {
        self.starts.lock().unwrap().get(topic).copied().unwrap_or(0)
    }
}

#[async_trait::async_trait]
impl Cluster for Trimming {
    async fn id(&self) -> Result<String, LogError> {
        self.inner.id().await
    }

    async fn partitions(&self, topic: &str) -> Result<Option<u32>, LogError> {
        self.inner.partitions(topic).await
    }

    async fn ensure_topic(
        &self,
        topic: &str,
        partitions: u32,
        settings: &[(&str, &str)],
    ) -> Result<u32, LogError> {
        self.inner.ensure_topic(topic, partitions, settings).await
    }

    async fn offsets(&self, topic: &str, partition: u32) -> Result<Range<i64>, LogError> {
        Ok(self.start(topic)..self.inner.offsets(topic, partition).await?.end)
    }

    async fn send(&self, topic: &str, records: &[Outgoing<'_>]) -> Result<(), LogError> {
        self.inner.send(topic, records).await
    }

    async fn trim(&self, before: &Place) -> Result<(), LogError> {
        self.starts.lock().unwrap().insert(before.topic.clone(), before.offset);
        Ok(())
    }

    fn read(&self, name: &str, from: &[Place]) -> Result<Box<dyn Reader>, LogError> {
        assert!(
            from.iter().all(|place| place.offset >= self.start(&place.topic)),
            "{from:?} is gone"
        );
        self.inner.read(name, from)
    }

    fn error(&self, cause: &str) -> LogError {
        self.inner.error(cause)
    }
}

async fn append(log: &Log, body: Vec<u8>) -> Result<(), LogError> {
    let mut commit = Commit::default();
    commit.append("a", Record { origin: 1, items: 1, body });
    log.commit(commit).await
}

async fn entries(log: &Log) -> Vec<(u64, usize)> {
    let all = log.read("a", 0, Amount::items(1_000)).await.unwrap();
    all.iter().map(|entry| (entry.number, entry.record.body.len())).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_file_moves_to_kafka_and_a_standby_takes_over_all_of_it() {
    let Some(fleet) = Fleet::new() else { return };
    let (first, second) = (fleet.process("first"), fleet.process("second"));
    append(&Log::open(&first.path).unwrap(), vec![0; 7]).await.unwrap();
    let log = first.lead(|_| false).await.unwrap();
    let refusal = second.lead(|_| false).await.err().unwrap();
    assert!(matches!(&refusal, LogError::Taken(by) if by.contains("first")), "{refusal}");

    let standby = tokio::spawn(async move { second.lead(|_| true).await.unwrap() });
    // It takes several records.
    append(&log, vec![1; 2_000_000]).await.unwrap();
    let began = Instant::now();
    log.resign().await;
    assert!(append(&log, vec![2]).await.is_err());
    assert_eq!(entries(&standby.await.unwrap()).await, [(1, 7), (2, 2_000_000)]);
    assert!(began.elapsed() < Duration::from_secs(5));

    let own = fleet.process("own");
    append(&Log::open(&own.path).unwrap(), vec![3]).await.unwrap();
    let refusal = own.lead(|_| true).await.err().unwrap();
    assert!(refusal.to_string().contains("a log of its own"), "{refusal}");
    assert_eq!(entries(&Log::open(&own.path).unwrap()).await, [(1, 1)]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_new_process_begins_with_a_snapshot_and_numbers_go_on() {
    let Some(fleet) = Fleet::new() else { return };
    let cluster =
        Arc::new(Trimming { inner: fleet.kafka.connect().unwrap(), starts: Mutex::default() });
    let process = |name| Shared { cluster: cluster.clone(), ..fleet.process(name) };
    let log = process("first").lead(|_| false).await.unwrap();
    for number in 1..=40 {
        append(&log, vec![0; 100_000]).await.unwrap();
        let mut commit = Commit::default();
        commit.acknowledge("a", number - 1);
        log.commit(commit).await.unwrap();
    }
    eventually(async || cluster.starts.lock().unwrap().len() == 2).await;
    log.resign().await;

    let log = process("second").lead(|_| true).await.unwrap();
    append(&log, vec![0]).await.unwrap();
    assert_eq!(entries(&log).await, [(40, 100_000), (41, 1)]);
}

#[test]
fn a_leader_that_was_frozen_stores_nothing_more() {
    let Some(fleet) = Fleet::new() else { return };
    // Its tasks run only while the test drives them.
    let [frozen, lively] = [(); 2]
        .map(|()| tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap());
    let old = frozen.block_on(fleet.process("old").lead(|_| false)).unwrap();
    frozen.block_on(append(&old, vec![1])).unwrap();
    let new = lively.block_on(fleet.process("new").lead(|_| true)).unwrap();

    let late = frozen.block_on(async {
        (append(&old, vec![2; 2]).await, old.require_lead().await, old.lost().await)
    });
    assert!(
        matches!(&late, (Err(_), Err(_), LogError::Taken(by)) if by.contains("new")),
        "{late:?}"
    );
    lively.block_on(async {
        append(&new, vec![3; 3]).await.unwrap();
        assert_eq!(entries(&new).await, [(1, 1), (2, 3)]);

        let journal = format!("{}.journal", fleet.prefix);
        fleet.kafka.connect().unwrap().send(&journal, &[Outgoing::to(0, b"hello")]).await.unwrap();
        assert!(new.lost().await.to_string().contains("rea did not write"));
    });
}

#[tokio::test(flavor = "multi_thread")]
async fn a_copy_outlives_topics_that_have_lost_records() {
    let Some(fleet) = Fleet::new() else { return };
    let cluster =
        Arc::new(Trimming { inner: fleet.kafka.connect().unwrap(), starts: Mutex::default() });
    let process = Shared { cluster: cluster.clone(), ..fleet.process("only") };
    let log = process.lead(|_| false).await.unwrap();
    append(&log, vec![1]).await.unwrap();
    log.resign().await;

    for topic in ["journal", "snapshots"].map(|name| format!("{}.{name}", fleet.prefix)) {
        let end = cluster.offsets(&topic, 0).await.unwrap().end;
        *cluster.starts.lock().unwrap() = [(topic, end)].into();
        let refusal = process.lead(|_| true).await.err().unwrap();
        assert!(refusal.to_string().contains("have lost records"), "{refusal}");
    }
    let empty = Shared { prefix: unique_name(), ..fleet.process("empty") };
    empty.lead(|_| false).await.unwrap().resign().await;
    let too_late = Shared { prefix: empty.prefix, ..process.clone() }.lead(|_| true).await;
    assert!(too_late.err().unwrap().to_string().contains("a log of its own"));

    let anew = Shared { prefix: unique_name(), ..process };
    assert_eq!(entries(&anew.lead(|_| false).await.unwrap()).await, [(1, 1)]);
}
