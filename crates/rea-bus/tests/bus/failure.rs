use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use rea_bus::{Bus, Failure, Overflow, Refusal, Retry};

use crate::support::*;

#[test]
fn a_retry_keeps_the_order_of_a_serial_subscription() {
    let bus = Bus::new();
    let calls = Seen::new();
    let record = calls.clone();
    let subscription = bus.subscribe::<u32>("t").handle(move |event| {
        record.push(*event.payload());
        if record.now().len() < 4 && *event.payload() == 2 { Err("not yet") } else { Ok(()) }
    });
    let began = Instant::now();
    publish_all(&bus, "t", 1..=4);
    let counts = subscription.unwrap().close_blocking().counts;
    assert_eq!((calls.now(), counts.handled, counts.retried), (vec![1, 2, 2, 2, 3, 4], 4, 2));
    assert!(began.elapsed() >= Duration::from_millis(100 + 200));
}

#[test]
fn a_retry_holds_its_key_while_other_keys_go_on() {
    let bus = Bus::new();
    let (seen, mended) = (Seen::new(), Arc::new(AtomicBool::new(false)));
    let (record, is_mended) = (seen.clone(), mended.clone());
    let soon = Duration::from_millis(1);
    let builder =
        bus.subscribe::<u32>("t").concurrency(2).retry(Retry::forever().backoff(soon, soon));
    let _subscription = builder.handle(move |event| {
        if *event.payload() == 1 && !is_mended.load(SeqCst) {
            return Err("broken");
        }
        record.push(*event.payload());
        Ok(())
    });
    for (key, number) in [("a", 1_u32), ("a", 2), ("b", 3), ("b", 4)] {
        bus.event("t", number).key(key).publish_blocking().unwrap();
    }
    assert_eq!(seen.at_least(2), [3, 4]);
    mended.store(true, SeqCst);
    assert_eq!(seen.at_least(4), [3, 4, 1, 2]);
}

#[test]
fn what_fails_for_good_is_kept_with_its_cause() {
    let bus = Bus::new();
    let builder = bus
        .subscribe::<u32>("t")
        .name("picky")
        .retry(AT_ONCE)
        .filter(|e| *e.payload() != 4 || panic!("filter"));
    let subscription = builder.handle(|event| match event.payload() {
        1 => Err(Failure::transient("busy")),
        2 => Err(Failure::permanent("invalid")),
        3 => panic!("handler"),
        _ => Ok(()),
    });
    let subscription = subscription.unwrap();
    publish_all(&bus, "t", 1..=5);
    idle(&bus);
    let mut letters = subscription.dead_letters();
    letters.sort_by_key(|letter| letter.id());
    let summary =
        letters.iter().map(|l| (*l.event::<u32>().unwrap().payload(), l.attempts(), l.cause()));
    let expected = [
        (1, 4, "busy"),
        (2, 1, "invalid"),
        (3, 1, "panicked: handler"),
        (4, 0, "a filter panicked: filter"),
    ];
    assert_eq!(summary.collect::<Vec<_>>(), expected);
    assert_eq!((letters[0].subscription(), subscription.stats().counts.handled), ("picky", 1));
}

#[test]
fn a_full_store_pauses_and_stalls_until_its_letters_are_replayed() {
    let bus = Bus::new();
    let (seen, mended) = (Seen::new(), Arc::new(AtomicBool::new(false)));
    let (record, is_mended) = (seen.clone(), mended.clone());
    let builder = bus.subscribe::<u32>("t").name("s").buffer(2, Overflow::Wait).max_dead_letters(1);
    let subscription = builder.retry(Retry::never()).handle(move |event| {
        is_mended.load(SeqCst).then(|| record.push(*event.payload())).ok_or("broken")
    });
    let subscription = subscription.unwrap();
    let (_bystander, bystander_seen) = recording(bus.subscribe("t"));
    publish_all(&bus, "t", 1..=3);
    let error = bus.publish_blocking("t", 4_u32).unwrap_err();
    assert_eq!(*error.refusal(), Refusal::Stalled { subscription: "s".into() });
    await_accepted(&subscription, 3);
    assert!(subscription.stats().paused);

    mended.store(true, SeqCst);
    let letters = subscription.dead_letters();
    assert_eq!(
        (subscription.replay_dead_letters(&letters), subscription.replay_dead_letters(&letters)),
        (1, 0)
    );
    idle(&bus);
    assert_eq!((seen.now(), bystander_seen.now()), (vec![2, 3, 1], vec![1, 2, 3]));
}

#[test]
fn a_tracked_publish_reports_every_subscribers_outcome() {
    let bus = Bus::new();
    let _good = bus.subscribe::<u32>("t").handle(|_| {}).unwrap();
    let _deaf = bus.subscribe::<u32>("t").filter(|_| false).handle(|_| {}).unwrap();
    let _bad = bus.subscribe::<u32>("t").name("bad").handle(|_| panic!("no")).unwrap();
    let unread = bus.subscribe::<u32>("t").stream().unwrap();
    let mut tracked = bus.event("t", 1_u32).publish_tracked_blocking().unwrap();
    await_accepted(unread.subscription(), 1);
    assert_eq!(tracked.wait_timeout(Duration::ZERO), None);
    drop(unread);
    let delivery = tracked.wait_blocking();
    assert_eq!((delivery.handled, delivery.discarded, delivery.is_handled()), (1, 1, false));
    assert_eq!(delivery.dead_lettered, [("bad".into(), "panicked: no".into())]);
    assert!(
        !bus.event("nobody", 1_u32)
            .publish_tracked_blocking()
            .unwrap()
            .wait_blocking()
            .is_handled()
    );
}

#[test]
fn a_payload_that_panics_when_cloned_or_dropped_stops_nothing() {
    struct Nasty(u32);
    impl Clone for Nasty {
        fn clone(&self) -> Self {
            assert!(self.0 != 1, "clone");
            Self(self.0 + 10)
        }
    }
    impl Drop for Nasty {
        fn drop(&mut self) {
            assert!(self.0 != 2, "drop");
        }
    }
    let bus = Bus::new();
    let mut stream = bus.subscribe::<Nasty>("t").buffer(2, Overflow::Wait).stream().unwrap();
    bus.publish_blocking("t", Nasty(1)).unwrap();
    for number in [2, 3] {
        bus.publish_blocking("t", Nasty(number)).unwrap();
        assert_eq!(stream.recv_blocking().unwrap().payload().0, number + 10);
    }
    assert_eq!(stream.subscription().stats().counts.discarded, 1);
}
