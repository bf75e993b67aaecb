//! Column types, as far as they decide how a value is read and written.

use mysql_async::consts::{ColumnFlags, ColumnType};

use super::charset::Charset;
use crate::plan::ColumnKind;
use crate::source::tokens::{Dialect, Kind};

/// The id of the character set `binary`.
const BINARY: u16 = 63;

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum Form {
    Boolean,
    Integer {
        is_unsigned: bool,
        is_big: bool,
    },
    Bit {
        is_big: bool,
    },
    Year,
    Decimal {
        precision: u8,
        scale: u8,
    },
    Float,
    Double,
    Date,
    DateTime,
    Timestamp,
    Time,
    Text(Collation),
    Enum(Collation, Vec<String>),
    Set(Collation, Vec<String>),
    Binary,
    /// In MySQL's own format; MariaDB's is text.
    Json(Option<Collation>),
    Uuid,
    Inet4,
    Inet6,
    /// Geometry, vectors, and whatever else is bytes that cannot be joined on.
    Opaque,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Collation {
    pub name: String,
    pub charset_name: String,
    pub charset: Option<Charset>,
}

impl Collation {
    pub fn new(charset_name: &str, name: &str) -> Self {
        Self {
            name: name.into(),
            charset_name: charset_name.into(),
            charset: Charset::named(charset_name),
        }
    }
}

impl Form {
    /// Of a column with this `COLUMN_TYPE`, such as `int(10) unsigned`.
    pub fn declared(declared: &str, collation: Option<Collation>) -> Self {
        let tokens = Dialect::Mysql.tokens(declared).unwrap_or_default();
        let arguments = match tokens.get(1).map(|token| &token.kind) {
            Some(Kind::Parentheses(inner)) => &inner[..],
            _ => &[],
        };
        let number = |nth: usize| arguments.get(2 * nth).and_then(|token| token.text.parse().ok());
        let labels = || {
            let strings = arguments.iter().filter(|token| matches!(token.kind, Kind::String(_)));
            strings.map(|token| label(token.text)).collect()
        };
        let of_labels =
            || collation.clone().unwrap_or_else(|| Collation::new("utf8mb4", "utf8mb4_bin"));
        let is_unsigned = tokens.iter().any(|token| token.is("unsigned"));
        match tokens.first().map_or("", |token| token.text) {
            "tinyint" if number(0) == Some(1) && !is_unsigned => Self::Boolean,
            "tinyint" | "smallint" | "mediumint" | "int" => {
                Self::Integer { is_unsigned, is_big: false }
            }
            "bigint" => Self::Integer { is_unsigned, is_big: true },
            "bit" => Self::Bit { is_big: number(0) == Some(64) },
            "year" => Self::Year,
            "decimal" => {
                Self::Decimal { precision: number(0).unwrap_or(10), scale: number(1).unwrap_or(0) }
            }
            "float" => Self::Float,
            "double" => Self::Double,
            "date" => Self::Date,
            "datetime" => Self::DateTime,
            "timestamp" => Self::Timestamp,
            "time" => Self::Time,
            "enum" => Self::Enum(of_labels(), labels()),
            "set" => Self::Set(of_labels(), labels()),
            "json" => Self::Json(None),
            "uuid" => Self::Uuid,
            "inet4" => Self::Inet4,
            "inet6" => Self::Inet6,
            name if name.ends_with("binary") || name.ends_with("blob") => Self::Binary,
            _ => collation.map_or(Self::Opaque, Self::Text),
        }
    }

    /// Of a computed field. It serves only for writing JSON, so what that ignores is left out.
    pub fn of_result(column: &mysql_async::Column) -> Self {
        use ColumnType::*;
        let text = Collation::new("utf8mb4", "");
        match column.column_type() {
            MYSQL_TYPE_TINY
                if column.column_length() == 1
                    && !column.flags().contains(ColumnFlags::UNSIGNED_FLAG) =>
            {
                Self::Boolean
            }
            MYSQL_TYPE_BIT => Self::Bit { is_big: true },
            MYSQL_TYPE_YEAR => Self::Year,
            MYSQL_TYPE_DECIMAL | MYSQL_TYPE_NEWDECIMAL => Self::Decimal { precision: 0, scale: 0 },
            MYSQL_TYPE_DATE | MYSQL_TYPE_NEWDATE => Self::Date,
            MYSQL_TYPE_DATETIME => Self::DateTime,
            MYSQL_TYPE_TIMESTAMP => Self::Timestamp,
            MYSQL_TYPE_JSON => Self::Json(None),
            _ if column.flags().contains(ColumnFlags::SET_FLAG) => Self::Set(text, Vec::new()),
            // Numbers and times are in this set too, and their values say what they are.
            _ if column.character_set() == BINARY => Self::Binary,
            _ => Self::Text(text),
        }
    }

    pub fn kind(&self) -> ColumnKind {
        match self {
            Self::Boolean => ColumnKind::Boolean,
            Self::Integer { is_unsigned: true, is_big: true }
            | Self::Bit { is_big: true }
            | Self::Decimal { .. } => ColumnKind::Decimal,
            Self::Integer { .. } | Self::Bit { .. } | Self::Year => ColumnKind::Integer,
            Self::Float | Self::Double => ColumnKind::Float,
            Self::Date => ColumnKind::Date,
            Self::DateTime | Self::Timestamp => ColumnKind::Timestamp,
            Self::Text(_) => ColumnKind::Text,
            Self::Time
            | Self::Enum(..)
            | Self::Set(..)
            | Self::Uuid
            | Self::Inet4
            | Self::Inet6 => ColumnKind::Label,
            Self::Json(_) => ColumnKind::Json,
            Self::Binary | Self::Opaque => ColumnKind::Binary,
        }
    }

    pub fn collation(&self) -> Option<&Collation> {
        match self {
            Self::Text(collation) | Self::Enum(collation, _) | Self::Set(collation, _) => {
                Some(collation)
            }
            _ => None,
        }
    }

    pub fn is_unsigned(&self) -> bool {
        match self {
            Self::Integer { is_unsigned, .. } => *is_unsigned,
            _ => matches!(self, Self::Bit { .. } | Self::Year | Self::Enum(..) | Self::Set(..)),
        }
    }
}

/// A label as the catalog quotes it.
fn label(quoted: &str) -> String {
    let (mut letters, mut label) = (quoted[1..quoted.len() - 1].chars(), String::new());
    while let Some(letter) = letters.next() {
        label.extend(match letter {
            '\'' => letters.next(),
            '\\' => letters.next().map(|escaped| match escaped {
                '0' => '\0',
                'n' => '\n',
                'r' => '\r',
                other => other,
            }),
            _ => Some(letter),
        });
    }
    label
}
