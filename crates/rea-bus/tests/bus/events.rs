use std::collections::HashSet;
use std::time::{Duration, SystemTime};

use rea_bus::{Bus, Event, EventId, Key, TraceContext};

use crate::support::*;

fn keeping(bus: &Bus) -> Seen<Event<u32>> {
    let seen = Seen::new();
    let keep = seen.clone();
    bus.subscribe::<u32>(">").handle(move |event| keep.push(event.to_event())).unwrap().detach();
    seen
}

#[test]
fn a_publisher_may_set_every_part_of_the_header() {
    let bus = Bus::new();
    let seen = keeping(&bus);
    let trace = TraceContext { trace_id: 9, span_id: 8, sampled: true };
    let then = SystemTime::UNIX_EPOCH + Duration::from_secs(5);
    bus.event("a.b", 1_u32)
        .key("a key too long to be kept inline")
        .id(77_u128)
        .time(then)
        .trace(trace)
        .publish_blocking()
        .unwrap();
    bus.event("c", 2_u32).key(-4).publish_blocking().unwrap();
    let [first, second] = &seen.at_least(2)[..] else { panic!() };
    assert_eq!(
        (first.topic(), first.id(), first.time(), first.trace()),
        ("a.b", EventId::from(77), then, Some(trace))
    );
    assert_eq!(first.key().and_then(Key::as_str), Some("a key too long to be kept inline"));
    assert_eq!(
        (second.key().and_then(Key::as_i64), second.trace(), second.priority()),
        (Some(-4), None, 0)
    );
    bus.event("c", 3_u32).priority(7).publish_blocking().unwrap();
    assert_eq!(seen.at_least(3)[2].priority(), 7);
}

#[test]
fn ids_differ_between_events_and_between_buses() {
    let mut ids = HashSet::new();
    for _ in 0..3 {
        let bus = Bus::new();
        let seen = keeping(&bus);
        publish_all(&bus, "t", 0..20_000);
        ids.extend(seen.at_least(20_000).iter().map(Event::id));
    }
    assert_eq!(ids.len(), 60_000);
}

#[test]
fn a_sparse_event_has_its_own_time() {
    let bus = Bus::new();
    let seen = keeping(&bus);
    for round in 0..5 {
        let before = SystemTime::now();
        bus.publish_blocking("t", 1_u32).unwrap();
        let after = SystemTime::now();
        assert!((before..=after).contains(&seen.at_least(round + 1)[round].time()));
    }
}

#[test]
fn times_in_a_burst_never_go_back() {
    let bus = Bus::new();
    let seen = keeping(&bus);
    let before = SystemTime::now();
    publish_all(&bus, "t", 0..50_000);
    let after = SystemTime::now();
    let times: Vec<_> = seen.at_least(50_000).iter().map(Event::time).collect();
    assert!(
        times.is_sorted()
            && before <= times[0]
            && times[0] < times[49_999]
            && times[49_999] <= after
    );
}

#[test]
fn malformed_traceparents_are_ignored() {
    let good = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-00";
    assert_eq!(TraceContext::from_traceparent(good).unwrap().to_string(), good);
    let zero_span = good.replace("b7ad6b7169203331", "0000000000000000");
    for bad in ["", &good[1..], &good.to_uppercase(), &format!("{good}-1"), &zero_span] {
        assert_eq!(TraceContext::from_traceparent(bad), None, "{bad}");
    }
}
