use std::time::{Duration, Instant};

use rea_bus::{Bus, Event, Overflow, Retry};

use crate::support::*;

const NEVER: Duration = Duration::MAX;

fn payloads(events: &[Event<u32>]) -> Vec<u32> {
    events.iter().map(|event| *event.payload()).collect()
}

#[test]
fn a_batch_waits_to_fill_until_it_is_closed() {
    let bus = Bus::new();
    let batches = Seen::new();
    let record = batches.clone();
    let subscription = bus
        .subscribe::<u32>("t")
        .handle_batch(3, NEVER, move |events| record.push(payloads(events)));
    publish_all(&bus, "t", 1..=7);
    assert_eq!(batches.at_least(2), [[1, 2, 3], [4, 5, 6]]);
    subscription.unwrap().close_blocking();
    assert_eq!(batches.now()[2], [7]);
}

#[test]
fn a_short_batch_goes_when_its_wait_is_over_or_its_buffer_is_full() {
    let wait = Duration::from_millis(20);
    for (capacity, max_wait, at_least) in [(100, wait, wait), (1, NEVER, Duration::ZERO)] {
        let bus = Bus::new();
        let batches = Seen::new();
        let record = batches.clone();
        let builder = bus.subscribe::<u32>("t").buffer(capacity, Overflow::Wait);
        let _subscription =
            builder.handle_batch(10, max_wait, move |events| record.push(payloads(events)));
        let began = Instant::now();
        bus.publish_blocking("t", 1_u32).unwrap();
        assert_eq!(batches.at_least(1), [[1]]);
        assert!(began.elapsed() >= at_least);
    }
}

#[test]
fn only_the_failed_events_are_retried_and_their_keys_wait_for_them() {
    let bus = Bus::new();
    let batches = Seen::new();
    let record = batches.clone();
    let subscription =
        bus.subscribe::<u32>("t").retry(AT_ONCE).handle_batch(5, NEVER, move |events| {
            record.push(payloads(events));
            let is_first = record.now().len() == 1;
            events
                .iter()
                .map(|e| if is_first && *e.payload() == 2 { Err("later") } else { Ok(()) })
                .collect::<Vec<_>>()
        });
    for (key, number) in [("a", 1_u32), ("b", 2), ("c", 3), ("b", 4), ("d", 5)] {
        bus.event("t", number).key(key).publish_blocking().unwrap();
    }
    batches.at_least(1);
    subscription.unwrap().close_blocking();
    assert_eq!(batches.now(), [vec![1, 2, 3], vec![2], vec![4, 5]]);
}

#[tokio::test]
async fn an_event_without_a_verdict_has_failed() {
    let bus = Bus::new();
    let builder = bus.subscribe::<u32>("t").retry(Retry::never());
    let subscription = builder.handle_batch_async(2, NEVER, |_| async { vec![()] }).unwrap();
    let first = bus.event("t", 1_u32).publish_tracked().await.unwrap();
    let second = bus.event("t", 2_u32).publish_tracked().await.unwrap();
    assert_eq!((first.await.is_handled(), second.await.is_handled()), (true, false));
    assert!(subscription.dead_letters()[0].cause().contains("1 verdicts for 2 events"));
}
