//! One real index, as the engine describes it.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Map, Value};

use super::mapping::Mapping;
use crate::sink::engine::{Client, Owner, Result};

/// Covers `_meta.rea`, the `_rea` of documents, ids, versions and the write alias.
pub(super) const FORMAT: u64 = 1;

#[derive(Deserialize)]
pub(super) struct Generation {
    #[serde(skip)]
    pub name: String,
    pub aliases: Map<String, Value>,
    pub mappings: Value,
    pub settings: Map<String, Value>,
}

impl Generation {
    /// The index of this name, or those that this alias or pattern stands for.
    pub async fn all_behind(client: &Client, name: &str) -> Result<Vec<Self>> {
        let answer = client.get(&format!("{name}?flat_settings=true")).await?;
        if answer.lacks_index() {
            return Ok(Vec::new());
        }
        let by_name: BTreeMap<String, Self> = answer.read()?;
        Ok(by_name.into_iter().map(|(name, found)| Self { name, ..found }).collect())
    }

    /// Differs between indexes that have had the same name.
    pub fn uuid(&self) -> &str {
        self.settings.get("index.uuid").and_then(Value::as_str).unwrap_or(&self.name)
    }

    /// Also differs once a snapshot has been restored over the index, which keeps its `uuid`.
    pub fn copy(&self) -> String {
        let history = self.settings.get("index.history.uuid").and_then(Value::as_str);
        format!("{} {}", self.uuid(), history.unwrap_or("original"))
    }

    fn mark(&self) -> &Value {
        &self.mappings["_meta"]["rea"]
    }

    pub fn format(&self) -> Option<u64> {
        self.mark()["format"].as_u64()
    }

    /// `None` unless rea created it for the index of this name.
    pub fn owner(&self, index: &str) -> Option<Owner> {
        let text = |key: &str| self.mark()[key].as_str().map(String::from);
        (text("index")? == index)
            .then_some(Owner { deployment: text("deployment")?, database: text("database")? })
    }

    pub fn has(&self, mapping: &Mapping) -> bool {
        self.mark()["mapping"] == mapping.digest
    }
}
