//! Durable topics, beside what a program would write by hand on the same store.

#[cfg(feature = "kafka")]
mod rdkafka;
mod sqlite;

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::ensure;
use futures::future::try_join_all;
use rea_bus::Bus;
use rea_log::Store;
use tokio::sync::Notify;

#[cfg(feature = "kafka")]
pub use self::rdkafka::compare_with_rdkafka;
use crate::report::{Target, median};
pub use sqlite::compare_with_sqlite;

const KEYS: u64 = 10_000;

/// Its JSON takes 64 bytes.
fn payload(number: u64) -> String {
    format!("{number:062}")
}

/// In events a second.
#[derive(Clone, Copy)]
struct Rates {
    stored: f64,
    handled: f64,
}

type Part = fn(&Rates) -> f64;

/// How a program publishes: this many tasks, each waiting for this many events at a time.
#[derive(Clone, Copy)]
struct Habit {
    tasks: u64,
    at_once: usize,
}

fn rate(events: u64, took: Duration) -> f64 {
    events as f64 / took.as_secs_f64()
}

/// The handling is timed from its first event, as joining a consumer group takes seconds.
async fn through_rea(
    store: &Store,
    events: u64,
    Habit { tasks, at_once }: Habit,
) -> anyhow::Result<Rates> {
    let topic = store.topic::<String>(&format!("bench.{:x}", fastrand::u64(..))).await?;
    let share = |task| {
        Vec::from_iter((task..events).step_by(tasks as usize).map(|it| (it % KEYS, payload(it))))
    };
    let shares = Vec::from_iter((0..tasks).map(share));
    let began = Instant::now();
    let publishers = shares.into_iter().map(|share| {
        let topic = topic.clone();
        tokio::spawn(async move {
            for some in share.chunks(at_once) {
                topic
                    .publish_all(some.iter().map(|(key, payload)| topic.event(payload).key(*key)))
                    .await?;
            }
            anyhow::Ok(share)
        })
    });
    let published = try_join_all(publishers).await?;
    let stored = rate(events, began.elapsed());
    published.into_iter().try_for_each(|share| share.map(drop))?;

    let (done, first) = (Arc::new(Notify::new()), Arc::new(std::sync::OnceLock::new()));
    let (tell, note, mut bytes) = (done.clone(), first.clone(), 0);
    let count = move |event: rea_bus::EventRef<'_, String>| {
        note.get_or_init(Instant::now);
        bytes += event.payload().len() as u64;
        if bytes == events * payload(0).len() as u64 {
            tell.notify_one();
        }
    };
    let all = topic.subscribe(&Bus::new(), "all", |all| all.handle_mut(count)).await?;
    done.notified().await;
    let handled = rate(events, first.wait().elapsed());
    let counted = all.stats().map(|stats| stats.counts.handled);
    all.close().await?;
    ensure!(
        counted.is_some_and(|counted| counted <= events),
        "rea handled {counted:?} of {events} events"
    );
    Ok(Rates { stored, handled })
}

fn report(what: &str, own: &[Rates], peer: &[Rates], target: Target) {
    let middle = |samples: &[Rates], part: Part| {
        median(&Vec::from_iter(samples.iter().map(part))).unwrap_or(f64::NAN)
    };
    let parts: [(_, Part); 3] = [
        ("stored", |it| it.stored),
        ("handled", |it| it.handled),
        ("both", |it| 1.0 / (1.0 / it.stored + 1.0 / it.handled)),
    ];
    for (part, of) in parts {
        let (own, peer) = (middle(own, of), middle(peer, of));
        println!(
            "  {:<48}{own:>10.0}{peer:>10.0}   {}",
            format!("{what}, {part}"),
            target.judge(own / peer)
        );
    }
}
