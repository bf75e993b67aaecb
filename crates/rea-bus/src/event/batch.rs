//! Many events in a few flat buffers, so that publishing one allocates nothing.

use std::mem::MaybeUninit;
use std::time::SystemTime;

use super::{EventId, EventRef, HeaderRef, Key, TraceContext};
use crate::clock::Clock;
use crate::context;
use crate::lane::MAX_LANE_CAPACITY;
use crate::publish::Receipt;

/// What a payload owns cannot be measured. This limits such payloads by their number.
const ASSUMED_HEAP_BYTES: usize = 512;

/// The clock is read for one event in this many, and whenever a millisecond has passed.
const EVENTS_PER_STAMP: usize = 64;
const FILLER: &str = match str::from_utf8(&[0; 32 * EVENTS_PER_STAMP]) {
    Ok(filler) => filler,
    Err(_) => unreachable!(),
};

/// What a publisher may add to a topic and a payload.
#[derive(Default)]
pub(crate) struct Options {
    pub(crate) key: Option<Key>,
    pub(crate) priority: u8,
    pub(crate) overrides: Option<Box<Overrides>>,
    pub(crate) receipt: Option<Receipt>,
}

/// The parts of a header that few events set.
#[derive(Default, Clone, Copy)]
pub(crate) struct Overrides {
    pub(crate) id: Option<EventId>,
    pub(crate) time: Option<SystemTime>,
    pub(crate) trace: Option<TraceContext>,
}

/// Payloads lie apart from headers, so that routing never pulls them into its cache.
pub(crate) struct Batch<T> {
    payloads: Vec<T>,
    pub(crate) headers: Headers,
    /// Those of tracked events, by index. Routing takes them out.
    pub(crate) receipts: Vec<(u32, Receipt)>,
}

#[derive(Default)]
pub(crate) struct Headers {
    pub(crate) id_prefix: u64,
    /// The lane's count of events before this batch.
    pub(crate) position: u64,
    pub(crate) has_priorities: bool,
    pub(crate) has_traces: bool,
    heads: Vec<Head>,
    /// The topics, end to end. A run of events on one topic shares one copy.
    topics: String,
    /// Keys that do not fit a head.
    long_keys: Vec<Key>,
    overrides: Vec<(u32, Overrides)>,
    /// Each is the time of the event at its index, and of those up to the next stamp.
    stamps: Vec<(u32, SystemTime)>,
    stamped_tick: u32,
}

#[derive(Clone, Copy)]
struct Head {
    key: u64,
    topic_start: u32,
    topic_len: u16,
    priority: u8,
    key_kind: KeyKind,
}

#[derive(Clone, Copy)]
enum KeyKind {
    None,
    Inline,
    Long,
}

impl<T> Default for Batch<T> {
    fn default() -> Self {
        Self { payloads: Vec::new(), headers: Headers::default(), receipts: Vec::new() }
    }
}

impl<T> Batch<T> {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.payloads.len()
    }

    /// Roughly the memory that it holds beyond what `needed` of its events take.
    #[inline]
    pub(crate) fn bytes_beyond(&self, needed: usize) -> usize {
        let spare = self.payloads.capacity().min(MAX_LANE_CAPACITY).saturating_sub(needed);
        let owners = if std::mem::needs_drop::<T>() { self.len() - needed } else { 0 };
        spare * (size_of::<T>() + size_of::<Head>())
            + owners * ASSUMED_HEAP_BYTES
            + 2 * size_of::<Self>()
    }

    #[inline]
    pub(crate) fn get(&self, index: u32) -> EventRef<'_, T> {
        self.view().get(index)
    }

    #[inline]
    pub(crate) fn view(&self) -> View<'_, T> {
        View { payloads: &self.payloads, headers: &self.headers }
    }

    /// Appends an event on `new_topic`, or on the last event's topic.
    #[inline(always)]
    pub(crate) fn push(
        &mut self,
        new_topic: Option<&str>,
        payload: T,
        options: Options,
        clock: &Clock,
    ) {
        let tick = clock.pool.tick();
        let index = self.headers.heads.len();
        if index.is_multiple_of(EVENTS_PER_STAMP) || tick != self.headers.stamped_tick {
            self.stamp(tick, clock);
        }
        let headers = &mut self.headers;
        let (topic_start, topic_len) = match new_topic {
            Some(topic) => {
                let start = headers.topics.len() as u32;
                headers.topics.push_str(topic);
                (start, topic.len() as u16)
            }
            None => (headers.heads[index - 1].topic_start, headers.heads[index - 1].topic_len),
        };
        let (key_kind, key) = match options.key.as_ref().map(Key::as_u64) {
            None => (KeyKind::None, 0),
            Some(Some(number)) => (KeyKind::Inline, number),
            Some(None) => (KeyKind::Long, headers.long_keys.len() as u64),
        };
        headers.heads.push(Head {
            key,
            topic_start,
            topic_len,
            priority: options.priority,
            key_kind,
        });
        let is_plain =
            options.priority == 0 && options.overrides.is_none() && options.receipt.is_none();
        if is_plain && !matches!(key_kind, KeyKind::Long) && !context::has_trace() {
            // It owns nothing, and dropping it would have it built in memory first.
            std::mem::forget(options);
        } else {
            let Options { key, priority, overrides, receipt } = options;
            self.add_rare_parts(
                key.filter(|_| matches!(key_kind, KeyKind::Long)),
                priority,
                overrides,
                receipt,
            );
        }
        self.payloads.push(payload);
    }

    #[inline(never)]
    fn add_rare_parts(
        &mut self,
        long_key: Option<Key>,
        priority: u8,
        given: Option<Box<Overrides>>,
        receipt: Option<Receipt>,
    ) {
        let (index, headers) = (self.payloads.len() as u32, &mut self.headers);
        headers.long_keys.extend(long_key);
        headers.has_priorities |= priority > 0;
        self.receipts.extend(receipt.map(|receipt| (index, receipt)));
        if given.is_some() || context::has_trace() {
            let mut overrides = given.map(|given| *given).unwrap_or_default();
            // An event that a handler publishes inherits the context of the one being handled.
            overrides.trace = overrides.trace.or_else(context::trace);
            headers.has_traces |= overrides.trace.is_some();
            headers.overrides.push((index, overrides));
        }
    }

    #[inline(never)]
    fn stamp(&mut self, tick: u32, clock: &Clock) {
        let (len, headers) = (self.len(), &mut self.headers);
        headers.stamps.push((len as u32, clock.system_time()));
        headers.stamped_tick = tick;
        if len == 0 || !len.is_multiple_of(EVENTS_PER_STAMP) {
            return;
        }
        // The core that read these buffers last still owns their cache lines. Each publish would
        // wait for one, as unlocking waits for all stores; writing ahead fetches many at once.
        write_ahead(&mut self.payloads);
        write_ahead(&mut headers.heads);
        let text_len = headers.topics.len();
        let expected = (text_len * EVENTS_PER_STAMP / len).min(FILLER.len());
        headers.topics.push_str(&FILLER[..expected]);
        headers.topics.truncate(text_len);
    }

    /// Drops the events and keeps the buffers.
    pub(crate) fn clear(&mut self) {
        let headers = &mut self.headers;
        (headers.has_priorities, headers.has_traces) = (false, false);
        headers.heads.clear();
        headers.topics.clear();
        headers.long_keys.clear();
        headers.overrides.clear();
        headers.stamps.clear();
        self.payloads.clear();
    }
}

fn write_ahead<V>(buffer: &mut Vec<V>) {
    let spare = buffer.spare_capacity_mut().iter_mut();
    spare.take(EVENTS_PER_STAMP).for_each(|slot| *slot = MaybeUninit::zeroed());
}

/// A batch's events for a hot loop, which can keep this in registers.
pub(crate) struct View<'a, T> {
    payloads: &'a [T],
    headers: &'a Headers,
}

impl<'a, T> View<'a, T> {
    #[inline]
    pub(crate) fn get(&self, index: u32) -> EventRef<'a, T> {
        let header = HeaderRef::InBatch(self.headers, index);
        EventRef { payload: &self.payloads[index as usize], header }
    }
}

impl Headers {
    #[inline]
    pub(crate) fn last_topic_is(&self, topic: &str) -> bool {
        self.heads.last().is_some_and(|last| {
            &self.topics.as_bytes()[last.topic_start as usize..] == topic.as_bytes()
        })
    }

    /// The topic of every event, if they all have the same.
    pub(crate) fn only_topic(&self) -> Option<&str> {
        self.heads.last().filter(|last| last.topic_start == 0).map(|_| self.topics.as_str())
    }

    #[inline]
    pub(crate) fn topic(&self, index: u32) -> &str {
        let head = self.heads[index as usize];
        let start = head.topic_start as usize;
        &self.topics[start..start + usize::from(head.topic_len)]
    }

    #[inline]
    pub(crate) fn priority(&self, index: u32) -> u8 {
        self.heads[index as usize].priority
    }

    #[inline]
    pub(crate) fn key(&self, index: u32) -> Option<Key> {
        let head = self.heads[index as usize];
        match head.key_kind {
            KeyKind::None => None,
            KeyKind::Inline => Some(head.key.into()),
            KeyKind::Long => Some(self.long_keys[head.key as usize].clone()),
        }
    }

    #[inline]
    pub(super) fn id(&self, index: u32) -> EventId {
        let counted = EventId::new(self.id_prefix, self.position + u64::from(index));
        self.overrides(index).and_then(|set| set.id).unwrap_or(counted)
    }

    #[inline]
    pub(super) fn time(&self, index: u32) -> SystemTime {
        self.overrides(index).and_then(|set| set.time).unwrap_or_else(|| self.stamp(index))
    }

    /// When it was published, whatever time its publisher gave it.
    #[inline]
    pub(crate) fn stamp(&self, index: u32) -> SystemTime {
        // There is a stamp at least every `EVENTS_PER_STAMP`, so this one is not too late.
        let earliest = index as usize / EVENTS_PER_STAMP;
        let later = self.stamps[earliest + 1..].iter().take_while(|(at, _)| *at <= index);
        later.last().unwrap_or(&self.stamps[earliest]).1
    }

    #[inline]
    pub(super) fn trace(&self, index: u32) -> Option<TraceContext> {
        self.overrides(index)?.trace
    }

    #[inline]
    fn overrides(&self, index: u32) -> Option<&Overrides> {
        find_by_index(&self.overrides, index)
    }
}

/// Looks an event up in a list that only some of a batch's events are in.
#[inline]
pub(crate) fn find_by_index<V>(list: &[(u32, V)], index: u32) -> Option<&V> {
    if list.is_empty() {
        return None;
    }
    // If every event is in it, as when all are traced or tracked, the index is its place.
    let place = list.get(index as usize).filter(|(at, _)| *at == index);
    place
        .or_else(|| list.get(list.binary_search_by_key(&index, |(at, _)| *at).ok()?))
        .map(|(_, value)| value)
}
