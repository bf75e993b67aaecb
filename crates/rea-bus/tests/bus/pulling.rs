//! Streams that are read one by one, cancelled, overflowed and dropped along the way.

use futures::FutureExt;
use rea_bus::{Buffer, Bus, LANE_CAPACITY, Overflow, RecvError};

use crate::support::*;

#[test]
fn a_cancelled_receive_loses_nothing() {
    let bus = Bus::new();
    let mut stream = bus.subscribe::<u32>("t").stream().unwrap();
    assert!(stream.recv().now_or_never().is_none());
    let mut pending = Box::pin(stream.recv_many(10));
    assert!(pending.as_mut().now_or_never().is_none());
    publish_all(&bus, "t", 1..=3);
    idle(&bus);
    drop(pending);
    let received = std::iter::from_fn(|| Some(*stream.try_recv().ok()?.payload()));
    assert_eq!(received.collect::<Vec<_>>(), [1, 2, 3]);
}

#[test]
fn with_no_buffer_a_cancelled_receive_waits_no_more() {
    let (sender, mut receiver) = Buffer::<u32>::none().channel().unwrap();
    assert!(receiver.recv_many(10).now_or_never().is_none());
    sender.try_send(1).unwrap();
    assert_eq!((receiver.try_recv(), receiver.counts().discarded), (Err(RecvError::Empty), 1));
}

#[test]
fn reading_a_full_stream_makes_room_at_once() {
    let bus = Bus::new();
    let builder = bus.subscribe::<u32>("t").buffer(2 * LANE_CAPACITY, Overflow::Wait);
    let mut stream = builder.stream().unwrap();
    publish_all(&bus, "t", 0..LANE_CAPACITY as u32 + 9);
    idle(&bus);
    stream.subscription().set_capacity(LANE_CAPACITY).unwrap();
    for _ in 0..10 {
        assert!(bus.try_publish("t", 0_u32).is_err());
        stream.try_recv().unwrap();
    }
    bus.try_publish("t", 0_u32).unwrap();
}

#[test]
fn a_reader_that_races_overflow_and_resizing_splits_the_events_with_the_hook() {
    const EVENTS: u32 = 50_000;
    let (bus, discarded) = (Bus::new(), Seen::new());
    let record = discarded.clone();
    let builder = bus.subscribe::<u32>("t").buffer(500, Overflow::DropOldest);
    let mut stream = builder.on_discard(move |e, _| record.push(*e.payload())).stream().unwrap();
    let mut received = Vec::new();
    std::thread::scope(|scope| {
        scope.spawn(|| publish_all(&bus, "t", 0..EVENTS));
        while received.last() != Some(&(EVENTS - 1)) {
            received.push(*stream.recv_blocking().unwrap().payload());
            if received.len() % 100 == 0 {
                stream.subscription().set_capacity(1 + received.len() % 700).unwrap();
            }
        }
    });
    assert!(received.is_sorted());
    received.extend(discarded.at_least(EVENTS as usize - received.len()));
    received.sort_unstable();
    assert!(received.into_iter().eq(0..EVENTS));
}

#[test]
fn dropping_a_stream_tells_the_hook_of_the_rest_in_order() {
    let (bus, discarded) = (Bus::new(), Seen::new());
    let record = discarded.clone();
    let builder = bus.subscribe::<u32>("t").on_discard(move |e, _| record.push(*e.payload()));
    let mut stream = builder.stream().unwrap();
    publish_all(&bus, "t", 0..1_000);
    idle(&bus);
    stream.try_recv().unwrap();
    drop(stream);
    assert!(discarded.at_least(999).into_iter().eq(1..1_000));
}
