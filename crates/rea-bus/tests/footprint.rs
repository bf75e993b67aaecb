//! Memory and wake-ups. These look at the whole process, so they take turns, in a binary of their own.

use std::alloc::System;
use std::fmt::Write;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rea_bus::{Bus, Overflow};
use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

const MIB: usize = 1 << 20;
type Payload = [u64; 8];

fn turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

fn heap() -> usize {
    let stats = ALLOCATOR.stats();
    stats.bytes_allocated.saturating_sub(stats.bytes_deallocated)
}

/// Runs `step` that many times, and returns how far the heap was ever above where it began.
fn peak_growth(steps: u64, mut step: impl FnMut(u64)) -> usize {
    let (before, mut peak) = (heap(), 0);
    for number in 0..steps {
        step(number);
        if number % 4_096 == 0 {
            peak = peak.max(heap().saturating_sub(before));
        }
    }
    peak
}

#[test]
fn a_stuck_subscriber_on_a_rare_topic_pins_little_of_the_heavy_traffic() {
    let (_turn, bus) = (turn(), Bus::new());
    let (release, held) = std::sync::mpsc::channel::<()>();
    let stuck =
        bus.subscribe::<Payload>("rare").handle_mut(move |_| held.recv().unwrap_or(())).unwrap();
    let _unread = bus.subscribe::<Payload>("rare").stream().unwrap();
    let _busy = bus.subscribe::<Payload>("heavy").handle(|_| {}).unwrap();
    let publish = |number| {
        bus.publish_blocking(if number % 1_000 == 0 { "rare" } else { "heavy" }, [number; 8])
            .unwrap()
    };
    // All the traffic is 380 MiB.
    let growth = peak_growth(5_000_000, publish);
    assert!(growth < 48 * MIB, "{growth}");
    drop(release);
    assert_eq!(stuck.close_blocking().counts.handled, 5_000);
}

#[test]
fn nor_does_it_pin_what_other_topics_payloads_own() {
    let (_turn, bus) = (turn(), Bus::new());
    let _unread = bus.subscribe::<Vec<u8>>("rare").stream().unwrap();
    let _busy = bus.subscribe::<Vec<u8>>("heavy").handle(|_| {}).unwrap();
    // All the traffic is 1 GiB.
    let growth = peak_growth(1 << 20, |number| {
        let topic = if number % 1_000 == 0 { "rare" } else { "heavy" };
        bus.publish_blocking(topic, vec![0_u8; 1_024]).unwrap()
    });
    assert!(growth < 112 * MIB, "{growth}");
}

#[test]
fn ten_million_distinct_topics_leave_nothing_behind() {
    let (_turn, bus) = (turn(), Bus::new());
    let _all = bus.subscribe::<u64>("user.*").handle(|_| {}).unwrap();
    let _gated = bus.subscribe::<u64>("user.0").buffer(1, Overflow::Wait).handle(|_| {}).unwrap();
    let mut topic = String::new();
    let growth = peak_growth(10_000_000, |number| {
        topic.clear();
        write!(topic, "user.{number}").unwrap();
        bus.publish_blocking(&topic, number).unwrap();
    });
    assert!(growth < 24 * MIB, "{growth}");
}

#[test]
fn ten_million_distinct_keys_leave_nothing_behind() {
    let (_turn, bus) = (turn(), Bus::new());
    let builder = bus.subscribe::<u64>("t").buffer(4_096, Overflow::LatestPerKey).concurrency(2);
    let subscription = builder.handle_batch(512, Duration::ZERO, |_| {}).unwrap();
    let growth = peak_growth(10_000_000, |number| {
        bus.event("t", number).key(number).publish_blocking().unwrap()
    });
    assert!(growth < 16 * MIB, "{growth}");
    assert_eq!(subscription.close_blocking().counts.handled, 10_000_000);
}

#[test]
fn a_key_that_is_never_read_keeps_only_the_receipts_that_are_awaited() {
    let (_turn, bus) = (turn(), Bus::new());
    let mut unread = bus.subscribe::<u64>("t").buffer(1, Overflow::LatestPerKey).stream().unwrap();
    let mut awaited = Vec::new();
    let growth = peak_growth(500_000, |number| {
        let tracked = bus.event("t", number).key(7).publish_tracked_blocking().unwrap();
        if number % 1_000 == 0 {
            awaited.push(tracked);
            assert!(bus.wait_idle_blocking(Duration::from_secs(30)));
        }
    });
    assert!(growth < 8 * MIB, "{growth}");
    assert!(bus.wait_idle_blocking(Duration::from_secs(30)));
    unread.try_recv().unwrap();
    assert!(awaited.into_iter().all(|tracked| tracked.wait_blocking().is_handled()));
}

#[test]
fn a_million_subscriptions_come_and_go_without_a_trace() {
    let (_turn, bus) = (turn(), Bus::new());
    let growth = peak_growth(1_000_000, |number| {
        let topic = format!("session.{number}.updates");
        let subscription =
            bus.subscribe::<u64>(&topic).buffer(8, Overflow::Wait).handle(|_| {}).unwrap();
        if number % 64 == 0 {
            bus.publish_blocking(&topic, number).unwrap();
        }
        drop(subscription);
    });
    assert!(growth < 2 * MIB, "{growth}");
}

#[test]
fn an_idle_subscription_takes_under_a_kibibyte() {
    let (_turn, bus) = (turn(), Bus::new());
    let before = heap();
    (0..10_000)
        .for_each(|_| bus.subscribe::<Payload>("shop.order.paid").handle(|_| {}).unwrap().detach());
    let each = (heap() - before) / 10_000;
    assert!(each < 1_024, "{each}");
}

/// How often the bus's threads have been switched to, in all, and how many there are.
#[cfg(target_os = "linux")]
fn switches_and_threads() -> (u64, usize) {
    let tasks = std::fs::read_dir("/proc/self/task").unwrap().flatten();
    let statuses =
        tasks.filter_map(|task| std::fs::read_to_string(task.path().join("status")).ok());
    let own: Vec<_> = statuses.filter(|status| status.starts_with("Name:\trea-")).collect();
    let counts = own
        .iter()
        .flat_map(|status| status.lines())
        .filter_map(|line| line.split_once("ctxt_switches:"));
    (counts.map(|(_, count)| count.trim().parse::<u64>().unwrap()).sum(), own.len())
}

#[cfg(target_os = "linux")]
#[test]
fn an_idle_bus_never_wakes_and_a_shut_one_has_no_threads() {
    let (_turn, bus) = (turn(), Bus::new());
    let _shared = bus.subscribe::<u64>("t").concurrency(2).handle(|_| {}).unwrap();
    let _own = bus.subscribe::<u64>("t").own_threads(1).handle_async(|_| async {}).unwrap();
    (0..1_000_u64).for_each(|number| bus.publish_blocking("t", number).unwrap());
    let is_still = || {
        let before = switches_and_threads();
        std::thread::sleep(Duration::from_millis(500));
        before.1 > 0 && switches_and_threads() == before
    };
    assert!((0..40).any(|_| is_still()));
    assert!(bus.shutdown_blocking(Duration::from_secs(30)).drained);
    // A thread that has been joined stays listed for a moment.
    assert!((0..100).any(|_| !is_still() && switches_and_threads().1 == 0));
}
