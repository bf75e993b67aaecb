//! Publishing to a durable topic.

use rea_bus::{Key, TraceContext};
use serde::Serialize;

use super::frame::{Frame, Stamp, is_full};
use super::{Durable, DurableError};
use crate::Record;
use crate::kafka::MAX_RECORD_BYTES;

/// An event about to be published. [`Durable::event`] makes one.
#[derive(Debug)]
#[must_use = "nothing is stored until it is published"]
pub struct DurableDraft<'a, T> {
    topic: &'a Durable<T>,
    payload: &'a T,
    key: Option<Key>,
    priority: u8,
    trace: Option<TraceContext>,
}

impl<T: Serialize> Durable<T> {
    /// Begins an event, to give it a key, a priority or a trace context.
    pub fn event<'a>(&'a self, payload: &'a T) -> DurableDraft<'a, T> {
        DurableDraft {
            topic: self,
            payload,
            key: None,
            priority: 0,
            trace: TraceContext::current(),
        }
    }

    /// Short for `event(payload).publish()`.
    pub async fn publish(&self, payload: &T) -> Result<(), DurableError> {
        self.event(payload).publish().await
    }

    /// Publishes many events in this order, for the wait of one. If one of them is refused, none is
    /// stored. A file stores all or none in any case; Kafka may fail after some.
    pub fn publish_all<'a, E: IntoIterator<Item = DurableDraft<'a, T>>>(
        &self,
        events: E,
    ) -> impl Future<Output = Result<(), DurableError>> + Send + use<'_, T, E>
    where
        T: 'a,
    {
        self.append(pieces(events), true)
    }

    fn append(
        &self,
        pieces: Result<Vec<Record>, DurableError>,
        waits: bool,
    ) -> impl Future<Output = Result<(), DurableError>> + Send + use<'_, T> {
        let backend = &self.backend;
        async move { backend.append(pieces?, waits).await }
    }
}

fn pieces<'a, T: Serialize + 'a>(
    events: impl IntoIterator<Item = DurableDraft<'a, T>>,
) -> Result<Vec<Record>, DurableError> {
    let (mut pieces, mut json) = (Vec::<Record>::new(), Vec::with_capacity(128));
    for DurableDraft { payload, key, priority, trace, .. } in events {
        json.clear();
        serde_json::to_writer(&mut json, payload).map_err(DurableError::Unwritable)?;
        let bytes = json.len() + key.as_ref().and_then(Key::as_str).map_or(0, str::len);
        if bytes > MAX_RECORD_BYTES {
            return Err(DurableError::TooLarge(bytes));
        }
        let begins = pieces.last().is_none_or(is_full);
        if begins {
            let body =
                Vec::with_capacity(pieces.last().map_or(bytes + 64, |last| last.body.len() + 64));
            pieces.push(Record { body, ..Record::default() });
        }
        let (stamp, key) = (begins.then(Stamp::now), key.as_ref().map(Into::into));
        let frame = Frame { stamp, key, priority, trace: None, json: &json }.with_trace(trace);
        frame.add_to(pieces.last_mut().expect("one was begun"));
    }
    Ok(pieces)
}

impl<'a, T: Serialize> DurableDraft<'a, T> {
    /// Events with equal keys are handled one at a time, in the order in which they were stored.
    pub fn key(self, key: impl Into<Key>) -> Self {
        Self { key: Some(key.into()), ..self }
    }

    /// Higher goes first among the events that a subscription has read, but never ahead of an
    /// earlier one with the same key.
    pub fn priority(self, priority: u8) -> Self {
        Self { priority, ..self }
    }

    /// Without one, an event that a handler publishes inherits that of the event that it is handling.
    pub fn trace(self, trace: TraceContext) -> Self {
        Self { trace: Some(trace), ..self }
    }

    /// Returns once the event is stored. It waits for room. Those that wait together share a write.
    ///
    /// If this is cancelled, the event may have been stored.
    pub fn publish(self) -> impl Future<Output = Result<(), DurableError>> + Send + use<'a, T> {
        self.topic.append(pieces([self]), true)
    }

    /// As [`publish`](Self::publish), but a topic that is full is an error.
    pub fn try_publish(self) -> impl Future<Output = Result<(), DurableError>> + Send + use<'a, T> {
        self.topic.append(pieces([self]), false)
    }

    /// As [`publish`](Self::publish), blocking this thread. It panics in an async task.
    pub fn publish_blocking(self) -> Result<(), DurableError> {
        self.topic.runtime.block_on(self.publish())
    }
}
