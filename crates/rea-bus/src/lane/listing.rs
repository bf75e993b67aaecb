//! The keys of the events that hold room at a gate.

use std::collections::hash_map::Entry;
use std::hash::Hash;

use foldhash::HashMap;

use crate::event::Key;

/// How many events each key has.
#[derive(Default)]
pub(super) struct Listing {
    /// Apart from the others, as a bare number takes half the memory and half the time.
    naturals: HashMap<u64, usize>,
    others: HashMap<Key, usize>,
    events: usize,
}

impl Listing {
    pub(super) fn contains(&self, key: &Key) -> bool {
        match key.as_u64() {
            Some(number) => self.naturals.contains_key(&number),
            None => self.others.contains_key(key),
        }
    }

    /// How many events there are beyond the first of each key.
    pub(super) fn repeats(&self) -> usize {
        self.events - self.naturals.len() - self.others.len()
    }

    /// Lists one event for each of `keys`. Returns how many of them are repeats.
    #[inline]
    pub(super) fn add(&mut self, keys: impl IntoIterator<Item = Key>) -> usize {
        let before = self.repeats();
        keys.into_iter().for_each(|key| {
            self.events += 1;
            match key.as_u64() {
                Some(number) => *self.naturals.entry(number).or_default() += 1,
                None => *self.others.entry(key).or_default() += 1,
            }
        });
        self.repeats() - before
    }

    /// Takes off `count` listed events. Returns whether they were the last with their key.
    #[inline]
    pub(super) fn remove(&mut self, key: Key, count: usize) -> bool {
        self.events -= count;
        match key.as_u64() {
            Some(number) => count_down(&mut self.naturals, number, count),
            None => count_down(&mut self.others, key, count),
        }
    }
}

#[inline]
fn count_down<K: Hash + Eq>(counts: &mut HashMap<K, usize>, key: K, by: usize) -> bool {
    let Entry::Occupied(mut entry) = counts.entry(key) else { return true };
    *entry.get_mut() -= by;
    let is_last = *entry.get() == 0;
    if is_last {
        entry.remove();
    }
    is_last
}
