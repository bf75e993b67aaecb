//! A routed batch, and the parts of it that subscriptions get.

use std::ops::Range;
use std::sync::Arc;

use crate::event::{Batch, EventRef, Key};
use crate::sync::atomic::{AtomicU64, Ordering::Relaxed};
use crate::sync::{Mutex, survive};

const RECYCLED_BATCHES: usize = 2;

/// A batch on its way. When the last subscription is done with it, its buffers go back to the lane.
pub(crate) struct Routed<T> {
    pub(crate) batch: Batch<T>,
    pub(super) order: Vec<u32>,
    pub(super) recycled: Option<Arc<Mutex<Vec<Batch<T>>>>>,
}

impl<T> Routed<T> {
    /// All of a batch that belongs to no lane.
    pub(crate) fn whole(batch: Batch<T>) -> Segment<T> {
        let range = 0..batch.len() as u32;
        Arc::new(Self { batch, order: range.clone().collect(), recycled: None }).segment(range)
    }

    #[inline]
    pub(super) fn segment(self: &Arc<Self>, range: Range<u32>) -> Segment<T> {
        Segment { routed: self.clone(), picked: None, range }
    }
}

impl<T> Drop for Routed<T> {
    fn drop(&mut self) {
        let mut batch = std::mem::take(&mut self.batch);
        survive(|| batch.clear());
        if let Some(mut recycled) = self.recycled.as_ref().map(|recycled| recycled.lock())
            && recycled.len() < RECYCLED_BATCHES
        {
            recycled.push(batch);
        }
    }
}

/// Some of a batch's events, in order.
pub(crate) struct Segment<T> {
    pub(crate) routed: Arc<Routed<T>>,
    /// The indexes that passed a filter. Without one, `range` is of the batch's shared order.
    picked: Option<Arc<[u32]>>,
    range: Range<u32>,
}

impl<T> Clone for Segment<T> {
    fn clone(&self) -> Self {
        self.part(0..self.len())
    }
}

impl<T> Segment<T> {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.range.len()
    }

    #[inline]
    pub(crate) fn indexes(&self) -> &[u32] {
        let all = self.picked.as_deref().unwrap_or(&self.routed.order);
        &all[self.range.start as usize..self.range.end as usize]
    }

    #[inline]
    pub(crate) fn event(&self, nth: usize) -> EventRef<'_, T> {
        self.routed.batch.get(self.indexes()[nth])
    }

    #[inline]
    pub(crate) fn events(&self) -> impl ExactSizeIterator<Item = EventRef<'_, T>> {
        let view = self.routed.batch.view();
        self.indexes().iter().map(move |&index| view.get(index))
    }

    #[inline]
    pub(crate) fn keys(&self, part: Range<usize>) -> impl ExactSizeIterator<Item = Option<Key>> {
        self.indexes()[part].iter().map(|&index| self.routed.batch.headers.key(index))
    }

    /// How many of its events were published before this position of the lane.
    #[inline]
    pub(crate) fn count_before(&self, position: u64) -> usize {
        match position.checked_sub(self.routed.batch.headers.position) {
            None | Some(0) => 0,
            Some(end) => self.indexes().partition_point(|index| u64::from(*index) < end),
        }
    }

    pub(crate) fn part(&self, part: Range<usize>) -> Self {
        let range = self.range.start + part.start as u32..self.range.start + part.end as u32;
        Self { routed: self.routed.clone(), picked: self.picked.clone(), range }
    }

    /// Takes off its first `count` events.
    #[inline]
    pub(crate) fn split_off_front(&mut self, count: usize) -> Self {
        let front = self.part(0..count);
        self.range.start += count as u32;
        front
    }

    pub(crate) fn with_only(&self, indexes: Vec<u32>) -> Self {
        Self {
            routed: self.routed.clone(),
            range: 0..indexes.len() as u32,
            picked: Some(indexes.into()),
        }
    }
}

/// The positions in a lane between which events are a subscription's own. They are set under the
/// lane's lock, which routing takes before it reads them.
pub(crate) struct Window {
    start: AtomicU64,
    end: AtomicU64,
}

impl Window {
    pub(crate) fn unopened() -> Self {
        Self { start: AtomicU64::new(u64::MAX), end: AtomicU64::new(u64::MAX) }
    }

    pub(crate) fn open_at(&self, position: u64) {
        self.start.store(position, Relaxed);
    }

    pub(crate) fn close_at(&self, position: u64) {
        self.end.store(position, Relaxed);
    }

    #[inline]
    pub(crate) fn holds_all<T>(&self, batch: &Batch<T>) -> bool {
        let first = batch.headers.position;
        self.start.load(Relaxed) <= first && self.end.load(Relaxed) >= first + batch.len() as u64
    }

    pub(super) fn holds<T>(&self, batch: &Batch<T>, index: u32) -> bool {
        (self.start.load(Relaxed)..self.end.load(Relaxed))
            .contains(&(batch.headers.position + u64::from(index)))
    }

    pub(crate) fn clip<T>(&self, segment: &Segment<T>) -> Segment<T> {
        let start = segment.count_before(self.start.load(Relaxed));
        segment.part(start..segment.count_before(self.end.load(Relaxed)).max(start))
    }
}
