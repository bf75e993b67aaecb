//! Events' ids.

use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::time::SystemTime;

/// Names one event, across processes and restarts. It prints as 32 hexadecimal digits.
///
/// The bus's own ids are 64 random bits, drawn once per bus and payload type, and a counter.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct EventId {
    prefix: u64,
    count: u64,
}

impl EventId {
    pub(crate) fn new(prefix: u64, count: u64) -> Self {
        Self { prefix, count }
    }

    /// std seeds its hasher from the operating system. The time and the process are mixed in for
    /// forked children, which inherit that seed.
    pub(crate) fn random_prefix() -> u64 {
        RandomState::new().hash_one((SystemTime::now(), std::process::id()))
    }
}

impl From<u128> for EventId {
    fn from(id: u128) -> Self {
        Self::new((id >> 64) as u64, id as u64)
    }
}

impl From<EventId> for u128 {
    fn from(id: EventId) -> Self {
        u128::from(id.prefix) << 64 | u128::from(id.count)
    }
}

impl fmt::Display for EventId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", u128::from(*self))
    }
}

impl fmt::Debug for EventId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
