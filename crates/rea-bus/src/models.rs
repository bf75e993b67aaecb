//! The real wake-up, close and shutdown code under thousands of schedules, by shuttle.
//!
//! Here no timeout ever comes and the monitor never ticks, so a lost wake-up is a deadlock.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use shuttle::scheduler::{PctScheduler, RandomScheduler};
use shuttle::{Config, Runner, thread};

use crate::wait::block_on;
use crate::{Buffer, Bus, Overflow, Refusal, SubscriptionBuilder};

const NEVER: Duration = Duration::MAX;

fn check(model: fn(&Bus)) {
    let schedules =
        std::env::var("REA_SEEDS").map_or(1_000, |seeds| seeds.parse::<usize>().unwrap() * 100);
    let run = move || {
        let bus = Bus::builder().workers(2).report_every(None).build();
        // A lane is made under a lock of std's, at which shuttle could not switch threads.
        drop(bus.subscribe::<u32>("t"));
        model(&bus);
        let report = bus.shutdown_blocking(NEVER);
        let total = report.total;
        assert!(
            report.drained
                && total.accepted == total.handled + total.discarded + total.dead_lettered,
            "{report:?}"
        );
    };
    let config = || {
        let mut config = Config::new();
        (config.stack_size, config.silence_warnings) = (1 << 20, true);
        config
    };
    Runner::new(RandomScheduler::new_from_seed(1, schedules), config()).run(run);
    Runner::new(PctScheduler::new_from_seed(2, 3, schedules), config()).run(run);
}

fn counting(builder: SubscriptionBuilder<u32>) -> (crate::Subscription, Arc<AtomicU32>) {
    let calls = Arc::new(AtomicU32::new(0));
    let own = calls.clone();
    let handler = move |_: crate::EventRef<'_, u32>| {
        thread::yield_now();
        own.fetch_add(1, SeqCst);
    };
    (builder.handle(handler).unwrap(), calls)
}

/// Its result is how many of its events were accepted.
fn publisher(bus: &Bus, events: u32) -> thread::JoinHandle<u32> {
    let bus = bus.clone();
    thread::spawn(move || {
        (0..events).filter(|n| bus.event("t", *n).key(n % 2).publish_blocking().is_ok()).count()
            as u32
    })
}

#[test]
fn no_event_waits_beside_a_sleeping_worker() {
    check(|bus| {
        let (_serial, calls) = counting(bus.subscribe("t"));
        let _future = bus.subscribe::<u32>("t").handle_async(|_| async {}).unwrap();
        let other = publisher(bus, 2);
        for number in 0..2_u32 {
            assert_eq!(
                bus.event("t", number).publish_tracked_blocking().unwrap().wait_blocking().handled,
                2
            );
        }
        other.join().unwrap();
        block_on(bus.wait_idle());
        assert_eq!(calls.load(SeqCst), 4);
    });
}

#[test]
fn every_publisher_at_a_full_buffer_is_woken() {
    check(|bus| {
        let (waiting, calls) =
            counting(bus.subscribe("t").buffer(1, Overflow::Wait).concurrency(2));
        let (_latest, _) = counting(bus.subscribe("t").buffer(1, Overflow::LatestPerKey));
        for publisher in [publisher(bus, 2), publisher(bus, 2)] {
            assert_eq!(publisher.join().unwrap(), 2);
        }
        assert_eq!((waiting.close_blocking().counts.handled, calls.load(SeqCst)), (4, 4));
    });
}

#[test]
fn a_cancelled_publish_passes_its_wake_up_on() {
    check(|bus| {
        let mut stream = bus.subscribe::<u32>("t").buffer(1, Overflow::Wait).stream().unwrap();
        bus.publish_blocking("t", 9_u32).unwrap();
        let own = bus.clone();
        let quitter = thread::spawn(move || {
            u32::from(futures::FutureExt::now_or_never(own.publish("t", 8_u32)).is_some())
        });
        let patient = publisher(bus, 1);
        while stream.recv_blocking().unwrap().into_payload() != 0 {}
        drop(stream);
        assert!(patient.join().unwrap() == 1 && quitter.join().unwrap() <= 1);
    });
}

#[test]
fn no_call_runs_after_close_or_abort() {
    check(|bus| {
        let (closed, closed_calls) = counting(bus.subscribe("t").buffer(2, Overflow::Wait));
        let (aborted, aborted_calls) = counting(bus.subscribe("t").concurrency(2));
        bus.publish_blocking("t", 9_u32).unwrap();
        let other = publisher(bus, 3);
        let counts = [closed.close_blocking().counts, block_on(aborted.abort()).counts];
        let calls = [closed_calls.load(SeqCst), aborted_calls.load(SeqCst)];
        assert!(calls[0] >= 1 && counts[0].discarded == 0);
        assert_eq!(other.join().unwrap(), 3);
        block_on(bus.wait_idle());
        assert_eq!([closed_calls.load(SeqCst), aborted_calls.load(SeqCst)], calls);
        assert_eq!(counts.map(|counts| counts.handled as u32), calls);
    });
}

#[test]
fn shutdown_handles_exactly_what_publishers_were_told_it_took() {
    check(|bus| {
        let (_subscription, calls) = counting(bus.subscribe("t").buffer(1, Overflow::Wait));
        let publishers = [publisher(bus, 2), publisher(bus, 2)];
        assert!(bus.shutdown_blocking(NEVER).drained);
        let handled = calls.load(SeqCst);
        assert_eq!(
            publishers.map(|publisher| publisher.join().unwrap()).iter().sum::<u32>(),
            handled
        );
        assert_eq!(*bus.try_publish("t", 1_u32).unwrap_err().refusal(), Refusal::ShutDown);
    });
}

#[test]
fn a_buffer_that_is_resized_under_traffic_ends_up_exact() {
    check(|bus| {
        let mut stream = bus.subscribe::<u32>("t").stream().unwrap();
        let other = publisher(bus, 3);
        stream.subscription().set_capacity(2).unwrap();
        (0..3).for_each(|_| drop(stream.recv_blocking().unwrap()));
        other.join().unwrap();
        assert_eq!((0..4_u32).filter(|number| bus.try_publish("t", *number).is_ok()).count(), 2);
    });
}

#[test]
fn a_key_gives_back_its_room_whoever_listed_it() {
    check(|bus| {
        let builder = bus.subscribe::<u32>("t").buffer(2, Overflow::LatestPerKey);
        let mut stream = builder.merge(|older, newer| older + newer).stream().unwrap();
        let publishers = [[0, 0, 1], [2, 1, 0]].map(|keys| {
            let bus = bus.clone();
            thread::spawn(move || {
                keys.map(|key| bus.event("t", 1_u32).key(key).publish_blocking().unwrap())
            })
        });
        let mut received = 0;
        while received < 6 {
            received += stream.recv_blocking().unwrap().into_payload();
        }
        publishers.into_iter().for_each(|publisher| assert!(publisher.join().is_ok()));
        let fits = |key: &u32| bus.event("t", 1_u32).key(*key).try_publish().is_ok();
        assert_eq!((0..4).filter(fits).count(), 2);
    });
}

#[test]
fn a_channel_delivers_everything_and_then_ends() {
    check(|_| {
        let (sender, mut receiver) = Buffer::new(1, Overflow::LatestPerKey)
            .key(|_: &u32| 0)
            .merge(|a, b| a + b)
            .channel()
            .unwrap();
        for sender in [sender.clone(), sender] {
            thread::spawn(move || (0..2).for_each(|_| sender.send_blocking(1).unwrap()));
        }
        assert_eq!(std::iter::from_fn(|| receiver.recv_blocking().ok()).sum::<u32>(), 4);
    });
}
