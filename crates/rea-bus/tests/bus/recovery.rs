//! The breaker, timeouts, and dead letters that look after themselves.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use rea_bus::{
    Breaker, BreakerState, Bus, Failure, Overflow, Refusal, Retry, Subscription,
    SubscriptionBuilder,
};

use crate::support::*;

const RETRY_FOR_EVER: Retry = Retry::forever().backoff(Duration::ZERO, Duration::ZERO);

/// Records every call. Event 0 always fails, and the others until they are mended.
fn flaky(builder: SubscriptionBuilder<u32>) -> (Subscription, Seen<u32>, Arc<AtomicBool>) {
    let (calls, mended) = (Seen::new(), Arc::new(AtomicBool::new(false)));
    let (record, is_mended) = (calls.clone(), mended.clone());
    let subscription = builder.handle(move |event| {
        record.push(*event.payload());
        (is_mended.load(SeqCst) && *event.payload() > 0).then_some(()).ok_or("down")
    });
    (subscription.unwrap(), calls, mended)
}

#[test]
fn by_default_twenty_failures_pause_it_and_a_probe_resumes_it_in_order() {
    let (bus, clock) = on_manual_clock();
    let (subscription, calls, mended) =
        flaky(bus.subscribe("t").retry(Retry::never()).buffer(10, Overflow::Wait));
    publish_all(&bus, "t", 1..=30);
    advance(&bus, &clock, 9_999);
    assert_eq!((calls.now().len(), subscription.stats().breaker), (20, BreakerState::Open));
    assert!(matches!(
        bus.publish_blocking("t", 31_u32).unwrap_err().refusal(),
        Refusal::Stalled { .. }
    ));

    advance(&bus, &clock, 1);
    assert_eq!((calls.now().len(), subscription.stats().paused), (21, true));
    mended.store(true, SeqCst);
    advance(&bus, &clock, 10_000);
    assert_eq!(
        (calls.now(), subscription.stats().breaker),
        (Vec::from_iter(1..=30), BreakerState::Closed)
    );
}

#[test]
fn the_breaker_works_for_futures_and_batches_too() {
    let (bus, clock) = on_manual_clock();
    let builder = || {
        bus.subscribe::<u32>("t").retry(Retry::never()).breaker(Breaker::after(2, Duration::MAX))
    };
    let fail = || Err::<(), _>("down");
    let subscriptions = [
        builder().handle_async(move |_| async move { fail() }).unwrap(),
        builder().handle_batch(1, Duration::ZERO, move |_| fail()).unwrap(),
        builder().handle_batch_async(1, Duration::ZERO, move |_| async move { fail() }).unwrap(),
    ];
    publish_all(&bus, "t", 1..=9);
    advance(&bus, &clock, 10_000);
    assert_eq!(subscriptions.map(|subscription| subscription.stats().counts.dead_lettered), [3; 3]);
}

#[test]
fn failures_that_are_far_apart_permanent_or_broken_by_a_success_leave_it_closed() {
    let (bus, clock) = on_manual_clock();
    let builder = |topic| bus.subscribe::<u32>(topic).retry(Retry::never());
    let (rare, ..) = flaky(builder("rare"));
    let (mixed, _, mended) = flaky(builder("mixed"));
    let (off, ..) = flaky(builder("t").breaker(Breaker::off()));
    let invalid = builder("t").handle(|_| Err::<(), _>(Failure::permanent("invalid"))).unwrap();
    mended.store(true, SeqCst);
    publish_all(&bus, "mixed", (0..100).map(|number| number % 2));
    publish_all(&bus, "t", 0..50);
    for _ in 0..50 {
        publish_all(&bus, "rare", [0]);
        advance(&bus, &clock, 4_000);
    }
    assert_eq!(
        [rare, mixed, off, invalid].map(|subscription| subscription.stats().counts.dead_lettered),
        [50; 4]
    );
}

#[test]
fn one_bad_key_cannot_hold_the_breaker_open() {
    for retry in [
        Retry::never(),
        Retry::forever().backoff(Duration::from_millis(1), Duration::from_millis(1)),
    ] {
        let (bus, clock) = on_manual_clock();
        let (subscription, _, mended) = flaky(bus.subscribe("t").concurrency(2).retry(retry));
        mended.store(true, SeqCst);
        (0..500).for_each(|_| bus.event("t", 0_u32).key("bad").publish_blocking().unwrap());
        (0..20).for_each(|_| advance(&bus, &clock, 1));
        assert!(subscription.stats().paused);
        (1..=5_u32)
            .for_each(|number| bus.event("t", number).key(number).publish_blocking().unwrap());
        (0..2).for_each(|_| advance(&bus, &clock, 10_000));
        assert_eq!(subscription.stats().counts.handled, 5);
    }
}

/// Publishes 50 events that always fail on one key, then 1 to 5 on keys of their own.
fn publish_a_bad_run(bus: &Bus) {
    let numbers = std::iter::repeat_n(0, 50).chain(1..=5_u32);
    numbers.for_each(|number| bus.event("t", number).key(number).publish_blocking().unwrap());
}

#[test]
fn at_concurrency_1_the_first_probe_works_off_a_bad_key_in_order() {
    let (bus, clock) = on_manual_clock();
    let (subscription, calls, mended) = flaky(bus.subscribe("t").retry(AT_ONCE));
    mended.store(true, SeqCst);
    publish_a_bad_run(&bus);
    advance(&bus, &clock, 9_999);
    assert_eq!(calls.now().len(), 20);
    advance(&bus, &clock, 1);
    assert_eq!(calls.now(), Vec::from_iter(std::iter::repeat_n(0, 200).chain(1..=5)));
    assert_eq!(subscription.stats().breaker, BreakerState::Closed);
}

#[test]
fn at_concurrency_1_an_outage_costs_one_run_of_a_key_at_most() {
    for (retry, calls_made, letters) in [(Retry::never(), 52, 52), (RETRY_FOR_EVER, 22, 0)] {
        let (bus, clock) = on_manual_clock();
        let (subscription, calls, _) = flaky(bus.subscribe("t").retry(retry));
        (0..2).for_each(|_| publish_a_bad_run(&bus));
        (0..2).for_each(|_| advance(&bus, &clock, 10_000));
        let stats = subscription.stats();
        assert_eq!(
            (calls.now().len(), stats.dead_letters, stats.breaker),
            (calls_made, letters, BreakerState::Open)
        );
    }
}

#[test]
fn a_future_that_times_out_is_dropped_and_retried() {
    let (bus, clock) = on_manual_clock();
    let (calls, held) = (Seen::new(), Arc::new(()));
    let (record, weak) = (calls.clone(), Arc::downgrade(&held));
    let builder = bus
        .subscribe::<u32>("t")
        .timeout(Duration::from_secs(1))
        .retry(Retry::times(1).backoff(Duration::ZERO, Duration::ZERO));
    let subscription = builder.handle_async(move |_| {
        let (held, record) = (weak.upgrade(), record.clone());
        async move {
            record.push(());
            std::future::pending::<()>().await;
            drop(held);
        }
    });
    let subscription = subscription.unwrap();
    bus.publish_blocking("t", 1_u32).unwrap();
    for attempt in 1..=2 {
        calls.at_least(attempt);
        clock.advance(Duration::from_secs(1));
    }
    eventually(|| subscription.stats().dead_letters == 1);
    assert_eq!(subscription.dead_letters()[0].cause(), "timed out after 1s");
    assert_eq!((subscription.stats().timeouts, Arc::strong_count(&held)), (2, 1));
}

#[test]
fn a_blocking_call_that_times_out_is_reported_and_keeps_its_place() {
    let (bus, clock) = on_manual_clock();
    let (subscription, seen, gate) =
        stuck(&bus, bus.subscribe("t").timeout(Duration::from_secs(1)));
    publish_all(&bus, "t", [1]);
    clock.advance(Duration::from_secs(1));
    assert_eq!((subscription.stats().timeouts, seen.now().len()), (1, 0));
    gate.open();
    assert_eq!(subscription.close_blocking().counts.handled, 2);
}

#[test]
fn dead_letters_can_be_redelivered_by_time_even_when_they_have_paused_it() {
    let (bus, clock) = on_manual_clock();
    let builder = bus
        .subscribe("t")
        .retry(Retry::never())
        .max_dead_letters(2)
        .redeliver_after(Duration::from_secs(60));
    let (subscription, calls, mended) = flaky(builder);
    publish_all(&bus, "t", 1..=3);
    advance(&bus, &clock, 59_999);
    mended.store(true, SeqCst);
    assert_eq!(calls.now(), [1, 2]);
    advance(&bus, &clock, 1);
    assert_eq!((calls.now(), subscription.stats().dead_letters), (vec![1, 2, 3, 1, 2], 0));
}

#[test]
fn evicting_keeps_the_newest_dead_letters_and_never_pauses() {
    let (bus, _clock) = on_manual_clock();
    let (subscription, ..) =
        flaky(bus.subscribe("t").retry(Retry::never()).max_dead_letters(2).evict_dead_letters());
    publish_all(&bus, "t", 1..=9);
    idle(&bus);
    let kept: Vec<_> = subscription
        .dead_letters()
        .iter()
        .map(|letter| *letter.event::<u32>().unwrap().payload())
        .collect();
    assert_eq!((kept, subscription.stats().paused), (vec![8, 9], false));
}

#[test]
fn redelivery_cannot_grow_a_buffer_that_overflows_into_dead_letters() {
    let (bus, clock) = on_manual_clock();
    let builder = bus.subscribe::<u32>("t").buffer(10, Overflow::DeadLetter).max_dead_letters(20);
    let unread = builder.redeliver_after(Duration::from_millis(1)).stream().unwrap();
    let mut accepted = 0;
    for number in 0..200_u32 {
        accepted += u64::from(bus.try_publish("t", number).is_ok());
        advance(&bus, &clock, 1);
    }
    assert_eq!((accepted, unread.subscription().stats().counts.queued), (30, 30));
}

#[test]
fn closing_does_not_wait_for_redeliveries_that_fail_for_ever() {
    let bus = Bus::new();
    let builder = bus.subscribe("t").retry(Retry::never()).breaker(Breaker::off());
    let (subscription, ..) =
        flaky(builder.max_dead_letters(1).redeliver_after(Duration::from_millis(1)));
    publish_all(&bus, "t", [0, 0]);
    let last = subscription.close_blocking();
    assert_accounted(last.counts);
    assert_eq!(last.dead_letters as u64 + last.counts.discarded, 2);
}

#[test]
fn no_policy_comes_between_a_panicking_filter_and_the_dead_letters() {
    for overflow in [Overflow::LatestPerKey, Overflow::DropOldest, Overflow::Fail] {
        let bus = Bus::new();
        let builder = bus.subscribe::<u32>("t").filter(|event| 1 / *event.payload() > 0);
        let mut stream = builder.buffer(1, overflow).stream().unwrap();
        for number in [0_u32, 1, 0] {
            bus.event("t", number).key("same").publish_blocking().unwrap();
        }
        idle(&bus);
        assert_eq!(stream.try_recv().unwrap().payload(), &1);
        let counts = stream.subscription().stats().counts;
        assert_eq!((counts.dead_lettered, counts.discarded), (2, 0), "{overflow:?}");
    }
}

#[test]
fn redelivery_cannot_grow_a_buffer_whose_filter_panics() {
    for overflow in [Overflow::DropNewest, Overflow::DropOldest, Overflow::LatestPerKey] {
        let (bus, clock) = on_manual_clock();
        let builder =
            bus.subscribe::<u32>("t").buffer(2, overflow).filter(|_| panic!("as planned"));
        let builder = builder.max_dead_letters(3).redeliver_after(Duration::from_secs(1));
        let unread = builder.stream().unwrap();
        for number in 0..20_u32 {
            bus.event("t", number).key(7).try_publish().unwrap();
            advance(&bus, &clock, 1_000);
        }
        let counts = unread.subscription().stats().counts;
        assert!(counts.queued <= 2 + 3, "{overflow:?} {counts:?}");
        assert_accounted(counts);
    }
}
