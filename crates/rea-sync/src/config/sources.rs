//! The `[source.NAME]` tables.

use std::path::Path;

use super::read::{expand, named};
use super::section::Section;
use super::{ConfigError, Location, SourceConfig, Text};

pub(super) fn sources(top: &Section<'_>, folder: &Path) -> Result<Vec<SourceConfig>, ConfigError> {
    let parse = |url: &Text| {
        Location::parse(&expand(url.clone())?.text, folder).map_err(|problem| url.error(problem))
    };
    let mut sources: Vec<SourceConfig> = Vec::new();
    for section in named(top, "source")? {
        section.allow_only(&["url", "read_url"])?;
        let url = section.required_text("url", "sqlite:shop.db")?;
        let mut location = parse(&url)?;
        if let Some(url) = section.text("read_url")? {
            location = location.with_replica(parse(&url)?).map_err(|problem| url.error(problem))?;
        }
        let is_twin = |other: &&SourceConfig| other.location.to_string() == location.to_string();
        if let Some(twin) = sources.iter().find(is_twin) {
            return Err(url.error(format!(
                "source `{}` is the same database; use that one for all its indexes",
                twin.name
            )));
        }
        sources.push(SourceConfig { name: section.name.text, location });
    }
    Ok(sources)
}
