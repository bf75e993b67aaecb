//! One real index, as the engine describes it, and changing its mapping in place.

use std::collections::BTreeMap;

use reqwest::{Method, StatusCode};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::mapping::{Mapping, mapped_fields};
use crate::sink::engine::{Client, Owner, Result};

/// Covers `_meta.rea`, the `_rea` of documents, ids, versions and the write alias.
pub(super) const FORMAT: u64 = 1;

#[derive(Deserialize)]
pub(super) struct Generation {
    #[serde(skip)]
    pub name: String,
    pub aliases: Map<String, Value>,
    pub mappings: Value,
    settings: Map<String, Value>,
}

impl Generation {
    /// The index of this name, or those that this alias stands for.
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

    /// The mark goes last, so an update that was cut short is made again.
    pub async fn update(&self, client: &Client, mapping: &Mapping) -> Result<()> {
        if *self.mark() == mapping.mappings["_meta"]["rea"] {
            return Ok(());
        }
        let earlier = self.mark()["settings"].as_array().into_iter().flatten();
        let reset = earlier.filter_map(Value::as_str).map(|key| (key.to_owned(), Value::Null));
        let mut settings: Map<_, _> = reset.chain(mapping.settings.clone()).collect();
        settings.retain(|key, value| self.settings.get(key).unwrap_or(&Value::Null) != value);
        if !settings.is_empty() {
            self.put(client, "_settings", &settings.into()).await?;
        }
        self.put(client, "_mapping", &mapping.mappings).await?;

        let wanted = mapped_fields(&mapping.mappings);
        let mut kept: Vec<_> = mapped_fields(&self.mappings).into_iter().map(|f| f.name).collect();
        kept.retain(|name| wanted.iter().all(|field| field.name != *name));
        if !kept.is_empty() && !self.has(mapping) {
            tracing::warn!(
                "{}",
                client.about(format!(
                    "`{}` goes on mapping {}, as the engine removes no field; to be rid of them, \
                     delete that index, and rea loads it again",
                    self.name,
                    kept.join(", ")
                ))
            );
        }
        Ok(())
    }

    async fn put(&self, client: &Client, part: &str, body: &Value) -> Result<()> {
        let answer = client.json(Method::PUT, &format!("{}/{part}", self.name), body).await?;
        if answer.status == StatusCode::BAD_REQUEST {
            return Err(client.refused(format!(
                "the changed mapping cannot be applied to `{0}` ({1}); undo the change, or delete \
                 `{0}` in the engine, and rea loads it again with the new mapping",
                self.name,
                answer.fault().reason
            )));
        }
        answer.read::<Value>().map(drop)
    }
}
