//! Rates, subscriptions' priorities and threads, and the subscription to every type.

use std::time::{Duration, Instant};

use rea_bus::{Breaker, Bus, Overflow, Retry, SubscribeError};

use crate::support::*;

#[test]
fn a_rate_allows_its_burst_and_then_its_pace() {
    let (bus, clock) = on_manual_clock();
    let (_handled, seen) = recording(bus.subscribe("t").rate_limit(10.0, 3).concurrency(4));
    let mut stream = bus.subscribe::<u32>("t").rate_limit(10.0, 3).stream().unwrap();
    publish_all(&bus, "t", 0..100);
    let mut read = 0;
    for (millis, expected) in [(0, 3), (99, 3), (1, 4), (200, 6), (60_000, 9)] {
        advance(&bus, &clock, millis);
        read += std::iter::from_fn(|| stream.try_recv().ok()).count();
        assert_eq!((seen.now().len(), read), (expected, expected));
    }
}

#[test]
fn a_rate_holds_on_the_real_clock() {
    let bus = Bus::new();
    let (_subscription, seen) = recording(bus.subscribe("t").rate_limit(1_000.0, 1));
    let began = Instant::now();
    publish_all(&bus, "t", 0..=50);
    assert_eq!(seen.at_least(51), Vec::from_iter(0..=50));
    assert!(began.elapsed() >= Duration::from_millis(50));
}

#[test]
fn when_workers_are_scarce_the_higher_subscription_runs_first() {
    let bus = Bus::builder().max_workers(1).build();
    let (_stuck, _, gate) = stuck(&bus, bus.subscribe("t"));
    let order = Seen::new();
    let subscriptions = [0, 3, 9].map(|priority| {
        let record = order.clone();
        bus.subscribe::<u32>("u").priority(priority).handle(move |_| record.push(priority)).unwrap()
    });
    bus.publish_blocking("u", 1_u32).unwrap();
    eventually(|| {
        subscriptions.iter().all(|s| s.stats().counts.queued == 1)
            && bus.snapshot().pool.ready_tasks == 3
    });
    gate.open();
    assert_eq!(order.at_least(3), [9, 3, 0]);
}

#[test]
fn a_subscription_that_is_never_done_starves_no_lower_one() {
    let bus = Bus::builder().max_workers(1).build();
    let again = bus.clone();
    let _greedy = bus
        .subscribe::<u8>("loop")
        .priority(9)
        .handle(move |_| again.publish_blocking("loop", 0_u8));
    let (_modest, seen) = recording(bus.subscribe("t").priority(1));
    (0..5_000).for_each(|_| bus.publish_blocking("loop", 0_u8).unwrap());
    publish_all(&bus, "t", 0..10);
    seen.at_least(10);
}

#[test]
fn own_threads_run_while_the_shared_pool_is_blocked_and_end_with_their_subscription() {
    let bus = Bus::builder().max_workers(1).build();
    let (_stuck, _, shared_gate) = stuck(&bus, bus.subscribe("t"));
    let (gate, threads) = (Gate::new(), Seen::new());
    let (hold, record) = (gate.clone(), threads.clone());
    let blocking = bus.subscribe::<u32>("own").concurrency(8).own_threads(2).handle(move |_| {
        record.push(std::thread::current().id());
        hold.pass();
    });
    let future = bus.subscribe::<u32>("own").own_threads(1).handle_async(|_| async {}).unwrap();
    publish_all(&bus, "own", 0..20);
    gate.await_arrivals(2);
    gate.open();
    assert_eq!(
        [blocking.unwrap(), future].map(|own| own.close_blocking().counts.handled),
        [20, 20]
    );
    assert_eq!(threads.now().into_iter().collect::<std::collections::HashSet<_>>().len(), 2);
    eventually(|| bus.snapshot().pool.threads == 1);
    shared_gate.open();
}

#[test]
fn one_subscription_takes_every_type_from_when_it_began_until_it_closed() {
    let bus = Bus::new();
    let (mut typed, seen) = (bus.subscribe::<u32>("a.>").stream().unwrap(), Seen::new());
    bus.publish_blocking("a.early", 0_u32).unwrap();
    let record = seen.clone();
    let audit =
        bus.subscribe_any("a.*").handle(move |event| record.push(event.to_event())).unwrap();
    let tracked =
        bus.event("a.new", "a type not seen before").key(7).publish_tracked_blocking().unwrap();
    assert!(tracked.wait_blocking().is_handled());
    publish_all(&bus, "b.other", [9]);
    publish_all(&bus, "a.n", 1..=500);
    let closing = audit.close();
    publish_all(&bus, "a.late", [9]);
    bus.publish_blocking("a.late", 0.5).unwrap();
    futures::executor::block_on(closing);

    let seen = seen.now();
    assert_eq!((seen[0].payload().type_name(), seen[0].key()), ("&str", Some(&7.into())));
    assert!(
        seen[1..].iter().map(|event| *event.payload().downcast_ref::<u32>().unwrap()).eq(1..=500)
    );
    assert_eq!(
        [typed.recv_blocking(), typed.recv_blocking()][1].as_ref().unwrap().id(),
        seen[1].id()
    );
}

#[test]
fn its_buffer_holds_back_publishers_of_every_type() {
    let bus = Bus::new();
    let mut audit = bus.subscribe_any(">").buffer(2, Overflow::Wait).stream().unwrap();
    assert!(bus.try_publish("a", 1_u8).is_ok() && bus.try_publish("a", 1_u16).is_ok());
    assert!(bus.try_publish("a", 1_u8).is_err() && bus.try_publish("a", 1_u32).is_err());
    audit.recv_blocking().unwrap();
    assert!(bus.try_publish("a", 1_u32).is_ok() && bus.try_publish("a", 1_u8).is_err());
    drop(audit);
    assert!(bus.try_publish("a", 1_u8).is_ok());
}

#[test]
fn an_option_that_could_not_work_is_refused() {
    let bus = Bus::builder().spawner(drop).build();
    let new = || bus.subscribe::<u32>("t");
    let refused = [
        new().rate_limit(0.0, 1).handle(|_| {}).err(),
        new().rate_limit(f64::NAN, 1).handle(|_| {}).err(),
        new().rate_limit(1.0, 0).handle(|_| {}).err(),
        new().breaker(Breaker::after(0, Duration::MAX)).handle(|_| {}).err(),
        new().time_to_live(Duration::ZERO).handle(|_| {}).err(),
        new().own_threads(0).handle(|_| {}).err(),
        new().own_threads(1).priority(1).handle(|_| {}).err(),
        new().priority(1).handle_async(|_| async {}).err(),
        new().breaker(Breaker::off()).stream().err(),
        new().retry(Retry::never()).stream().err(),
        new().timeout(Duration::MAX).stream().err(),
        new().priority(1).stream().err(),
        new().handle(|_| {}).unwrap().set_capacity(0).err(),
    ];
    assert!(
        refused.iter().all(|error| matches!(error, Some(SubscribeError::InvalidSetting(_)))),
        "{refused:?}"
    );
}
