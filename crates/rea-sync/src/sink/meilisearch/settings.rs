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
            (
                "searchableAttributes".into(),
                if fields.is_empty() { json!(["*"]) } else { names(searchable) },
            ),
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

    pub fn digest(&self) -> String {
        short_digest(json!(self.0).to_string())
    }

    /// Gives them to an index that has none yet. Of another, only what rea needs is restored.
    pub async fn ensure(&self, index: &Index, is_outdated: bool) -> Result<()> {
        let (client, path) = (&index.client, index.path("/settings"));
        let found: Value = client.get(&path).await?.read()?;
        let mut filterable = found["filterableAttributes"].as_array().cloned().unwrap_or_default();
        if filterable.contains(&PART_FIELD.into()) {
            return Ok(());
        }
        filterable.push(PART_FIELD.into());
        let settings =
            if is_outdated { json!({ "filterableAttributes": filterable }) } else { json!(self.0) };
        let answer = client.json(Method::PATCH, &path, &settings).await?;
        if answer.status == StatusCode::BAD_REQUEST {
            return Err(unfit(index, &answer.fault().reason));
        }
        match tasks::follow(client, tasks::uid(&answer)?).await? {
            None => Ok(()),
            Some(fault) => {
                Err(client.unavailable(format!("its settings were not applied: {}", fault.reason)))
            }
        }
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
