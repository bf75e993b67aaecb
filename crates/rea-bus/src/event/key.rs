//! The key that orders events.

use std::fmt;

use smol_str::SmolStr;

/// What an event is about, such as an order's number: an integer or a text.
///
/// Events with equal keys are handled one at a time, in the order of publishing. Integers are
/// equal by value, whatever their type; an integer never equals a text.
///
/// ```
/// use rea_bus::Key;
///
/// assert_eq!(Key::from(42_u8), Key::from(42_i64));
/// assert_ne!(Key::from(42), Key::from("42"));
/// ```
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Key(Repr);

#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Repr {
    Negative(i64),
    Natural(u64),
    Text(SmolStr),
}

impl Key {
    /// The key, if it is an integer that is not negative.
    #[inline]
    pub fn as_u64(&self) -> Option<u64> {
        match self.0 {
            Repr::Natural(number) => Some(number),
            _ => None,
        }
    }

    /// The key, if it is an integer that fits.
    pub fn as_i64(&self) -> Option<i64> {
        match self.0 {
            Repr::Negative(number) => Some(number),
            Repr::Natural(number) => number.try_into().ok(),
            Repr::Text(_) => None,
        }
    }

    /// The key, if it is a text.
    pub fn as_str(&self) -> Option<&str> {
        match &self.0 {
            Repr::Text(text) => Some(text),
            _ => None,
        }
    }
}

macro_rules! key_from {
    ($($source:ty),+ => |$value:ident| $repr:expr) => {$(
        impl From<$source> for Key {
            #[inline]
            fn from($value: $source) -> Self {
                Self($repr)
            }
        }
    )+};
}

key_from!(u8, u16, u32, u64, usize => |number| Repr::Natural(number as u64));
key_from!(i8, i16, i32, i64, isize => |number| {
    u64::try_from(number).map_or(Repr::Negative(number as i64), Repr::Natural)
});
key_from!(&str, &String, String => |text| Repr::Text(SmolStr::new(text)));

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Repr::Negative(number) => number.fmt(f),
            Repr::Natural(number) => number.fmt(f),
            Repr::Text(text) => text.fmt(f),
        }
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.as_str() {
            Some(text) => write!(f, "{text:?}"),
            None => write!(f, "{self}"),
        }
    }
}
