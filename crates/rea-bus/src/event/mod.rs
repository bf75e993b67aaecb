//! An event as its subscriber sees it: borrowed from the batch that it came in, or owned.

mod any;
mod batch;
mod id;
mod key;
mod trace;

use std::fmt;
use std::time::SystemTime;

use smol_str::SmolStr;

pub use any::AnyPayload;
pub(crate) use batch::{Batch, Headers, Options, Overrides, find_by_index};
pub use id::EventId;
pub use key::Key;
pub use trace::TraceContext;

/// What can travel on the bus. Every type with these bounds has it.
pub trait Payload: Clone + Send + Sync + 'static {}

impl<T: Clone + Send + Sync + 'static> Payload for T {}

/// An owned event, as async handlers, batch handlers and streams get it.
#[derive(Debug, Clone)]
pub struct Event<T> {
    pub(crate) header: Header,
    pub(crate) payload: T,
}

#[derive(Debug, Clone)]
pub(crate) struct Header {
    pub(crate) id: EventId,
    pub(crate) topic: SmolStr,
    pub(crate) time: SystemTime,
    pub(crate) priority: u8,
    pub(crate) key: Option<Key>,
    pub(crate) trace: Option<Box<TraceContext>>,
}

impl<T> Event<T> {
    /// What was published.
    pub fn payload(&self) -> &T {
        &self.payload
    }

    /// Gives up the event for its payload.
    pub fn into_payload(self) -> T {
        self.payload
    }

    /// Its id, the same for every subscriber and every attempt.
    pub fn id(&self) -> EventId {
        self.header.id
    }

    /// The topic that it was published on.
    pub fn topic(&self) -> &str {
        &self.header.topic
    }

    /// When it was published, to about a millisecond.
    pub fn time(&self) -> SystemTime {
        self.header.time
    }

    /// Its priority: 0 unless the publisher raised it.
    pub fn priority(&self) -> u8 {
        self.header.priority
    }

    /// Its key, if it has one.
    pub fn key(&self) -> Option<&Key> {
        self.header.key.as_ref()
    }

    /// Its trace context, if it has one.
    pub fn trace(&self) -> Option<TraceContext> {
        self.header.trace.as_deref().copied()
    }

    /// The borrowed form, to call a function that was written as a plain handler.
    pub fn borrowed(&self) -> EventRef<'_, T> {
        EventRef { payload: &self.payload, header: HeaderRef::Owned(&self.header) }
    }
}

/// A borrowed event, as plain handlers and filters get it. Its methods are those of [`Event`].
pub struct EventRef<'a, T> {
    payload: &'a T,
    header: HeaderRef<'a>,
}

#[derive(Clone, Copy)]
enum HeaderRef<'a> {
    InBatch(&'a Headers, u32),
    Owned(&'a Header),
}

impl<'a, T> EventRef<'a, T> {
    /// What was published.
    #[inline]
    pub fn payload(&self) -> &'a T {
        self.payload
    }

    /// Its id, the same for every subscriber and every attempt.
    pub fn id(&self) -> EventId {
        match self.header {
            HeaderRef::InBatch(headers, index) => headers.id(index),
            HeaderRef::Owned(header) => header.id,
        }
    }

    /// The topic that it was published on.
    #[inline]
    pub fn topic(&self) -> &'a str {
        match self.header {
            HeaderRef::InBatch(headers, index) => headers.topic(index),
            HeaderRef::Owned(header) => &header.topic,
        }
    }

    /// When it was published, to about a millisecond.
    pub fn time(&self) -> SystemTime {
        match self.header {
            HeaderRef::InBatch(headers, index) => headers.time(index),
            HeaderRef::Owned(header) => header.time,
        }
    }

    /// Its priority: 0 unless the publisher raised it.
    #[inline]
    pub fn priority(&self) -> u8 {
        match self.header {
            HeaderRef::InBatch(headers, index) => headers.priority(index),
            HeaderRef::Owned(header) => header.priority,
        }
    }

    /// Its key, if it has one.
    #[inline]
    pub fn key(&self) -> Option<Key> {
        match self.header {
            HeaderRef::InBatch(headers, index) => headers.key(index),
            HeaderRef::Owned(header) => header.key.clone(),
        }
    }

    /// Its trace context, if it has one.
    #[inline]
    pub fn trace(&self) -> Option<TraceContext> {
        match self.header {
            HeaderRef::InBatch(headers, index) => headers.trace(index),
            HeaderRef::Owned(header) => header.trace.as_deref().copied(),
        }
    }

    /// A copy to keep.
    #[inline]
    pub fn to_event(&self) -> Event<T>
    where
        T: Clone,
    {
        Event { header: self.to_header(), payload: self.payload.clone() }
    }

    #[inline(always)]
    pub(crate) fn to_header(self) -> Header {
        Header {
            id: self.id(),
            topic: self.topic().into(),
            time: self.time(),
            priority: self.priority(),
            key: self.key(),
            trace: self.trace().map(Box::new),
        }
    }
}

impl<T> Clone for EventRef<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for EventRef<'_, T> {}

impl<T: fmt::Debug> fmt::Debug for EventRef<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Event { header: self.to_header(), payload: self.payload }.fmt(f)
    }
}
