//! The `[sink.NAME]` tables, and the settings by which an index uses one.

use std::fmt;
use std::path::{Path, PathBuf};

use percent_encoding::percent_decode_str;
use serde_json::{Map, Value};
use url::{Position, Url};

use super::read::{expand, named, one_of};
use super::section::Section;
use super::{ConfigError, Text};
use crate::error::suggest;
use crate::sink::engine::generation_in;

type Result<T> = std::result::Result<T, ConfigError>;

const KINDS: [(&str, EngineKind); 3] = [
    ("opensearch", EngineKind::OpenSearch),
    ("elasticsearch", EngineKind::OpenSearch),
    ("meilisearch", EngineKind::Meilisearch),
];

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct SinkConfig {
    pub name: String,
    pub kind: EngineKind,
    /// Without user, password and a final `/`, so it may be shown.
    pub url: String,
    pub credentials: Option<Credentials>,
    pub ca_file: Option<PathBuf>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum EngineKind {
    /// Elasticsearch too.
    OpenSearch,
    Meilisearch,
}

#[derive(Clone, PartialEq)]
pub(crate) enum Credentials {
    Password { user: String, password: String },
    Key(String),
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("(hidden)")
    }
}

/// The engine that an index is kept in.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Placement {
    pub sink: SinkConfig,
    /// The content of the index's `mapping` file.
    pub mapping: Option<Map<String, Value>>,
}

pub(super) fn sinks(top: &Section<'_>, folder: &Path) -> Result<Vec<SinkConfig>> {
    named(top, "sink")?.iter().map(|section| sink(section, folder)).collect()
}

fn sink(section: &Section<'_>, folder: &Path) -> Result<SinkConfig> {
    section.allow_only(&["kind", "url", "api_key", "ca_file"])?;
    let kind = section.required_text("kind", "opensearch")?;
    let Some(&(_, kind)) = KINDS.iter().find(|(name, _)| name.eq_ignore_ascii_case(&kind.text))
    else {
        let fix = suggest(&kind.text, KINDS.map(|(name, _)| name));
        return Err(kind.error(format!("there is no kind of sink `{}`; {fix}", kind.text)));
    };
    let (url, mut credentials) =
        address(&expand(section.required_text("url", "http://localhost:9200")?)?)?;
    if let Some(key) = section.text("api_key")?.map(expand).transpose()? {
        let text = key.text.trim();
        if credentials.is_some() {
            return Err(key.error("`url` has a user too; keep either that or `api_key`"));
        }
        if text.is_empty() || text.chars().any(char::is_control) {
            return Err(key.error("`api_key` must be one line of text; remove it if there is none"));
        }
        credentials = Some(Credentials::Key(text.into()));
    }
    let ca_file = section.text("ca_file")?.map(expand).transpose()?;
    if let Some(file) = ca_file.as_ref().filter(|_| !url.starts_with("https:")) {
        return Err(file.error("`ca_file` needs TLS; begin `url` with https://"));
    }
    let ca_file = ca_file.map(|file| folder.join(file.text));
    Ok(SinkConfig { name: section.name.text.clone(), kind, url, credentials, ca_file })
}

/// The error leaves out the URL, for its password.
fn address(text: &Text) -> Result<(String, Option<Credentials>)> {
    // A URL with `@` after its host was cut in its password, and its other parts hold the rest of that.
    let is_whole = |url: &Url| {
        matches!(url.scheme(), "http" | "https")
            && !url[Position::BeforePath..].contains(['@', '?', '#'])
    };
    let url = Url::parse(&text.text).ok().filter(is_whole).ok_or_else(|| {
        text.error(
            "`url` must be like http://HOST:PORT or https://USER:PASSWORD@HOST:PORT, with any `/`, \
             `?`, `#` or `%` in the password percent-encoded",
        )
    })?;
    let decode = |part: &str| percent_decode_str(part).decode_utf8_lossy().into_owned();
    let credentials =
        (!url.username().is_empty() || url.password().is_some()).then(|| Credentials::Password {
            user: decode(url.username()),
            password: decode(url.password().unwrap_or_default()),
        });
    let place = url[Position::BeforeHost..].trim_end_matches('/');
    Ok((format!("{}://{place}", url.scheme()), credentials))
}

/// `None` for the embedded index.
pub(super) fn placement(
    index: &Section<'_>,
    sinks: &[SinkConfig],
    folder: &Path,
    files: &mut Vec<PathBuf>,
) -> Result<Option<Placement>> {
    let file = index.text("mapping")?.map(expand).transpose()?;
    files.extend(file.iter().map(|file| folder.join(&file.text)));
    let Some(name) = index.text("sink")? else {
        let unused = "the embedded index takes no `mapping`; remove it, or name a `sink`";
        return file.map_or(Ok(None), |file| Err(file.error(unused)));
    };
    let sink = one_of(sinks, |sink| &sink.name, "sink", &name)?.clone();
    if sink.kind == EngineKind::OpenSearch && index.name.text.starts_with(['_', '-']) {
        return Err(index.name.error(format!(
            "sink `{}` takes no index whose name begins with `_` or `-`; rename it",
            sink.name
        )));
    }
    if generation_in(&index.name.text.to_lowercase()).is_some() {
        return Err(index.name.error(
            "a name that ends in `_rea` and a number is that of another index's generation; rename it",
        ));
    }
    let read = |file: Text| {
        mapping(&folder.join(&file.text), sink.kind)
            .map_err(|problem| file.error(format!("the mapping {} {problem}", file.text)))
    };
    Ok(Some(Placement { mapping: file.map(read).transpose()?, sink }))
}

fn mapping(path: &Path, kind: EngineKind) -> std::result::Result<Map<String, Value>, String> {
    let text = std::fs::read_to_string(path).map_err(|error| {
        format!("cannot be read: {error}; name a file of JSON in UTF-8, relative to this one")
    })?;
    let mapping: Map<_, _> = serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .map_err(|error| format!("is not a JSON object: {error}"))?;
    if kind == EngineKind::Meilisearch {
        return Ok(mapping);
    }
    let is_part = |(key, value): (&String, &Value)| {
        matches!(key.as_str(), "settings" | "mappings") && value.is_object()
    };
    if !mapping.iter().all(is_part) {
        return Err(r#"must be like {"settings": {…}, "mappings": {"properties": {…}}}"#.into());
    }
    let mappings = mapping.get("mappings").unwrap_or(&Value::Null);
    let is_object = |key: &&str| mappings.get(key).is_none_or(Value::is_object);
    if let Some(key) = ["properties", "_meta"].iter().find(|key| !is_object(key)) {
        return Err(format!("must have an object as `{key}`"));
    }
    // The engine takes a boolean as text too.
    let is = |value: &Value, flag: bool| {
        value.as_bool().or_else(|| value.as_str()?.parse().ok()) == Some(flag)
    };
    if is(&mappings["_source"]["enabled"], false) {
        return Err("turns `_source` off, which documents are read back from; remove that".into());
    }
    let filters = |key: &&str| {
        let paths = &mappings["_source"][key];
        !paths.is_null() && paths.as_array().is_none_or(|paths| !paths.is_empty())
    };
    if let Some(key) = ["includes", "excludes"].into_iter().find(filters) {
        return Err(format!(
            "has `_source.{key}`, but documents are read back whole from `_source`; remove that, \
             and choose fields with `fields`"
        ));
    }
    if is(&mappings["_routing"]["required"], true) {
        return Err("sets `_routing.required`, but rea routes by id alone; remove that".into());
    }
    Ok(mapping)
}
