//! The ingest pipelines that an index names. While one is missing, no document can be written.

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Map, Value};

use crate::sink::engine::{Client, Result};

const SETTINGS: [&str; 2] = ["index.default_pipeline", "index.final_pipeline"];

/// Looking takes a right on the cluster that rea may lack. It then goes by `was_missed`: whether
/// the last write failed for want of a pipeline.
pub(super) async fn require_all(
    client: &Client,
    settings: &Map<String, Value>,
    was_missed: bool,
) -> Result<()> {
    let named = |key| Some((key, settings.get(key)?.as_str().filter(|name| *name != "_none")?));
    let mut unseen = Vec::new();
    for (key, name) in SETTINGS.map(named).into_iter().flatten() {
        let path = format!("_ingest/pipeline/{}", utf8_percent_encode(name, NON_ALPHANUMERIC));
        let (answer, pipeline) = (client.get(&path).await?, format!("`{name}` of `{key}`"));
        if answer.finds_nothing() {
            return Err(client.refused(missing(&pipeline)));
        }
        unseen.extend((!answer.status.is_success()).then_some(pipeline));
    }
    if was_missed && !unseen.is_empty() {
        return Err(client.refused(missing(&unseen.join(" or "))));
    }
    Ok(())
}

fn missing(pipeline: &str) -> String {
    format!("the ingest pipeline {pipeline} does not exist; create it, or remove that setting")
}
