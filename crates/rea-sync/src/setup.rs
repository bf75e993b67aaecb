//! The only changes that rea makes to a database's schema: shown first, then applied.

use std::fmt;
use std::sync::Arc;

use crate::config::{Config, SourceConfig};
use crate::data_dir::log_file;
use crate::error::Result;
use crate::index::Roster;
use crate::journal::{Journal, ROSTERS};
use crate::plan::Outline;
use crate::service::owners::require_whole_deployment;
use crate::source::{self, Source};

/// Statements for one database. It displays as SQL that the database's own shell accepts.
pub struct Script {
    source: SourceConfig,
    connection: Arc<dyn Source>,
    statements: Vec<String>,
}

impl Script {
    /// What each source still needs for the configured indexes. Every definition is checked first.
    pub async fn setup(config: &Config, keep_journal_mode: bool) -> Result<Vec<Self>> {
        require_whole_deployment(config).await?;
        let mut scripts = Vec::new();
        for source in config.used_sources() {
            let connection = source::connect(source, &config.name).await?;
            let mut outlines = Vec::new();
            for index in config.indexes_of(source) {
                let outline = Outline::new(&index.definition, index, &*connection)?;
                match &outline {
                    Outline::Tables(plan) => drop(connection.open_index(plan.clone()).await?),
                    Outline::Watch(watch) => drop(connection.open_watch(watch.clone()).await?),
                }
                outlines.push(outline);
            }
            // A generation from before an edit goes on, if the schema lets it.
            for index in &config.indexes {
                let log = log_file(&config.data_dir);
                let roster = Journal::peek::<Roster>(&log, ROSTERS, &index.name).await?;
                let earlier = roster.iter().flat_map(Roster::members).map(|it| &it.definition);
                let own = earlier.filter(|definition| definition.source(index) == source.name);
                outlines.extend(
                    own.flat_map(|definition| Outline::new(definition, index, &*connection)),
                );
            }
            let watched = Outline::watched(&outlines);
            let statements = connection.setup_script(&watched, keep_journal_mode)?;
            scripts.push(Self { source: source.clone(), connection, statements });
        }
        Ok(scripts)
    }

    /// What removes this deployment's triggers and table from each source.
    pub async fn teardown(config: &Config) -> Result<Vec<Self>> {
        require_whole_deployment(config).await?;
        let mut scripts = Vec::new();
        for source in &config.sources {
            let connection = source::connect(source, &config.name).await?;
            scripts.push(Self {
                source: source.clone(),
                statements: connection.teardown_script()?,
                connection,
            });
        }
        Ok(scripts)
    }

    /// The source's name.
    pub fn source(&self) -> &str {
        &self.source.name
    }

    /// The statements, in order. There are none if there is nothing to do.
    pub fn statements(&self) -> &[String] {
        &self.statements
    }

    /// Runs the statements.
    pub async fn apply(&self) -> Result<()> {
        self.connection.apply(self.statements.clone()).await
    }
}

impl fmt::Display for Script {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "-- Source {}: {}", self.source.name, self.source.location)?;
        self.statements.iter().try_for_each(|statement| writeln!(f, "{statement};"))
    }
}
