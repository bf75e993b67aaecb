//! One event as it is stored, and many of them in a piece.

use std::time::{Duration, SystemTime};

use rea_bus::{Key, TraceContext};
use serde::{Deserialize, Serialize};

use crate::Record;

/// Progress is stored by the piece, so a crash repeats up to this many events beyond those under way.
const PIECE_EVENTS: u64 = 64;
const PIECE_BYTES: usize = 64 << 10;

/// A change to it needs a new `FORMAT` in `file`, and in `letters`.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(super) struct Frame<'a> {
    /// Without one it has the time of the frame before it, and the next id.
    pub stamp: Option<Stamp>,
    #[serde(borrow)]
    pub key: Option<StoredKey<'a>>,
    pub priority: u8,
    pub trace: Option<(u128, u64, bool)>,
    #[serde(with = "serde_bytes")]
    pub json: &'a [u8],
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Stamp {
    pub id: (u64, u64),
    /// Since 1970.
    pub micros: u64,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(super) enum StoredKey<'a> {
    Natural(u64),
    Negative(i64),
    Text(&'a str),
}

impl<'a> From<&'a Key> for StoredKey<'a> {
    fn from(key: &'a Key) -> Self {
        let number = key.as_u64().map(Self::Natural).or(key.as_i64().map(Self::Negative));
        number.unwrap_or_else(|| Self::Text(key.as_str().unwrap_or_default()))
    }
}

impl From<StoredKey<'_>> for Key {
    fn from(key: StoredKey<'_>) -> Self {
        match key {
            StoredKey::Natural(number) => number.into(),
            StoredKey::Negative(number) => number.into(),
            StoredKey::Text(text) => text.into(),
        }
    }
}

impl Stamp {
    pub fn now() -> Self {
        let micros = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64;
        Self { id: (fastrand::u64(..), micros << 6), micros }
    }

    pub fn id(self) -> u128 {
        u128::from(self.id.0) << 64 | u128::from(self.id.1)
    }

    pub fn time(self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_micros(self.micros)
    }
}

impl Frame<'_> {
    pub fn trace(&self) -> Option<TraceContext> {
        self.trace.map(|(trace_id, span_id, sampled)| TraceContext { trace_id, span_id, sampled })
    }

    pub fn with_trace(self, trace: Option<TraceContext>) -> Self {
        Self { trace: trace.map(|it| (it.trace_id, it.span_id, it.sampled)), ..self }
    }

    pub fn add_to(&self, piece: &mut Record) {
        postcard::to_extend(self, &mut piece.body).expect("a vector takes all");
        piece.items += 1;
    }
}

pub(super) fn is_full(piece: &Record) -> bool {
    piece.items >= PIECE_EVENTS || piece.body.len() >= PIECE_BYTES
}

/// Each with its stamp. It ends early if the piece is damaged.
pub(super) fn frames(mut piece: &[u8]) -> impl Iterator<Item = Frame<'_>> {
    let mut next = Stamp::default();
    std::iter::from_fn(move || {
        let frame: Frame<'_>;
        (frame, piece) = postcard::take_from_bytes(piece).ok()?;
        let stamp = frame.stamp.unwrap_or(next);
        next = Stamp { id: (stamp.id.0, stamp.id.1.wrapping_add(1)), ..stamp };
        Some(Frame { stamp: Some(stamp), ..frame })
    })
}
