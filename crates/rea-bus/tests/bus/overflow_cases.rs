//! Each policy, alike for the buffer alone and for a stream on a bus.

#![expect(clippy::single_range_in_vec_init, reason = "outcomes are lists of runs, often of one")]

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use futures::executor::block_on;
use futures::{FutureExt, StreamExt};
use rea_bus::{
    Buffer, Bus, Discard, EventStream, Failure, ManualClock, Overflow, Receiver, RecvError,
    SendError, Sender,
};

use crate::support::*;

#[derive(Clone, Copy)]
enum Size {
    Of(usize, Overflow),
    Unbounded,
    Nothing,
}

enum Ends {
    Alone(Option<Sender<u32>>, Receiver<u32>),
    OnBus(Bus, EventStream<u32>),
}

struct Case {
    ends: Ends,
    clock: ManualClock,
    hooked: Seen<(u32, Discard)>,
    received: Vec<u32>,
}

fn both(size: Size, time_to_live: Option<u64>) -> [Case; 2] {
    let time_to_live = time_to_live.map(Duration::from_millis);
    [true, false].map(|is_alone| {
        let ((bus, clock), hooked) = (on_manual_clock(), Seen::new());
        let hook = hooked.clone();
        let ends = if is_alone {
            let buffer = match size {
                Size::Of(capacity, overflow) => Buffer::new(capacity, overflow),
                Size::Unbounded => Buffer::unbounded(),
                Size::Nothing => Buffer::none(),
            };
            let buffer = time_to_live.into_iter().fold(buffer, Buffer::time_to_live).clock(&clock);
            let (sender, receiver) =
                buffer.on_discard(move |item, why| hook.push((*item, why))).channel().unwrap();
            Ends::Alone(Some(sender), receiver)
        } else {
            let builder = match size {
                Size::Of(capacity, overflow) => bus.subscribe("t").buffer(capacity, overflow),
                Size::Unbounded => bus.subscribe("t").unbounded(),
                Size::Nothing => bus.subscribe("t").no_buffer(),
            };
            let builder = time_to_live
                .into_iter()
                .fold(builder, |builder, limit| builder.time_to_live(limit));
            let stream = builder
                .on_discard(move |event, why| hook.push((*event.payload(), why)))
                .stream()
                .unwrap();
            Ends::OnBus(bus, stream)
        };
        Case { ends, clock, hooked, received: Vec::new() }
    })
}

impl Case {
    /// Returns how many were taken in.
    fn send(&self, numbers: RangeInclusive<u32>) -> usize {
        match &self.ends {
            Ends::Alone(sender, _) => {
                numbers.filter(|n| sender.as_ref().unwrap().try_send(*n).is_ok()).count()
            }
            Ends::OnBus(bus, _) => {
                let sent = numbers.filter(|number| bus.try_publish("t", *number).is_ok()).count();
                idle(bus);
                sent
            }
        }
    }

    fn try_recv(&mut self) -> Result<(), RecvError> {
        let item = match &mut self.ends {
            Ends::Alone(_, receiver) => receiver.try_recv(),
            Ends::OnBus(_, stream) => stream.try_recv().map(|event| event.into_payload()),
        };
        item.map(|item| self.received.push(item))
    }

    fn poll(&mut self, waker: &Waker) -> Poll<Option<u32>> {
        let cx = &mut Context::from_waker(waker);
        match &mut self.ends {
            Ends::Alone(_, receiver) => receiver.poll_next_unpin(cx),
            Ends::OnBus(_, stream) => {
                stream.poll_next_unpin(cx).map(|event| Some(event?.into_payload()))
            }
        }
    }

    fn resize(&self, capacity: usize) {
        match &self.ends {
            Ends::Alone(_, receiver) => receiver.set_capacity(capacity).unwrap(),
            Ends::OnBus(_, stream) => stream.subscription().set_capacity(capacity).unwrap(),
        }
    }

    /// Closes the sending end, and reads to the end, which then stays the end.
    fn finish(&mut self) -> RecvError {
        match &mut self.ends {
            Ends::Alone(sender, _) => *sender = None,
            Ends::OnBus(bus, stream) => {
                stream.close();
                idle(bus);
            }
        }
        while self.try_recv().is_ok() {}
        // Any one poll may be the one that yields.
        assert!((0..2).any(|_| self.poll(Waker::noop()) == Poll::Ready(None)));
        self.try_recv().unwrap_err()
    }
}

fn all(ranges: &[RangeInclusive<u32>]) -> Vec<u32> {
    ranges.iter().cloned().flatten().collect()
}

fn each(numbers: Vec<u32>, why: Discard) -> Vec<(u32, Discard)> {
    numbers.into_iter().map(|number| (number, why)).collect()
}

#[test]
fn a_burst_leaves_what_its_policy_says() {
    use Overflow::*;
    use RecvError::{Closed, Overflowed};
    // The size, how many are taken as they come, how many are sent; what is received, hooked, and the end.
    let cases = [
        (Size::Of(10, Fail), 0, 200, all(&[1..=10]), all(&[11..=11]), Overflowed),
        (Size::Of(10, DropNewest), 0, 200, all(&[1..=10]), all(&[11..=200]), Closed),
        (Size::Of(10, DropOldest), 0, 200, all(&[191..=200]), all(&[1..=190]), Closed),
        (Size::Of(2, DropNewest), 1, 20, all(&[1..=3]), all(&[4..=20]), Closed),
        (Size::Of(8, Fail), 7, 100, all(&[1..=15]), all(&[16..=16]), Overflowed),
        (Size::Of(8, DropOldest), 7, 100, all(&[1..=7, 93..=100]), all(&[8..=92]), Closed),
        (Size::Of(8, DropNewest), 7, 100, all(&[1..=15]), all(&[16..=100]), Closed),
        (Size::Of(100, Wait), 7, 200, all(&[1..=107]), vec![], Closed),
        (Size::Unbounded, 0, 200, all(&[1..=200]), vec![], Closed),
    ];
    for (size, taken, sent, received, hooked, end) in cases {
        for mut case in both(size, None) {
            for number in 1..=taken {
                case.send(number..=number);
                case.try_recv().unwrap();
            }
            case.send(taken + 1..=sent);
            assert_eq!((case.finish(), &case.received), (end, &received));
            let mut hooked = hooked.clone();
            if matches!((size, &case.ends), (Size::Of(_, Fail), Ends::OnBus(..))) {
                // A sender is refused after the overflow, but a publisher may have other subscribers.
                hooked.extend(hooked[0] + 1..=sent);
            }
            assert_eq!(case.hooked.now(), each(hooked, Discard::Overflow));
        }
    }
}

#[test]
fn a_buffer_of_one_keeps_the_latest() {
    for mut case in both(Size::Of(1, Overflow::DropOldest), None) {
        for burst in [1..=2, 3..=4, 5..=5] {
            case.send(burst);
            case.try_recv().unwrap();
        }
        assert_eq!((case.finish(), case.received), (RecvError::Closed, vec![2, 4, 5]));
        assert_eq!(case.hooked.now(), each(vec![1, 3], Discard::Overflow));
    }
}

#[test]
fn age_discards_by_timer() {
    for mut case in both(Size::Of(5, Overflow::DropOldest), Some(600)) {
        case.send(1..=7);
        case.clock.advance(Duration::from_millis(500));
        case.send(8..=10);
        assert_eq!(case.hooked.now(), each(all(&[1..=5]), Discard::Overflow));
        case.clock.advance(Duration::from_millis(100));
        assert_eq!(case.hooked.now()[5..], each(vec![6, 7], Discard::Expired));
        assert_eq!((case.finish(), case.received), (RecvError::Closed, vec![8, 9, 10]));
    }
    for mut case in both(Size::Of(5, Overflow::Wait), Some(1_000)) {
        case.send(1..=5);
        case.clock.advance(Duration::from_secs(2));
        assert_eq!(
            (case.hooked.now(), case.send(6..=20)),
            (each(all(&[1..=5]), Discard::Expired), 5)
        );
        assert_eq!((case.finish(), case.received), (RecvError::Closed, all(&[6..=10])));
    }
}

#[test]
fn age_is_checked_on_receive_too() {
    let (bus, clock) = on_manual_clock();
    let mut stream =
        bus.subscribe::<u32>("t").time_to_live(Duration::from_secs(1)).stream().unwrap();
    bus.publish_blocking("t", 1_u32).unwrap();
    bus.event("t", 2_u32)
        .time(clock.now() - Duration::from_secs(5))
        .priority(1)
        .publish_blocking()
        .unwrap();
    idle(&bus);
    assert_eq!(
        (stream.try_recv().unwrap().into_payload(), stream.try_recv().unwrap_err()),
        (1, RecvError::Empty)
    );
}

#[test]
fn dropping_the_receiver_hooks_what_was_left() {
    for overflow in [Overflow::Wait, Overflow::DropOldest, Overflow::Fail] {
        for case in both(Size::Of(10, overflow), None) {
            case.send(1..=5);
            drop(case.ends);
            assert_eq!(case.hooked.now(), each(all(&[1..=5]), Discard::Unsubscribed));
        }
    }
}

#[test]
fn with_no_buffer_only_a_waiting_receiver_gets_an_item_through_its_latest_waker() {
    for mut case in both(Size::Nothing, None) {
        let woken = Seen::new();
        case.send(1..=2);
        (1..=2).for_each(|number| {
            assert!(case.poll(&Arc::new(Woken(woken.clone(), number)).into()).is_pending())
        });
        case.send(3..=4);
        assert_eq!(
            (woken.now(), case.finish(), case.received),
            (vec![2], RecvError::Closed, vec![3])
        );
        assert_eq!(case.hooked.now(), each(vec![1, 2, 4], Discard::Overflow));
    }
}

#[test]
fn with_no_buffer_a_busy_handler_misses_events() {
    let bus = Bus::new();
    let (subscription, seen, gate) = stuck(&bus, bus.subscribe("t").no_buffer());
    publish_all(&bus, "t", 1..=3);
    await_accepted(&subscription, 4);
    gate.open();
    idle(&bus);
    publish_all(&bus, "t", [4]);
    assert_eq!((seen.at_least(1), subscription.stats().counts.discarded), (vec![4], 3));
}

#[test]
fn a_live_buffer_can_shrink_and_grow() {
    for mut case in both(Size::Of(10, Overflow::DropOldest), None) {
        case.send(1..=10);
        case.resize(3);
        case.resize(4);
        case.send(11..=12);
        assert_eq!((case.finish(), case.received), (RecvError::Closed, all(&[9..=12])));
    }
    for size in [Size::Of(10, Overflow::Wait), Size::Of(20_000, Overflow::Wait), Size::Unbounded] {
        for mut case in both(size, None) {
            case.send(1..=4);
            case.resize(2);
            (0..2).for_each(|_| case.try_recv().unwrap());
            assert_eq!(case.send(5..=9), 0);
            case.resize(5);
            assert_eq!(case.send(5..=9), 3);
            assert_eq!((case.finish(), case.received), (RecvError::Closed, all(&[1..=7])));
        }
    }
}

#[test]
fn a_hook_that_panics_is_counted_and_changes_nothing() {
    let bus = Bus::new();
    let builder =
        bus.subscribe::<u32>("t").buffer(1, Overflow::DropOldest).on_discard(|_, _| panic!("hook"));
    let mut stream = builder.stream().unwrap();
    publish_all(&bus, "t", 1..=4);
    idle(&bus);
    assert_eq!(
        (stream.try_recv().unwrap().into_payload(), stream.subscription().stats().hook_panics),
        (4, 3)
    );
}

#[test]
fn overflow_can_make_dead_letters_until_they_are_full_too() {
    let bus = Bus::new();
    let (subscription, seen, gate) =
        stuck(&bus, bus.subscribe("t").buffer(2, Overflow::DeadLetter).max_dead_letters(3));
    publish_all(&bus, "t", 1..=5);
    await_accepted(&subscription, 6);
    assert!(matches!(
        bus.publish_blocking("t", 6_u32).unwrap_err().refusal(),
        rea_bus::Refusal::Stalled { .. }
    ));
    assert_eq!(subscription.replay_dead_letters(&subscription.dead_letters()), 3);
    gate.open();
    assert_eq!(seen.at_least(5), [1, 2, 3, 4, 5]);
}

#[test]
fn a_handler_that_overflows_under_fail_drains_and_ends() {
    let bus = Bus::new();
    let (subscription, seen, gate) = stuck(&bus, bus.subscribe("t").buffer(2, Overflow::Fail));
    publish_all(&bus, "t", 1..=9);
    eventually(|| subscription.stats().overflowed);
    publish_all(&bus, "t", 10..=12);
    await_accepted(&subscription, 13);
    gate.open();
    eventually(|| bus.snapshot().subscriptions.is_empty());
    assert_eq!((seen.now(), subscription.stats().counts.discarded), (vec![1, 2], 10));
}

#[test]
fn under_fail_replayed_letters_leave_the_whole_capacity_to_new_events() {
    let bus = Bus::new();
    let (seen, gate) = (Seen::new(), Gate::new());
    let (record, hold, mut is_mended) = (seen.clone(), gate.clone(), false);
    let builder = bus.subscribe::<u32>("t").buffer(2, Overflow::Fail);
    let subscription = builder.handle_mut(move |event| {
        if *event.payload() == 0 {
            hold.pass();
            is_mended = true;
        }
        is_mended.then(|| record.push(*event.payload())).ok_or(Failure::permanent("down"))
    });
    let subscription = subscription.unwrap();
    for number in 1..=5 {
        publish_all(&bus, "t", [number]);
        idle(&bus);
    }
    publish_all(&bus, "t", [0]);
    gate.await_arrivals(1);
    assert_eq!(subscription.replay_dead_letters(&subscription.dead_letters()), 5);
    publish_all(&bus, "t", 6..=8);
    eventually(|| subscription.stats().overflowed);
    gate.open();
    assert_eq!(subscription.close_blocking().counts.discarded, 1);
    assert_eq!(seen.now(), all(&[0..=7]));
}

#[test]
fn a_channel_waits_conflates_and_refuses_once_closed() {
    let (hooked, buffer) =
        (Seen::new(), Buffer::new(2, Overflow::LatestPerKey).key(|n: &u32| n % 10));
    let hook = hooked.clone();
    let (sender, mut receiver) =
        buffer.on_discard(move |n, why| hook.push((*n, why))).channel().unwrap();
    [1, 2, 11].into_iter().try_for_each(|number| sender.try_send(number)).unwrap();
    assert_eq!(
        (sender.try_send(3), sender.send(3).now_or_never()),
        (Err(SendError::Full(3)), None)
    );
    assert_eq!(
        (block_on(receiver.recv_many(9)), hooked.now()),
        (Ok(vec![11, 2]), vec![(1, Discard::Replaced)])
    );
    (4..=5).try_for_each(|number| sender.send_blocking(number)).unwrap();
    let mut waiting = Box::pin(sender.send(6));
    assert!(waiting.as_mut().now_or_never().is_none());
    drop(receiver);
    assert_eq!(block_on(waiting), Err(SendError::Closed(6)));
}

#[test]
fn around_a_stream_it_reads_ahead_and_lets_go_with_its_receiver() {
    let mut latest =
        Buffer::new(3, Overflow::DropOldest).around(futures::stream::iter(1..=1_000_u32)).unwrap();
    eventually(|| latest.counts().accepted == 1_000);
    assert_eq!(
        (block_on(latest.recv_many(9)), latest.recv_blocking()),
        (Ok(vec![998, 999, 1_000]), Err(RecvError::Closed))
    );

    let held = Arc::new(());
    let own = held.clone();
    let endless = futures::stream::iter([1_u32])
        .chain(futures::stream::pending())
        .inspect(move |_| drop(own.clone()));
    let mut receiver = Buffer::new(1, Overflow::Wait).around(endless).unwrap();
    assert_eq!(receiver.recv_blocking(), Ok(1));
    drop(receiver);
    eventually(|| Arc::strong_count(&held) == 1);
}

#[test]
fn an_always_ready_stream_yields_now_and_then_and_loses_nothing_by_it() {
    for mut case in both(Size::Unbounded, None) {
        case.send(1..=2_000);
        let woken = Seen::new();
        let waker = Arc::new(Woken(woken.clone(), 1)).into();
        let polled: Vec<_> = (0..2_000)
            .filter_map(|_| if let Poll::Ready(item) = case.poll(&waker) { item } else { None })
            .collect();
        case.finish();
        assert!(!woken.now().is_empty() && woken.now().len() == case.received.len());
        assert_eq!([polled, case.received].concat(), all(&[1..=2_000]));
    }
}
