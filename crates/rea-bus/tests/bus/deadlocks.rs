//! Waits that could never end fail; all others go on waiting.

use std::sync::{Arc, Mutex};
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use futures::FutureExt;
use rea_bus::{Bus, EventRef, Overflow, PublishError, Refusal, Subscription};

use crate::support::*;

/// Whether it was accepted. The only other answer may be `WouldDeadlock`.
fn was_accepted(outcome: Result<(), PublishError<u32>>) -> bool {
    outcome
        .map_err(|error| {
            assert!(matches!(error.refusal(), Refusal::WouldDeadlock { .. }), "{error}")
        })
        .is_ok()
}

#[test]
fn a_handler_that_fills_its_own_buffer_is_told() {
    for capacity in [1, 64] {
        let (bus, answers) = (Bus::new(), Seen::new());
        let (own, record) = (bus.clone(), answers.clone());
        let subscription =
            bus.subscribe::<u32>("t").buffer(capacity, Overflow::Wait).handle(move |event| {
                (0..*event.payload())
                    .for_each(|_| record.push(was_accepted(own.publish_blocking("t", 0))));
            });
        bus.publish_blocking("t", capacity as u32 + 2).unwrap();
        assert_eq!(answers.at_least(capacity + 2), [vec![true; capacity], vec![false; 2]].concat());
        assert_eq!(subscription.unwrap().close_blocking().counts.handled, capacity as u64 + 1);
    }
}

#[test]
fn of_two_handlers_that_fill_each_others_buffers_one_is_told() {
    let (bus, answers, gate) = (Bus::new(), Seen::new(), Gate::new());
    let (own, record, hold) = (bus.clone(), answers.clone(), gate.clone());
    let _a = bus.subscribe::<u32>("a").buffer(1, Overflow::Wait).handle(move |event| {
        if *event.payload() == 1 {
            hold.pass();
            record.push(was_accepted(own.publish_blocking("b", 0)));
        }
    });
    let (own, record, hold) = (bus.clone(), answers.clone(), gate.clone());
    let _b = bus.subscribe::<u32>("b").buffer(1, Overflow::Wait).own_threads(1).handle_async(
        move |event| {
            let (own, record, hold) = (own.clone(), record.clone(), hold.clone());
            async move {
                if *event.payload() == 1 {
                    hold.pass();
                    record.push(was_accepted(own.publish("a", 0).await));
                }
            }
        },
    );
    ["a", "b"].iter().for_each(|topic| publish_all(&bus, topic, [1, 0]));
    gate.open();
    assert_eq!(answers.at_least(2).iter().filter(|accepted| **accepted).count(), 1);
    idle(&bus);
}

#[test]
fn of_20_000_follow_ups_each_is_either_handled_or_refused_to_its_caller() {
    let (bus, answers) = (Bus::new(), Seen::new());
    let (own, record) = (bus.clone(), answers.clone());
    let subscription =
        bus.subscribe::<u32>("t").buffer(10_000, Overflow::Wait).handle(move |event| {
            (0..*event.payload())
                .for_each(|_| record.push(was_accepted(own.publish_blocking("t", 0))));
        });
    bus.publish_blocking("t", 20_000_u32).unwrap();
    assert_eq!(answers.at_least(20_000).iter().filter(|accepted| **accepted).count(), 10_000);
    assert_eq!(subscription.unwrap().close_blocking().counts.handled, 10_001);
}

#[test]
fn a_cycle_with_a_way_out_and_a_chain_short_of_threads_just_wait() {
    let (bus, answers) = (Bus::builder().max_workers(1).build(), Seen::new());
    let (own, record) = (bus.clone(), answers.clone());
    let _cycle =
        bus.subscribe::<u32>("t").buffer(1, Overflow::Wait).concurrency(2).handle(move |event| {
            (0..*event.payload())
                .for_each(|_| record.push(was_accepted(own.publish_blocking("t", 0))));
        });
    bus.publish_blocking("t", 50_u32).unwrap();
    assert_eq!(answers.at_least(50), [true; 50]);
}

#[test]
fn a_cycle_that_is_blocked_by_one_key_is_seen_despite_free_calls() {
    let (bus, answers) = (Bus::new(), Seen::new());
    let (own, record) = (bus.clone(), answers.clone());
    let _cycle =
        bus.subscribe::<u32>("t").buffer(1, Overflow::Wait).concurrency(4).handle(move |event| {
            (0..*event.payload()).for_each(|_| {
                record.push(was_accepted(own.event("t", 0).key("k").publish_blocking()))
            });
        });
    bus.event("t", 2_u32).key("k").publish_blocking().unwrap();
    assert_eq!(answers.at_least(2), [true, false]);
}

#[test]
fn a_cycle_through_another_thread_shows_in_the_stats_and_ends_by_its_deadline() {
    let bus = Bus::new();
    let (subscription, _, gate) = stuck(&bus, bus.subscribe("t").buffer(1, Overflow::Wait));
    publish_all(&bus, "t", [1]);
    let mut waiting = Box::pin(bus.publish("t", 2_u32));
    assert!(waiting.as_mut().now_or_never().is_none());
    assert!(matches!(
        bus.publish_timeout("t", 3_u32, Duration::from_millis(1)).unwrap_err().refusal(),
        Refusal::TimedOut { .. }
    ));
    assert_eq!(subscription.stats().waiting_publishers, 1);
    gate.open();
}

#[test]
fn two_handlers_may_close_each_other() {
    let (bus, gate, done) = (Bus::new(), Gate::new(), Seen::new());
    let handles = [(); 2].map(|()| Arc::new(Mutex::new(None::<Subscription>)));
    for (own, other) in [(0, 1), (1, 0)] {
        let (other, hold, record) = (handles[other].clone(), gate.clone(), done.clone());
        let close_other = move |_: EventRef<'_, u32>| {
            hold.pass();
            other.lock().unwrap().take().map(Subscription::close_blocking);
            record.push(());
        };
        *handles[own].lock().unwrap() = Some(bus.subscribe("t").handle(close_other).unwrap());
    }
    publish_all(&bus, "t", [1]);
    gate.await_arrivals(2);
    gate.open();
    done.at_least(2);
    eventually(|| bus.snapshot().subscriptions.is_empty());
}

/// Takes every lock that the bus has, so it would hang if it ran under one.
fn use_the_bus(bus: &Bus) {
    drop(bus.subscribe::<Meddler>("t").stream());
    drop(bus.try_publish("elsewhere", Meddler(None)));
    bus.snapshot();
}

struct Meddler(Option<Bus>);

impl Clone for Meddler {
    fn clone(&self) -> Self {
        self.0.iter().for_each(use_the_bus);
        Self(self.0.clone())
    }
}

impl Drop for Meddler {
    fn drop(&mut self) {
        self.0.iter().for_each(use_the_bus);
    }
}

impl Wake for Meddler {
    fn wake(self: Arc<Self>) {
        self.0.iter().for_each(use_the_bus);
    }
}

#[test]
fn filters_hooks_merges_wakers_clones_and_destructors_may_all_use_the_bus() {
    let bus = Bus::new();
    let meddler = || Meddler(Some(bus.clone()));
    let meddle = |meddler: &Meddler| drop(meddler.clone());
    let builder = bus
        .subscribe::<Meddler>("t")
        .buffer(1, Overflow::LatestPerKey)
        .merge(|_, newer| newer.clone());
    let builder = builder
        .filter(move |event| event.payload().clone().0.is_some())
        .on_discard(move |event, _| meddle(event.payload()));
    let mut stream = builder.stream().unwrap();
    let _handler = bus
        .subscribe::<Meddler>("t")
        .concurrency(2)
        .retry(AT_ONCE)
        .handle(|_| Err::<(), _>("no"))
        .unwrap();
    let poll_twice = |future: std::pin::Pin<&mut dyn Future<Output = ()>>| {
        let mut future = future;
        for _ in 0..2 {
            assert!(
                future
                    .as_mut()
                    .poll(&mut Context::from_waker(&Waker::from(Arc::new(meddler()))))
                    .is_pending()
            );
        }
    };
    poll_twice(std::pin::pin!(stream.recv().map(drop)));
    (0..3).for_each(|_| bus.event("t", meddler()).key(1).publish_blocking().unwrap());
    poll_twice(std::pin::pin!(bus.event("t", meddler()).key(2).publish().map(drop)));
    eventually(|| stream.subscription().stats().counts.discarded == 2);
    drop(stream);
    assert!(bus.shutdown_blocking(PATIENCE).drained);
}

#[test]
fn a_hook_that_would_have_to_wait_is_told() {
    let (bus, answers) = (Bus::new(), Seen::new());
    let _full = bus.subscribe::<u32>("lost").buffer(1, Overflow::Wait).stream().unwrap();
    let (own, record) = (bus.clone(), answers.clone());
    let hook = move |event: EventRef<'_, u32>, _| {
        record.push(own.publish_blocking("lost", *event.payload()).is_ok())
    };
    let mut stream =
        bus.subscribe("t").buffer(1, Overflow::DropOldest).on_discard(hook).stream().unwrap();
    publish_all(&bus, "t", 1..=3);
    assert_eq!(answers.at_least(2), [true, false]);
    stream.recv_blocking().unwrap();
}

#[test]
fn publishing_from_a_handler_never_runs_another_inside_it() {
    let (bus, order) = (Bus::new(), Seen::new());
    let (own, record) = (bus.clone(), order.clone());
    let _recursive = bus.subscribe::<u32>("t").handle(move |event| {
        event.payload().checked_sub(1).inspect(|next| own.publish_blocking("t", *next).unwrap());
        record.push(*event.payload());
    });
    publish_all(&bus, "t", [3]);
    assert_eq!(order.at_least(4), [3, 2, 1, 0]);
}

#[test]
fn an_expiry_hook_that_would_have_to_wait_is_told() {
    let (bus, answers) = (Bus::new(), Seen::new());
    let _full = bus.subscribe::<u32>("lost").buffer(1, Overflow::Wait).stream().unwrap();
    let (own, record) = (bus.clone(), answers.clone());
    let _unread = bus
        .subscribe::<u32>("t")
        .time_to_live(Duration::from_millis(20))
        .on_discard(move |_, _| record.push(own.publish_blocking("lost", 0_u32).is_ok()))
        .stream()
        .unwrap();
    publish_all(&bus, "t", 1..=2);
    assert_eq!(answers.at_least(2), [true, false]);
}

#[test]
fn a_cycle_is_found_with_fewer_threads_than_concurrency() {
    let (bus, answers) = (Bus::new(), Seen::new());
    let (own, record) = (bus.clone(), answers.clone());
    let builder = bus.subscribe::<u32>("t").own_threads(1).concurrency(2).buffer(1, Overflow::Wait);
    let _recursive = builder.handle(move |event| {
        if *event.payload() == 1 {
            (0..2).for_each(|_| record.push(own.publish_blocking("t", 0_u32).is_ok()));
        }
    });
    publish_all(&bus, "t", [1]);
    assert_eq!(answers.at_least(2), [true, false]);
}

#[test]
fn a_handler_may_use_the_room_that_its_earlier_calls_left() {
    let (bus, answers, gate) = (Bus::new(), Seen::new(), Gate::new());
    let (own, record, held) = (bus.clone(), answers.clone(), gate.clone());
    let builder = bus.subscribe::<u32>("t").buffer(64, Overflow::Wait);
    let _recursive = builder.handle(move |event| match *event.payload() {
        0 => held.pass(),
        1 => record.push(own.publish_blocking("t", 2_u32).is_ok()),
        _ => {}
    });
    publish_all(&bus, "t", [0]);
    gate.await_arrivals(1);
    publish_all(&bus, "t", [1; 64]);
    gate.open();
    assert_eq!(answers.at_least(64), [true; 64]);
}

#[test]
fn a_merge_that_would_have_to_wait_is_told_on_a_handlers_thread_too() {
    /// Copying it waits for its gate.
    struct Held(Option<Gate>);

    impl Clone for Held {
        fn clone(&self) -> Self {
            self.0.iter().for_each(Gate::pass);
            Self(None)
        }
    }

    let (bus, copying, told) = (Bus::new(), Gate::new(), Seen::new());
    let (own, record) = (bus.clone(), told.clone());
    let builder = bus.subscribe::<Held>("t").buffer(1, Overflow::LatestPerKey).concurrency(2);
    let builder = builder.merge(move |_, _| {
        let sent = own.event("t", Held(None)).key(8).publish_timeout(PATIENCE / 2);
        record.push(sent.is_err_and(|e| matches!(e.refusal(), Refusal::WouldDeadlock { .. })));
        Held(None)
    });
    let subscription = builder.handle(|_| {}).unwrap();
    // What arrives while a runner copies is left for that runner to merge.
    bus.event("t", Held(Some(copying.clone()))).key(7).try_publish().unwrap();
    copying.await_arrivals(1);
    bus.event("t", Held(None)).key(7).try_publish().unwrap();
    eventually(|| subscription.stats().counts.accepted == 2);
    copying.open();
    assert_eq!(told.at_least(1), [true]);
}
