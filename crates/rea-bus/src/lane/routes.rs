//! Which subscriptions each event of a batch goes to.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use super::tap::Tap;
use crate::event::{Batch, Payload};
use crate::subscription::Subscriber;
use crate::topic::Matcher;

/// The subscriptions on one pattern, by id. Shared, so that delivery needs no lock on the routes.
pub(super) type Members<T> = Arc<BTreeMap<u64, Member<T>>>;

#[derive(Clone)]
pub(crate) enum Member<T> {
    Typed(Arc<Subscriber<T>>),
    Tap(Arc<Tap>),
}

impl<T> Member<T> {
    fn is_tap(&self) -> bool {
        matches!(self, Self::Tap(_))
    }
}

fn are_all_taps<T>(members: &Members<T>) -> bool {
    members.values().all(Member::is_tap)
}

pub(crate) struct Routes<T> {
    groups: Matcher<Members<T>>,
    taps: usize,
    /// Scratch space, by pattern number: first a count, then a write position. Zero between batches.
    counts: Vec<u32>,
    /// Scratch space: (pattern number, event index), in the order of the events.
    hits: Vec<(u32, u32)>,
    /// When the last batch was sorted and how many subscriptions it reached, unless idle since.
    pub(super) last_batch: Option<(Instant, usize)>,
}

/// A batch's events, sorted by the patterns that they match.
pub(super) struct Sorted<T> {
    /// Event indexes. Each group's range of them is ascending.
    pub(super) order: Vec<u32>,
    pub(super) groups: Vec<(Members<T>, Range<u32>)>,
    pub(super) unrouted: usize,
    /// The events that no subscription of their type matches, though a tap may. If all have one
    /// topic, only the first.
    pub(super) unclaimed: Vec<u32>,
}

impl<T> Default for Routes<T> {
    fn default() -> Self {
        Self {
            groups: Matcher::default(),
            taps: 0,
            counts: Vec::new(),
            hits: Vec::new(),
            last_batch: None,
        }
    }
}

impl<T: Payload> Routes<T> {
    pub(crate) fn add(&mut self, pattern: &str, id: u64, member: Member<T>) {
        self.taps += usize::from(member.is_tap());
        Arc::make_mut(self.groups.entry(pattern)).insert(id, member);
    }

    /// The caller still holds the subscriber, so nothing of the user's is dropped here.
    pub(crate) fn remove(&mut self, pattern: &str, id: u64) {
        let members = Arc::make_mut(self.groups.entry(pattern));
        self.taps -= usize::from(members.remove(&id).is_some_and(|member| member.is_tap()));
        if members.is_empty() {
            self.groups.remove(pattern);
        }
    }

    pub(super) fn matching(&mut self, topic: &str) -> Vec<Members<T>> {
        let (numbers, groups) = self.groups.find(topic);
        numbers.iter().map(|&number| groups[number as usize].clone()).collect()
    }

    pub(super) fn sort(&mut self, batch: &Batch<T>) -> Sorted<T> {
        let len = batch.len() as u32;
        let Some(topic) = batch.headers.only_topic() else { return self.sort_mixed(batch) };
        let groups: Vec<_> = self.matching(topic).into_iter().map(|all| (all, 0..len)).collect();
        let is_unclaimed = groups.iter().all(|(members, _)| are_all_taps(members));
        let unclaimed = Vec::from_iter(is_unclaimed.then_some(0));
        if groups.is_empty() {
            return Sorted { order: vec![], groups, unrouted: batch.len(), unclaimed };
        }
        Sorted { order: (0..len).collect(), groups, unrouted: 0, unclaimed }
    }

    /// A counting sort: its cost follows the batch, not the number of patterns.
    fn sort_mixed(&mut self, batch: &Batch<T>) -> Sorted<T> {
        self.counts.resize(self.groups.values().len(), 0);
        self.hits.clear();
        let (mut touched, mut unrouted, mut unclaimed) = (Vec::new(), 0, Vec::new());
        for index in 0..batch.len() as u32 {
            let (numbers, groups) = self.groups.find(batch.headers.topic(index));
            if numbers.is_empty()
                || self.taps > 0 && numbers.iter().all(|&n| are_all_taps(&groups[n as usize]))
            {
                unrouted += usize::from(numbers.is_empty());
                unclaimed.push(index);
            }
            for &number in numbers {
                let count = &mut self.counts[number as usize];
                if *count == 0 {
                    touched.push(number as usize);
                }
                *count += 1;
                self.hits.push((number, index));
            }
        }
        // Patterns were numbered, and their subscribers allocated, in one order: walk memory in it.
        touched.sort_unstable();
        let mut end = 0;
        let mut groups = Vec::with_capacity(touched.len());
        for &number in &touched {
            let start = end;
            end += std::mem::replace(&mut self.counts[number], start);
            groups.push((self.groups.values()[number].clone(), start..end));
        }
        let mut order = vec![0; self.hits.len()];
        for &(number, index) in &self.hits {
            let position = &mut self.counts[number as usize];
            order[*position as usize] = index;
            *position += 1;
        }
        touched.iter().for_each(|&number| self.counts[number] = 0);
        Sorted { order, groups, unrouted, unclaimed }
    }
}
