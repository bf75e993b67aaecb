//! Trying a configuration against its databases and engines, without changing anything.

use std::sync::Arc;

use serde::Serialize;
use serde_json::value::RawValue;
use tokio::sync::Semaphore;

use crate::access;
use crate::config::{Config, IndexConfig, NO_SOURCE};
use crate::error::{Error, Result};
use crate::fleet;
use crate::index::Equipment;
use crate::plan::Outline;
use crate::reconcile::Condition;
use crate::sink::{Document, Field, shelf};
use crate::source::{self, IndexAccess, Source};
use crate::supply::Functions;
use crate::tenant::Tenant;

/// How many rows are tried in search of one that passes the index's `where`.
const SAMPLE_ROWS: usize = 1_000;

/// Each may have taken an owner its whole timeout.
const MAX_FAILURES: usize = 3;

/// What [`check`] found.
#[derive(Debug, Default, Serialize)]
pub struct CheckReport {
    /// What keeps an index from running, each with its fix.
    pub problems: Vec<Problem>,
    /// What would make things quicker or safer.
    pub advice: Vec<String>,
    /// The indexes whose definitions fit their databases.
    pub indexes: Vec<IndexCheck>,
}

/// Something that keeps an index from running.
#[derive(Debug, PartialEq, Eq, Serialize)]
pub struct Problem {
    /// The cause and the fix.
    pub message: String,
    /// Whether the fix is in the configuration, rather than in the database.
    pub is_in_configuration: bool,
}

/// An index whose definition fits its database.
#[derive(Debug, Serialize)]
pub struct IndexCheck {
    /// The index.
    pub name: String,
    /// One of its documents, unless none of the first rows gives one.
    pub sample: Option<Document>,
    /// Whether its documents are pushed or pulled.
    pub is_supplied: bool,
}

/// Connects to each source and sink, checks each definition and the setup, and builds a sample document.
pub async fn check(config: &Config) -> CheckReport {
    let mut report = CheckReport::default();
    let log = config.kafka.iter().map(|kafka| (kafka, fleet::journal_topic(config)));
    let publishing = config.used_sources().filter_map(|source| source.publishing.as_ref());
    for (kafka, topic) in log.chain(publishing.map(|to| (&to.kafka, to.topic.clone()))) {
        report.note(async { Ok(kafka.connect()?.partitions(&topic).await?) }.await);
    }
    for source in config.used_sources() {
        let Some(connection) = report.note(source::connect(source, &config.name).await) else {
            for index in config.indexes_of(source) {
                report.note(check_sink(config, index, &[]).await);
            }
            continue;
        };
        report.advice.extend(connection.advice());
        for index in config.indexes_of(source) {
            let outcome = report.check_index(config, &*connection, index).await;
            report.note(outcome);
        }
    }
    for index in config.indexes.iter().filter(|index| index.source() == NO_SOURCE) {
        let outcome = report.check_index(config, &*source::nowhere(), index).await;
        report.note(outcome);
    }
    report
}

impl CheckReport {
    fn note<T>(&mut self, outcome: Result<T>) -> Option<T> {
        let problem = |error: &Error| Problem {
            message: error.to_string(),
            is_in_configuration: matches!(error, Error::Invalid(_)),
        };
        self.problems.extend(
            outcome.as_ref().err().map(problem).filter(|problem| !self.problems.contains(problem)),
        );
        outcome.ok()
    }

    async fn check_index(
        &mut self,
        config: &Config,
        source: &dyn Source,
        index: &IndexConfig,
    ) -> Result<()> {
        let outline = Outline::new(&index.definition, index, source)?;
        self.note(Condition::of(index, outline.fields()));
        for obstacle in source.obstacles(&Outline::watched([&outline])) {
            self.note::<()>(Err(obstacle));
        }
        let mut advice =
            self.note(check_sink(config, index, &outline.fields()).await).unwrap_or_default();
        let equipment = Equipment::new(config, index, Tenant::new(None), &Functions::default())?;
        let (access, _) =
            access::open(&outline, source, &equipment, &Arc::new(Semaphore::new(1))).await?;
        advice.extend(access.advice.clone());
        let sample = match (&outline, &equipment.puller) {
            (Outline::Watch(_), None) => None,
            (Outline::Watch(_), Some(puller)) if !puller.lists() => {
                advice.push(
                    "without `ids_url` it has no full load, and cannot find what it has missed"
                        .into(),
                );
                puller.try_out().await.map(|()| None)?
            }
            _ => sample(&access, &mut advice).await?,
        };
        self.advice.extend(advice.iter().map(|advice| format!("index `{}`: {advice}", index.name)));
        let is_supplied = matches!(outline, Outline::Watch(_));
        self.indexes.push(IndexCheck { name: index.name.clone(), sample, is_supplied });
        Ok(())
    }
}

/// Returns advice.
async fn check_sink(config: &Config, index: &IndexConfig, fields: &[Field]) -> Result<Vec<String>> {
    Ok(shelf(config, index)?.check(fields).await?)
}

async fn sample(access: &IndexAccess, advice: &mut Vec<String>) -> Result<Option<Document>> {
    let mut failures = 0;
    for id in access.resolver.ids(None, SAMPLE_ROWS).await?.ids.into_iter().take(SAMPLE_ROWS) {
        let mut built = access.builder.build(std::slice::from_ref(&id)).await?;
        if let Some(failed) = built.failed.pop() {
            advice.extend(
                (failures == 0)
                    .then(|| format!("document {id:?} would be parked: {}", failed.reason)),
            );
            failures += 1;
        }
        if failures == MAX_FAILURES {
            break;
        }
        if let Some(doc) =
            built.writes.pop().and_then(|write| RawValue::from_string(write.json?).ok())
        {
            return Ok(Some(Document { id, doc }));
        }
    }
    Ok(None)
}
