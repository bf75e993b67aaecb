//! An event as a Kafka record, which any other program can read and write.
//!
//! The value is the payload's JSON, and the key is text. An event with neither a priority nor a trace
//! context needs no header.

use std::io::Write;

use rdkafka::Message;
use rdkafka::message::{BorrowedMessage, Header, Headers};
use rea_bus::TraceContext;

use crate::Record;
use crate::durable::frame::{Frame, Stamp, StoredKey};
use crate::kafka::producer;

const PRIORITY: &str = "rea-priority";
const TRACE: &str = "traceparent";
/// Says `text` of a key that would otherwise be read as an integer.
const KEY_KIND: &str = "rea-key";

/// The keys of some frames, as text, in one buffer.
pub(super) struct Keys {
    text: Vec<u8>,
    places: Vec<Option<std::ops::Range<usize>>>,
}

impl Keys {
    pub fn of(frames: &[Frame<'_>]) -> Self {
        let mut text = Vec::new();
        let place = |frame: &Frame<'_>| {
            let start = text.len();
            let written = match frame.key? {
                StoredKey::Natural(number) => write!(text, "{number}"),
                StoredKey::Negative(number) => write!(text, "{number}"),
                StoredKey::Text(key) => text.write_all(key.as_bytes()),
            };
            written.expect("a vector takes all");
            Some(start..text.len())
        };
        Self { places: frames.iter().map(place).collect(), text }
    }

    pub fn iter(&self) -> impl Iterator<Item = Option<&[u8]>> {
        self.places.iter().map(|place| place.clone().map(|place| &self.text[place]))
    }
}

/// Only an integer's own spelling counts, so that keys which differ stay different.
fn integer(text: &str) -> Option<StoredKey<'static>> {
    match text.as_bytes() {
        [b'0'] | [b'1'..=b'9', ..] => text.parse().ok().map(StoredKey::Natural),
        [b'-', b'1'..=b'9', ..] => text.parse().ok().map(StoredKey::Negative),
        _ => None,
    }
}

pub(super) fn write<'a>(
    (frame, key): (&'a Frame<'a>, Option<&'a [u8]>),
    mut record: producer::Record<'a>,
) -> producer::Record<'a> {
    let mut add = |key, value: &str| {
        let headers = record.headers.take().unwrap_or_default();
        record.headers = Some(headers.insert(Header { key, value: Some(value) }));
    };
    if frame.priority > 0 {
        add(PRIORITY, &frame.priority.to_string());
    }
    if let Some(trace) = frame.trace() {
        add(TRACE, &trace.to_string());
    }
    if matches!(frame.key, Some(StoredKey::Text(text)) if integer(text).is_some()) {
        add(KEY_KIND, "text");
    }
    (record.key, record.payload) = (key, Some(frame.json));
    record.timestamp = frame.stamp.map(|stamp| stamp.micros as i64 / 1_000);
    record
}

/// A tombstone's payload is `null`.
pub(super) fn read(message: &BorrowedMessage<'_>, piece: &mut Record) {
    let headers = message.headers();
    let header = |name| {
        let mut all = (0..headers?.count()).filter_map(|nth| headers?.try_get(nth));
        str::from_utf8(all.rfind(|header| header.key == name)?.value?).ok()
    };
    let text = message.key().map(String::from_utf8_lossy);
    let key = text.as_deref().map(|text| {
        integer(text).filter(|_| header(KEY_KIND) != Some("text")).unwrap_or(StoredKey::Text(text))
    });
    let millis = message.timestamp().to_millis().unwrap_or(0).clamp(0, i64::MAX >> 16) as u64;
    // With the time, a topic that is made anew repeats no id.
    let id = (millis << 16 | message.partition() as u64, message.offset() as u64);
    let frame = Frame {
        stamp: Some(Stamp { id, micros: millis * 1_000 }),
        key,
        priority: header(PRIORITY).and_then(|priority| priority.parse().ok()).unwrap_or(0),
        trace: None,
        json: message.payload().unwrap_or(b"null"),
    };
    frame.with_trace(header(TRACE).and_then(TraceContext::from_traceparent)).add_to(piece);
}
