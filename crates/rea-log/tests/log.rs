//! The log, through its public API.

use std::sync::Arc;

use rea_bus::{Bus, Failure};
use rea_log::{Amount, Backlog, Commit, Destination, Log, LogError, Record, all_handled};
use tokio::sync::{Semaphore, mpsc};

async fn append(log: &Log, topic: &str, numbers: impl IntoIterator<Item = u8>) {
    let mut commit = Commit::default();
    for number in numbers {
        commit.append(topic, Record { origin: number.into(), items: 2, body: vec![number] });
    }
    log.commit(commit).await.unwrap();
}

async fn bodies(log: &Log, topic: &str) -> Vec<u8> {
    log.read(topic, 0, Amount::items(1_000))
        .await
        .unwrap()
        .iter()
        .map(|entry| entry.record.body[0])
        .collect()
}

struct OntoBus {
    bus: Bus,
    can_settle: bool,
}

impl Destination for OntoBus {
    type Error = Box<dyn std::error::Error + Send + Sync>;

    fn max_unhandled(&self) -> Amount {
        Amount::items(8)
    }

    async fn publish(&self, record: Record) -> Result<impl Future<Output = bool>, Self::Error> {
        Ok(all_handled(vec![self.bus.event("t", record.body[0]).publish_tracked().await?]))
    }

    async fn settle(&self) -> Result<(), Self::Error> {
        self.can_settle.then_some(()).ok_or("the disk is full".into())
    }
}

fn relay(log: &Log, bus: &Bus, can_settle: bool) -> tokio::task::JoinHandle<String> {
    let (log, destination) = (log.clone(), OntoBus { bus: bus.clone(), can_settle });
    tokio::spawn(async move {
        log.relay("a", &destination, std::future::pending()).await.unwrap_err().to_string()
    })
}

#[tokio::test]
async fn entries_and_state_survive_reopening() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("log.db");
    let log = Log::open(&path).unwrap();
    append(&log, "a", [5, 3, 9]).await;
    append(&log, "b", [4]).await;
    let mut commit = Commit::default();
    commit.acknowledge("a", log.read("a", 0, Amount::items(1)).await.unwrap()[0].number);
    for key in ["y", "", "x", "gone"] {
        commit.put("space", key, key.into());
    }
    commit.remove("space", "gone");
    log.commit(commit).await.unwrap();
    drop(log);

    let log = Log::open(&path).unwrap();
    assert_eq!((bodies(&log, "a").await, bodies(&log, "b").await), (vec![3, 9], vec![4]));
    assert_eq!(
        log.backlog(&["a", "b", "none"]).await.unwrap(),
        Backlog { items: 6, bytes: 3 * 129, oldest_origin: Some(3) }
    );
    assert_eq!(log.newest_origin().await.unwrap(), Some(9));
    assert_eq!(
        (log.get("space", "x").await.unwrap(), log.total(&["space"]).items),
        (Some(b"x".into()), 3)
    );
    assert_eq!(log.list("space", None, 1).await.unwrap(), [(String::new(), vec![])]);
    assert_eq!(log.list("space", Some("x"), 9).await.unwrap(), [("y".into(), b"y".into())]);
}

#[tokio::test]
async fn a_commit_that_fails_changes_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let log = Log::open(&folder.path().join("log.db")).unwrap();
    let mut commit = Commit::default();
    commit.put("positions", "shop", vec![1]);
    commit.append("a", Record { origin: u64::MAX, items: 1, body: vec![] });
    assert!(log.commit(commit).await.is_err());
    assert_eq!(log.get("positions", "shop").await.unwrap(), None);
}

#[tokio::test(flavor = "multi_thread")]
async fn only_the_finished_prefix_is_acknowledged() {
    let folder = tempfile::tempdir().unwrap();
    let (log, bus) = (Log::open(&folder.path().join("log.db")).unwrap(), Bus::new());
    let (hold, (record, mut handled)) = (Arc::new(Semaphore::new(0)), mpsc::unbounded_channel());
    let held = hold.clone();
    let _subscription = bus.subscribe::<u8>("t").concurrency(8).handle_async(move |event| {
        let (held, record) = (held.clone(), record.clone());
        async move {
            if *event.payload() == 2 {
                held.acquire().await.unwrap().forget();
            }
            record.send(*event.payload())
        }
    });
    let _relay = relay(&log, &bus, true);
    append(&log, "a", 1..=9).await;

    // Four entries of two items fill the window behind the one that is held.
    let mut early = [0; 4];
    for number in &mut early {
        *number = handled.recv().await.unwrap();
    }
    early.sort();
    log.wait_for(&["a"], |backlog| backlog.oldest_origin == Some(2)).await.unwrap();
    assert_eq!((early, bodies(&log, "a").await), ([1, 3, 4, 5], Vec::from_iter(2..=9)));
    assert!(handled.is_empty());

    hold.add_permits(1);
    log.wait_for(&["a"], |backlog| backlog == Backlog::default()).await.unwrap();
    assert_eq!(handled.len(), 5);
}

#[tokio::test]
async fn what_is_not_handled_or_not_settled_stays_in_the_log() {
    let folder = tempfile::tempdir().unwrap();
    let (log, bus) = (Log::open(&folder.path().join("log.db")).unwrap(), Bus::new());
    append(&log, "a", [1, 2]).await;
    assert!(relay(&log, &bus, true).await.unwrap().contains("not handled"));
    let failing = bus.subscribe::<u8>("t").handle(|_| Err::<(), _>(Failure::permanent("no")));
    assert!(relay(&log, &bus, true).await.unwrap().contains("not handled"));
    drop(failing);
    let _working = bus.subscribe::<u8>("t").handle(|_| {});
    assert_eq!(relay(&log, &bus, false).await.unwrap(), "the disk is full");
    assert_eq!(bodies(&log, "a").await, [1, 2]);
}

#[test]
fn a_newer_or_damaged_file_is_refused_and_left_alone() {
    let folder = tempfile::tempdir().unwrap();
    let (newer, damaged) = (folder.path().join("newer.db"), folder.path().join("damaged.db"));
    rusqlite::Connection::open(&newer).unwrap().pragma_update(None, "user_version", 2).unwrap();
    assert!(matches!(Log::open(&newer), Err(LogError::NewerFormat { found: 2, .. })));
    std::fs::write(&damaged, [7; 4_096]).unwrap();
    assert!(matches!(Log::open(&damaged), Err(LogError::Damaged { .. })));
    assert_eq!(std::fs::read(&damaged).unwrap(), [7; 4_096]);
}

#[tokio::test]
async fn totals_follow_every_kind_of_change() {
    let folder = tempfile::tempdir().unwrap();
    let log = Log::open(&folder.path().join("log.db")).unwrap();
    append(&log, "a", [1, 2]).await;
    let mut commit = Commit::default();
    commit.put("space", "é", vec![0; 100]);
    commit.put("space", "é", vec![0; 10]);
    commit.copy("space", "twin");
    commit.copy("a", "b");
    log.commit(commit).await.unwrap();
    assert_eq!(log.total(&["space"]), Amount { items: 1, bytes: 64 + 2 + 10 });
    assert_eq!(log.total(&["twin", "b"]), log.total(&["space", "a"]));
    assert_eq!(log.read("b", 0, Amount { items: 9, bytes: 1 }).await.unwrap()[0].record.body, [1]);

    let mut commit = Commit::default();
    ["a", "space"].into_iter().for_each(|name| commit.clear(name));
    log.commit(commit).await.unwrap();
    assert_eq!(
        (log.total(&["a", "space"]), bodies(&log, "b").await),
        (Amount::default(), vec![1, 2])
    );
}
