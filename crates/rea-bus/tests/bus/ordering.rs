use rea_bus::Bus;

use crate::support::*;

#[test]
fn each_publishers_events_arrive_in_order() {
    let bus = Bus::new();
    let (_subscription, seen) = recording(bus.subscribe("t"));
    std::thread::scope(|scope| {
        for publisher in 0..4 {
            let bus = &bus;
            scope.spawn(move || publish_all(bus, "t", (0..30_000).map(|n| n * 4 + publisher)));
        }
    });
    let seen = seen.at_least(120_000);
    for publisher in 0..4 {
        let own = seen.iter().filter(|n| *n % 4 == publisher).map(|n| n / 4);
        assert!(own.eq(0..30_000));
    }
}

#[test]
fn a_subscription_sees_exactly_what_is_published_while_it_is_live() {
    let bus = Bus::new();
    for _ in 0..200 {
        publish_all(&bus, "t", 0..100);
        let (subscription, seen) = recording(bus.subscribe("t"));
        publish_all(&bus, "t", 100..200);
        let closing = subscription.close();
        publish_all(&bus, "t", 200..300);
        futures::executor::block_on(closing);
        assert_eq!(seen.now(), Vec::from_iter(100..200));
    }
}

fn order_of(events: &[(u32, u8, Option<&str>)]) -> Vec<u32> {
    let bus = Bus::new();
    let (subscription, seen, gate) = stuck(&bus, bus.subscribe("t"));
    for &(number, priority, key) in events {
        let draft = bus.event("t", number).priority(priority);
        if let Some(key) = key { draft.key(key) } else { draft }.publish_blocking().unwrap();
    }
    await_accepted(&subscription, events.len() as u64 + 1);
    gate.open();
    seen.at_least(events.len())
}

#[test]
fn higher_priority_goes_first_and_equal_ones_stay_in_order() {
    let events = [(1, 0, None), (2, 5, None), (3, 0, None), (4, 9, None), (5, 5, None)];
    assert_eq!(order_of(&events), [4, 2, 5, 1, 3]);
}

#[test]
fn priority_never_passes_an_earlier_event_of_the_same_key() {
    let events =
        [(1, 0, Some("other")), (2, 0, Some("k")), (3, 9, Some("k")), (4, 0, None), (5, 5, None)];
    assert_eq!(order_of(&events), [5, 1, 2, 3, 4]);
}

#[test]
fn the_low_end_is_not_starved() {
    let events: Vec<_> = (1..=200).map(|number| (number, u8::from(number > 1), None)).collect();
    assert_eq!(order_of(&events).iter().position(|number| *number == 1), Some(32));
}
