//! The order in which waiting events may start: by priority, but each key in publishing order.
//!
//! Nothing here drops an entry, as that would run a payload's destructor under a lock.

use std::collections::VecDeque;

use foldhash::HashMap;
use slab::Slab;

use super::Entry;
use super::express::{ByClass, Class, MAX_PASSED_OVER};
use super::level::Level;
use crate::context::CallId;
use crate::event::Key;

/// An entry's place in the order of arrival.
pub(super) type Arrival = u64;
/// Where an entry is kept while it waits.
pub(in crate::subscription) type SlotId = u32;

pub(super) struct Queue<T> {
    /// Holds every entry for as long as arrival order is all that matters.
    plain: VecDeque<Entry<T>>,
    /// Holds every entry otherwise, chained from `oldest` to `newest`.
    slots: Slab<Slot<T>>,
    oldest: Option<SlotId>,
    newest: Option<SlotId>,
    /// Ascending by priority.
    levels: Vec<Level>,
    ready: ByClass<usize>,
    lines: HashMap<Key, Line>,
    arrivals: Arrival,
    passed_over: ByClass<u32>,
    /// Never 0, so all of `plain` is ordinary.
    express_from: Option<u8>,
}

struct Slot<T> {
    /// Missing while it is checked out.
    entry: Option<Entry<T>>,
    arrival: Arrival,
    priority: u8,
    /// It is first in its key's line, and that key is not held.
    is_ready: bool,
    older: Option<SlotId>,
    newer: Option<SlotId>,
    next_in_line: Option<SlotId>,
}

#[derive(Default)]
struct Line {
    /// The call that has an event with this key, or `CallId::NONE` while one waits for a retry.
    holder: Option<CallId>,
    /// The first and the last of those that wait.
    ends: Option<(SlotId, SlotId)>,
}

impl<T> Queue<T> {
    pub(super) fn new(express_from: Option<u8>) -> Self {
        Self {
            plain: VecDeque::new(),
            slots: Slab::new(),
            oldest: None,
            newest: None,
            levels: Vec::new(),
            ready: ByClass::default(),
            lines: HashMap::default(),
            arrivals: 0,
            passed_over: ByClass::default(),
            express_from,
        }
    }

    pub(super) fn len(&self) -> usize {
        self.plain.len() + self.slots.len()
    }

    pub(super) fn ready_len(&self) -> usize {
        self.ready_in(Class::Ordinary) + self.ready_in(Class::Express)
    }

    #[inline]
    pub(super) fn ready_in(&self, class: Class) -> usize {
        self.ready[class] + if class == Class::Ordinary { self.plain.len() } else { 0 }
    }

    #[inline]
    pub(super) fn class_of(&self, entry: &Entry<T>) -> Class {
        Class::of(entry.event.priority(), self.express_from)
    }

    fn slot(&mut self, id: SlotId) -> &mut Slot<T> {
        &mut self.slots[id as usize]
    }

    #[inline]
    pub(super) fn push(&mut self, entry: Entry<T>, tracks_keys: bool) {
        let needs_sorting =
            entry.event.priority() > 0 || tracks_keys && entry.event.key().is_some();
        if !needs_sorting && self.slots.is_empty() {
            self.plain.push_back(entry);
            return;
        }
        while let Some(earlier) = self.plain.pop_front() {
            self.push_sorted(earlier);
        }
        self.push_sorted(entry);
    }

    fn push_sorted(&mut self, entry: Entry<T>) {
        let id = self.slots.vacant_key() as SlotId;
        let mut is_ready = true;
        if let Some(key) = entry.event.key() {
            let line = self.lines.entry(key.clone()).or_default();
            is_ready = line.holder.is_none() && line.ends.is_none();
            let first = line.ends.map_or(id, |(first, _)| first);
            if let Some((_, last)) = line.ends.replace((first, id)) {
                self.slot(last).next_in_line = Some(id);
            }
        }
        let older = self.newest.replace(id);
        match older {
            Some(older) => self.slot(older).newer = Some(id),
            None => self.oldest = Some(id),
        }
        self.arrivals += 1;
        self.slots.insert(Slot {
            arrival: self.arrivals,
            priority: entry.event.priority(),
            entry: Some(entry),
            is_ready: false,
            older,
            newer: None,
            next_in_line: None,
        });
        if is_ready {
            self.make_ready(id);
        }
    }

    fn make_ready(&mut self, id: SlotId) {
        let slot = &mut self.slots[id as usize];
        let (priority, was_ready) = (slot.priority, std::mem::replace(&mut slot.is_ready, true));
        self.ready[Class::of(priority, self.express_from)] += usize::from(!was_ready);
        let at = self.levels.partition_point(|level| level.priority < priority);
        if self.levels.get(at).is_none_or(|level| level.priority != priority) {
            self.levels.insert(at, Level::new(priority));
        }
        self.levels[at].push((slot.arrival, id));
    }

    /// The oldest ready entry of each priority in `class`, the most urgent last. Levels of either
    /// class are cleared of entries that have left.
    fn firsts(&mut self, class: Class) -> impl Iterator<Item = (Arrival, SlotId)> {
        let Self { levels, slots, express_from, .. } = self;
        levels.iter_mut().filter_map(move |level| {
            let priority = level.priority;
            let first = level.first(|(arrival, id)| {
                slots
                    .get(id as usize)
                    .is_some_and(|slot| (slot.arrival, slot.priority) == (arrival, priority))
            });
            first.filter(|_| Class::of(priority, *express_from) == class)
        })
    }

    /// Takes the next entry of `class` and holds its key.
    ///
    /// A batch holds one event of a key at most. `fence`, which starts as `Arrival::MAX`, keeps a
    /// serial batch from reaching past the second, so that it stays in order.
    #[inline]
    pub(super) fn pop(
        &mut self,
        class: Class,
        fence: &mut Arrival,
        call: CallId,
    ) -> Option<Entry<T>> {
        if class == Class::Ordinary && !self.plain.is_empty() {
            return self.plain.pop_front();
        }
        self.pop_sorted(class, fence, call)
    }

    fn pop_sorted(&mut self, class: Class, fence: &mut Arrival, call: CallId) -> Option<Entry<T>> {
        let both = self.firsts(class).map(|first| (first, first));
        let (oldest, most_urgent) =
            both.reduce(|(oldest, _), (first, _)| (oldest.min(first), first))?;
        let passed_over = &mut self.passed_over[class];
        let chosen = if *passed_over >= MAX_PASSED_OVER { oldest } else { most_urgent };
        if chosen.0 > *fence {
            return None;
        }
        *passed_over = if chosen == oldest { 0 } else { *passed_over + 1 };
        let slot = self.remove(chosen.1, call);
        if let Some(next) = slot.next_in_line {
            *fence = self.slot(next).arrival.min(*fence);
        }
        slot.entry
    }

    /// Takes the ready entry of `class` that has waited `nth` longest, whatever its priority, and
    /// holds its key.
    pub(super) fn pop_nth_ready(
        &mut self,
        class: Class,
        nth: usize,
        call: CallId,
    ) -> Option<Entry<T>> {
        if class == Class::Ordinary && !self.plain.is_empty() {
            return self.plain.remove(nth);
        }
        let by_age = std::iter::successors(self.oldest, |id| self.slots[*id as usize].newer);
        let may_go =
            |slot: &Slot<T>| slot.is_ready && Class::of(slot.priority, self.express_from) == class;
        let id = by_age.filter(|id| may_go(&self.slots[*id as usize])).nth(nth)?;
        self.remove(id, call).entry
    }

    pub(super) fn oldest(&self) -> Option<&Entry<T>> {
        self.plain.front().or_else(|| self.slots[self.oldest? as usize].entry.as_ref())
    }

    pub(super) fn newest_first(&self) -> impl Iterator<Item = &Entry<T>> {
        let ids = std::iter::successors(self.newest, |id| self.slots[*id as usize].older);
        self.plain.iter().rev().chain(ids.filter_map(|id| self.slots[id as usize].entry.as_ref()))
    }

    /// Takes the entry that has waited longest, ready or not, without holding its key.
    pub(super) fn pop_oldest(&mut self) -> Option<Entry<T>> {
        if let Some(entry) = self.plain.pop_front() {
            return Some(entry);
        }
        let slot = self.remove(self.oldest?, CallId::NONE);
        // Its number is at the top of its level, and must not pile up there.
        self.firsts(Class::Ordinary).for_each(drop);
        let entry = slot.entry?;
        entry.event.key().filter(|_| slot.is_ready).inspect(|key| self.release(key));
        Some(entry)
    }

    /// Takes out an entry that is first in its line, and holds its key unless another call does.
    fn remove(&mut self, id: SlotId, call: CallId) -> Slot<T> {
        let slot = self.slots.remove(id as usize);
        self.ready[Class::of(slot.priority, self.express_from)] -= usize::from(slot.is_ready);
        match slot.older {
            Some(older) => self.slot(older).newer = slot.newer,
            None => self.oldest = slot.newer,
        }
        match slot.newer {
            Some(newer) => self.slot(newer).older = slot.older,
            None => self.newest = slot.older,
        }
        let key = slot.entry.as_ref().and_then(|entry| entry.event.key());
        if let Some(line) = key.and_then(|key| self.lines.get_mut(key)) {
            line.holder.get_or_insert(call);
            line.ends = slot.next_in_line.zip(line.ends.map(|(_, last)| last));
        }
        slot
    }

    /// Holds the key of an event that started without passing through this queue, which is empty.
    pub(super) fn hold(&mut self, key: Key, call: CallId) {
        self.lines.entry(key).or_default().holder = Some(call);
    }

    /// If this entry's key is held, `call` holds it from now on.
    pub(super) fn hand_over(&mut self, entry: &Entry<T>, call: CallId) {
        if let Some(line) = entry.event.key().and_then(|key| self.lines.get_mut(key)) {
            line.holder = line.holder.and(Some(call));
        }
    }

    pub(super) fn holder_of(&self, key: &Key) -> Option<CallId> {
        self.lines.get(key)?.holder.filter(|call| *call != CallId::NONE)
    }

    /// Lets the next event with this key start.
    pub(super) fn release(&mut self, key: &Key) {
        let Some(line) = self.lines.get_mut(key).filter(|line| line.holder.is_some()) else {
            return;
        };
        line.holder = None;
        match line.ends {
            Some((first, _)) => self.make_ready(first),
            None => drop(self.lines.remove(key)),
        }
    }

    /// The newest waiting entry with this key.
    pub(super) fn last_with(&self, key: &Key) -> Option<SlotId> {
        Some(self.lines.get(key)?.ends?.1)
    }

    /// Takes an entry out to be merged. Nothing may be popped until it is checked in again.
    pub(super) fn check_out(&mut self, id: SlotId) -> Option<Entry<T>> {
        self.slot(id).entry.take()
    }

    /// Puts a merged entry in its old place, under its new priority.
    pub(super) fn check_in(&mut self, id: SlotId, entry: Entry<T>) {
        let slot = self.slot(id);
        let old_priority = std::mem::replace(&mut slot.priority, entry.event.priority());
        slot.entry = Some(entry);
        if old_priority != slot.priority && std::mem::take(&mut slot.is_ready) {
            self.ready[Class::of(old_priority, self.express_from)] -= 1;
            self.make_ready(id);
        }
    }

    /// In the order of arrival, all but those that are checked out.
    pub(super) fn into_entries(self) -> impl Iterator<Item = Entry<T>> {
        let mut slots: Vec<_> = self.slots.into_iter().map(|(_, slot)| slot).collect();
        slots.sort_unstable_by_key(|slot| slot.arrival);
        self.plain.into_iter().chain(slots.into_iter().filter_map(|slot| slot.entry))
    }
}
