//! From the text that PostgreSQL gives for a value, in a query or in the log, to JSON and to keys.

use std::borrow::Cow;

use base64::prelude::{BASE64_STANDARD, Engine};

use crate::plan::ColumnKind;
use crate::value::{Value, write_json, write_json_text};

/// How a type's text is read.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Form {
    Boolean,
    Integer,
    Numeric,
    /// Its text depends on the locale, so a query casts it to `numeric`.
    Money,
    Float4,
    Float8,
    /// `bit(n)`, up to 64.
    Bits,
    Text,
    /// `char(n)`, whose trailing spaces mean nothing.
    Padded,
    Label,
    Date,
    Timestamp,
    Json,
    Bytes,
}

/// With domains looked through.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Type {
    /// The element's, if it is an array.
    pub form: Form,
    /// If it is an array, what stands between its elements.
    pub delimiter: Option<u8>,
    /// Its name in a cast, with no length that could cut a value short.
    pub cast: String,
}

const UNREADABLE: &str = "does not fit its column's type";

impl Form {
    /// Of a type that is no domain, array or enum.
    pub fn of(name: &str, is_string: bool, modifier: i32) -> Self {
        match name {
            "bool" => Self::Boolean,
            "int2" | "int4" | "int8" | "oid" => Self::Integer,
            "numeric" => Self::Numeric,
            "money" => Self::Money,
            "float4" => Self::Float4,
            "float8" => Self::Float8,
            "bit" if (1..=64).contains(&modifier) => Self::Bits,
            "bpchar" => Self::Padded,
            "date" => Self::Date,
            "timestamp" | "timestamptz" => Self::Timestamp,
            "json" | "jsonb" => Self::Json,
            "bytea" => Self::Bytes,
            "xml" | "tsvector" | "hstore" => Self::Text,
            _ if is_string => Self::Text,
            _ => Self::Label,
        }
    }

    pub fn kind(self) -> ColumnKind {
        match self {
            Self::Boolean => ColumnKind::Boolean,
            Self::Integer => ColumnKind::Integer,
            Self::Numeric | Self::Money | Self::Bits => ColumnKind::Decimal,
            Self::Float4 | Self::Float8 => ColumnKind::Float,
            Self::Text | Self::Padded => ColumnKind::Text,
            Self::Label => ColumnKind::Label,
            Self::Date => ColumnKind::Date,
            Self::Timestamp => ColumnKind::Timestamp,
            Self::Json => ColumnKind::Json,
            Self::Bytes => ColumnKind::Binary,
        }
    }

    /// `None` if the text is not of this form, as just after a column's type was changed.
    fn write(self, text: &str, json: &mut Vec<u8>) -> Option<()> {
        match self {
            Self::Numeric | Self::Date | Self::Timestamp if is_no_number(text) => {
                json.extend(b"null")
            }
            Self::Boolean => write_json(json, text == "t"),
            Self::Integer => write_json(json, text.parse::<i64>().ok()?),
            Self::Numeric | Self::Json => write_json_text(json, text)?,
            Self::Float4 => write_json(json, text.parse::<f32>().ok()?),
            Self::Float8 => write_json(json, text.parse::<f64>().ok()?),
            Self::Bits => write_json(json, u64::from_str_radix(text, 2).ok()?),
            Self::Text | Self::Label | Self::Money => write_json(json, text),
            Self::Padded => write_json(json, text.trim_end_matches(' ')),
            Self::Date | Self::Timestamp => write_json(json, with_wide_year(&rfc_3339(text))?),
            Self::Bytes => write_json(json, BASE64_STANDARD.encode(bytes(text)?)),
        }
        Some(())
    }
}

fn is_no_number(text: &str) -> bool {
    matches!(text, "NaN" | "Infinity" | "-Infinity" | "infinity" | "-infinity")
}

fn bytes(text: &str) -> Option<Vec<u8>> {
    hex::decode(text.strip_prefix("\\x")?).ok()
}

/// PostgreSQL reads this form back, a final ` BC` included.
fn rfc_3339(text: &str) -> String {
    let (time, era) = text.split_at(text.find(" BC").unwrap_or(text.len()));
    time.replace(' ', "T").replace("+00", "Z") + era
}

/// Years that RFC 3339 cannot spell get ISO 8601's sign and six digits.
fn with_wide_year(time: &str) -> Option<Cow<'_, str>> {
    let (year, rest) = time.split_once('-')?;
    let year: i32 = year.parse().ok()?;
    Some(match rest.strip_suffix(" BC") {
        Some(rest) => format!("{:+07}-{rest}", 1 - year).into(),
        None if year > 9_999 => format!("{year:+07}-{rest}").into(),
        None => time.into(),
    })
}

impl Type {
    pub fn write(&self, text: Option<&str>, json: &mut Vec<u8>) -> Result<(), &'static str> {
        match (text, self.delimiter) {
            (None, _) => json.extend(b"null"),
            (Some(text), None) => self.form.write(text, json).ok_or(UNREADABLE)?,
            (Some(text), Some(delimiter)) => {
                self.write_array(text, delimiter.into(), json).ok_or(UNREADABLE)?
            }
        }
        Ok(())
    }

    fn write_array(&self, text: &str, delimiter: char, json: &mut Vec<u8>) -> Option<()> {
        // Bounds other than the usual ones come first, as in `[0:1]={a,b}`.
        let mut letters = text[text.find('{')?..].chars().peekable();
        let mut element = String::new();
        while let Some(first) = letters.next() {
            element.clear();
            match first {
                '{' => json.push(b'['),
                '}' => json.push(b']'),
                _ if first == delimiter => json.push(b','),
                '"' => {
                    while let Some(letter) = letters.next().filter(|letter| *letter != '"') {
                        element.push(if letter == '\\' { letters.next()? } else { letter });
                    }
                    self.form.write(&element, json)?;
                }
                _ => {
                    element.push(first);
                    while let Some(letter) = letters.next_if(|l| *l != delimiter && *l != '}') {
                        element.push(letter);
                    }
                    match &*element {
                        "NULL" => json.extend(b"null"),
                        element => self.form.write(element, json)?,
                    }
                }
            }
        }
        Some(())
    }

    /// As a key or a link.
    pub fn value(&self, text: Option<&str>) -> Result<Value, &'static str> {
        let Some(text) = text else { return Ok(Value::Null) };
        Ok(match self.form {
            _ if self.delimiter.is_some() => Value::Text(text.into()),
            Form::Integer => Value::Integer(text.parse().map_err(|_| UNREADABLE)?),
            Form::Bytes => Value::Binary(bytes(text).ok_or(UNREADABLE)?),
            Form::Boolean => Value::Text((text == "t").to_string()),
            Form::Padded => Value::Text(text.trim_end_matches(' ').into()),
            Form::Timestamp => Value::Text(rfc_3339(text)),
            _ => Value::Text(text.into()),
        })
    }

    /// The value that this part of an id stands for.
    pub fn key_value(&self, part: &str) -> Option<Value> {
        match (self.form, self.delimiter) {
            _ if part.contains('\0') => None,
            (Form::Integer, None) => part.parse().ok().map(Value::Integer),
            (Form::Bytes, None) => BASE64_STANDARD.decode(part).ok().map(Value::Binary),
            _ => Some(Value::Text(part.into())),
        }
    }
}

/// The text that PostgreSQL reads as this key or link.
pub(super) fn input(value: &Value) -> Cow<'_, str> {
    match value {
        Value::Text(text) => text.into(),
        Value::Binary(bytes) => format!("\\x{}", hex::encode(bytes)).into(),
        other => crate::value::id_of(std::slice::from_ref(other)).into(),
    }
}
