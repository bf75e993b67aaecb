//! Text in a column's own character set, as the binlog holds it.

use encoding_rs::Encoding;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Charset {
    Utf8,
    /// `ucs2` too.
    Utf16 {
        is_little_endian: bool,
    },
    Utf32,
    Legacy(&'static Encoding),
}

impl Charset {
    pub fn named(name: &str) -> Option<Self> {
        Some(Self::Legacy(match name {
            "utf8mb4" | "utf8mb3" | "utf8" | "ascii" => return Some(Self::Utf8),
            "utf16" | "ucs2" => return Some(Self::Utf16 { is_little_endian: false }),
            "utf16le" => return Some(Self::Utf16 { is_little_endian: true }),
            "utf32" => return Some(Self::Utf32),
            "latin1" => encoding_rs::WINDOWS_1252,
            "latin2" => encoding_rs::ISO_8859_2,
            "latin5" => encoding_rs::WINDOWS_1254,
            "latin7" => encoding_rs::ISO_8859_13,
            "greek" => encoding_rs::ISO_8859_7,
            "hebrew" => encoding_rs::ISO_8859_8,
            "tis620" => encoding_rs::WINDOWS_874,
            "cp1250" => encoding_rs::WINDOWS_1250,
            "cp1251" => encoding_rs::WINDOWS_1251,
            "cp1256" => encoding_rs::WINDOWS_1256,
            "cp1257" => encoding_rs::WINDOWS_1257,
            "cp866" => encoding_rs::IBM866,
            "koi8r" => encoding_rs::KOI8_R,
            "koi8u" => encoding_rs::KOI8_U,
            "macroman" => encoding_rs::MACINTOSH,
            "gbk" | "gb2312" => encoding_rs::GBK,
            "gb18030" => encoding_rs::GB18030,
            "big5" => encoding_rs::BIG5,
            "sjis" | "cp932" => encoding_rs::SHIFT_JIS,
            "ujis" | "eucjpms" => encoding_rs::EUC_JP,
            "euckr" => encoding_rs::EUC_KR,
            _ => return None,
        }))
    }

    /// `None` unless `encode` gives these very bytes back, without which the row could not be found again.
    pub fn decode(self, bytes: &[u8]) -> Option<String> {
        match self {
            Self::Utf8 => str::from_utf8(bytes).ok().map(String::from),
            Self::Utf16 { is_little_endian } => {
                let (units, []) = bytes.as_chunks() else { return None };
                let read = if is_little_endian { u16::from_le_bytes } else { u16::from_be_bytes };
                char::decode_utf16(units.iter().copied().map(read)).map(Result::ok).collect()
            }
            Self::Utf32 => {
                let (units, []) = bytes.as_chunks() else { return None };
                units.iter().map(|unit| char::from_u32(u32::from_be_bytes(*unit))).collect()
            }
            Self::Legacy(encoding) => {
                let text = encoding.decode_without_bom_handling_and_without_replacement(bytes)?;
                (self.encode(&text)? == bytes).then(|| text.into())
            }
        }
    }

    pub fn encode(self, text: &str) -> Option<Vec<u8>> {
        Some(match self {
            Self::Utf8 => text.into(),
            Self::Utf16 { is_little_endian: true } => {
                text.encode_utf16().flat_map(u16::to_le_bytes).collect()
            }
            Self::Utf16 { .. } => text.encode_utf16().flat_map(u16::to_be_bytes).collect(),
            Self::Utf32 => {
                text.chars().flat_map(|letter| u32::from(letter).to_be_bytes()).collect()
            }
            Self::Legacy(encoding) => {
                let (bytes, _, is_lossy) = encoding.encode(text);
                (!is_lossy).then_some(bytes)?.into()
            }
        })
    }
}
