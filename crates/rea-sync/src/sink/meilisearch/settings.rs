//! The settings that an index should have: derived from its columns, under those of its `mapping` file.

use reqwest::{Method, StatusCode};
use serde_json::{Map, Value, json};

use super::keys::PART_FIELD;
use super::{Index, tasks};
use crate::plan::{ColumnKind, RESERVED_FIELD};
use crate::sink::SinkError;
use crate::sink::engine::{Field, Result, short_digest};

/// The default is 1,000, beyond which a search neither counts nor pages.
const MAX_TOTAL_HITS: usize = 1_000_000;
/// An update merges these with what they were, rather than replacing them.
const MERGED: [&str; 3] = ["faceting", "pagination", "typoTolerance"];
/// No version has a setting of this name.
const NO_SETTING: &str = "_rea";

pub(super) struct Settings(Map<String, Value>);

impl Settings {
    pub fn new(fields: &[Field], own: Option<&Map<String, Value>>) -> Self {
        use ColumnKind::{Binary, Boolean, Decimal, Float, Integer, Label, Text};
        // The order ranks them: prose first, and then the nearer to the top the better.
        let mut searchable: Vec<_> = fields.iter().filter(|field| field.kind != Binary).collect();
        searchable.sort_by_key(|field| (field.kind != Text, field.path.len()));
        let is_filterable =
            |field: &&Field| matches!(field.kind, Boolean | Integer | Decimal | Float | Label);
        let names = |fields: Vec<&Field>| fields.into_iter().map(Field::dotted).collect::<Value>();
        let mut settings = Map::from_iter([
            ("searchableAttributes".into(), names(searchable)),
            ("filterableAttributes".into(), names(fields.iter().filter(is_filterable).collect())),
            ("pagination".into(), json!({ "maxTotalHits": MAX_TOTAL_HITS })),
        ]);
        settings.extend(own.into_iter().flatten().map(|(key, value)| (key.clone(), value.clone())));
        if settings["filterableAttributes"].is_null() {
            settings["filterableAttributes"] = json!([]);
        }
        for (key, needed) in
            [("filterableAttributes", PART_FIELD), ("displayedAttributes", RESERVED_FIELD)]
        {
            if let Some(Value::Array(names)) = settings.get_mut(key) {
                names.push(needed.into());
            }
        }
        Self(settings)
    }

    /// A digest, and the settings' names: enough to undo them when they leave the file.
    pub fn summary(&self) -> String {
        let names: Vec<_> = self.0.keys().map(String::as_str).collect();
        format!("{} {}", short_digest(&json!(self.0).to_string()), names.join(" "))
    }

    /// `applied` is the summary of what this index was last given, if that is known.
    pub async fn apply(&self, index: &Index, applied: Option<&str>) -> Result<()> {
        if applied == Some(&self.summary()) {
            let found: Value = index.client.get(&index.path("/settings")).await?.read()?;
            let mut filterable = found["filterableAttributes"].as_array().into_iter().flatten();
            if filterable.any(|name| name == PART_FIELD) {
                return Ok(());
            }
        }
        let earlier = applied.unwrap_or_default().split(' ').skip(1);
        let undone = earlier.filter(|name| !self.0.contains_key(*name) || MERGED.contains(name));
        let undone: Map<_, _> = undone.map(|name| (name.into(), Value::Null)).collect();
        for settings in [&undone, &self.0].into_iter().filter(|settings| !settings.is_empty()) {
            let client = &index.client;
            let answer =
                client.json(Method::PATCH, &index.path("/settings"), &json!(settings)).await?;
            if answer.status == StatusCode::BAD_REQUEST {
                return Err(unfit(index, &answer.fault().reason));
            }
            if let Some(fault) = tasks::follow(client, tasks::uid(&answer)?).await? {
                return Err(
                    client.unavailable(format!("its settings were not applied: {}", fault.reason))
                );
            }
        }
        Ok(())
    }

    /// The engine reports the first mistake that it meets, so one is added at the end: nothing is applied.
    pub async fn check(&self, index: &Index) -> Result<()> {
        let mut body = json!(self.0).to_string();
        body.insert_str(body.len() - 1, &format!(",\"{NO_SETTING}\":0"));
        let path = index.path("/settings");
        let answer =
            index.client.send(Method::PATCH, &path, "application/json", body.into()).await?;
        answer.require_right("do `settings.update`")?;
        let reason = answer.fault().reason;
        if reason.contains(&format!("`{NO_SETTING}`")) {
            Ok(())
        } else {
            Err(unfit(index, &reason))
        }
    }
}

fn unfit(index: &Index, reason: &str) -> SinkError {
    index.client.refused(format!("the settings are refused ({reason}); correct the `mapping` file"))
}
