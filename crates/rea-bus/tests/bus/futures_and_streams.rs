use std::sync::Arc;

use futures::StreamExt;
use futures::executor::block_on;
use rea_bus::{Bus, Overflow, RecvError};
use tokio::sync::Barrier;

use crate::support::*;

async fn eight_calls_meet(bus: Bus) {
    let meeting = Arc::new(Barrier::new(8));
    let subscription =
        bus.subscribe::<u32>("t").concurrency(8).buffer(4, Overflow::Wait).handle_async(
            move |_| {
                let meeting = meeting.clone();
                async move {
                    meeting.wait().await;
                }
            },
        );
    for number in 0..800_u32 {
        bus.event("t", number).key(number).publish().await.unwrap();
    }
    assert_eq!(subscription.unwrap().close().await.counts.handled, 800);
    assert!(bus.shutdown(PATIENCE).await.drained);
}

#[test]
fn async_handlers_need_no_runtime() {
    block_on(eight_calls_meet(Bus::new()));
}

#[tokio::test]
async fn async_handlers_work_beside_a_single_threaded_tokio() {
    tokio::spawn(eight_calls_meet(Bus::new())).await.unwrap();
}

#[test]
fn a_spawner_runs_handlers_on_the_hosts_runtime_until_that_ends() {
    let runtime = tokio::runtime::Builder::new_multi_thread().thread_name("host").build().unwrap();
    let host = runtime.handle().clone();
    let bus = Bus::builder().spawner(move |future| drop(host.spawn(future))).build();
    let threads = Seen::new();
    let record = threads.clone();
    let subscription = bus.subscribe::<u32>("t").handle_async(move |_| {
        record.push(std::thread::current().name().map(String::from));
        std::future::pending::<()>()
    });
    publish_all(&bus, "t", 1..=2);
    assert_eq!(threads.at_least(1), [Some("host".into())]);
    let subscription = subscription.unwrap();
    await_accepted(&subscription, 2);
    drop(runtime);
    assert_eq!(subscription.close_blocking().counts.discarded, 2);
}

#[cfg(feature = "tokio")]
#[tokio::test]
async fn with_the_tokio_feature_handlers_can_use_its_timers() {
    let bus = Bus::new();
    let nap = |_| async { tokio::time::sleep(std::time::Duration::from_millis(1)).await };
    let _subscription = bus.subscribe::<u32>("t").handle_async(nap).unwrap();
    assert!(bus.event("t", 1_u32).publish_tracked().await.unwrap().await.is_handled());
}

#[test]
fn a_panicking_future_becomes_a_dead_letter() {
    let bus = Bus::new();
    let subscription =
        bus.subscribe::<u32>("t").handle_async(|e| async move { assert_ne!(e.into_payload(), 1) });
    publish_all(&bus, "t", 1..=2);
    let counts = subscription.unwrap().close_blocking().counts;
    assert_eq!((counts.dead_lettered, counts.handled), (1, 1));
}

#[test]
fn a_closed_stream_gives_out_what_came_before_and_then_ends() {
    let bus = Bus::new();
    let mut stream = bus.subscribe::<u32>("t").stream().unwrap();
    assert_eq!(stream.try_recv().unwrap_err(), RecvError::Empty);
    publish_all(&bus, "t", 1..=3);
    stream.close();
    publish_all(&bus, "t", 4..=5);
    assert_eq!(
        block_on((&mut stream).map(|event| event.into_payload()).collect::<Vec<_>>()),
        [1, 2, 3]
    );
    assert_eq!(stream.try_recv().unwrap_err(), RecvError::Closed);
}

#[test]
fn queued_events_take_no_task_of_their_own() {
    let tasks = Arc::new(std::sync::Mutex::new(Vec::new()));
    let spawned = tasks.clone();
    let bus = Bus::builder().spawner(move |task| spawned.lock().unwrap().push(task)).build();
    let subscription = bus.subscribe::<u32>("t").concurrency(4).handle_async(|_| async {}).unwrap();
    publish_all(&bus, "t", 0..10_000);
    await_accepted(&subscription, 10_000);
    eventually(|| !tasks.lock().unwrap().is_empty());
    let tasks = std::mem::take(&mut *tasks.lock().unwrap());
    assert!(tasks.len() <= 4, "{}", tasks.len());
}
