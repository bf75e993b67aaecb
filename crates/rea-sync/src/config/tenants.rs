//! The `[tenant.NAME]` tables: who may call, and how much each tenant's indexes may take.

use std::fmt;
use std::num::NonZeroU32;

use bytesize::ByteSize;

use super::read::{expand, named};
use super::section::Section;
use super::{ConfigError, Text};

type Result<T> = std::result::Result<T, ConfigError>;

const MIN_TOKEN_BYTES: usize = 16;
const DEFAULT_SHARE: Share = Share { disk: 1 << 30, memory: 256 << 20 };
const SMALLEST_SHARE: Share = Share { disk: 1_000_000, memory: 32_000_000 };
const MAX_REQUEST_BYTES: u64 = 64 << 20;
const DEFAULT_CONNECTIONS: NonZeroU32 = NonZeroU32::new(4).unwrap();
const DEFAULT_REQUESTS_PER_SECOND: NonZeroU32 = NonZeroU32::new(1_000).unwrap();
pub(crate) const DEFAULT_LOG_LINES: NonZeroU32 = NonZeroU32::new(120).unwrap();
/// No more can be open to one source.
pub(crate) const MAX_CONNECTIONS: u32 = 256;

/// A team whose indexes have tokens and budgets of their own.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TenantConfig {
    /// Its name.
    pub name: String,
    /// Opens its indexes, and no others.
    pub token: Option<Token>,
    /// The same, for reading only.
    pub read_token: Option<Token>,
    /// How many requests its tokens may make.
    pub requests_per_second: NonZeroU32,
    pub(crate) budget: Budget,
    backlog: Option<(u64, Text)>,
    memory: Option<(u64, Text)>,
}

/// A secret for `Authorization: Bearer`.
#[derive(Clone, PartialEq, Eq)]
pub struct Token(String);

/// What a tenant's indexes draw on together.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Budget {
    pub tenant: String,
    pub connections: NonZeroU32,
    pub log_lines_per_minute: NonZeroU32,
}

/// One index's even part of its tenant's bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Share {
    pub disk: u64,
    pub memory: u64,
}

impl Default for Share {
    fn default() -> Self {
        DEFAULT_SHARE
    }
}

impl Share {
    pub fn max_request_bytes(self) -> usize {
        (self.memory / 4).min(MAX_REQUEST_BYTES) as usize
    }
}

impl Token {
    /// `None` unless it is long enough, and fit for a header.
    pub fn new(text: &str) -> Option<Self> {
        let is_plain = text.trim().bytes().all(|byte| byte.is_ascii_graphic());
        (is_plain && text.trim().len() >= MIN_TOKEN_BYTES).then(|| Self(text.trim().into()))
    }

    /// The secret itself.
    pub fn reveal(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("(hidden)")
    }
}

/// `seen` has the tokens so far: one that two shared would open the wrong indexes.
pub(super) fn token(
    section: &Section<'_>,
    key: &str,
    seen: &mut Vec<Token>,
) -> Result<Option<Token>> {
    let Some(text) = section.text(key)?.map(expand).transpose()? else { return Ok(None) };
    let token = Token::new(&text.text).ok_or_else(|| {
        text.error(format!(
            "`{key}` must be at least {MIN_TOKEN_BYTES} plain characters, with no spaces"
        ))
    })?;
    if seen.contains(&token) {
        return Err(text.error(format!("this `{key}` is the same as another; give each its own")));
    }
    seen.push(token.clone());
    Ok(Some(token))
}

pub(super) fn tenants(top: &Section<'_>, tokens: &mut Vec<Token>) -> Result<Vec<TenantConfig>> {
    named(top, "tenant")?.iter().map(|section| tenant(section, tokens)).collect()
}

fn tenant(section: &Section<'_>, tokens: &mut Vec<Token>) -> Result<TenantConfig> {
    section.allow_only(&[
        "token",
        "read_token",
        "backlog",
        "memory",
        "connections",
        "requests_per_second",
        "log_lines_per_minute",
    ])?;
    let (name, number) = (section.name.text.clone(), |key| section.number(key, 1_000_000));
    Ok(TenantConfig {
        token: token(section, "token", tokens)?,
        read_token: token(section, "read_token", tokens)?,
        requests_per_second: number("requests_per_second")?.unwrap_or(DEFAULT_REQUESTS_PER_SECOND),
        budget: Budget {
            tenant: name.clone(),
            connections: section
                .number("connections", MAX_CONNECTIONS)?
                .unwrap_or(DEFAULT_CONNECTIONS),
            log_lines_per_minute: number("log_lines_per_minute")?.unwrap_or(DEFAULT_LOG_LINES),
        },
        backlog: size(section, "backlog")?,
        memory: size(section, "memory")?,
        name,
    })
}

fn size(section: &Section<'_>, key: &str) -> Result<Option<(u64, Text)>> {
    let read = |text: Text| match text.text.trim().parse::<ByteSize>() {
        Ok(size) => Ok((size.as_u64(), text)),
        Err(_) => Err(text
            .error(format!("`{key}` must be a size with its unit, such as \"500MB\" or \"2GiB\""))),
    };
    section.text(key)?.map(read).transpose()
}

impl TenantConfig {
    /// For each of this many indexes.
    pub(super) fn share(&self, indexes: usize) -> Result<Share> {
        let part = |whole: &Option<(u64, Text)>, default: u64, smallest: u64| match whole {
            None => Ok(default),
            Some((bytes, _)) if bytes / indexes as u64 >= smallest => Ok(bytes / indexes as u64),
            Some((_, text)) => Err(text.error(format!(
                "each index needs {} MB of this, and tenant `{}` has {indexes}; raise it",
                smallest / 1_000_000,
                self.name
            ))),
        };
        Ok(Share {
            disk: part(&self.backlog, DEFAULT_SHARE.disk, SMALLEST_SHARE.disk)?,
            memory: part(&self.memory, DEFAULT_SHARE.memory, SMALLEST_SHARE.memory)?,
        })
    }
}
