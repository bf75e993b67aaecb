//! The snapshot, what is logged, and traces.

use std::sync::Arc;
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use futures::StreamExt;
use rea_bus::{Bus, EventRef, Key, Overflow, TraceContext};

use crate::support::*;

#[test]
fn hot_topics_and_keys_stand_out_from_many_others() {
    let bus = Bus::new();
    for number in 0..30_000_u32 {
        let (topic, key) = if number % 3 == 0 {
            (format!("rare.{number}"), number + 8)
        } else {
            ("hot".into(), 7)
        };
        bus.event(&topic, number).key(key).publish_blocking().unwrap();
        if number % 100 == 0 {
            idle(&bus);
        }
    }
    let snapshot = bus.snapshot();
    assert_eq!((&*snapshot.hot_topics[0].name, &snapshot.hot_keys[0].name), ("hot", &Key::from(7)));
    assert!(
        (0.55..0.75).contains(&snapshot.hot_topics[0].share) && snapshot.hot_topics.len() == 1,
        "{snapshot:?}"
    );
}

#[test]
fn each_stage_has_its_latency() {
    let (bus, nap) = (Bus::new(), Duration::from_millis(4));
    assert_eq!(bus.snapshot().route_latency, None);
    let slow = bus
        .subscribe::<u32>("t")
        .buffer(1, Overflow::Wait)
        .handle(move |_| std::thread::sleep(nap))
        .unwrap();
    publish_all(&bus, "t", 0..20);
    idle(&bus);
    let snapshot = bus.snapshot();
    assert!(slow.stats().handle_latency.unwrap().p50 >= nap * 7 / 8);
    assert_eq!(snapshot.handle_latency, slow.stats().handle_latency);
    assert!(
        snapshot.enqueue_latency.unwrap().p90 >= nap / 4
            && snapshot.route_latency.unwrap().p99 > Duration::ZERO
    );
}

#[test]
fn the_counts_move_while_a_handler_works_through_a_batch() {
    let (bus, gate) = (Bus::new(), Gate::new());
    let hold = gate.clone();
    let subscription = bus
        .subscribe::<u32>("t")
        .handle(move |event| {
            if *event.payload() == 700 {
                hold.pass()
            }
        })
        .unwrap();
    publish_all(&bus, "t", 0..1_000);
    gate.await_arrivals(1);
    await_accepted(&subscription, 1_000);
    let counts = subscription.stats().counts;
    assert_eq!((counts.handled, counts.in_flight, counts.queued), (700, 1, 299));
    gate.open();
}

#[test]
fn a_busy_bus_reports_in_one_line_and_an_idle_one_stops() {
    logged();
    let (bus, clock) = on_manual_clock();
    publish_all(&bus, "t", 0..4_321);
    for _ in 0..3 {
        advance(&bus, &clock, 60_000);
        assert_eq!(lines_logged(&["INFO", "published 4321, unrouted 4321"]), 1);
    }
}

#[test]
fn likely_mistakes_are_logged_once() {
    logged();
    let bus = Bus::new();
    let twin = |name| bus.subscribe::<u32>("twin").name(name).handle(|_| {}).unwrap();
    drop(twin("twin-0"));
    let _twins = [twin("twin-1"), twin("twin-2")];
    let _other_type = bus.subscribe::<i64>("t").name("wants-i64").handle(|_| {});
    let dawdle = |_: EventRef<'_, u32>| {
        std::thread::sleep(Duration::from_millis(6));
        true
    };
    let dawdler = bus.subscribe("slow").name("dawdler").filter(dawdle).handle(|_| {}).unwrap();
    for _ in 0..2 {
        publish_all(&bus, "t", [1]);
        publish_all(&bus, "slow", [1]);
        idle(&bus);
    }
    assert_eq!(
        (lines_logged(&["handled twice", "twin-"]), lines_logged(&["handled twice", "twin-2"])),
        (1, 1)
    );
    assert_eq!(lines_logged(&["of its type", "wants-i64", "u32"]), 1);
    assert_eq!(
        (lines_logged(&["filter is slow", "dawdler"]), dawdler.stats().slow_callbacks),
        (1, 2)
    );
}

#[test]
fn a_wrong_type_is_logged_from_anywhere_in_a_batch_and_despite_an_audit() {
    logged();
    for (name, is_audited, topics) in [
        ("first-of-batch", false, &["t", "nowhere"][..]),
        ("audited-alone", true, &["t"]),
        ("audited-in-batch", true, &["t", "nowhere"]),
    ] {
        let (bus, routing) = (Bus::new(), Gate::new());
        let _audit = is_audited.then(|| bus.subscribe_any(">").handle(|_| {}).unwrap());
        let _other_type = bus.subscribe::<i64>("t").name(name).handle(|_| {}).unwrap();
        let _hold = hold_routing(&bus, &routing);
        topics.iter().for_each(|topic| publish_all(&bus, topic, [1]));
        routing.open();
        idle(&bus);
        assert_eq!(lines_logged(&["of its type", name]), 1, "{name}");
    }
}

#[test]
fn a_follow_up_inherits_the_trace_of_the_event_being_handled() {
    let bus = Bus::new();
    let mut stream = bus.subscribe::<u64>("next").stream().unwrap();
    let [a, b, c, d] = [(); 4].map(|()| bus.clone());
    let _handlers = [
        bus.subscribe::<u64>("t").handle(move |e| a.publish_blocking("next", *e.payload())),
        bus.subscribe::<u64>("t")
            .buffer(999, Overflow::DropNewest)
            .handle(move |e| b.publish_blocking("next", *e.payload())),
        bus.subscribe::<u64>("t").handle_batch(1, Duration::ZERO, move |all| {
            c.publish_blocking("next", *all[0].payload())
        }),
        bus.subscribe::<u64>("t").handle_async(move |e| {
            let d = d.clone();
            async move {
                tokio::task::yield_now().await;
                d.publish("next", *e.payload()).await
            }
        }),
    ];
    let trace = |number: u64| {
        (!number.is_multiple_of(3)).then_some(TraceContext {
            trace_id: 1,
            span_id: number,
            sampled: true,
        })
    };
    for number in 0..100 {
        trace(number)
            .into_iter()
            .fold(bus.event("t", number), |draft, trace| draft.trace(trace))
            .publish_blocking()
            .unwrap();
    }
    for _ in 0..400 {
        let event = stream.recv_blocking().unwrap();
        assert_eq!(event.trace(), trace(*event.payload()));
    }
}

#[test]
fn one_publish_wakes_each_of_1_000_receivers_once() {
    struct Count(Seen<usize>, usize);
    impl Wake for Count {
        fn wake(self: Arc<Self>) {
            self.0.push(self.1);
        }
    }
    let (bus, woken) = (Bus::new(), Seen::new());
    let mut streams: Vec<_> =
        (0..1_000).map(|_| bus.subscribe::<u32>("t").stream().unwrap()).collect();
    for (number, stream) in streams.iter_mut().enumerate() {
        let waker = Waker::from(Arc::new(Count(woken.clone(), number)));
        assert!(stream.poll_next_unpin(&mut Context::from_waker(&waker)).is_pending());
    }
    publish_all(&bus, "t", 0..3);
    idle(&bus);
    assert_eq!(woken.now(), Vec::from_iter(0..1_000));
}

#[tokio::test]
async fn a_blocking_handler_never_runs_on_the_hosts_executor() {
    let (bus, threads) = (Bus::new(), Seen::new());
    let record = threads.clone();
    let subscription = bus
        .subscribe::<u32>("t")
        .handle(move |_| record.push(std::thread::current().name().map(String::from)));
    bus.publish("t", 1_u32).await.unwrap();
    subscription.unwrap().close().await;
    assert_eq!(threads.now(), [Some("rea-worker".into())]);
}
