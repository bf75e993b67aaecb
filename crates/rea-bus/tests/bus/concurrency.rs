use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use rea_bus::Bus;

use crate::support::*;

#[test]
fn different_keys_run_at_once_up_to_the_limit() {
    let bus = Bus::builder().workers(1).build();
    let gate = Gate::new();
    let hold = gate.clone();
    let subscription =
        bus.subscribe::<u32>("t").concurrency(8).handle(move |_| hold.pass()).unwrap();
    (0..20_u32)
        .for_each(|number| bus.event("t", number).key(number * 8).publish_blocking().unwrap());
    gate.await_arrivals(8);
    await_accepted(&subscription, 20);
    let counts = subscription.stats().counts;
    assert_eq!((counts.in_flight, counts.queued), (8, 12));
    gate.open();
    assert_eq!(subscription.close_blocking().counts.handled, 20);
}

#[test]
fn a_call_that_blocks_amid_quick_ones_holds_only_its_key() {
    // So many that they could not finish in time if the blocked call slowed them to its watch's pace.
    const EVENTS: u32 = 200_000;
    const BLOCKER: u32 = 50_007;
    let bus = Bus::new();
    let gate = Gate::new();
    let next_by_key: Arc<[AtomicU32]> = (0..100).map(AtomicU32::new).collect();
    let (hold, next) = (gate.clone(), next_by_key.clone());
    let subscription = bus.subscribe::<u32>("t").concurrency(4).handle(move |event| {
        let number = *event.payload();
        if number == BLOCKER {
            hold.pass();
        }
        assert_eq!(next[number as usize % 100].swap(number + 100, SeqCst), number);
    });
    let subscription = subscription.unwrap();
    (0..EVENTS)
        .for_each(|number| bus.event("t", number).key(number % 100).publish_blocking().unwrap());
    let held = u64::from((EVENTS - BLOCKER).div_ceil(100));
    eventually(|| subscription.stats().counts.handled == u64::from(EVENTS) - held);
    assert_eq!(next_by_key[7].load(SeqCst), BLOCKER);
    gate.open();
    assert_eq!(subscription.close_blocking().counts.handled, u64::from(EVENTS));
}

#[test]
fn the_pool_grows_past_blocked_handlers() {
    let bus = Bus::builder().workers(2).build();
    let gate = Gate::new();
    for _ in 0..20 {
        let hold = gate.clone();
        bus.subscribe::<u32>("t").handle(move |_| hold.pass()).unwrap().detach();
    }
    let (_healthy, seen) = recording(bus.subscribe("t"));
    publish_all(&bus, "t", 0..1_000);
    gate.await_arrivals(20);
    seen.at_least(1_000);
    eventually(|| bus.snapshot().pool.blocked == 20);
    gate.open();
    assert_eq!(bus.shutdown_blocking(PATIENCE).total.handled, 21_000);
}

#[test]
fn routing_goes_on_when_every_worker_is_blocked_at_the_limit() {
    let bus = Bus::builder().max_workers(1).build();
    let (_stuck, _, gate) = stuck(&bus, bus.subscribe("t"));
    let mut stream = bus.subscribe::<u32>("other").stream().unwrap();
    for number in 0..3 {
        bus.publish_blocking("other", number).unwrap();
        assert_eq!(stream.recv_blocking().unwrap().into_payload(), number);
    }
    assert_eq!(bus.snapshot().pool.threads, 1);
    gate.open();
}

#[test]
fn a_handler_may_publish_and_subscribe() {
    let bus = Bus::new();
    let (seen, inner) = (Seen::new(), bus.clone());
    let record = seen.clone();
    let handler = move |event: rea_bus::EventRef<'_, u32>| {
        let record = record.clone();
        let topic = format!("reply.{}", event.payload());
        inner
            .subscribe::<u32>(&topic)
            .handle(move |reply| record.push(*reply.payload()))
            .unwrap()
            .detach();
        inner.publish_blocking(&topic, event.payload() * 2)
    };
    let _asker = bus.subscribe::<u32>("ask").handle(handler).unwrap();
    publish_all(&bus, "ask", 1..=3);
    idle(&bus);
    assert_eq!(seen.now().iter().sum::<u32>(), 12);
    assert!(bus.shutdown_blocking(PATIENCE).drained);
}
