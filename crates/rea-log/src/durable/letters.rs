//! Events that a durable subscription gave up on.

use std::time::SystemTime;

use rea_bus::{EventId, Key};
use serde::de::DeserializeOwned;

use super::frame::{Frame, Stamp, StoredKey};
use crate::kafka::MAX_RECORD_BYTES;

/// Raise it, and go on reading this one, when a letter's form changes.
const FORMAT: u8 = 1;
/// With the event, it must fit a record.
const MAX_CAUSE_BYTES: usize = 4_096;

/// A dead letter, stored until it is replayed or dropped.
#[derive(Clone)]
pub struct StoredLetter {
    /// Sorts by time. An event that fails again, after a crash or a replay, has the same.
    pub(super) key: String,
    pub(super) stored: Vec<u8>,
}

impl StoredLetter {
    pub(super) fn new(mut frame: Frame<'_>, cause: &str) -> Self {
        let (stamp, mut cause) = (
            frame.stamp.unwrap_or_default(),
            cause[..cause.floor_char_boundary(MAX_CAUSE_BYTES)].to_owned(),
        );
        let key_bytes = if let Some(StoredKey::Text(key)) = frame.key { key.len() } else { 0 };
        // Only another program can have published it, to Kafka, which still has it.
        if key_bytes + frame.json.len() > MAX_RECORD_BYTES {
            cause += "; the event is too large for a dead letter, so this has only its beginning";
            frame.key = frame.key.filter(|_| key_bytes < MAX_CAUSE_BYTES);
            frame.json = &frame.json[..frame.json.len().min(MAX_CAUSE_BYTES)];
        }
        let key = format!("{:016x}{:032x}", stamp.micros, stamp.id());
        Self { key, stored: crate::encode(&(FORMAT, cause, frame)) }
    }

    /// `None` if it has another format.
    pub(super) fn read(key: String, stored: Vec<u8>) -> Option<Self> {
        let is_known =
            matches!(postcard::from_bytes::<(_, &str, Frame<'_>)>(&stored), Ok((FORMAT, ..)));
        is_known.then_some(Self { key, stored })
    }

    fn parts(&self) -> (u8, &str, Frame<'_>) {
        postcard::from_bytes(&self.stored).expect("it was checked when it was read")
    }

    pub(super) fn frame(&self) -> Frame<'_> {
        self.parts().2
    }

    fn stamp(&self) -> Stamp {
        self.frame().stamp.unwrap_or_default()
    }

    /// The last attempt's error, or why the payload could not be read.
    pub fn cause(&self) -> &str {
        self.parts().1
    }

    /// The event's id.
    pub fn id(&self) -> EventId {
        self.stamp().id().into()
    }

    /// When the event was published.
    pub fn time(&self) -> SystemTime {
        self.stamp().time()
    }

    /// The event's key.
    pub fn key(&self) -> Option<Key> {
        self.frame().key.map(Key::from)
    }

    /// The payload as it is stored: JSON, unless another program published something else.
    pub fn bytes(&self) -> &[u8] {
        self.frame().json
    }

    /// The payload.
    pub fn payload<T: DeserializeOwned>(&self) -> serde_json::Result<T> {
        serde_json::from_slice(self.bytes())
    }
}

impl std::fmt::Debug for StoredLetter {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("StoredLetter")
            .field("id", &self.id())
            .field("cause", &self.cause())
            .finish_non_exhaustive()
    }
}
