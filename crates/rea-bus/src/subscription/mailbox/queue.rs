//! The order in which waiting events may start: by priority, but each key in publishing order.
//!
//! Nothing here drops an entry, as that would run a payload's destructor under a lock.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use foldhash::HashMap;

use super::Entry;
use crate::event::Key;

/// After this many events in a row went ahead of an older one, the oldest goes next.
const MAX_PASSED_OVER: u32 = 32;

/// An entry's place in the order of arrival.
pub(in crate::subscription) type Arrival = u64;

pub(super) struct Queue<T> {
    /// Holds every entry for as long as arrival order is all that matters.
    plain: VecDeque<Entry<T>>,
    /// Holds every entry otherwise. `ready` and `lines` index it.
    sorted: BTreeMap<Arrival, Entry<T>>,
    /// By priority, the entries that are first in their key's line, unless that key is held.
    ready: BTreeMap<u8, BTreeSet<Arrival>>,
    ready_len: usize,
    lines: HashMap<Key, Line>,
    arrivals: Arrival,
    passed_over: u32,
}

#[derive(Default)]
struct Line {
    /// An event with this key is in the handler, or waits for a retry.
    held: bool,
    waiting: VecDeque<(Arrival, u8)>,
}

impl<T> Default for Queue<T> {
    fn default() -> Self {
        Self {
            plain: VecDeque::new(),
            sorted: BTreeMap::new(),
            ready: BTreeMap::new(),
            ready_len: 0,
            lines: HashMap::default(),
            arrivals: 0,
            passed_over: 0,
        }
    }
}

impl<T> Queue<T> {
    pub(super) fn len(&self) -> usize {
        self.plain.len() + self.sorted.len()
    }

    pub(super) fn ready_len(&self) -> usize {
        self.plain.len() + self.ready_len
    }

    pub(super) fn push(&mut self, entry: Entry<T>, tracks_keys: bool) {
        let needs_sorting =
            entry.event.priority() > 0 || tracks_keys && entry.event.key().is_some();
        if !needs_sorting && self.sorted.is_empty() {
            self.plain.push_back(entry);
            return;
        }
        while let Some(earlier) = self.plain.pop_front() {
            self.push_sorted(earlier);
        }
        self.push_sorted(entry);
    }

    fn push_sorted(&mut self, entry: Entry<T>) {
        self.arrivals += 1;
        let place = (self.arrivals, entry.event.priority());
        let is_ready = entry.event.key().is_none_or(|key| {
            let line = self.lines.entry(key.clone()).or_default();
            line.waiting.push_back(place);
            !line.held && line.waiting.len() == 1
        });
        if is_ready {
            self.make_ready(place);
        }
        self.sorted.insert(self.arrivals, entry);
    }

    fn make_ready(&mut self, (arrival, priority): (Arrival, u8)) {
        self.ready.entry(priority).or_default().insert(arrival);
        self.ready_len += 1;
    }

    /// Returns whether it was ready.
    fn make_unready(&mut self, (arrival, priority): (Arrival, u8)) -> bool {
        let was_ready = self.ready.get_mut(&priority).is_some_and(|level| level.remove(&arrival));
        self.ready_len -= usize::from(was_ready);
        was_ready
    }

    /// Takes the next entry and holds its key.
    ///
    /// A batch holds one event of a key at most. `fence`, which starts as `Arrival::MAX`, keeps a
    /// serial batch from reaching past the second, so that it stays in order.
    pub(super) fn pop(&mut self, fence: &mut Arrival) -> Option<Entry<T>> {
        if let Some(entry) = self.plain.pop_front() {
            return Some(entry);
        }
        let firsts =
            self.ready.iter().filter_map(|(&priority, level)| Some((*level.first()?, priority)));
        let (most_urgent, oldest) = (firsts.clone().next_back()?, firsts.min()?);
        let place = if self.passed_over >= MAX_PASSED_OVER { oldest } else { most_urgent };
        if place.0 > *fence {
            return None;
        }
        self.passed_over = if place == oldest { 0 } else { self.passed_over + 1 };
        self.make_unready(place);
        let entry = self.sorted.remove(&place.0)?;
        if let Some(line) = entry.event.key().and_then(|key| self.lines.get_mut(key)) {
            line.held = true;
            line.waiting.pop_front();
            *fence = line.waiting.front().map_or(*fence, |(next, _)| *next.min(fence));
        }
        Some(entry)
    }

    /// Takes the entry that has waited longest, ready or not, without holding its key.
    pub(super) fn pop_oldest(&mut self) -> Option<Entry<T>> {
        if let Some(entry) = self.plain.pop_front() {
            return Some(entry);
        }
        let (arrival, entry) = self.sorted.pop_first()?;
        let was_ready = self.make_unready((arrival, entry.event.priority()));
        if let Some(key) = entry.event.key()
            && let Some(line) = self.lines.get_mut(key)
        {
            line.waiting.pop_front();
            if was_ready {
                line.held = true;
                self.release(key);
            }
        }
        Some(entry)
    }

    /// Holds the key of an event that started without passing through this queue, which is empty.
    pub(super) fn hold(&mut self, key: Key) {
        self.lines.entry(key).or_default().held = true;
    }

    /// Lets the next event with this key start.
    pub(super) fn release(&mut self, key: &Key) {
        let Some(line) = self.lines.get_mut(key).filter(|line| line.held) else { return };
        line.held = false;
        match line.waiting.front() {
            Some(&next) => self.make_ready(next),
            None => drop(self.lines.remove(key)),
        }
    }

    /// The newest waiting entry with this key.
    pub(super) fn last_with(&self, key: &Key) -> Option<Arrival> {
        Some(self.lines.get(key)?.waiting.back()?.0)
    }

    /// Takes an entry out to be merged. Nothing may be popped until it is checked in again.
    pub(super) fn check_out(&mut self, arrival: Arrival) -> Option<Entry<T>> {
        self.sorted.remove(&arrival)
    }

    /// Puts a merged entry in its old place, under its new priority.
    pub(super) fn check_in(&mut self, arrival: Arrival, entry: Entry<T>) {
        let line = entry.event.key().and_then(|key| self.lines.get_mut(key));
        if let Some(place) = line.and_then(|line| line.waiting.iter_mut().rfind(|p| p.0 == arrival))
        {
            let raised = (arrival, entry.event.priority());
            let before = std::mem::replace(place, raised);
            if before != raised && self.make_unready(before) {
                self.make_ready(raised);
            }
        }
        self.sorted.insert(arrival, entry);
    }

    pub(super) fn into_entries(self) -> impl Iterator<Item = Entry<T>> {
        self.plain.into_iter().chain(self.sorted.into_values())
    }
}
