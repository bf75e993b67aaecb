//! An index whose owner builds the documents: how to ask for them, and which changes call for that.

use std::fmt;
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};
use std::time::Duration;

use reqwest::header::{HeaderMap, HeaderName, HeaderValue};
use url::{Position, Url};

use super::read::{expand, source_name};
use super::section::Section;
use super::{ConfigError, SourceConfig, Text};

type Result<T> = std::result::Result<T, ConfigError>;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
const SHORTEST_TIMEOUT: Duration = Duration::from_millis(10);
const DEFAULT_BATCH: usize = 100;
const DEFAULT_CONCURRENCY: usize = 4;

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Pull {
    /// `None` if the application supplies functions.
    pub api: Option<Api>,
    pub timeout: Duration,
    /// Ids to a call.
    pub batch: usize,
    pub concurrency: usize,
    /// Calls a second.
    pub rate: Option<NonZeroU32>,
    /// `None` without rules.
    pub source: Option<String>,
    pub watch: Vec<RuleConfig>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Api {
    pub url: Endpoint,
    pub ids_url: Option<Endpoint>,
    /// Marked as sensitive.
    pub headers: HeaderMap,
    pub ca_file: Option<PathBuf>,
}

/// It displays without its user, password and query, which may be secret.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Endpoint(pub Url);

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct RuleConfig {
    pub table: Text,
    /// With neither this nor a query, the table's primary key.
    pub key: Option<Vec<Text>>,
    pub keys_query: Option<Text>,
    pub columns: Option<Vec<Text>>,
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}", self.0.scheme(), &self.0[Position::BeforeHost..Position::AfterPath])
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

pub(super) fn pull(
    index: &Section<'_>,
    sources: &[SourceConfig],
    folder: &Path,
) -> Result<Option<Pull>> {
    let Some(section) = index.section("pull")? else { return Ok(None) };
    let pacing = ["timeout", "batch", "concurrency", "rate"];
    let api = if section.flag("function")? {
        section.allow_only(&[&["function"][..], &pacing].concat())?;
        None
    } else {
        section.allow_only(
            &[&["url", "ids_url", "headers", "ca_file", "function"][..], &pacing].concat(),
        )?;
        Some(api(&section, folder)?)
    };
    let watch = index.repeated("watch")?.iter().map(rule).collect::<Result<Vec<_>>>()?;
    if let Some(source) = index.text("source")?.filter(|_| watch.is_empty()) {
        return Err(source.error(format!(
            "nothing is watched in this source; add [[index.{}.watch]] with a `table`, or remove `source`",
            index.name.text
        )));
    }
    let count = |key, most| Ok(section.number(key, most)?.map(|number| number.get() as usize));
    Ok(Some(Pull {
        api,
        timeout: section.duration("timeout", SHORTEST_TIMEOUT)?.unwrap_or(DEFAULT_TIMEOUT),
        batch: count("batch", 10_000)?.unwrap_or(DEFAULT_BATCH),
        concurrency: count("concurrency", 256)?.unwrap_or(DEFAULT_CONCURRENCY),
        rate: section.number("rate", 1_000_000)?,
        source: (!watch.is_empty()).then(|| source_name(index, sources)).transpose()?,
        watch,
    }))
}

fn api(section: &Section<'_>, folder: &Path) -> Result<Api> {
    let mut headers = HeaderMap::new();
    let example = r#"{ Authorization = "Bearer ${TOKEN}" }"#;
    for (name, value) in section.pairs("headers", example)?.unwrap_or_default() {
        let parsed = HeaderName::try_from(&name.text).map_err(|_| {
            name.error("this cannot be a header's name; use letters, digits and `-`")
        })?;
        let mut secret = HeaderValue::try_from(expand(value.clone())?.text.trim())
            .map_err(|_| value.error(format!("the header `{parsed}` must be one line of text")))?;
        secret.set_sensitive(true);
        headers.insert(parsed, secret);
    }
    let url = endpoint(section.required_text("url", "http://listings/docs")?)?;
    let ids_url = section.text("ids_url")?.map(endpoint).transpose()?;
    let ca_file = section.text("ca_file")?.map(expand).transpose()?;
    let api = Api {
        url,
        ids_url,
        headers,
        ca_file: ca_file.as_ref().map(|file| folder.join(&file.text)),
    };
    match ca_file.filter(|_| !api.has_tls()) {
        Some(file) => Err(file.error("`ca_file` needs TLS; begin `url` with https://")),
        None => Ok(api),
    }
}

impl Api {
    pub fn has_tls(&self) -> bool {
        self.ids_url.iter().chain([&self.url]).any(|url| url.0.scheme() == "https")
    }
}

fn endpoint(text: Text) -> Result<Endpoint> {
    // A URL with `@` in its path was cut in its password, which would then be shown.
    let is_whole = |url: &Url| {
        matches!(url.scheme(), "http" | "https") && !url[Position::BeforePath..].contains('@')
    };
    let text = expand(text)?;
    Url::parse(&text.text).ok().filter(is_whole).map(Endpoint).ok_or_else(|| {
        text.error("this must be like http://HOST/PATH or https://HOST/PATH, with any `@` after the host written as %40")
    })
}

fn rule(section: &Section<'_>) -> Result<RuleConfig> {
    section.allow_only(&["table", "key", "keys_query", "columns"])?;
    let rule = RuleConfig {
        table: section.required_text("table", "listing")?,
        key: section
            .text("key")
            .map(|one| one.map(|one| vec![one]))
            .or_else(|_| section.list("key"))?,
        keys_query: section.text("keys_query")?,
        columns: section.list("columns")?,
    };
    match (&rule.key, &rule.keys_query) {
        (Some(_), Some(query)) => {
            Err(query.error("a rule has either `key` or `keys_query`; remove one"))
        }
        (Some(key), _) if key.is_empty() => {
            Err(rule.table.error("`key` is empty; name the column that holds the document's id"))
        }
        _ => Ok(rule),
    }
}
