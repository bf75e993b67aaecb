use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::FutureExt;
use futures::executor::block_on;
use rea_bus::{Bus, Overflow, Refusal, SubscribeError, Subscription};

use crate::support::*;

#[test]
fn dropping_discards_and_counts_what_was_queued() {
    let bus = Bus::new();
    let (subscription, seen, gate) = stuck(&bus, bus.subscribe("t"));
    publish_all(&bus, "t", 1..=100);
    await_accepted(&subscription, 101);
    drop(subscription);
    gate.open();
    idle(&bus);
    let snapshot = bus.snapshot();
    assert_eq!((snapshot.total.handled, snapshot.total.discarded), (1, 100));
    assert!(seen.now().is_empty() && snapshot.subscriptions.is_empty());
}

#[test]
fn close_and_abort_wait_for_the_running_call() {
    let bus = Bus::new();
    let (closed, closed_seen, first_gate) = stuck(&bus, bus.subscribe("t"));
    bus.publish_blocking("t", 1_u32).unwrap();
    let mut closing = Box::pin(closed.close());
    let (aborted, aborted_seen, second_gate) = stuck(&bus, bus.subscribe("t"));
    bus.publish_blocking("t", 2_u32).unwrap();
    let mut aborting = Box::pin(aborted.abort());
    assert!(
        closing.as_mut().now_or_never().is_none() && aborting.as_mut().now_or_never().is_none()
    );
    first_gate.open();
    second_gate.open();
    assert_eq!((block_on(closing).counts.handled, block_on(aborting).counts.handled), (2, 1));
    assert_eq!((closed_seen.now(), aborted_seen.now()), (vec![1], vec![]));
}

#[test]
fn closing_drops_the_handler_and_frees_the_name() {
    let bus = Bus::new();
    let captured = Arc::new(());
    let subscribe = || {
        let captured = captured.clone();
        bus.subscribe::<u32>("t").name("one").handle(move |_| drop(captured.clone()))
    };
    let first = subscribe().unwrap();
    assert_eq!(subscribe().unwrap_err(), SubscribeError::NameInUse("one".into()));
    first.close_blocking();
    assert_eq!(Arc::strong_count(&captured), 1);
    assert_eq!(subscribe().unwrap().name(), "one");
}

#[test]
fn a_handler_may_close_its_own_subscription() {
    let bus = Bus::new();
    let own = Arc::new(Mutex::new(None::<Subscription>));
    let inner = own.clone();
    let handler = move |_: rea_bus::EventRef<'_, u32>| {
        drop(inner.lock().unwrap().take().map(Subscription::close_blocking))
    };
    *own.lock().unwrap() = Some(bus.subscribe::<u32>("t").handle(handler).unwrap());
    bus.publish_blocking("t", 1_u32).unwrap();
    eventually(|| bus.snapshot().subscriptions.is_empty());
    assert_eq!(bus.snapshot().total.handled, 1);
}

#[test]
fn shutdown_drains_follow_ups_and_refuses_newcomers() {
    let bus = Bus::new();
    let (inner, gate) = (bus.clone(), Gate::new());
    let hold = gate.clone();
    let relay = move |event: rea_bus::EventRef<'_, u32>| {
        hold.pass();
        inner.publish_blocking("follow-up", u64::from(*event.payload()))
    };
    bus.subscribe::<u32>("t").handle(relay).unwrap().detach();
    bus.subscribe::<u64>("follow-up").handle_batch(500, Duration::MAX, |_| {}).unwrap().detach();
    publish_all(&bus, "t", 0..100);

    let mut shutdown = Box::pin(bus.shutdown(PATIENCE));
    assert!(shutdown.as_mut().now_or_never().is_none());
    assert_eq!(*bus.try_publish("t", 1_u32).unwrap_err().refusal(), Refusal::ShutDown);
    assert_eq!(*bus.try_publish("t", "a new type").unwrap_err().refusal(), Refusal::ShutDown);
    assert_eq!(bus.subscribe::<u32>("t").handle(|_| {}).unwrap_err(), SubscribeError::ShutDown);
    gate.open();
    let report = block_on(shutdown);
    assert_eq!((report.drained, report.total.handled, bus.snapshot().pool.threads), (true, 200, 0));
    assert!(bus.shutdown_blocking(Duration::MAX).drained);
}

#[test]
fn shutdown_reports_what_missed_the_deadline_and_frees_waiting_publishers() {
    let bus = Bus::new();
    let (subscription, _, gate) =
        stuck(&bus, bus.subscribe("t").name("stuck").buffer(5, Overflow::Wait));
    publish_all(&bus, "t", 1..=5);
    await_accepted(&subscription, 6);
    let mut waiting = Box::pin(bus.publish("t", 6_u32));
    assert!(waiting.as_mut().now_or_never().is_none());

    let report = bus.shutdown_blocking(Duration::from_millis(10));
    assert_eq!((report.drained, report.discarded, report.still_running), (false, 5, 1));
    assert_eq!(report.unfinished[0].name, "stuck");
    assert_eq!(block_on(waiting).unwrap_err().into_payload(), 6);
    gate.open();
    eventually(|| bus.snapshot().pool.threads == 0);
}

#[test]
fn shutdown_leaves_its_executor_free_while_it_waits_for_a_stuck_thread() {
    let bus = Bus::new();
    let (_subscription, _, gate) = stuck(&bus, bus.subscribe("t"));
    let (mut shutdown, mut yielded_after_ending) = (Box::pin(bus.shutdown(Duration::ZERO)), false);
    let report = block_on(std::future::poll_fn(|cx| {
        let polled = shutdown.poll_unpin(cx);
        yielded_after_ending |= polled.is_pending() && bus.snapshot().subscriptions.is_empty();
        polled
    }));
    assert_eq!((yielded_after_ending, report.still_running), (true, 1));
    gate.open();
}

#[test]
fn an_async_handler_on_the_pool_may_shut_the_bus_down() {
    let (bus, reports) = (Bus::new(), Seen::new());
    let (own, record) = (bus.clone(), reports.clone());
    let _quitter = bus.subscribe::<u32>("t").handle_async(move |_| {
        let (own, record) = (own.clone(), record.clone());
        async move { record.push(own.shutdown(PATIENCE).await.still_running) }
    });
    publish_all(&bus, "t", [1]);
    assert_eq!(reports.at_least(1), [1]);
}

#[test]
fn shutdown_right_after_start_loses_nothing() {
    for _ in 0..200 {
        let bus = Bus::new();
        let (_subscription, seen) = recording(bus.subscribe("t"));
        publish_all(&bus, "t", 0..10);
        assert!(bus.shutdown_blocking(PATIENCE).drained);
        assert_eq!(seen.now().len(), 10);
    }
}

#[test]
fn dropping_the_bus_finishes_what_was_published_and_frees_everything() {
    let bus = Bus::new();
    let (payload, seen) = (Arc::new(()), Seen::new());
    let (captured, record) = (payload.clone(), seen.clone());
    bus.subscribe::<Arc<()>>("t")
        .handle(move |e| record.push(Arc::ptr_eq(e.payload(), &captured)))
        .unwrap()
        .detach();
    (0..1_000).for_each(|_| bus.publish_blocking("t", payload.clone()).unwrap());
    drop(bus);
    assert_eq!(seen.at_least(1_000), [true; 1_000]);
    eventually(|| Arc::strong_count(&payload) == 1);
}

#[test]
fn a_payload_that_panics_when_shutdown_abandons_it_harms_nobody() {
    #[derive(Clone)]
    struct Fragile(bool);
    impl Drop for Fragile {
        fn drop(&mut self) {
            assert!(!self.0, "dropped");
        }
    }
    let (bus, routing, released) = (Bus::new(), Seen::new(), Seen::<()>::new());
    let (entered, held) = (routing.clone(), released.clone());
    let holds_routing_up = bus.subscribe::<Fragile>("t").filter(move |_| {
        entered.push(());
        held.at_least(1).is_empty()
    });
    let _stream = holds_routing_up.stream().unwrap();
    bus.publish_blocking("t", Fragile(false)).unwrap();
    routing.at_least(1);
    bus.publish_blocking("t", Fragile(true)).unwrap();
    assert_eq!(bus.shutdown_blocking(Duration::ZERO).discarded, 1);
    released.push(());
}
