//! Handlers that wait for tracked events: told if that could never end, and only then.

use rea_bus::{Bus, Delivery, Failure, Overflow, Subscription, SubscriptionBuilder};

use crate::support::*;

fn publish_and_wait(bus: &Bus, topic: &str, number: u32, key: Option<u32>) -> Delivery {
    let draft = key.into_iter().fold(bus.event(topic, number), |draft, key| draft.key(key));
    draft.publish_tracked_blocking().unwrap().wait_blocking()
}

/// For event 1 it passes `gate`, then waits for an event 0 on `topic` and records whether it was told.
fn waiting_on(
    bus: &Bus,
    builder: SubscriptionBuilder<u32>,
    (topic, key): (&'static str, Option<u32>),
    gate: &Gate,
    told: &Seen<bool>,
) -> Subscription {
    let (own, hold, record) = (bus.clone(), gate.clone(), told.clone());
    let subscription = builder.handle(move |event| {
        if *event.payload() == 1 {
            hold.pass();
            let delivery = publish_and_wait(&own, topic, 0, key);
            assert_ne!(delivery.is_handled(), delivery.would_deadlock);
            record.push(delivery.would_deadlock);
        }
    });
    subscription.unwrap()
}

#[test]
fn a_handler_is_told_when_the_event_needs_its_own_turn_which_it_then_gets() {
    for overflow in [Overflow::Wait, Overflow::LatestPerKey] {
        for (concurrency, key, is_hopeless) in [
            (1, None, true),
            (1, Some(8), true),
            (2, Some(7), true),
            (2, Some(8), false),
            (2, None, false),
        ] {
            let (bus, gate, told) = (Bus::new(), Gate::new(), Seen::new());
            let _bystander = recording(bus.subscribe("t"));
            let builder = bus.subscribe("t").buffer(64, overflow).concurrency(concurrency);
            let subscription = waiting_on(&bus, builder, ("t", key), &gate, &told);
            gate.open();
            bus.event("t", 1_u32).key(7).publish_blocking().unwrap();
            assert_eq!(told.at_least(1), [is_hopeless], "{concurrency} {key:?}");
            assert_eq!(subscription.close_blocking().counts.handled, 2);
        }
    }
}

#[test]
fn a_wait_for_its_own_key_is_told_on_a_retry_and_while_another_call_runs() {
    let (bus, gate, told) = (Bus::new(), Gate::new(), Seen::new());
    let (own, hold, record, attempts) = (bus.clone(), gate.clone(), told.clone(), Seen::new());
    let builder = bus.subscribe::<u32>("t").concurrency(3).retry(AT_ONCE);
    let _subscription = builder.handle(move |event| {
        match *event.payload() {
            2 => hold.pass(),
            1 if attempts.now().is_empty() => {
                attempts.push(());
                return Err(Failure::transient("once"));
            }
            1 => record.push(publish_and_wait(&own, "t", 0, Some(1)).would_deadlock),
            _ => {}
        }
        Ok(())
    });
    bus.event("t", 2_u32).key(2).publish_blocking().unwrap();
    gate.await_arrivals(1);
    bus.event("t", 1_u32).key(1).publish_blocking().unwrap();
    assert_eq!(told.at_least(1), [true]);
    gate.open();
}

#[test]
fn a_wait_for_its_own_key_is_told_after_an_event_with_that_key_was_discarded() {
    let (bus, gates, told) = (Bus::new(), [Gate::new(), Gate::new()], Seen::new());
    let (own, [first, other], record) = (bus.clone(), gates.clone(), told.clone());
    let builder = bus.subscribe::<u32>("t").concurrency(3).buffer(1, Overflow::DropOldest);
    let subscription = builder.handle(move |event| match *event.payload() {
        1 => {
            first.pass();
            let mut tracked = own.event("t", 0_u32).key(1).publish_tracked_blocking().unwrap();
            record.push(tracked.wait_timeout(PATIENCE / 2).is_some_and(|so| so.would_deadlock));
        }
        2 => other.pass(),
        _ => {}
    });
    for (gate, key) in gates.iter().zip([1_u32, 2]) {
        bus.event("t", key).key(key).publish_blocking().unwrap();
        gate.await_arrivals(1);
    }
    bus.event("t", 0_u32).key(1).publish_blocking().unwrap();
    await_accepted(subscription.as_ref().unwrap(), 3);
    gates[0].open();
    assert_eq!(told.at_least(1), [true]);
    gates[1].open();
}

#[test]
fn an_async_handler_and_an_audit_are_told_too() {
    let (bus, told) = (Bus::new(), Seen::new());
    let (own, record) = (bus.clone(), told.clone());
    let _audit = bus.subscribe_any(">").concurrency(2).handle_async(move |event| {
        let (own, record) = (own.clone(), record.clone());
        async move {
            if event.topic() == "first" {
                let tracked = own.event("second", "text").key(7).publish_tracked().await.unwrap();
                record.push(tracked.await.would_deadlock);
            }
        }
    });
    bus.event("first", 1_u32).key(7).publish_blocking().unwrap();
    assert_eq!(told.at_least(1), [true]);
}

#[test]
fn of_two_handlers_that_wait_for_each_other_one_is_told() {
    for (concurrency, key) in [(1, None), (4, Some(7))] {
        let (bus, gate, told) = (Bus::new(), Gate::new(), Seen::new());
        let _both = [("a", "b"), ("b", "a")].map(|(own, other)| {
            let builder = bus.subscribe(own).concurrency(concurrency);
            let subscription = waiting_on(&bus, builder, (other, key), &gate, &told);
            bus.event(own, 1_u32).key(7).publish_blocking().unwrap();
            subscription
        });
        gate.await_arrivals(2);
        gate.open();
        assert_eq!(told.at_least(2).iter().filter(|was_told| **was_told).count(), 1);
    }
}

#[test]
fn a_cycle_of_a_tracked_event_and_a_full_buffer_is_broken() {
    let (bus, gate, told) = (Bus::new(), Gate::new(), Seen::new());
    let builder = bus.subscribe("a").buffer(1, Overflow::Wait);
    let _a = waiting_on(&bus, builder, ("b", None), &gate, &told);
    let (own, record) = (bus.clone(), told.clone());
    let fill_a = move || record.push(own.publish_blocking("a", 0_u32).is_err());
    let _b = bus.subscribe::<u32>("b").handle(move |_| fill_a());
    publish_all(&bus, "a", [1, 0]);
    gate.open();
    assert_eq!(told.at_least(2).iter().filter(|was_told| **was_told).count(), 1);
}

#[test]
fn handlers_that_wait_for_each_other_by_turns_are_never_told() {
    let (bus, told) = (Bus::builder().max_workers(1).build(), Seen::new());
    let _both = [("a", "b"), ("b", "a")].map(|(topic, other)| {
        let (own, record) = (bus.clone(), told.clone());
        bus.subscribe::<u32>(topic).handle(move |event| {
            if let Some(left) = event.payload().checked_sub(1) {
                let first = own.event(other, 0_u32).publish_tracked_blocking().unwrap();
                // The other starts on its turn while this call may still be listed as waiting.
                own.publish_blocking(other, left).unwrap();
                record.push(first.wait_blocking().would_deadlock);
            }
        })
    });
    publish_all(&bus, "a", [500]);
    assert_eq!(told.at_least(500), [false; 500]);
}

#[test]
fn a_filter_that_waits_for_a_tracked_event_is_told() {
    let (bus, told) = (Bus::new(), Seen::new());
    let (own, record) = (bus.clone(), told.clone());
    let builder = bus.subscribe::<u32>("t").filter(move |_| {
        record.push(publish_and_wait(&own, "elsewhere", 0, None).would_deadlock);
        true
    });
    let _subscription = builder.handle(|_| {}).unwrap();
    publish_all(&bus, "t", [1]);
    assert_eq!(told.at_least(1), [true]);
}
