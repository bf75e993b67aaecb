//! Urgent events do not wait for slow calls of a lower priority.

use std::time::Duration;

use rea_bus::{
    Breaker, Bus, Event, Overflow, Retry, SubscribeError, Subscription, SubscriptionBuilder,
};

use crate::support::*;

/// Events from this number on are published with priority 1.
const URGENT: u32 = 1_000;

fn publish_keyed(bus: &Bus, key: u32, number: u32) {
    let draft = bus.event("t", number).key(key).priority(u8::from(number >= URGENT));
    draft.publish_blocking().unwrap();
}

fn publish(bus: &Bus, numbers: impl IntoIterator<Item = u32>) {
    numbers.into_iter().for_each(|number| publish_keyed(bus, number, number));
}

fn express(bus: &Bus, concurrency: usize) -> SubscriptionBuilder<u32> {
    bus.subscribe::<u32>("t").concurrency(concurrency).express(1)
}

/// A handler that records each call as it starts, and holds it until the gate of its kind opens.
#[derive(Clone)]
struct Calls {
    started: Seen<Vec<u32>>,
    ordinary: Gate,
    urgent: Gate,
}

impl Calls {
    fn new() -> Self {
        Self { started: Seen::new(), ordinary: Gate::new(), urgent: Gate::new() }
    }

    fn call(&self, numbers: Vec<u32>) {
        let gate = if numbers[0] >= URGENT { &self.urgent } else { &self.ordinary };
        self.started.push(numbers);
        gate.pass();
    }

    fn each(&self, builder: SubscriptionBuilder<u32>) -> Subscription {
        let calls = self.clone();
        builder.handle(move |event| calls.call(vec![*event.payload()])).unwrap()
    }

    fn batches(&self, builder: SubscriptionBuilder<u32>) -> Subscription {
        let calls = self.clone();
        let handler = move |events: &[Event<u32>]| calls.call(payloads(events));
        builder.handle_batch(10, Duration::ZERO, handler).unwrap()
    }

    /// Starts these one by one, so that each is a call of its own.
    fn occupy(&self, bus: &Bus, numbers: impl IntoIterator<Item = u32>) {
        for number in numbers {
            let before = self.started.now().len();
            publish(bus, [number]);
            assert_eq!(self.started.at_least(before + 1)[before], [number]);
        }
    }

    fn open(&self) {
        self.ordinary.open();
        self.urgent.open();
    }
}

fn payloads(events: &[Event<u32>]) -> Vec<u32> {
    events.iter().map(|event| *event.payload()).collect()
}

/// That something does not start can only be seen by giving it time to.
#[track_caller]
fn assert_stays_in_flight(subscription: &Subscription, accepted: u64, in_flight: u64) {
    await_accepted(subscription, accepted);
    std::thread::sleep(Duration::from_millis(20));
    assert_eq!(subscription.stats().counts.in_flight, in_flight);
}

#[test]
fn one_express_call_starts_beside_as_many_others_as_may_run() {
    for concurrency in [1, 3] {
        for subscribe in [Calls::each, Calls::batches] {
            let (bus, calls) = (Bus::new(), Calls::new());
            let subscription = subscribe(&calls, express(&bus, concurrency as usize));
            calls.occupy(&bus, 0..concurrency);
            publish(&bus, [50]);
            calls.occupy(&bus, [URGENT]);
            publish(&bus, [URGENT + 1]);
            let running = u64::from(concurrency);
            assert_stays_in_flight(&subscription, running + 3, running + 1);

            calls.urgent.open();
            eventually(|| subscription.stats().counts.handled == 2);
            assert_stays_in_flight(&subscription, running + 3, running);
            calls.open();
            assert_eq!(subscription.close_blocking().counts.handled, running + 3);
        }
    }
}

#[test]
fn express_events_alone_keep_to_the_concurrency() {
    let (bus, calls) = (Bus::new(), Calls::new());
    let subscription = calls.each(express(&bus, 2));
    publish(&bus, URGENT..URGENT + 10);
    calls.started.at_least(2);
    assert_stays_in_flight(&subscription, 10, 2);
    calls.open();
    assert_eq!(subscription.close_blocking().counts.handled, 10);
}

#[test]
fn a_batch_never_mixes_express_events_with_others() {
    let (bus, calls) = (Bus::new(), Calls::new());
    let subscription = calls.batches(express(&bus, 1));
    calls.occupy(&bus, [0, URGENT]);
    publish(&bus, [1, URGENT + 1, 2, URGENT + 2]);
    await_accepted(&subscription, 6);
    calls.open();
    subscription.close_blocking();
    let mut later = calls.started.now().split_off(2);
    later.sort();
    assert_eq!(later, [[1, 2], [URGENT + 1, URGENT + 2]]);
}

#[test]
fn an_express_event_waits_for_the_call_that_has_its_key() {
    let (bus, calls) = (Bus::new(), Calls::new());
    let subscription = calls.each(express(&bus, 1));
    calls.urgent.open();
    calls.occupy(&bus, [7]);
    publish_keyed(&bus, 7, URGENT);
    calls.occupy(&bus, [URGENT + 1]);
    calls.open();
    subscription.close_blocking();
    assert_eq!(calls.started.now(), [[7], [URGENT + 1], [URGENT]]);
}

#[tokio::test]
async fn an_event_that_merges_with_an_express_one_is_express() {
    let (bus, started) = (Bus::new(), Seen::new());
    let (open, opened) = tokio::sync::watch::channel(false);
    let record = started.clone();
    let builder = express(&bus, 2).buffer(100, Overflow::LatestPerKey);
    let subscription = builder.handle_batch_async(10, Duration::ZERO, move |events| {
        record.push(payloads(&events));
        let mut opened = opened.clone();
        async move { drop(opened.wait_for(|is_open| *is_open || events[0].priority() > 0).await) }
    });
    let tracked = |key: u32, number: u32, priority| {
        bus.event("t", number).key(key).priority(priority).publish_tracked()
    };
    for number in 0..2 {
        drop(tracked(number, number, 0).await.unwrap());
        while started.now().len() <= number as usize {
            tokio::task::yield_now().await;
        }
    }
    let (left, merged) = (tracked(2, 2, 0).await.unwrap(), tracked(3, 3, 0).await.unwrap());
    let urgent = tracked(3, URGENT, 1).await.unwrap();
    assert!(urgent.await.is_handled() && merged.await.is_handled());
    open.send(true).unwrap();
    assert!(left.await.is_handled());
    subscription.unwrap().close().await;
    assert_eq!(started.now(), [[0], [1], [URGENT], [2]]);
}

#[test]
fn an_express_retry_does_not_wait_for_slow_calls() {
    let (bus, calls) = (Bus::new(), Calls::new());
    let own = calls.clone();
    let subscription = express(&bus, 1).retry(AT_ONCE).handle(move |event| {
        own.call(vec![*event.payload()]);
        if own.started.now().len() == 2 { Err("later") } else { Ok(()) }
    });
    calls.urgent.open();
    calls.occupy(&bus, [0]);
    publish(&bus, [1, URGENT]);
    assert_eq!(calls.started.at_least(3), [[0], [URGENT], [URGENT]]);
    calls.open();
    assert_eq!(subscription.unwrap().close_blocking().counts.handled, 3);
}

#[test]
fn a_flood_of_express_events_does_not_starve_the_others() {
    let (bus, calls) = (Bus::new(), Calls::new());
    let own = calls.clone();
    // The 34th never returns by itself, so the other event cannot just be going last.
    let subscription = express(&bus, 1).handle(move |event| match *event.payload() {
        number if number > URGENT + 32 => own.ordinary.pass(),
        number => own.call(vec![number]),
    });
    let subscription = subscription.unwrap();
    calls.occupy(&bus, [URGENT]);
    publish(&bus, [1].into_iter().chain(URGENT + 1..URGENT + 100));
    await_accepted(&subscription, 101);
    calls.urgent.open();
    assert_eq!(calls.started.at_least(34)[33], [1]);
    calls.open();
    assert_eq!(subscription.close_blocking().counts.handled, 101);
}

#[test]
fn a_bad_express_key_cannot_hold_the_breaker_open() {
    let (bus, clock) = on_manual_clock();
    let breaker = Breaker::after(2, Duration::MAX).probe_every(Duration::from_secs(1));
    let retry = Retry::forever().backoff(Duration::ZERO, Duration::ZERO);
    let builder = express(&bus, 2).breaker(breaker).retry(retry);
    let subscription =
        builder.handle(|event| if event.priority() > 0 { Err("bad") } else { Ok(()) }).unwrap();
    publish(&bus, [URGENT]);
    idle(&bus);
    assert!(subscription.stats().paused);
    publish(&bus, [1]);
    (0..3).for_each(|_| advance(&bus, &clock, 1_000));
    assert_eq!(subscription.stats().counts.handled, 1);
}

#[test]
fn with_no_buffer_only_an_express_event_gets_the_spare_call() {
    let (bus, calls) = (Bus::new(), Calls::new());
    let subscription = calls.each(express(&bus, 1).no_buffer());
    calls.occupy(&bus, [0]);
    publish(&bus, [1]);
    calls.occupy(&bus, [URGENT]);
    publish(&bus, [URGENT + 1]);
    await_accepted(&subscription, 4);
    calls.open();
    assert_eq!(subscription.close_blocking().counts.discarded, 2);
}

#[test]
fn a_handler_may_wait_for_an_express_event_of_its_own_but_not_for_another() {
    let (bus, outcomes) = (Bus::new(), Seen::new());
    let (own_bus, record) = (bus.clone(), outcomes.clone());
    let subscription = express(&bus, 1).handle(move |event| {
        for priority in [1, 0].into_iter().filter(|_| *event.payload() == 0) {
            let draft = own_bus.event("t", 1_u32).priority(priority);
            let delivery =
                futures::executor::block_on(async { draft.publish_tracked().await.unwrap().await });
            record.push(delivery.would_deadlock);
        }
    });
    publish(&bus, [0]);
    assert_eq!(outcomes.at_least(2), [false, true]);
    assert_eq!(subscription.unwrap().close_blocking().counts.handled, 3);
}

#[test]
fn express_is_refused_where_no_spare_call_could_run() {
    let bus = Bus::new();
    let refusals = [
        express(&bus, 1).stream().err(),
        express(&bus, 1).handle_mut(|_| {}).err(),
        express(&bus, 2).own_threads(2).handle(|_| {}).err(),
        express(&bus, 2).express(0).handle(|_| {}).err(),
    ];
    for refusal in refusals {
        assert!(
            matches!(refusal, Some(SubscribeError::InvalidSetting(why)) if why.contains("express"))
        );
    }
    assert!(express(&bus, 2).own_threads(3).handle(|_| {}).is_ok());
    assert!(express(&bus, 2).own_threads(1).handle_async(|_| async {}).is_ok());
}
