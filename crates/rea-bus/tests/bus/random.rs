//! Random publishers, subscribers, policies and faults, checked against what must always hold.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fastrand::Rng;
use rea_bus::{
    AnyPayload, Breaker, Bus, Overflow, Payload, Refusal, Subscription, SubscriptionBuilder,
};

use crate::support::*;
use crate::witness::{Note, Witness, witness};

const PUBLISHERS: usize = 3;
/// This publisher sends its notes in a `Box`, which only subscriptions to every type get.
const BOXING_PUBLISHER: usize = 2;
const TOPICS: [&str; 3] = ["a.x", "a.y", "b.x"];

struct Subscriber {
    subscription: Subscription,
    witness: Arc<Mutex<Witness>>,
    topics: &'static [usize],
    modulus: u32,
    takes_every_type: bool,
    is_lossless: bool,
    hooked: Option<Arc<AtomicU64>>,
    /// How many dead letters were replayed, if it is one whose letters are.
    replays: Option<u64>,
}

impl Subscriber {
    /// Returns whether there was anything to replay.
    fn replay(&mut self) -> bool {
        let Some(replays) = &mut self.replays else { return false };
        let letters = self.subscription.dead_letters();
        let notes = letters.iter().map(|letter| match letter.event::<Note>() {
            Some(event) => event.payload(),
            None => unwrap_any(letter.event().unwrap().payload()),
        });
        self.witness.lock().unwrap().replayed.extend(notes.map(|n| (n.publisher, n.number)));
        *replays += self.subscription.replay_dead_letters(&letters) as u64;
        !letters.is_empty()
    }

    fn wants(&self, note: &Note) -> bool {
        self.topics.contains(&note.topic)
            && note.number.is_multiple_of(self.modulus)
            && (self.takes_every_type || note.publisher != BOXING_PUBLISHER)
    }
}

fn unwrap_any(payload: &AnyPayload) -> &Note {
    payload.downcast_ref::<Note>().unwrap_or_else(|| payload.downcast_ref::<Box<Note>>().unwrap())
}

fn subscribe(bus: &Bus, random: &mut Rng) -> Subscriber {
    let patterns: [(_, &[usize]); 4] =
        [(">", &[0, 1, 2]), ("a.*", &[0, 1]), ("*.x", &[0, 2]), ("b.x", &[2])];
    let (pattern, topics) = patterns[random.usize(..4)];
    if random.u8(..4) == 0 {
        let subscriber = configure(bus.subscribe_any(pattern), unwrap_any, topics, random);
        return Subscriber { takes_every_type: true, ..subscriber };
    }
    configure(bus.subscribe::<Note>(pattern), |note| note, topics, random)
}

fn configure<T: Payload>(
    builder: SubscriptionBuilder<T>,
    note_in: fn(&T) -> &Note,
    topics: &'static [usize],
    random: &mut Rng,
) -> Subscriber {
    let lossy =
        [Overflow::DropNewest, Overflow::DropOldest, Overflow::LatestPerKey, Overflow::DeadLetter];
    let overflow = lossy.get(random.usize(..9)).copied().unwrap_or(Overflow::Wait);
    let (concurrency, modulus) = ([1, 1, 2, 5][random.usize(..4)], random.u32(1..3));
    let capacity = [1, 7, 100, 16_384, 16_384][random.usize(..5)];
    let has_buffer = random.u8(..10) > 0;
    let mut builder =
        if has_buffer { builder.buffer(capacity, overflow) } else { builder.no_buffer() };
    builder = builder.concurrency(concurrency).retry(AT_ONCE);
    let hooked = Arc::new(AtomicU64::new(0));
    let hook = hooked.clone();
    let has_hook = random.bool();
    if has_hook {
        builder = builder.on_discard(move |_, _| {
            hook.fetch_add(1, SeqCst);
        });
    }
    let has_time_to_live = random.u8(..8) == 0;
    let extra = random.u8(..6);
    let has_own_threads = extra == 2;
    builder = match extra {
        _ if has_time_to_live => builder.time_to_live(Duration::from_millis(2)),
        0 => builder
            .breaker(Breaker::after(2, Duration::MAX).probe_every(Duration::from_micros(200))),
        1 => builder.rate_limit(200_000.0, 50),
        2 => builder.own_threads(2),
        _ => builder.breaker(Breaker::off()),
    };
    if modulus > 1 {
        builder =
            builder.filter(move |event| note_in(event.payload()).number.is_multiple_of(modulus));
    }
    let seen = Arc::new(Mutex::new(Witness::default()));
    let has_express = random.u8(..4) == 0 && !has_own_threads;
    if has_express {
        builder = builder.express(random.u8(1..3));
    }
    let (own, is_serial) = (seen.clone(), concurrency == 1 && !has_express);
    let subscription = match random.u8(..4) {
        0 => builder.handle_async(move |event| {
            std::future::ready(witness(&own, note_in(event.payload()), is_serial))
        }),
        1 => builder.handle_batch(
            random.usize(1..50),
            Duration::from_micros(random.u64(..300)),
            move |events| {
                events
                    .iter()
                    .map(|event| witness(&own, note_in(event.payload()), false))
                    .collect::<Vec<_>>()
            },
        ),
        _ => builder.handle(move |event| witness(&own, note_in(event.payload()), is_serial)),
    };
    let replays = random.bool();
    let keeps_all = overflow == Overflow::Wait || overflow == Overflow::DeadLetter && replays;
    Subscriber {
        subscription: subscription.unwrap(),
        witness: seen,
        topics,
        modulus,
        takes_every_type: false,
        is_lossless: has_buffer && keeps_all && !has_time_to_live,
        hooked: has_hook.then_some(hooked),
        replays: replays.then_some(0),
    }
}

fn publish<T: Payload>(bus: &Bus, note: &Note, payload: T) -> Result<(), Refusal> {
    let draft = bus.event(TOPICS[note.topic], payload).priority(note.priority);
    let draft = note.key.into_iter().fold(draft, |draft, key| draft.key(key));
    draft.publish_timeout(PATIENCE).map_err(|error| error.refusal().clone())
}

fn publish_notes(bus: &Bus, notes: &[Note], seed: u64) {
    for note in notes {
        while let Err(refusal) = match note.publisher {
            BOXING_PUBLISHER => publish(bus, note, Box::new(note.clone())),
            _ => publish(bus, note, note.clone()),
        } {
            assert!(matches!(refusal, Refusal::Stalled { .. }), "seed {seed}: {refusal}");
            std::thread::yield_now();
        }
    }
}

fn run(seed: u64) {
    let mut random = Rng::with_seed(seed);
    let bus = Bus::builder().workers(random.usize(1..4)).build();
    let mut subscribers: Vec<_> =
        (0..random.usize(1..5)).map(|_| subscribe(&bus, &mut random)).collect();
    let alive = Arc::new(());
    let rarity = [10, 300, u32::MAX][random.usize(..3)];
    let keys = [20, u16::MAX][random.usize(..2)];
    let mut note = |publisher, number| Note {
        publisher,
        number,
        topic: random.usize(..3),
        key: (random.u8(..5) > 0).then(|| random.u16(..keys)),
        priority: u8::from(random.u32(..rarity) == 0) * random.u8(..3),
        failures: u32::from(random.u32(..rarity.max(100)) == 0) * random.u32(1..6),
        is_slow: random.u32(..1_500) == 0,
        _alive: alive.clone(),
    };
    let notes: Vec<Vec<_>> =
        (0..PUBLISHERS).map(|p| (0..1_200).map(|number| note(p, number)).collect()).collect();

    std::thread::scope(|scope| {
        for notes in &notes {
            scope.spawn(|| publish_notes(&bus, notes, seed));
        }
        for _ in 0..10 {
            let passer_by = subscribe(&bus, &mut random).subscription;
            std::thread::yield_now();
            let chosen = random.usize(..subscribers.len());
            subscribers[chosen].replay();
            if random.u8(..8) == 0 {
                subscribers[chosen].subscription.set_capacity(random.usize(1..300)).unwrap();
            }
            bus.snapshot().subscriptions.iter().for_each(|stats| assert_accounted(stats.counts));
            if random.bool() {
                assert_accounted(passer_by.close_blocking().counts);
            }
        }
    });
    idle(&bus);

    for mut subscriber in subscribers {
        while subscriber.replay() {
            idle(&bus);
        }
        let wanted: Vec<_> = notes.iter().flatten().filter(|note| subscriber.wants(note)).collect();
        let Subscriber { subscription, witness, is_lossless, hooked, replays, .. } = subscriber;
        let counts = subscription.close_blocking().counts;
        let witness = witness.lock().unwrap();
        assert_eq!(witness.faults, [""; 0], "seed {seed}");
        assert_accounted(counts);
        hooked.inspect(|hooked| assert_eq!(hooked.load(SeqCst), counts.discarded, "seed {seed}"));
        assert_eq!(
            (counts.accepted, counts.handled),
            (wanted.len() as u64 + replays.unwrap_or(0), witness.handled.len() as u64),
            "seed {seed}"
        );
        if is_lossless {
            let survivors = wanted
                .iter()
                .filter(|note| note.failures <= 3 || replays.is_some())
                .map(|note| (note.publisher, note.number));
            assert!(
                survivors.eq(witness.handled.iter().copied()) && counts.discarded == 0,
                "seed {seed}"
            );
        }
    }
    assert_accounted(bus.shutdown_blocking(PATIENCE).total);
    drop(notes);
    eventually(|| Arc::strong_count(&alive) == 1);
}

#[test]
fn every_delivery_is_accounted_for_in_order_and_nothing_leaks() {
    (0..seeds()).for_each(run);
}
