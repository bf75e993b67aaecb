//! What only Kafka has: other programs, and several members. The broker of the tests evicts no dead
//! member and cannot be made to fail, so librdkafka's mock cluster stands in for that.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use rdkafka::consumer::{Consumer, StreamConsumer};
use rdkafka::message::Headers;
use rdkafka::mocking::MockCluster;
use rdkafka::types::{RDKafkaApiKey, RDKafkaRespErr};
use rdkafka::{ClientConfig, Message, Offset, TopicPartitionList};
use rea_bus::{Bus, TraceContext};
use rea_log::Store;
use rea_log::kafka::{Kafka, Outgoing};
use tokio::sync::mpsc::unbounded_channel;

use crate::compliance::{listen, publish};
use crate::support::*;

#[tokio::test(flavor = "multi_thread")]
async fn other_programs_read_and_write_its_records() {
    let Some(brokers) = brokers() else { return };
    let (kafka, name) = (Kafka::new(&brokers).partitions(1), unique_name());
    let topic = Store::kafka(kafka.clone()).topic::<u32>(&name).await.unwrap();
    let trace = TraceContext { trace_id: 1, span_id: 2, sampled: true };
    topic.event(&5).key(42).priority(3).trace(trace).publish().await.unwrap();

    let consumer: StreamConsumer = ClientConfig::new()
        .set("bootstrap.servers", &brokers)
        .set("group.id", &name)
        .create()
        .unwrap();
    let mut first = TopicPartitionList::new();
    first.add_partition_offset(&name, 0, Offset::Offset(0)).unwrap();
    consumer.assign(&first).unwrap();
    let record = consumer.recv().await.unwrap().detach();
    assert_eq!((record.key(), record.payload()), (Some(&b"42"[..]), Some(&b"5"[..])));
    let headers =
        BTreeMap::from_iter(record.headers().unwrap().iter().map(|it| (it.key, it.value.unwrap())));
    assert_eq!(
        headers,
        [("rea-priority", &b"3"[..]), ("traceparent", trace.to_string().as_bytes())].into()
    );

    let foreign = [&b"\xff\xfe"[..], b" 6\r\n"]
        .map(|value| Outgoing { key: Some(b"\xff"), ..Outgoing::to(0, value) });
    kafka.connect().unwrap().send(&name, &foreign).await.unwrap();
    let (all, mut told) = listen(&topic, &Bus::new(), "all").await;
    assert_eq!(take(&mut told, 2).await, [5, 6]);
    assert_eq!(letters(&all, 1).await[0].bytes(), b"\xff\xfe");

    let roomy = kafka.property("message.max.bytes", "2000000").connect().unwrap();
    roomy.send(&name, &[Outgoing::to(0, &vec![b'x'; 1_040_000])]).await.unwrap();
    assert!(letters(&all, 2).await[1].cause().contains("only its beginning"));
}

#[tokio::test(flavor = "multi_thread")]
async fn members_share_the_keys_and_hand_them_over_in_order() {
    let Some(brokers) = brokers() else { return };
    let home = Home::at(&brokers, None);
    let (topic, (tell, mut told)) = (home.open::<(u32, u32)>().await, unbounded_channel());
    let join = async |member: u32| {
        let tell = tell.clone();
        let handler = move |e: rea_bus::EventRef<'_, (u32, u32)>| {
            std::thread::sleep(Duration::from_millis(1));
            tell.send((member, *e.payload()))
        };
        topic.subscribe(&Bus::new(), "all", |it| it.concurrency(4).handle(handler)).await.unwrap()
    };
    let (mut members, mut next, mut working) = (vec![join(0).await], [0; 16], BTreeSet::new());
    // Until the first has worked alone, both have together, and the second has had every key.
    let mut stage = 0;
    for round in 0.. {
        assert!(round < 3_000, "stage {stage} never ends");
        let events = Vec::from_iter((0..16).map(|key| (key, round)));
        topic
            .publish_all(events.iter().map(|event| topic.event(event).key(event.0)))
            .await
            .unwrap();
        tokio::time::sleep(Duration::from_millis(20)).await;
        while let Ok((member, (key, count))) = told.try_recv() {
            assert_eq!(count, next[key as usize], "key {key}, at member {member}");
            next[key as usize] += 1;
            working.insert((member, key));
        }
        match (stage, working.iter().filter(|(member, _)| *member == 1).count()) {
            (0, _) if working.len() == 16 => members.push(join(1).await),
            (1, 1..) => members.remove(0).close().await.unwrap(),
            (2, 16) => break,
            _ => continue,
        }
        stage += 1;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_member_that_is_far_behind_lets_go_of_its_keys_and_reads_on() {
    let cluster = MockCluster::new(1).unwrap();
    let home = Home::at(&cluster.bootstrap_servers(), None);
    cluster.create_topic(&home.topic, 2, 1).unwrap();
    let (topic, (tell, mut told)) = (home.open::<(u32, u32)>().await, unbounded_channel());
    // More than it reads ahead, so it pauses.
    let events = Vec::from_iter((0..40_000).map(|nth| (nth % 8, nth / 8)));
    topic.publish_all(events.iter().map(|event| topic.event(event).key(event.0))).await.unwrap();
    let is_slow = Arc::new(AtomicBool::new(true));
    let join = async |member: u32| {
        let (tell, is_slow) = (tell.clone(), is_slow.clone());
        let handler = move |e: rea_bus::EventRef<'_, (u32, u32)>| {
            std::thread::sleep(Duration::from_millis(if is_slow.load(SeqCst) { 20 } else { 0 }));
            tell.send((member, *e.payload()))
        };
        topic.subscribe(&Bus::new(), "all", |it| it.handle(handler)).await.unwrap()
    };
    let _first = join(0).await;
    let mut seen = take(&mut told, 100).await;
    let _second = join(1).await;
    let (mut owners, mut next) = ([0; 8], [0; 8]);
    while next != [5_000; 8] {
        for (member, (key, count)) in seen {
            let key = key as usize;
            assert!(
                member >= owners[key] && count <= next[key],
                "member {member} has {count} of key {key}"
            );
            (owners[key], next[key]) = (member, count + 1);
            is_slow.fetch_and(member == 0, SeqCst);
        }
        seen = if next == [5_000; 8] { Vec::new() } else { take(&mut told, 1).await };
    }
    assert!(owners.contains(&0) && owners.contains(&1), "{owners:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_member_that_falls_silent_is_replaced() {
    let cluster = MockCluster::new(1).unwrap();
    let home = Home::at(&cluster.bootstrap_servers(), None);
    cluster.create_topic(&home.topic, 1, 1).unwrap();
    let topic = home.open().await;
    publish(&topic, 0..100).await;
    // It takes the partition and its first record, and is never heard from again.
    let dead: StreamConsumer = ClientConfig::new()
        .set("bootstrap.servers", &home.place)
        .set("group.id", format!("{}.all", home.topic))
        .set("auto.offset.reset", "earliest")
        .set("enable.auto.commit", "false")
        .set("session.timeout.ms", "3000")
        .set("heartbeat.interval.ms", "600000")
        .create()
        .unwrap();
    dead.subscribe(&[&home.topic]).unwrap();
    dead.recv().await.unwrap();

    let (_all, mut told) = listen(&topic, &Bus::new(), "all").await;
    assert_eq!(take(&mut told, 100).await, Vec::from_iter(0..100));
    std::mem::forget(dead);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_subscription_that_is_removed_begins_anew() {
    let Some(brokers) = brokers() else { return };
    let (topic, bus) = (Home::at(&brokers, None).open().await, Bus::new());
    publish(&topic, 0..3).await;
    for _ in 0..2 {
        let (all, mut told) = listen(&topic, &bus, "all").await;
        assert_eq!(take(&mut told, 3).await, [0, 1, 2]);
        all.close().await.unwrap();
        topic.unsubscribe("all").await.unwrap();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn failing_brokers_lose_and_reorder_nothing() {
    let cluster = MockCluster::new(3).unwrap();
    let home = Home::at(&cluster.bootstrap_servers(), None);
    cluster.create_topic(&home.topic, 1, 3).unwrap();
    cluster.partition_leader(&home.topic, 0, Some(1)).unwrap();
    let topic = home.open().await;
    let (_all, mut told) = listen(&topic, &Bus::new(), "all").await;
    publish(&topic, 0..100).await;
    assert_eq!(take(&mut told, 100).await, Vec::from_iter(0..100));

    cluster.request_errors(
        RDKafkaApiKey::Produce,
        &[RDKafkaRespErr::RD_KAFKA_RESP_ERR_NOT_ENOUGH_REPLICAS; 3],
    );
    publish(&topic, 100..200).await;
    cluster.broker_down(1).unwrap();
    let fail_over = async {
        tokio::time::sleep(Duration::from_millis(300)).await;
        cluster.partition_leader(&home.topic, 0, Some(2)).unwrap();
        cluster.broker_up(1).unwrap();
    };
    tokio::join!(publish(&topic, 200..300), fail_over);
    assert_eq!(take(&mut told, 200).await, Vec::from_iter(100..300));

    cluster.request_errors(
        RDKafkaApiKey::Produce,
        &[RDKafkaRespErr::RD_KAFKA_RESP_ERR_TOPIC_AUTHORIZATION_FAILED],
    );
    let refusal = topic.publish(&300).await.unwrap_err().to_string();
    assert!(refusal.contains(&home.topic) && refusal.contains("authorization"), "{refusal}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_handler_that_is_stuck_keeps_its_partitions_and_misses_nothing() {
    let cluster = MockCluster::new(1).unwrap();
    let name = unique_name();
    cluster.create_topic(&name, 1, 1).unwrap();
    let kafka = Kafka::new(&cluster.bootstrap_servers())
        .property("session.timeout.ms", "3000")
        .property("max.poll.interval.ms", "3000");
    let (topic, (tell, mut told)) =
        (Store::kafka(kafka).topic(&name).await.unwrap(), unbounded_channel());
    publish(&topic, 0..40_000).await;
    let handler = move |e: rea_bus::EventRef<'_, u32>| {
        std::thread::sleep(Duration::from_secs(if *e.payload() == 0 { 5 } else { 0 }));
        tell.send(*e.payload())
    };
    let _all = topic.subscribe(&Bus::new(), "all", |it| it.handle(handler)).await.unwrap();
    assert!(take(&mut told, 40_000).await.into_iter().eq(0..40_000));
}

#[tokio::test(flavor = "multi_thread")]
async fn errors_name_the_cause_and_no_secret() {
    let closed =
        std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
    let refusal =
        Store::kafka(Kafka::new(&closed)).topic::<u32>("a").await.unwrap_err().to_string();
    assert!(refusal.contains(&closed) && refusal.contains("refused"), "{refusal}");
    let mistyped =
        Kafka::new(&closed).property("sasl.pasword", "secret").connect().err().unwrap().to_string();
    assert!(mistyped.contains("sasl.pasword") && !mistyped.contains("secret"), "{mistyped}");
}
