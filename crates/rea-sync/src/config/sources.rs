//! The `[source.NAME]` tables.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use rea_log::kafka::Kafka;
use serde::{Deserialize, Serialize};

use super::kafka::{ACCESS, choice, cluster};
use super::read::{expand, named};
use super::section::Section;
use super::{ConfigError, Definition, IndexConfig, Location, SourceConfig, Text};

type Result<T> = std::result::Result<T, ConfigError>;

const FORMATS: [(&str, Format); 4] = [
    ("canal", Format::Canal),
    ("debezium", Format::Debezium),
    ("maxwell", Format::Maxwell),
    ("rea", Format::Rea),
];
const MAX_TOPIC_BYTES: usize = 249;

/// Row changes that another program writes to Kafka.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Messages {
    pub kafka: Kafka,
    pub topics: BTreeSet<String>,
    pub format: Format,
    /// Without a database: the tables that indexes are built of, each with the fields that they name.
    pub mirrored: BTreeMap<String, BTreeSet<String>>,
}

/// Stored in the log, so its variants keep their order.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Format {
    Canal,
    Debezium,
    Maxwell,
    Rea,
}

/// Where a source's row changes go, for other consumers.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Publishing {
    pub kafka: Kafka,
    pub topic: String,
}

pub(super) fn sources(top: &Section<'_>, folder: &Path) -> Result<Vec<SourceConfig>> {
    let mut sources: Vec<SourceConfig> = Vec::new();
    for section in named(top, "source")? {
        section.allow_only(&["url", "read_url", "changes", "publish"])?;
        let messages =
            section.section("changes")?.map(|section| messages(&section, folder)).transpose()?;
        let publishing =
            section.section("publish")?.map(|section| publishing(&section, folder)).transpose()?;
        if messages.is_some() && publishing.is_some() {
            return Err(section
                .name
                .error("its changes are in Kafka already; remove `publish`, or `changes`"));
        }
        let location = match &messages {
            Some(Messages { topics, .. })
                if section.text("url")?.or(section.text("read_url")?).is_none() =>
            {
                Location::Topics(topics.clone())
            }
            _ => database(&section, &sources, folder)?,
        };
        sources.push(SourceConfig { name: section.name.text, location, messages, publishing });
    }
    Ok(sources)
}

fn database(section: &Section<'_>, others: &[SourceConfig], folder: &Path) -> Result<Location> {
    let parse = |url: &Text| {
        Location::parse(&expand(url.clone())?.text, folder).map_err(|problem| url.error(problem))
    };
    let url = section.required_text("url", "sqlite:shop.db")?;
    let mut location = parse(&url)?;
    if let Some(url) = section.text("read_url")? {
        location = location.with_replica(parse(&url)?).map_err(|problem| url.error(problem))?;
    }
    match others.iter().find(|other| other.location.to_string() == location.to_string()) {
        Some(twin) => Err(url.error(format!(
            "source `{}` is the same database; use that one for all its indexes",
            twin.name
        ))),
        None => Ok(location),
    }
}

fn topic(name: Text) -> Result<String> {
    let name = expand(name)?;
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    if (1..=MAX_TOPIC_BYTES).contains(&name.text.len()) && name.text.bytes().all(is_plain) {
        return Ok(name.text);
    }
    Err(name.error(format!(
        "{:?} cannot be a topic; use ASCII letters, digits, `.`, `_` or `-`",
        name.text
    )))
}

fn messages(section: &Section<'_>, folder: &Path) -> Result<Messages> {
    section.allow_only(&[&["brokers", "topic", "topics", "format"][..], &ACCESS].concat())?;
    let topics = match section.list("topics")?.filter(|topics| !topics.is_empty()) {
        Some(topics) => topics.into_iter().chain(section.text("topic")?).collect(),
        None => vec![section.required_text("topic", "canal.shop")?],
    };
    section.required_text("format", "canal")?;
    Ok(Messages {
        kafka: cluster(section, "brokers", folder)?,
        topics: topics.into_iter().map(topic).collect::<Result<_>>()?,
        format: choice(section, "format", &FORMATS)?.expect("it is required"),
        mirrored: BTreeMap::new(),
    })
}

fn publishing(section: &Section<'_>, folder: &Path) -> Result<Publishing> {
    section.allow_only(&[&["brokers", "topic", "partitions"][..], &ACCESS].concat())?;
    let topic = topic(section.required_text("topic", "shop.changes")?)?;
    Ok(Publishing { kafka: cluster(section, "brokers", folder)?, topic })
}

/// Tells each source that has no database which tables it must keep. An index that takes all of a row
/// is left with no fields, since nobody knows their names yet.
pub(super) fn note_mirrored(
    sources: &mut [SourceConfig],
    indexes: &mut [IndexConfig],
) -> Result<()> {
    for index in indexes {
        let source = sources.iter_mut().find(|source| source.name == index.source());
        let Some(SourceConfig {
            name,
            location: Location::Topics(_),
            messages: Some(messages),
            ..
        }) = source
        else {
            continue;
        };
        let needs_sql = |at: &Text, what: &str| {
            Err(at.error(format!("{what} needs a database; give source `{name}` a `url`")))
        };
        let Definition::Tables { root, .. } = &mut index.definition else {
            let rule = index.pull.iter().flat_map(|pull| &pull.watch).next();
            rule.map_or(Ok(()), |rule| needs_sql(&rule.table, "`watch`"))?;
            continue;
        };
        if let Some(relation) = root.relations.first() {
            return needs_sql(&relation.name, "a relation");
        } else if let Some(sql) = root.filter.as_ref().or(root.computed.first().map(|(_, sql)| sql))
        {
            return needs_sql(sql, "SQL");
        } else if root.fields.as_ref().is_some_and(Vec::is_empty) {
            return Err(root.table.error("`fields` is empty; name some, or remove it to take all"));
        }
        let fields = root.fields.get_or_insert_default().iter().map(|field| field.text.clone());
        messages.mirrored.entry(root.table.text.clone()).or_default().extend(fields);
    }
    Ok(())
}
