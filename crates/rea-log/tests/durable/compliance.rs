//! What both stores promise.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, SystemTime};

use rea_bus::{Bus, Failure, Key, Retry, TraceContext};
use rea_log::{Durable, DurableError, DurableSubscription};
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use crate::support::*;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct Order {
    id: u64,
    note: String,
    total: f64,
}

pub async fn listen(
    topic: &Durable<u32>,
    bus: &Bus,
    name: &str,
) -> (DurableSubscription<u32>, UnboundedReceiver<u32>) {
    let (tell, told) = unbounded_channel();
    (
        topic.subscribe(bus, name, |it| it.handle(move |e| tell.send(*e.payload()))).await.unwrap(),
        told,
    )
}

/// Under one key, so that they keep their order.
pub async fn publish(topic: &Durable<u32>, numbers: std::ops::Range<u32>) {
    let numbers = Vec::from_iter(numbers);
    topic.publish_all(numbers.iter().map(|number| topic.event(number).key(1))).await.unwrap();
}

in_both_stores!(an_event_arrives_as_it_was_published);
async fn an_event_arrives_as_it_was_published(home: Home) {
    let (topic, began, (tell, mut told)) =
        (home.open::<Order>().await, SystemTime::now(), unbounded_channel());
    let trace = TraceContext { trace_id: u128::MAX, span_id: 7, sampled: true };
    let keys = [
        Key::from(42),
        "42".into(),
        (-7).into(),
        "007".into(),
        "".into(),
        "größe".into(),
        u64::MAX.into(),
    ];
    let order = |id| Order { id, note: "line\nbreak \0 ✓".into(), total: 0.1 + 0.2 };
    for (key, id) in keys.iter().zip(0..) {
        topic
            .event(&order(id))
            .key(key.clone())
            .priority(id as u8)
            .trace(trace)
            .publish()
            .await
            .unwrap();
    }
    topic.publish(&order(99)).await.unwrap();

    let all = topic
        .subscribe(&Bus::new(), "all", |it| {
            it.handle(move |e| tell.send(e.to_event()).map_err(|_| "gone"))
        })
        .await
        .unwrap();
    let mut events = take(&mut told, keys.len() + 1).await;
    events.sort_by_key(|event| event.payload().id);
    let bare = events.pop().unwrap();
    assert_eq!(
        (bare.payload(), bare.key(), bare.priority(), bare.trace()),
        (&order(99), None, 0, None)
    );
    for ((event, key), id) in events.iter().zip(&keys).zip(0..) {
        assert_eq!(
            (event.payload(), event.topic(), event.key()),
            (&order(id), &*home.topic, Some(key))
        );
        assert_eq!((event.priority(), event.trace()), (id as u8, Some(trace)));
        assert!((began - Duration::from_millis(1)..SystemTime::now()).contains(&event.time()));
        assert!(event.id() != bare.id());
    }
    all.close().await.unwrap();
}

in_both_stores!(each_subscription_goes_on_where_it_left_off);
async fn each_subscription_goes_on_where_it_left_off(home: Home) {
    let (topic, bus) = (home.open().await, Bus::new());
    let memory = bus.subscribe::<u32>(&home.topic).handle(|_| {}).unwrap();
    let (first, mut to_first) = listen(&topic, &bus, "first").await;
    let (second, mut to_second) = listen(&topic, &bus, "second").await;
    publish(&topic, 0..1).await;
    take(&mut to_second, 1).await;
    second.close().await.unwrap();
    publish(&topic, 1..500).await;
    assert_eq!(take(&mut to_first, 500).await, Vec::from_iter(0..500));
    first.close().await.unwrap();
    publish(&topic, 500..600).await;
    drop(topic);

    let topic = home.open().await;
    let ((_first, mut to_first), (_second, mut to_second)) =
        (listen(&topic, &bus, "first").await, listen(&topic, &bus, "second").await);
    assert_eq!(take(&mut to_first, 100).await, Vec::from_iter(500..600));
    assert_eq!(take(&mut to_second, 599).await, Vec::from_iter(1..600));
    assert_eq!(memory.close().await.counts.handled, 0);
}

in_both_stores!(keys_keep_their_order_through_retries_and_concurrency);
async fn keys_keep_their_order_through_retries_and_concurrency(home: Home) {
    let (topic, (tell, mut told)) = (home.open::<(u32, u32)>().await, unbounded_channel());
    let flaky = move |e: rea_bus::Event<(u32, u32)>| {
        let tell = tell.clone();
        async move {
            tokio::task::yield_now().await;
            if fastrand::u8(..10) == 0 {
                Err("not now")
            } else {
                tell.send(*e.payload()).map_err(|_| "gone")
            }
        }
    };
    let retry = Retry::forever().backoff(Duration::from_millis(1), Duration::from_millis(2));
    let _all = topic
        .subscribe(&Bus::new(), "all", |it| it.concurrency(8).retry(retry).handle_async(flaky))
        .await
        .unwrap();
    let publishers = (0..20).map(async |key| {
        for count in 0..50 {
            topic.event(&(key, count)).key(key).publish().await.unwrap();
        }
    });
    futures::future::join_all(publishers).await;
    let mut by_key = BTreeMap::<_, Vec<_>>::new();
    take(&mut told, 1_000)
        .await
        .into_iter()
        .for_each(|(key, count)| by_key.entry(key).or_default().push(count));
    assert!(by_key.values().all(|counts| counts.iter().copied().eq(0..50)), "{by_key:?}");
}

in_both_stores!(what_is_not_handled_comes_again_with_its_id);
async fn what_is_not_handled_comes_again_with_its_id(home: Home) {
    let (topic, bus, (tell, mut told)) =
        (home.open::<u32>().await, Bus::new(), unbounded_channel());
    topic.event(&0).key(0).publish().await.unwrap();
    let stuck = move |e: rea_bus::EventRef<'_, u32>| {
        tell.send(e.id()).map_or(Err("gone"), |()| Err::<(), _>("never"))
    };
    let handler = stuck.clone();
    let first = topic
        .subscribe(&bus, "one", |it| it.retry(Retry::forever()).handle(handler))
        .await
        .unwrap();
    let id = take(&mut told, 1).await[0];
    // A shutdown discards it, which is not the same as a filter's leaving it out.
    bus.shutdown(Duration::ZERO).await;
    eventually(async || first.stats().is_none()).await;
    assert!(matches!(first.close().await, Ok(()) | Err(DurableError::Ended(_))));
    while told.try_recv().is_ok() {}

    let _again = topic.subscribe(&Bus::new(), "one", |it| it.handle(stuck)).await.unwrap();
    assert_eq!(take(&mut told, 1).await, [id]);
}

in_both_stores!(what_a_filter_leaves_out_is_done);
async fn what_a_filter_leaves_out_is_done(home: Home) {
    let (topic, bus, (tell, mut told)) =
        (home.open::<u32>().await, Bus::new(), unbounded_channel());
    publish(&topic, 0..200).await;
    let few = topic.subscribe(&bus, "one", |it| {
        it.filter(|e| e.payload() % 100 == 99).handle(move |e| tell.send(*e.payload()))
    });
    let few = few.await.unwrap();
    assert_eq!(take(&mut told, 2).await, [99, 199]);
    few.close().await.unwrap();
    publish(&topic, 200..201).await;
    let (_all, mut told) = listen(&topic, &bus, "one").await;
    assert_eq!(take(&mut told, 1).await, [200]);
}

in_both_stores!(dead_letters_are_stored_replayed_and_dropped);
async fn dead_letters_are_stored_replayed_and_dropped(home: Home) {
    let (bus, is_mended, (tell, mut told)) =
        (Bus::new(), Arc::new(AtomicBool::new(false)), unbounded_channel());
    let mended = is_mended.clone();
    let handler = move |e: rea_bus::EventRef<'_, u32>| match *e.payload() {
        1 | 2 if !mended.load(SeqCst) => Err(Failure::permanent("no such address")),
        2 => Err(Failure::permanent("still none")),
        number => tell.send(number).map_err(Failure::permanent),
    };
    let store = home.store();
    let (topic, strange) = (
        store.topic::<u32>(&home.topic).await.unwrap(),
        store.topic::<&str>(&home.topic).await.unwrap(),
    );
    for number in 0..3 {
        publish(&topic, number..number + 1).await;
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
    strange.event(&"three").key(1).publish().await.unwrap();
    publish(&topic, 4..5).await;
    let first = handler.clone();
    let mail = topic.subscribe(&bus, "mail", |it| it.handle(first)).await.unwrap();
    assert_eq!(take(&mut told, 2).await, [0, 4]);
    mail.close().await.unwrap();
    drop((store, topic, strange));

    let mail = home.open().await.subscribe(&bus, "mail", |it| it.handle(handler)).await.unwrap();
    let dead = letters(&mail, 3).await;
    assert_eq!(
        (dead[0].payload::<u32>().unwrap(), dead[0].cause(), dead[0].key()),
        (1, "no such address", Some(1.into()))
    );
    assert!(dead[2].bytes() == b"\"three\"" && dead[2].cause().contains("no u32"), "{dead:?}");
    is_mended.store(true, SeqCst);
    assert_eq!(mail.replay_dead_letters(&dead).await.unwrap(), 1);
    assert_eq!(take(&mut told, 1).await, [1]);
    let dead = letters(&mail, 2).await;
    assert_eq!(dead[0].cause(), "still none");
    mail.drop_dead_letters(&dead).await.unwrap();
    letters(&mail, 0).await;
    assert!(told.try_recv().is_err());
}

in_both_stores!(a_blocking_handler_publishes_and_passes_its_trace_on);
async fn a_blocking_handler_publishes_and_passes_its_trace_on(home: Home) {
    let (topic, bus, (tell, mut told)) =
        (home.open::<u32>().await, Bus::new(), unbounded_channel());
    let (trace, own) = (TraceContext { trace_id: 1, span_id: 2, sampled: false }, topic.clone());
    let _bridge = bus
        .subscribe::<u32>("memory")
        .handle(move |e| own.event(e.payload()).publish_blocking())
        .unwrap();
    let _all = topic
        .subscribe(&bus, "all", |it| it.handle(move |e| tell.send((*e.payload(), e.trace()))))
        .await
        .unwrap();
    bus.event("memory", 5_u32).trace(trace).publish().await.unwrap();
    assert_eq!(take(&mut told, 1).await, [(5, Some(trace))]);
}

in_both_stores!(what_cannot_work_is_refused_and_stores_nothing);
async fn what_cannot_work_is_refused_and_stores_nothing(home: Home) {
    let (store, bus) = (home.store(), Bus::new());
    for name in ["", "a..b", "order.*", "a/b", &"a".repeat(101)] {
        assert!(
            matches!(store.topic::<u32>(name).await, Err(DurableError::InvalidName(_))),
            "{name}"
        );
    }
    let topic = store.topic::<String>(&home.topic).await.unwrap();
    let (small, largest, too_large) =
        ("small".to_owned(), "x".repeat(899_998), "x".repeat(899_999));
    let refused = topic.publish_all([topic.event(&small), topic.event(&too_large)]).await;
    assert!(matches!(refused, Err(DurableError::TooLarge(900_001))), "{refused:?}");
    topic.publish(&largest).await.unwrap();

    let refusal = topic
        .subscribe(&bus, "all", |it| it.evict_dead_letters().handle(|_| {}))
        .await
        .unwrap_err();
    assert!(refusal.to_string().contains("stored, not kept in memory"), "{refusal}");
    let all = topic
        .subscribe(&bus, "all", |it| it.handle(|_| Err::<(), _>(Failure::permanent("no"))))
        .await
        .unwrap();
    let twice = topic.subscribe(&bus, "all", |it| it.handle(|_| {})).await.unwrap_err();
    assert!(twice.to_string().contains("is live"), "{twice}");
    assert_eq!(letters(&all, 1).await[0].bytes().len(), 900_000);
}

in_both_stores!(a_replay_forgets_no_letter_that_the_handler_did_not_get);
async fn a_replay_forgets_no_letter_that_the_handler_did_not_get(home: Home) {
    let (topic, bus) = (home.open::<u32>().await, Bus::new());
    publish(&topic, 0..1).await;
    let failing = topic
        .subscribe(&bus, "one", |it| it.handle(|_| Err::<(), _>(Failure::permanent("no"))))
        .await
        .unwrap();
    let dead = letters(&failing, 1).await;
    drop(failing);
    let picky =
        topic.subscribe(&bus, "one", |it| it.filter(|_| false).handle(|_| {})).await.unwrap();
    assert_eq!(picky.replay_dead_letters(&dead).await.unwrap(), 0);
    assert_eq!(picky.dead_letters(10).await.unwrap().len(), 1);
}
