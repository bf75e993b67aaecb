//! How ids, paths, numbers and times are spelled as terms. Byte order is the order of the values.

use std::hash::Hasher;
use std::ops::Range;

use fnv::FnvHasher;
use jiff::tz::Offset;
use jiff::{Timestamp, civil};
use tantivy::Term;

use super::format::ID;

/// Starts every id, so that the empty one is a term like any other.
const ID_MARK: &str = "#";

pub fn id_text(id: &str) -> String {
    let mut text = String::with_capacity(ID_MARK.len() + id.len());
    push_id(id, &mut text);
    text
}

pub fn push_id(id: &str, text: &mut String) {
    text.extend([ID_MARK, id]);
}

pub fn id_from_text(text: &str) -> Option<&str> {
    text.strip_prefix(ID_MARK)
}

pub fn id_term(id: &str) -> Term {
    Term::from_field_text(ID, &id_text(id))
}

/// Stands for a dotted path, whatever its letter case. It is a hash, so that terms stay short however
/// long the path is; FNV's output is fixed by its definition, as a stored format needs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct PathKey(u64);

impl PathKey {
    pub const BYTES: usize = 8;

    pub fn of(path: &str) -> Self {
        Self(FnvHasher::default().finish()).extended(path)
    }

    /// The key of this path with `more` appended.
    #[inline]
    pub fn extended(self, more: &str) -> Self {
        let mut hasher = FnvHasher::with_key(self.0);
        if more.is_ascii() {
            more.bytes().for_each(|byte| hasher.write_u8(byte.to_ascii_lowercase()));
        } else {
            hasher.write(lower_case(more).as_bytes());
        }
        Self(hasher.finish())
    }

    /// All ASCII, so that it can also start a text term.
    fn bytes(self) -> [u8; Self::BYTES] {
        (self.0 & 0x7f7f_7f7f_7f7f_7f7f).to_be_bytes()
    }

    pub fn push_text(self, text: &mut String) {
        text.push_str(str::from_utf8(&self.bytes()).expect("they are ASCII"));
    }

    /// Appends what all of this path's values on one scale begin with.
    pub fn start_value(self, scale: Scale, term: &mut Vec<u8>) {
        term.extend(self.bytes());
        term.push(scale as u8);
    }
}

/// Unlike `str::to_lowercase`, this does not depend on where a path was cut into names.
pub fn lower_case(path: &str) -> String {
    path.chars().flat_map(char::to_lowercase).collect()
}

/// What a path holds; the last byte of its term.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Kind {
    /// Null, `[]` or `{}`.
    Nothing,
    /// A string or a boolean.
    Words,
    Number,
}

/// Values that can be compared with each other.
#[derive(Clone, Copy)]
pub enum Scale {
    Number,
    Time,
}

/// Keeps a term well within tantivy's limit.
const MAX_SIGNIFICANT_DIGITS: usize = 1_000;

/// Appends a decimal number as its sign, its magnitude and its significant digits, which is exact and
/// the same for `5`, `5.0` and `0.5e1`. Gives `None`, and appends nothing, if `text` is not a number.
pub fn push_number(text: &[u8], term: &mut Vec<u8>) -> Option<()> {
    fn split_digits(text: &[u8]) -> (&[u8], &[u8]) {
        text.split_at(text.iter().take_while(|byte| byte.is_ascii_digit()).count())
    }
    let unsigned = text.strip_prefix(b"-");
    let (whole, rest) = split_digits(unsigned.unwrap_or(text));
    let (fraction, rest) = rest.strip_prefix(b".").map_or((&[][..], rest), split_digits);
    let exponent: i32 = match rest {
        _ if whole.is_empty() && fraction.is_empty() => return None,
        [] => 0,
        [b'e' | b'E', digits @ ..] => str::from_utf8(digits).ok()?.parse().ok()?,
        _ => return None,
    };
    let digits = whole.iter().chain(fraction);
    let Some(leading_zeros) = digits.clone().position(|&digit| digit != b'0') else {
        term.push(b'0');
        return Some(());
    };
    let magnitude =
        i32::try_from(i64::from(exponent) + whole.len() as i64 - leading_zeros as i64).ok()?;

    term.push(if unsigned.is_some() { b'-' } else { b'1' });
    let start = term.len();
    term.extend((magnitude ^ i32::MIN).to_be_bytes());
    digits.skip(leading_zeros).take(MAX_SIGNIFICANT_DIGITS).for_each(|&digit| term.push(digit));
    while term.pop_if(|digit| *digit == b'0').is_some() {}
    if unsigned.is_some() {
        // The order is reversed below zero, where -1.2 must also follow -1.23, which it starts.
        term[start..].iter_mut().for_each(|byte| *byte = !*byte);
        term.push(u8::MAX);
    }
    Some(())
}

/// Nanoseconds since 1970 began in UTC.
pub type Instant = i128;

pub fn push_instant(instant: Instant, term: &mut Vec<u8>) {
    term.extend((instant ^ i128::MIN).to_be_bytes());
}

const DATE_BYTES: usize = "2021-03-01".len();
const LONGEST_TIME_BYTES: usize = "2021-03-01T10:00:00.123456789+01:00".len();
const NANOS_PER_DAY: Instant = 86_400 * 1_000_000_000;

/// Reads an ISO date, as its first instant, or an RFC 3339 time; one without a zone counts as UTC.
pub fn instant(text: &str) -> Option<Instant> {
    // Every string of every document comes here, and few get further.
    if !(DATE_BYTES..=LONGEST_TIME_BYTES).contains(&text.len()) || text.as_bytes()[4] != b'-' {
        return None;
    }
    let epoch = Offset::UTC.to_datetime(Timestamp::UNIX_EPOCH);
    let zoned = text.parse().map(Timestamp::as_nanosecond);
    zoned
        .or_else(|_| {
            text.parse::<civil::DateTime>().map(|local| local.duration_since(epoch).as_nanos())
        })
        .ok()
}

/// The instants that a query means by a year, a month, a date or a time.
pub fn period(text: &str) -> Option<Range<Instant>> {
    let days = |first: &str, last: &str| {
        Some(instant(&[text, first].concat())?..instant(&[text, last].concat())? + NANOS_PER_DAY)
    };
    match text.len() {
        4 => days("-01-01", "-12-31"),
        7 => ["-31", "-30", "-29", "-28"].into_iter().find_map(|last| days("-01", last)),
        DATE_BYTES => days("", ""),
        _ => instant(text).map(|instant| instant..instant + 1),
    }
}
