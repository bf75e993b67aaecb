//! Trying a configuration against its databases and engines, without changing anything.

use std::sync::Arc;

use serde::Serialize;
use serde_json::value::RawValue;

use crate::config::{Config, IndexConfig};
use crate::error::{Error, Result};
use crate::plan::Plan;
use crate::reconcile::Condition;
use crate::sink::{Document, Field, shelf};
use crate::source::{self, IndexAccess, Source};
use crate::value::id_of;

/// How many rows are tried in search of one that passes the index's `where`.
const SAMPLE_ROWS: usize = 1_000;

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
}

/// Connects to each source and sink, checks each definition and the setup, and builds a sample document.
pub async fn check(config: &Config) -> CheckReport {
    let mut report = CheckReport::default();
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
        let plan = Arc::new(Plan::new(&index.definition, source.catalog())?);
        self.note(Condition::of(index, &plan));
        for obstacle in source.obstacles(&Plan::watched([&*plan])) {
            self.note::<()>(Err(obstacle));
        }
        let of_sink = self.note(check_sink(config, index, &Field::all_of(&plan.root)).await);
        let access = source.open_index(plan).await?;
        let mut advice = [access.advice.clone(), of_sink.unwrap_or_default()].concat();
        let sample = sample(&access, &mut advice).await?;
        self.advice.extend(advice.iter().map(|advice| format!("index `{}`: {advice}", index.name)));
        self.indexes.push(IndexCheck { name: index.name.clone(), sample });
        Ok(())
    }
}

/// Returns advice.
async fn check_sink(config: &Config, index: &IndexConfig, fields: &[Field]) -> Result<Vec<String>> {
    Ok(shelf(config, index)?.check(fields).await?)
}

async fn sample(access: &IndexAccess, advice: &mut Vec<String>) -> Result<Option<Document>> {
    let mut has_failed = false;
    for row in access.resolver.keys(None, SAMPLE_ROWS).await? {
        let id = id_of(&row.values);
        let mut built = access.builder.build(std::slice::from_ref(&id)).await?;
        if let Some(failed) =
            built.failed.pop().filter(|_| !std::mem::replace(&mut has_failed, true))
        {
            advice.push(format!("document {id:?} would be parked: {}", failed.reason));
        }
        if let Some(doc) =
            built.writes.pop().and_then(|write| RawValue::from_string(write.json?).ok())
        {
            return Ok(Some(Document { id, doc }));
        }
    }
    Ok(None)
}
