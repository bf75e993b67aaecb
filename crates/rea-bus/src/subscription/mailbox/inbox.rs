//! Arrivals that have not been looked at one by one. On the quick path they never are.

use std::collections::VecDeque;

use super::Entry;
use crate::lane::Segment;

/// A subscription whose segments keep this much of others' memory alive gets copies instead.
const MAX_PINNED_BYTES: usize = 8 << 20;
const EVENTS_PER_SPILL: usize = 256;

pub(in crate::subscription) enum Parcel<T> {
    Borrowed(Segment<T>),
    Copied(Vec<Entry<T>>),
}

impl<T> Parcel<T> {
    pub fn len(&self) -> usize {
        match self {
            Self::Borrowed(segment) => segment.len(),
            Self::Copied(entries) => entries.len(),
        }
    }
}

pub(super) struct Inbox<T> {
    parcels: VecDeque<Parcel<T>>,
    pinned_bytes: usize,
    has_copies: bool,
}

impl<T> Default for Inbox<T> {
    fn default() -> Self {
        Self { parcels: VecDeque::new(), pinned_bytes: 0, has_copies: false }
    }
}

#[inline]
fn pinned_bytes<T>(segment: &Segment<T>) -> usize {
    segment.routed.batch.bytes_beyond(segment.len())
}

impl<T> Inbox<T> {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.parcels.is_empty()
    }

    #[inline]
    pub(super) fn has_copies(&self) -> bool {
        self.has_copies
    }

    #[inline]
    pub(super) fn pins_too_much(&self) -> bool {
        self.pinned_bytes > MAX_PINNED_BYTES
    }

    #[inline]
    pub(super) fn push_segment(&mut self, segment: Segment<T>) {
        self.pinned_bytes += pinned_bytes(&segment);
        self.parcels.push_back(Parcel::Borrowed(segment));
    }

    pub(super) fn push_copies(&mut self, entries: Vec<Entry<T>>) {
        if !entries.is_empty() {
            self.has_copies = true;
            self.parcels.push_back(Parcel::Copied(entries));
        }
    }

    pub(super) fn put_back(&mut self, segment: Segment<T>) {
        self.pinned_bytes += pinned_bytes(&segment);
        self.parcels.push_front(Parcel::Borrowed(segment));
    }

    /// Up to `longest` events of the first parcel, if all are borrowed. Copies may be urgent, so
    /// they must be sorted in first.
    #[inline]
    pub(super) fn pop_up_to(&mut self, longest: usize) -> Option<Segment<T>> {
        let Some(Parcel::Borrowed(first)) = self.parcels.front_mut().filter(|_| !self.has_copies)
        else {
            return None;
        };
        self.pinned_bytes -= pinned_bytes(first);
        if first.len() > longest {
            let front = first.split_off_front(longest);
            self.pinned_bytes += pinned_bytes(first);
            return Some(front);
        }
        let Some(Parcel::Borrowed(whole)) = self.parcels.pop_front() else { return None };
        Some(whole)
    }

    /// As little as will do, so that slices can soon resume.
    pub(super) fn take_for_backlog(&mut self) -> Vec<Parcel<T>> {
        match self.pop_up_to(EVENTS_PER_SPILL) {
            Some(segment) => vec![Parcel::Borrowed(segment)],
            None => self.take_all(),
        }
    }

    pub(super) fn take_all(&mut self) -> Vec<Parcel<T>> {
        std::mem::take(self).parcels.into()
    }
}
