//! Random steps on a stream under each policy, compared event by event with a plain queue.

use std::collections::VecDeque;

use fastrand::Rng;
use futures::executor::block_on;
use rea_bus::{Bus, EventStream, Overflow};

use crate::support::*;

const POLICIES: [Overflow; 6] = [
    Overflow::Wait,
    Overflow::DropNewest,
    Overflow::DropOldest,
    Overflow::LatestPerKey,
    Overflow::DeadLetter,
    Overflow::Fail,
];

fn passes(number: u32) -> bool {
    !number.is_multiple_of(11)
}

fn makes_filter_panic(number: u32) -> bool {
    number % 101 == 100
}

#[derive(Default)]
struct Naive {
    capacity: usize,
    keys: u32,
    queue: VecDeque<u32>,
    discarded: Vec<u32>,
    dead: Vec<u32>,
    has_failed: bool,
}

impl Naive {
    fn place_of_key(&self, number: u32, policy: Overflow) -> Option<usize> {
        let place = self.queue.iter().position(|waiting| waiting % self.keys == number % self.keys);
        place.filter(|_| policy == Overflow::LatestPerKey)
    }

    fn makes_wait(&self, number: u32, policy: Overflow) -> bool {
        matches!(policy, Overflow::Wait | Overflow::LatestPerKey)
            && self.queue.len() >= self.capacity
            && self.place_of_key(number, policy).is_none()
    }

    fn offer(&mut self, number: u32, policy: Overflow, is_filtered: bool) {
        if self.has_failed && self.queue.is_empty() {
            return;
        }
        if is_filtered && makes_filter_panic(number) {
            return self.dead.push(number);
        }
        if is_filtered && !passes(number) {
            return;
        }
        if let Some(place) = self.place_of_key(number, policy) {
            return self.discarded.push(std::mem::replace(&mut self.queue[place], number));
        }
        match policy {
            _ if self.has_failed => self.discarded.push(number),
            _ if self.queue.len() < self.capacity => self.queue.push_back(number),
            Overflow::DropOldest => {
                self.discarded.extend(self.queue.pop_front());
                self.queue.push_back(number);
            }
            Overflow::DeadLetter => self.dead.push(number),
            _ => {
                self.discarded.push(number);
                self.has_failed = policy == Overflow::Fail;
            }
        }
    }

    fn take(&mut self, limit: usize) -> Vec<u32> {
        self.queue.drain(..limit.min(self.queue.len())).collect()
    }
}

fn subscribe(
    bus: &Bus,
    (capacity, policy): (usize, Overflow),
    is_filtered: bool,
    hooked: Option<Seen<u32>>,
) -> EventStream<u32> {
    let mut builder = bus.subscribe::<u32>("t").buffer(capacity, policy);
    if is_filtered {
        builder = builder.filter(|event| {
            if makes_filter_panic(*event.payload()) {
                // Unlike `panic!`, this prints nothing.
                std::panic::resume_unwind(Box::new("as planned"));
            }
            passes(*event.payload())
        });
    }
    if let Some(hooked) = hooked {
        builder = builder.on_discard(move |event, _| hooked.push(*event.payload()));
    }
    builder.stream().unwrap()
}

fn sorted(mut numbers: Vec<u32>) -> Vec<u32> {
    numbers.sort_unstable();
    numbers
}

fn run(seed: u64, policy: Overflow) {
    let (mut random, bus) = (Rng::with_seed(seed), Bus::new());
    let hooked = random.bool().then(Seen::new);
    let (capacity, is_filtered) = ([1, 5, 30, 400][random.usize(..4)], random.bool());
    let keys = [37, 450][random.usize(..2)];
    let mut naive = Naive { capacity, keys, ..Naive::default() };
    let mut stream = subscribe(&bus, (capacity, policy), is_filtered, hooked.clone());
    let mut numbers = 0_u32..;
    for step in 0..60 {
        let at = format!("seed {seed}, {policy:?}, step {step}");
        let amount = random.usize(1..=capacity + 3);
        match random.u8(..8) {
            0..4 => {
                for number in numbers.by_ref().take(amount) {
                    let draft = || bus.event("t", number).key(number % keys);
                    if naive.makes_wait(number, policy) {
                        idle(&bus);
                        assert!(draft().try_publish().is_err(), "{at}");
                        break;
                    }
                    draft().publish_timeout(PATIENCE).unwrap();
                    naive.offer(number, policy, is_filtered);
                }
                idle(&bus);
            }
            4 | 5 => {
                let one_by_one = std::iter::from_fn(|| Some(*stream.try_recv().ok()?.payload()));
                assert_eq!(one_by_one.take(amount).collect::<Vec<_>>(), naive.take(amount), "{at}");
            }
            6 if naive.queue.is_empty() => {}
            6 => {
                let events = block_on(stream.recv_many(amount)).unwrap();
                let received = events.iter().map(|event| *event.payload());
                assert_eq!(received.collect::<Vec<_>>(), naive.take(amount), "{at}");
            }
            _ if naive.has_failed => {}
            _ => {
                stream.subscription().set_capacity(amount).unwrap();
                naive.capacity = amount;
                if policy == Overflow::DropOldest {
                    let excess = naive.take(naive.queue.len().saturating_sub(amount));
                    naive.discarded.extend(excess);
                }
            }
        }
        let stats = stream.subscription().stats();
        assert_accounted(stats.counts);
        assert_eq!(stats.counts.queued, naive.queue.len() as u64, "{at}");
        assert_eq!(stats.counts.discarded, naive.discarded.len() as u64, "{at}");
        assert_eq!(stats.overflowed, naive.has_failed, "{at}");
    }
    let letters = stream.subscription().dead_letters();
    let dead = letters.iter().map(|letter| *letter.event::<u32>().unwrap().payload());
    assert_eq!(sorted(dead.collect()), naive.dead, "seed {seed}, {policy:?}");
    if let Some(hooked) = hooked {
        assert_eq!(sorted(hooked.now()), sorted(naive.discarded), "seed {seed}, {policy:?}");
    }
}

#[test]
fn each_policy_keeps_exactly_the_events_that_a_plain_queue_would() {
    (0..seeds()).for_each(|seed| POLICIES.into_iter().for_each(|policy| run(seed, policy)));
}
