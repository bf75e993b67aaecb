//! The event that says how a table's rows are laid out in the events after it.

use super::bytes::{Bytes, Parsed};

/// The optional field that `binlog_row_metadata = FULL` adds.
const COLUMN_NAMES: u64 = 4;

pub(super) struct TableMap<'a> {
    pub database: String,
    pub table: String,
    rest: &'a [u8],
}

pub(super) struct Columns {
    pub storages: Vec<Storage>,
    /// Empty if the event has none.
    pub names: Vec<String>,
}

/// How one column's values are stored. A `u8` beside a time is its number of fractional digits, and beside
/// anything else of varying size, the width of its length.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Storage {
    Integer {
        bytes: u8,
    },
    Float,
    Double,
    Decimal {
        precision: u8,
        scale: u8,
    },
    Bit {
        bytes: u8,
    },
    Year,
    Date,
    DateTime(u8),
    Timestamp(u8),
    Time(u8),
    /// An enum's or a set's.
    Labels {
        bytes: u8,
    },
    /// Without the padding that fills it to this length.
    Padded {
        bytes: u16,
    },
    Counted(u8),
    Compressed(u8),
    Json(u8),
}

impl<'a> TableMap<'a> {
    /// `definition` follows the table's id and the flags.
    pub fn parse(definition: &'a [u8]) -> Parsed<Self> {
        let mut bytes = Bytes(definition);
        let mut name = || {
            let name = String::from_utf8_lossy(bytes.counted(1)?).into_owned();
            bytes.take(1).map(|_| name)
        };
        Ok(Self { database: name()?, table: name()?, rest: bytes.0 })
    }

    /// `None` if a column is stored in a way that is not known, so that no row can be taken apart.
    pub fn columns(&self) -> Parsed<Option<Columns>> {
        let mut bytes = Bytes(self.rest);
        let (types, mut details) = (bytes.packed_counted()?, Bytes(bytes.packed_counted()?));
        let storages = types.iter().map(|code| storage(*code, &mut details).transpose());
        let Some(storages) = storages.collect::<Option<Parsed<Vec<_>>>>() else { return Ok(None) };
        let _nullable = bytes.take(types.len().div_ceil(8))?;
        let mut names = Vec::new();
        while !bytes.0.is_empty() {
            let (field, mut content) = (bytes.number(1)?, Bytes(bytes.packed_counted()?));
            while field == COLUMN_NAMES && !content.0.is_empty() {
                names.push(String::from_utf8_lossy(content.packed_counted()?).into_owned());
            }
        }
        if !names.is_empty() && names.len() != types.len() {
            return Err("it names another number of columns than it has");
        }
        Ok(Some(Columns { storages: storages?, names }))
    }
}

fn width_of_length(longest: u16) -> u8 {
    if longest > 255 { 2 } else { 1 }
}

fn storage(code: u8, details: &mut Bytes<'_>) -> Parsed<Option<Storage>> {
    const ENUM: u8 = 247;
    const SET: u8 = 248;
    let mut byte = || details.number(1).map(|byte| byte as u8);
    Ok(Some(match code {
        1 | 2 => Storage::Integer { bytes: code },
        9 => Storage::Integer { bytes: 3 },
        3 => Storage::Integer { bytes: 4 },
        8 => Storage::Integer { bytes: 8 },
        4 => byte().map(|_size| Storage::Float)?,
        5 => byte().map(|_size| Storage::Double)?,
        246 => match (byte()?, byte()?) {
            (precision, scale) if scale <= precision => Storage::Decimal { precision, scale },
            _ => return Ok(None),
        },
        16 => Storage::Bit { bytes: byte()?.min(1).saturating_add(byte()?) },
        13 => Storage::Year,
        10 | 14 => Storage::Date,
        17 => Storage::Timestamp(byte()?.min(6)),
        18 => Storage::DateTime(byte()?.min(6)),
        19 => Storage::Time(byte()?.min(6)),
        254 => match (byte()?, byte()?) {
            (ENUM | SET, bytes) => Storage::Labels { bytes },
            // The length's two high bits are inverted into the type's code.
            (high, low) => Storage::Padded { bytes: u16::from(!high & 0x30) << 4 | u16::from(low) },
        },
        15 => Storage::Counted(width_of_length(details.number(2)? as u16)),
        // A blob or a text, a geometry, a vector.
        252 | 255 | 242 => Storage::Counted(byte()?),
        245 => Storage::Json(byte()?),
        140 => Storage::Compressed(byte()?),
        141 => Storage::Compressed(width_of_length(details.number(2)? as u16)),
        // The hidden column of an index on a JSON array. Its details are those of its elements.
        20 => {
            match byte()? {
                15 => details.take(3).map(drop)?,
                element => storage(element, details).map(drop)?,
            }
            Storage::Json(4)
        }
        _ => return Ok(None),
    }))
}

/// The bytes that hold this many of a decimal's digits: four for each nine.
pub(super) fn decimal_bytes(digits: u8) -> u8 {
    digits / 9 * 4 + (digits % 9).div_ceil(2)
}

impl Storage {
    /// Takes one value, undecoded.
    pub fn take<'a>(self, row: &mut Bytes<'a>) -> Parsed<&'a [u8]> {
        let bytes = match self {
            Self::Integer { bytes } | Self::Bit { bytes } | Self::Labels { bytes } => bytes,
            Self::Year => 1,
            Self::Date => 3,
            Self::Float => 4,
            Self::Double => 8,
            Self::Decimal { precision, scale } => {
                decimal_bytes(precision - scale) + decimal_bytes(scale)
            }
            Self::Time(digits) => 3 + digits.div_ceil(2),
            Self::Timestamp(digits) => 4 + digits.div_ceil(2),
            Self::DateTime(digits) => 5 + digits.div_ceil(2),
            Self::Padded { bytes } => return row.counted(width_of_length(bytes).into()),
            Self::Counted(width) | Self::Compressed(width) | Self::Json(width) => {
                return row.counted(width.into());
            }
        };
        row.take(bytes.into())
    }
}
