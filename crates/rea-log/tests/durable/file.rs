//! What only a file has: a limit, reclaiming, and one owner.

use std::time::Duration;

use rea_bus::Bus;
use rea_log::{DurableError, Store};

use crate::compliance::{listen, publish};
use crate::support::*;

#[tokio::test]
async fn a_full_topic_makes_publishers_wait_until_all_have_handled_some() {
    let (home, bus) = (Home::file(), Bus::new());
    let store = Store::file_with_limit(&home.place, 20_000).unwrap();
    let (topic, other) = (store.topic("a").await.unwrap(), store.topic("b").await.unwrap());
    let (_quick, mut to_quick) = listen(&topic, &bus, "quick").await;
    listen(&topic, &bus, "gone").await.0.close().await.unwrap();
    publish(&topic, 0..3_000).await;
    take(&mut to_quick, 3_000).await;

    let refusal = topic.event(&1).try_publish().await.unwrap_err();
    assert!(
        matches!(refusal, DurableError::Full { .. }) && refusal.to_string().contains("`gone`"),
        "{refusal}"
    );
    let mut waiting = Box::pin(topic.publish(&3_000));
    assert!(tokio::time::timeout(Duration::from_millis(200), &mut waiting).await.is_err());
    publish(&other, 0..1).await;

    assert!(topic.unsubscribe("quick").await.is_err());
    topic.unsubscribe("gone").await.unwrap();
    waiting.await.unwrap();
    assert_eq!(take(&mut to_quick, 1).await, [3_000]);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_file_stays_small_however_much_passes_through() {
    let (home, bus) = (Home::file(), Bus::new());
    let topic =
        Store::file_with_limit(&home.place, 1 << 20).unwrap().topic::<String>("a").await.unwrap();
    let all = topic.subscribe(&bus, "all", |it| it.handle(|_| {})).await.unwrap();
    let text = "x".repeat(10_000);
    for _ in 0..100 {
        topic.publish_all((0..20).map(|_| topic.event(&text))).await.unwrap();
    }
    eventually(async || all.stats().unwrap().counts.handled == 2_000).await;
    let bytes = |suffix| std::fs::metadata(format!("{}{suffix}", home.place)).unwrap().len();
    assert!(bytes("") < 2 << 20 && bytes("-wal") < 16 << 20, "{} and {}", bytes(""), bytes("-wal"));
}

#[test]
fn only_one_store_has_a_file_open() {
    let home = Home::file();
    let first = home.store();
    assert!(Store::file(&home.place).unwrap_err().to_string().contains("open in another store"));
    drop(first);
    home.store();
}
