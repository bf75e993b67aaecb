//! rdkafka by itself, with the same promises: acknowledged by all replicas, in order, and committed once handled.

use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::producer::{BaseRecord, DefaultProducerContext, Producer, ThreadedProducer};
use rdkafka::{ClientConfig, Message};
use rea_log::Store;
use rea_log::kafka::Kafka;

use super::{Habit, KEYS, Rates, payload, rate, report, through_rea};
use crate::report::Target;

const EVENTS: u64 = 500_000;
const HABIT: Habit = Habit { tasks: 16, at_once: 5_000 };
const PATIENCE: Duration = Duration::from_secs(60);

/// It is given the bytes ready-made, and parses nothing.
fn through_rdkafka(brokers: &str, topic: &str) -> anyhow::Result<Rates> {
    let config = || ClientConfig::from_iter([("bootstrap.servers".to_owned(), brokers.to_owned())]);
    let producer: ThreadedProducer<DefaultProducerContext> =
        config().set("enable.idempotence", "true").create()?;
    producer.client().fetch_metadata(Some(topic), PATIENCE)?;
    let events = Vec::from_iter(
        (0..EVENTS).map(|it| ((it % KEYS).to_string(), format!("{:?}", payload(it)))),
    );
    let began = Instant::now();
    for (key, payload) in &events {
        while producer.send(BaseRecord::to(topic).key(key).payload(payload)).is_err() {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
    while producer.in_flight_count() > 0 {
        std::thread::sleep(Duration::from_millis(1));
    }
    let stored = rate(EVENTS, began.elapsed());

    let consumer: BaseConsumer = config()
        .set("group.id", topic)
        .set("auto.offset.reset", "earliest")
        .set("fetch.wait.max.ms", "10")
        .set("fetch.queue.backoff.ms", "10")
        .create()?;
    consumer.subscribe(&[topic])?;
    let (mut first, mut bytes) = (None, 0);
    let began = Instant::now();
    while bytes < EVENTS * 64 && began.elapsed() < PATIENCE {
        if let Some(record) = consumer.poll(PATIENCE) {
            bytes += record?.payload().map_or(0, <[u8]>::len) as u64;
            first.get_or_insert_with(Instant::now);
        }
    }
    ensure!(bytes == EVENTS * 64, "the records held {bytes} bytes");
    Ok(Rates { stored, handled: rate(EVENTS, first.context("there were none")?.elapsed()) })
}

pub fn compare_with_rdkafka(samples: u32) -> anyhow::Result<()> {
    let Ok(brokers) = std::env::var("REA_KAFKA_BROKERS") else {
        println!(
            "\ndurable-kafka: NOT RUN: run: scripts/services start kafka; eval \"$(scripts/services env)\""
        );
        return Ok(());
    };
    println!(
        "\ndurable-kafka: {EVENTS} events of 64 bytes; events a second, median of {samples}\n{:>60}{:>10}",
        "rea", "rdkafka"
    );
    let (runtime, store) = (tokio::runtime::Runtime::new()?, Store::kafka(Kafka::new(&brokers)));
    let (mut own, mut peer) = (Vec::new(), Vec::new());
    for _ in 0..samples {
        let topic = format!("bench.{:x}", fastrand::u64(..));
        runtime.block_on(store.topic::<String>(&topic))?;
        peer.push(through_rdkafka(&brokers, &topic)?);
        own.push(runtime.block_on(through_rea(&store, EVENTS, HABIT))?);
    }
    report("16 tasks, 5,000 at a time", &own, &peer, Target::AtLeast(0.8));
    Ok(())
}
