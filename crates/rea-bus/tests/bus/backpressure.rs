use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures::FutureExt;
use rea_bus::{Buffer, Bus, LANE_CAPACITY, Overflow, Refusal, SubscribeError, Subscription};

use crate::support::*;

#[test]
fn a_small_wait_buffer_is_exact_and_holds_only_its_own_topics() {
    let bus = Bus::new();
    let (_slow, seen, gate) =
        stuck(&bus, bus.subscribe("t").name("slow").buffer(3, Overflow::Wait));
    let (_other, other_seen) = recording(bus.subscribe("other"));
    (1..=3_u32).for_each(|number| bus.try_publish("t", number).unwrap());

    let slow = Some("slow".to_owned());
    let error = bus.try_publish("t", 4_u32).unwrap_err();
    assert_eq!(*error.refusal(), Refusal::Full { subscription: slow.clone() });
    let error =
        bus.publish_timeout("t", error.into_payload(), Duration::from_millis(5)).unwrap_err();
    assert_eq!(*error.refusal(), Refusal::TimedOut { subscription: slow });
    publish_all(&bus, "other", 0..100);
    other_seen.at_least(100);

    gate.open();
    publish_all(&bus, "t", error.into_payload()..=1_000);
    assert_eq!(seen.at_least(1_000), Vec::from_iter(1..=1_000));
}

#[test]
fn the_default_buffer_is_bounded_and_loses_nothing() {
    let bus = Bus::new();
    let (subscription, seen, gate) = stuck(&bus, bus.subscribe("t"));
    let mut published = 0_u32;
    while !matches!(
        bus.try_publish("t", published + 1).inspect(|()| published += 1),
        Err(error) if matches!(error.refusal(), Refusal::Full { subscription: Some(_) })
    ) {}
    assert!((LANE_CAPACITY..=3 * LANE_CAPACITY).contains(&(published as usize)), "{published}");
    gate.open();
    assert_eq!(subscription.close_blocking().counts.discarded, 0);
    assert_eq!(seen.now(), Vec::from_iter(1..=published));
}

#[test]
fn filtered_events_give_their_room_back() {
    let bus = Bus::new();
    let (subscription, seen) = recording(
        bus.subscribe::<u32>("t").buffer(2, Overflow::Wait).filter(|e| *e.payload() == 500),
    );
    publish_all(&bus, "t", 0..1_000);
    assert_eq!((subscription.close_blocking().counts.filtered, seen.now()), (999, vec![500]));
}

#[test]
fn a_cancelled_publish_reaches_nobody_and_passes_on_its_turn() {
    let bus = Bus::new();
    let mut stream = bus.subscribe::<u32>("t").buffer(1, Overflow::Wait).stream().unwrap();
    let (_bystander, seen) = recording(bus.subscribe("t"));
    bus.publish_blocking("t", 1_u32).unwrap();
    let mut cancelled = Box::pin(bus.publish("t", 2_u32));
    assert!(cancelled.as_mut().now_or_never().is_none());
    std::thread::scope(|scope| {
        scope.spawn(|| bus.publish_timeout("t", 3_u32, PATIENCE).unwrap());
        assert_eq!(stream.recv_blocking().unwrap().into_payload(), 1);
        drop(cancelled);
    });
    assert_eq!(seen.at_least(2), [1, 3]);
}

#[test]
fn dropping_a_full_subscription_frees_its_publishers() {
    let bus = Bus::new();
    let stream = bus.subscribe::<u32>("t").buffer(1, Overflow::Wait).stream().unwrap();
    bus.publish_blocking("t", 1_u32).unwrap();
    let mut waiting = Box::pin(bus.publish("t", 2_u32));
    assert!(waiting.as_mut().now_or_never().is_none());
    drop(stream);
    futures::executor::block_on(waiting).unwrap();
}

#[test]
fn the_dropping_policies_keep_exactly_their_capacity() {
    for (overflow, kept) in [(Overflow::DropNewest, 1..=10), (Overflow::DropOldest, 191..=200)] {
        let bus = Bus::new();
        let (subscription, seen, gate) = stuck(&bus, bus.subscribe("t").buffer(10, overflow));
        publish_all(&bus, "t", 1..=200);
        await_accepted(&subscription, 201);
        gate.open();
        assert_eq!(subscription.close_blocking().counts.discarded, 190);
        assert_eq!(seen.now(), Vec::from_iter(kept));
    }
}

#[test]
fn latest_per_key_replaces_in_place_and_makes_new_keys_wait() {
    let bus = Bus::new();
    let (subscription, seen, gate) =
        stuck(&bus, bus.subscribe("t").buffer(2, Overflow::LatestPerKey));
    let replaced = bus.event("t", 1_u32).key("a").publish_tracked_blocking().unwrap();
    for (key, number) in [("b", 2_u32), ("a", 3), ("b", 4), ("a", 5)] {
        bus.event("t", number).key(key).try_publish().unwrap();
    }
    assert!(bus.event("t", 6_u32).key("c").try_publish().is_err());
    await_accepted(&subscription, 6);
    gate.open();
    bus.event("t", 6_u32).key("c").publish_blocking().unwrap();
    assert!(replaced.wait_blocking().is_handled());
    assert_eq!(subscription.close_blocking().counts.discarded, 3);
    assert_eq!(seen.now(), [5, 4, 6]);
}

/// A handler under `LatestPerKey` that runs through keys 1 to 64 and is stuck in key 5.
fn stuck_amid_new_keys(bus: &Bus) -> (Subscription, Seen<u32>, Gate) {
    let (seen, gates) = (Seen::new(), [Gate::new(), Gate::new()]);
    let (record, [routing, handling]) = (seen.clone(), gates.clone());
    let builder = bus.subscribe::<u32>("t").buffer(64, Overflow::LatestPerKey);
    let subscription = builder.handle(move |event| match *event.payload() {
        5 => handling.pass(),
        number => record.push(number),
    });
    let _hold = hold_routing(bus, &routing);
    (1..=64_u32).for_each(|key| bus.event("t", key).key(key).try_publish().unwrap());
    let [routing, handling] = gates;
    routing.open();
    handling.await_arrivals(1);
    (subscription.unwrap(), seen, handling)
}

#[test]
fn latest_per_key_replaces_what_waits_behind_a_stuck_call_but_not_what_has_started() {
    let bus = Bus::new();
    let (subscription, seen, gate) = stuck_amid_new_keys(&bus);
    for key in [2_u32, 5, 6, 60] {
        bus.event("t", 100 + key).key(key).publish_timeout(PATIENCE).unwrap();
    }
    eventually(|| subscription.stats().counts.discarded == 2);
    gate.open();
    assert_eq!(subscription.close_blocking().counts.discarded, 2);
    let expected = (1..=4).chain([106]).chain(7..=59).chain([160]).chain(61..=64).chain([102, 105]);
    assert_eq!(seen.now(), Vec::from_iter(expected));
}

#[test]
fn latest_per_key_frees_exactly_the_room_of_the_calls_up_to_a_stuck_one() {
    let bus = Bus::new();
    let (_subscription, _, gate) = stuck_amid_new_keys(&bus);
    (65..70_u32).for_each(|key| bus.event("t", key).key(key).publish_timeout(PATIENCE).unwrap());
    assert!(bus.event("t", 70_u32).key(70).try_publish().is_err());
    gate.open();
}

#[test]
fn latest_per_key_is_exact_for_events_that_are_not_routed_yet() {
    let (bus, routing) = (Bus::new(), Gate::new());
    let mut stream = bus.subscribe::<u32>("t").buffer(3, Overflow::LatestPerKey).stream().unwrap();
    let _hold = hold_routing(&bus, &routing);
    let fits = |number: u32| bus.event("t", number).key(number % 10).try_publish().is_ok();
    assert_eq!([1, 11, 21, 2, 12].map(fits), [true; 5]);
    stream.subscription().set_capacity(4).unwrap();
    assert_eq!([3, 13, 4, 5, 31].map(fits), [true, true, true, false, true]);
    routing.open();
    idle(&bus);
    let waiting = std::iter::from_fn(|| Some(stream.try_recv().ok()?.into_payload()));
    assert_eq!(Vec::from_iter(waiting), [31, 12, 13, 4]);
    assert_eq!([5, 6, 7, 8, 9].map(fits), [true, true, true, true, false]);
}

#[test]
fn an_event_that_is_replaced_within_its_batch_is_never_cloned() {
    struct Counted(u32, Seen<u32>);

    impl Clone for Counted {
        fn clone(&self) -> Self {
            self.1.push(self.0);
            assert_ne!(self.0, 7, "as planned");
            Self(self.0, self.1.clone())
        }
    }

    let (bus, routing, cloned) = (Bus::new(), Gate::new(), Seen::new());
    let hold = routing.clone();
    let builder =
        bus.subscribe::<Counted>("t").buffer(3, Overflow::LatestPerKey).filter(move |_| {
            hold.pass();
            true
        });
    let mut stream = builder.stream().unwrap();
    let fits = |n: u32| bus.event("t", Counted(n, cloned.clone())).key(n % 3).try_publish().is_ok();
    assert!(fits(0));
    routing.await_arrivals(1);
    assert!((1..9).all(fits));
    routing.open();
    idle(&bus);
    assert_eq!(cloned.now(), [7, 8, 6, 0]);
    let waiting = std::iter::from_fn(|| Some(stream.try_recv().ok()?.payload().0));
    assert_eq!(Vec::from_iter(waiting), [6, 8]);
    assert_eq!(stream.subscription().stats().counts.discarded, 7);
    let has_room =
        |key: &u32| bus.event("t", Counted(0, Seen::new())).key(*key).try_publish().is_ok();
    assert_eq!((10..20).filter(has_room).count(), 3);
}

#[test]
fn merging_combines_payloads_and_keeps_the_higher_priority() {
    let bus = Bus::new();
    let builder = bus
        .subscribe::<u32>("t")
        .buffer(8, Overflow::LatestPerKey)
        .merge(|older, newer| older * 10 + newer);
    let (subscription, seen, gate) = stuck(&bus, builder);
    for (key, number, priority) in [("a", 9_u32, 0), ("b", 1, 0), ("b", 2, 5), ("b", 3, 0)] {
        bus.event("t", number).key(key).priority(priority).publish_blocking().unwrap();
    }
    await_accepted(&subscription, 5);
    gate.open();
    assert_eq!(seen.at_least(2), [123, 9]);
}

#[test]
fn a_sender_cannot_outrun_a_merge_that_another_is_busy_with() {
    let merging = Gate::new();
    let hold = merging.clone();
    let buffer = Buffer::new(4, Overflow::LatestPerKey).key(|_: &usize| 7).merge(move |a, b| {
        hold.pass();
        a + b
    });
    let (sender, mut receiver) = buffer.channel().unwrap();
    sender.try_send(1).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| sender.try_send(1).unwrap());
        merging.await_arrivals(1);
        let taken = (0..2 * LANE_CAPACITY).take_while(|_| sender.try_send(1).is_ok()).count();
        let (mut last, woken) = (Box::pin(sender.send(1)), Arc::new(Woken(Seen::new(), 0)));
        let polled = last.poll_unpin(&mut Context::from_waker(&woken.clone().into()));
        merging.open();
        assert_eq!((taken, polled), (LANE_CAPACITY, Poll::Pending));
        woken.0.at_least(1);
        assert_eq!(last.now_or_never(), Some(Ok(())));
    });
    assert_eq!(receiver.try_recv(), Ok(LANE_CAPACITY + 3));
}

#[test]
fn settings_that_cannot_work_are_refused() {
    let bus = Bus::new();
    let new = || bus.subscribe::<u32>("t");
    for refused in [
        new().buffer(0, Overflow::Wait).handle(|_| {}),
        new().concurrency(0).handle(|_| {}),
        new().concurrency(usize::MAX).handle(|_| {}),
        new().concurrency(2).handle_mut(|_| {}),
        new().max_dead_letters(0).handle(|_| {}),
        new().merge(|_, newer| *newer).handle(|_| {}),
        new().handle_batch(0, Duration::ZERO, |_| {}),
    ] {
        assert!(matches!(refused, Err(SubscribeError::InvalidSetting(_))));
    }
    assert!(bus.snapshot().subscriptions.is_empty());
}

#[test]
fn the_event_inside_a_slow_handler_takes_no_room() {
    let (bus, discarded) = (Bus::new(), Seen::new());
    let record = discarded.clone();
    let builder = bus.subscribe::<u32>("t").buffer(2, Overflow::DropNewest);
    let (subscription, seen, gate) =
        stuck(&bus, builder.on_discard(move |event, _| record.push(*event.payload())));
    publish_all(&bus, "t", 2..=20);
    assert!(discarded.at_least(17).into_iter().eq(4..=20));
    gate.open();
    assert_eq!((subscription.close_blocking().counts.handled, seen.now()), (3, vec![2, 3]));
}
