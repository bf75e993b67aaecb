//! Random publishers, subscribers, policies and faults, checked against what must always hold.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fastrand::Rng;
use rea_bus::{Breaker, Bus, EventRef, Failure, Overflow, Refusal, Subscription};

use crate::support::*;

const PUBLISHERS: usize = 2;
const TOPICS: [&str; 3] = ["a.x", "a.y", "b.x"];

#[derive(Clone, Debug)]
struct Note {
    publisher: usize,
    number: u32,
    topic: usize,
    key: Option<u8>,
    priority: u8,
    failures: u32,
    is_slow: bool,
    /// Its count shows how many notes are alive.
    _alive: Arc<()>,
}

/// Checks order and exclusion as the calls happen, and remembers what succeeded.
#[derive(Default)]
struct Witness {
    attempts: HashMap<(usize, u32), u32>,
    busy_keys: HashSet<u8>,
    last_by_key: HashMap<(usize, u8), u32>,
    last_keyless: HashMap<(usize, u8), u32>,
    handled: BTreeSet<(usize, u32)>,
    faults: Vec<String>,
}

fn witness(
    witness: &Mutex<Witness>,
    note: &Note,
    keeps_keyless_order: bool,
) -> Result<(), Failure> {
    let mut seen = witness.lock().unwrap();
    let is_exclusive = note.key.is_none_or(|key| seen.busy_keys.insert(key));
    let last = match note.key {
        Some(key) => seen.last_by_key.insert((note.publisher, key), note.number),
        None => seen
            .last_keyless
            .insert((note.publisher, note.priority), note.number)
            .filter(|_| keeps_keyless_order),
    };
    if !is_exclusive || last.is_some_and(|last| last > note.number) {
        seen.faults.push(format!("{note:?} after {last:?}, exclusive: {is_exclusive}"));
    }
    drop(seen);
    if note.is_slow {
        std::thread::sleep(Duration::from_millis(3));
    }
    let mut seen = witness.lock().unwrap();
    note.key.map(|key| seen.busy_keys.remove(&key));
    if note.failures > 0 {
        let attempts = seen.attempts.entry((note.publisher, note.number)).or_default();
        *attempts += 1;
        if *attempts <= note.failures {
            return Err(Failure::transient("as planned"));
        }
    }
    if !seen.handled.insert((note.publisher, note.number)) {
        seen.faults.push(format!("{note:?} twice"));
    }
    Ok(())
}

struct Subscriber {
    subscription: Subscription,
    witness: Arc<Mutex<Witness>>,
    topics: &'static [usize],
    modulus: u32,
    is_lossless: bool,
    hooked: Option<Arc<AtomicU64>>,
}

fn subscribe(bus: &Bus, random: &mut Rng) -> Subscriber {
    let patterns: [(_, &[usize]); 4] =
        [(">", &[0, 1, 2]), ("a.*", &[0, 1]), ("*.x", &[0, 2]), ("b.x", &[2])];
    let (pattern, topics) = patterns[random.usize(..4)];
    let lossy =
        [Overflow::DropNewest, Overflow::DropOldest, Overflow::LatestPerKey, Overflow::DeadLetter];
    let overflow = lossy.get(random.usize(..9)).copied().unwrap_or(Overflow::Wait);
    let (concurrency, modulus) = ([1, 1, 2, 5][random.usize(..4)], random.u32(1..3));
    let capacity = [1, 7, 100, 16_384, 16_384][random.usize(..5)];
    let mut builder = bus
        .subscribe::<Note>(pattern)
        .buffer(capacity, overflow)
        .concurrency(concurrency)
        .retry(AT_ONCE);
    let hooked = Arc::new(AtomicU64::new(0));
    let hook = hooked.clone();
    let has_hook = random.bool();
    if has_hook {
        builder = builder.on_discard(move |_, _| {
            hook.fetch_add(1, SeqCst);
        });
    }
    let has_time_to_live = random.u8(..8) == 0;
    builder = match random.u8(..6) {
        _ if has_time_to_live => builder.time_to_live(Duration::from_millis(2)),
        0 => builder
            .breaker(Breaker::after(2, Duration::MAX).probe_every(Duration::from_micros(200))),
        1 => builder.rate_limit(200_000.0, 50),
        2 => builder.own_threads(2),
        _ => builder.breaker(Breaker::off()),
    };
    if modulus > 1 {
        builder = builder.filter(move |event| event.payload().number % modulus == 0);
    }
    let seen = Arc::new(Mutex::new(Witness::default()));
    let (own, is_serial) = (seen.clone(), concurrency == 1);
    let subscription = match random.u8(..4) {
        0 => builder.handle_async(move |event| {
            std::future::ready(witness(&own, event.payload(), is_serial))
        }),
        1 => builder.handle_batch(
            random.usize(1..50),
            Duration::from_micros(random.u64(..300)),
            move |events| {
                events.iter().map(|event| witness(&own, event.payload(), false)).collect::<Vec<_>>()
            },
        ),
        _ => builder
            .handle(move |event: EventRef<'_, Note>| witness(&own, event.payload(), is_serial)),
    };
    Subscriber {
        subscription: subscription.unwrap(),
        witness: seen,
        topics,
        modulus,
        is_lossless: overflow == Overflow::Wait && !has_time_to_live,
        hooked: has_hook.then_some(hooked),
    }
}

fn run(seed: u64) {
    let mut random = Rng::with_seed(seed);
    let bus = Bus::builder().workers(random.usize(1..4)).build();
    let subscribers: Vec<_> =
        (0..random.usize(1..5)).map(|_| subscribe(&bus, &mut random)).collect();
    let alive = Arc::new(());
    let rarity = [10, 300, u32::MAX][random.usize(..3)];
    let mut note = |publisher, number| Note {
        publisher,
        number,
        topic: random.usize(..3),
        key: (random.u8(..5) > 0).then(|| random.u8(..20)),
        priority: u8::from(random.u32(..rarity) == 0) * random.u8(..3),
        failures: u32::from(random.u32(..rarity.max(100)) == 0) * random.u32(1..6),
        is_slow: random.u32(..1_500) == 0,
        _alive: alive.clone(),
    };
    let notes: Vec<Vec<_>> =
        (0..PUBLISHERS).map(|p| (0..1_500).map(|number| note(p, number)).collect()).collect();

    std::thread::scope(|scope| {
        for notes in &notes {
            scope.spawn(|| {
                for note in notes.iter() {
                    let publish = || {
                        let draft =
                            bus.event(TOPICS[note.topic], note.clone()).priority(note.priority);
                        note.key
                            .into_iter()
                            .fold(draft, |draft, key| draft.key(key))
                            .publish_timeout(PATIENCE)
                    };
                    while let Err(error) = publish() {
                        assert!(
                            matches!(error.refusal(), Refusal::Stalled { .. }),
                            "seed {seed}: {error}"
                        );
                        std::thread::yield_now();
                    }
                }
            });
        }
        for _ in 0..10 {
            let passer_by = subscribe(&bus, &mut random).subscription;
            std::thread::yield_now();
            let resized = &subscribers[random.usize(..subscribers.len())].subscription;
            if random.u8(..8) == 0 {
                resized.set_capacity(random.usize(1..300)).unwrap();
            }
            bus.snapshot().subscriptions.iter().for_each(|stats| assert_accounted(stats.counts));
            if random.bool() {
                assert_accounted(passer_by.close_blocking().counts);
            }
        }
    });
    idle(&bus);

    for Subscriber { subscription, witness, topics, modulus, is_lossless, hooked } in subscribers {
        let counts = subscription.close_blocking().counts;
        let witness = witness.lock().unwrap();
        assert_eq!(witness.faults, [""; 0], "seed {seed}");
        assert_accounted(counts);
        hooked.inspect(|hooked| assert_eq!(hooked.load(SeqCst), counts.discarded, "seed {seed}"));
        let wanted = || {
            notes.iter().flatten().filter(|n| topics.contains(&n.topic) && n.number % modulus == 0)
        };
        assert_eq!(
            (counts.accepted, counts.handled),
            (wanted().count() as u64, witness.handled.len() as u64),
            "seed {seed}"
        );
        if is_lossless {
            let survivors = wanted()
                .filter(|note| note.failures <= 3)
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
