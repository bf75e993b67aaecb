//! The events of the random test, and the handler that checks them.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rea_bus::Failure;

#[derive(Clone, Debug)]
pub struct Note {
    pub publisher: usize,
    pub number: u32,
    pub topic: usize,
    pub key: Option<u16>,
    pub priority: u8,
    pub failures: u32,
    pub is_slow: bool,
    /// Its count shows how many notes are alive.
    pub _alive: Arc<()>,
}

/// Checks order and exclusion as the calls happen, and remembers what succeeded.
#[derive(Default)]
pub struct Witness {
    attempts: HashMap<(usize, u32), u32>,
    busy_keys: HashSet<u16>,
    last_by_key: HashMap<(usize, u16), u32>,
    last_keyless: HashMap<(usize, u8), u32>,
    /// These go behind later events, so their order is not checked.
    pub replayed: HashSet<(usize, u32)>,
    pub handled: BTreeSet<(usize, u32)>,
    pub faults: Vec<String>,
}

pub fn witness(
    witness: &Mutex<Witness>,
    note: &Note,
    keeps_keyless_order: bool,
) -> Result<(), Failure> {
    let mut seen = witness.lock().unwrap();
    let is_exclusive = note.key.is_none_or(|key| seen.busy_keys.insert(key));
    let last = match note.key {
        _ if seen.replayed.contains(&(note.publisher, note.number)) => None,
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
