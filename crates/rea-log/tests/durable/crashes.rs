//! A process that publishes and handles is killed, again and again.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use rea_bus::Bus;

use crate::support::*;

const KEYS: u32 = 4;
const LIVES: u32 = 3;

/// The other process. It says what it has published and what it has handled, until it is killed.
#[tokio::test(flavor = "multi_thread")]
#[ignore = "the test below runs it"]
async fn victim() {
    let [Ok(place), Ok(topic), Ok(life)] = ["PLACE", "TOPIC", "LIFE"].map(std::env::var) else {
        return;
    };
    let (mut home, life) = (Home::at(&place, None), life.parse::<u32>().unwrap());
    home.topic = topic;
    let topic = home.open::<(u32, u32)>().await;
    let say = |e: rea_bus::EventRef<'_, (u32, u32)>| {
        println!("\nhandled {} {}", e.payload().0, e.payload().1)
    };
    let _all =
        topic.subscribe(&Bus::new(), "all", |it| it.concurrency(4).handle(say)).await.unwrap();
    let publishers = (0..KEYS).map(async |key| {
        for count in (life * 1_000_000..).take(if life < LIVES { 100_000 } else { 0 }) {
            topic.event(&(key, count)).key(key).publish().await.unwrap();
            println!("\npublished {key} {count}");
        }
    });
    futures::future::join_all(publishers).await;
    tokio::time::sleep(PATIENCE).await;
}

in_both_stores!(nothing_that_was_published_is_lost_or_skipped);
async fn nothing_that_was_published_is_lost_or_skipped(home: Home) {
    let (mut owed, mut handled) = (BTreeSet::new(), BTreeSet::new());
    for life in 0..=LIVES {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command
            .args(["crashes::victim", "--exact", "--ignored", "--nocapture"])
            .stdout(Stdio::piped());
        let mut child = command
            .env("PLACE", &home.place)
            .env("TOPIC", &home.topic)
            .env("LIFE", life.to_string())
            .spawn()
            .unwrap();
        let (mut last, mut left) = (BTreeMap::new(), 300 + 37 * life);
        for line in BufReader::new(child.stdout.take().unwrap()).lines() {
            let line = line.unwrap();
            let [what, key, count] = Vec::from_iter(line.split(' '))[..] else { continue };
            let Ok(event @ (key, count)) =
                key.parse::<u32>().and_then(|key| Ok((key, count.parse::<u32>()?)))
            else {
                continue;
            };
            if what == "handled" {
                assert!(
                    last.insert(key, count).is_none_or(|last| last < count),
                    "{event:?} is out of order"
                );
                assert!(
                    owed.range((key, 0)..event).next().is_none(),
                    "{event:?} came before {owed:?}"
                );
                handled.insert(event);
                owed.remove(&event);
                left = left.saturating_sub(1);
            } else if !handled.contains(&event) {
                owed.insert(event);
            }
            if if life < LIVES { left == 0 } else { owed.is_empty() } {
                child.kill().unwrap();
            }
        }
        child.wait().unwrap();
        if life == LIVES - 1 && owed.is_empty() {
            break;
        }
    }
    assert!(owed.is_empty() && handled.len() >= 300, "{owed:?} of {}", handled.len());
}
