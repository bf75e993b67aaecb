//! One real index, as the engine describes it, and changing its mapping in place.

use std::collections::BTreeMap;

use reqwest::{Method, StatusCode};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::mapping::{Mapping, conflict, mapped_fields};
use crate::sink::SinkError;
use crate::sink::engine::{Client, Owner, Result};

/// Covers `_meta.rea`, the `_rea` of documents, ids, versions and the write alias.
pub(super) const FORMAT: u64 = 1;
/// Settings, and groups of them, that an open index cannot change.
const STATIC_SETTINGS: [&str; 13] = [
    "index.analysis.",
    "index.codec",
    "index.knn",
    "index.load_fixed_bitset_filters_eagerly",
    "index.number_of_routing_shards",
    "index.number_of_shards",
    "index.replication.type",
    "index.routing_partition_size",
    "index.shard.check_on_startup",
    "index.similarity.",
    "index.soft_deletes.enabled",
    "index.sort.",
    "index.store.type",
];

#[derive(Deserialize)]
pub(super) struct Generation {
    #[serde(skip)]
    pub name: String,
    pub aliases: Map<String, Value>,
    pub mappings: Value,
    pub settings: Map<String, Value>,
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

    fn is_marked_as(&self, mapping: &Mapping) -> bool {
        *self.mark() == mapping.mappings["_meta"]["rea"]
    }

    /// What `update` would set; null resets.
    fn changed_settings(&self, mapping: &Mapping) -> Map<String, Value> {
        if self.is_marked_as(mapping) {
            return Map::new();
        }
        let earlier = self.mark()["settings"].as_array().into_iter().flatten();
        let reset = earlier.filter_map(Value::as_str).map(|key| (key.to_owned(), Value::Null));
        let mut settings: Map<_, _> = reset.chain(mapping.settings.clone()).collect();
        settings.retain(|key, value| self.settings.get(key).unwrap_or(&Value::Null) != value);
        settings
    }

    /// Its settings as they would be after `update`.
    pub fn settings_with(&self, mapping: &Mapping) -> Map<String, Value> {
        self.settings.clone().into_iter().chain(self.changed_settings(mapping)).collect()
    }

    /// Fails where `update` is known to, and asks the engine nothing, as that has no dry run.
    pub fn require_room_for(&self, client: &Client, mapping: &Mapping) -> Result<()> {
        if self.is_marked_as(mapping) {
            return Ok(());
        }
        let is_static = |key: &&String| {
            let covers = |name: &&str| key == name || name.ends_with('.') && key.starts_with(name);
            STATIC_SETTINGS.iter().any(covers)
        };
        let changed = self.changed_settings(mapping);
        let setting = changed.keys().find(is_static).map(|key| format!("`{key}` is static"));
        let reason = setting.or_else(|| conflict(&self.mappings, &mapping.mappings));
        reason.map_or(Ok(()), |reason| Err(self.unchangeable(client, &reason)))
    }

    fn unchangeable(&self, client: &Client, reason: &str) -> SinkError {
        client.refused(format!(
            "the changed mapping cannot be applied to `{0}` ({reason}); undo the change, or delete \
             `{0}` in the engine, and rea loads it again with the new mapping",
            self.name
        ))
    }

    /// The mark goes last, so an update that was cut short is made again.
    pub async fn update(&self, client: &Client, mapping: &Mapping) -> Result<()> {
        if self.is_marked_as(mapping) {
            return Ok(());
        }
        let settings = self.changed_settings(mapping);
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
            return Err(self.unchangeable(client, &answer.fault().reason));
        }
        answer.read::<Value>().map(drop)
    }
}
