//! OpenSearch and Elasticsearch, by the calls that they share.
//!
//! Readers use the alias `NAME`. Behind it is a generation, `name_rea1`, whose `_meta` says who
//! owns it. Writes go through a second alias: see `lease`.

mod blame;
mod generation;
mod lease;
mod mapping;
mod pipeline;
mod query;
mod reader;
mod writer;

use std::sync::Arc;

use async_trait::async_trait;
use reqwest::{Method, StatusCode};
use serde_json::{Map, Value, json};

use super::engine::{Client, Engine, Field, Owner, Result, Writer, newer_format};
use super::{Expectation, IndexReader};
use generation::{FORMAT, Generation};
use lease::{Epochs, Lease};
use mapping::Mapping;

pub(super) struct OpenSearch {
    client: Client,
    name: String,
    owner: Owner,
    own_mapping: Option<Map<String, Value>>,
    epochs: Arc<Epochs>,
}

impl OpenSearch {
    pub fn new(
        client: Client,
        name: String,
        owner: Owner,
        own_mapping: Option<Map<String, Value>>,
    ) -> Self {
        Self { client, name, owner, own_mapping, epochs: Arc::default() }
    }

    /// Always the same, so a request to create it may be repeated, or arrive late. An alias may have
    /// capitals, and an index may not.
    fn first_generation(&self) -> String {
        format!("{}_rea1", self.name.to_lowercase())
    }

    fn mapping(&self, fields: &[Field]) -> Result<Mapping> {
        Mapping::new(fields, self.own_mapping.as_ref(), &self.owner, &self.name)
            .map_err(|problem| self.client.refused(problem))
    }

    /// The generation that readers use, or one that has lost its alias. Another's is refused.
    async fn find(&self) -> Result<Option<(Generation, Owner)>> {
        for name in [&self.name, &self.first_generation()] {
            let mut found = Generation::all_behind(&self.client, name).await?;
            let Some(generation) = found.pop() else { continue };
            if let Some(format) = generation.format().filter(|format| *format > FORMAT) {
                return Err(self.client.refused(newer_format(name, format)));
            }
            // An index by the readers' name, even a copy of one of ours, leaves no room for the alias.
            let is_plain = found.is_empty() && generation.name != self.name;
            let owner = generation.owner(&self.name).filter(|_| is_plain);
            let claim = self.owner.require_deployment(owner.as_ref(), name);
            claim.map_err(|problem| self.client.refused(problem))?;
            return Ok(owner.map(|owner| (generation, owner)));
        }
        Ok(None)
    }

    async fn create(&self, mapping: &Mapping) -> Result<Generation> {
        let name = self.first_generation();
        let answer = self.client.json(Method::PUT, &name, &mapping.body()).await?;
        let fault = answer.fault();
        // A full cluster is a `validation_exception`.
        let may_pass = ["resource_already_exists_exception", "validation_exception"];
        if answer.status == StatusCode::BAD_REQUEST && !may_pass.contains(&fault.code.as_str()) {
            return Err(self.client.refused(mapping.unfit(&fault.reason)));
        }
        answer.read::<Value>()?;
        let created = self.find().await?.ok_or_else(|| answer.strange())?;
        Ok(created.0)
    }

    /// Each request is one that fails, or finds nothing, once it has passed the check of rights.
    async fn check_rights(&self, generation: &str, exists: bool) -> Result<()> {
        let (client, nothing) = (&self.client, json!({ "size": 0 }));
        if !exists {
            let impossible = json!({ "settings": { "number_of_shards": 0 } });
            let answer = client.json(Method::PUT, generation, &impossible).await?;
            answer.require_right(&format!("create `{generation}`"))?;
        }
        let unused = lease::alias(generation, 0);
        let action = json!({ "actions": [{ "remove": { "index": generation, "alias": unused } }] });
        client.post("_aliases", &action).await?.require_right("manage aliases")?;
        writer::require_right_to_write(client, &unused).await?;
        writer::refresh(client, &unused).await?.require_right("refresh")?;
        client.post(&format!("{}/_search", self.name), &nothing).await?.require_right("search")
    }
}

#[async_trait]
impl Engine for OpenSearch {
    async fn open(&self, expectation: &Expectation) -> Result<Box<dyn Writer>> {
        let mapping = self.mapping(&expectation.fields)?;
        let generation = match self.find().await? {
            None => self.create(&mapping).await?,
            Some((generation, owner)) => {
                if let Some(doubt) = self.owner.doubt(&owner, &self.name)
                    && !expectation.vouches_for(generation.uuid())
                {
                    return Err(self.client.refused(doubt));
                }
                self.epochs.require_latest(&self.client, &generation)?;
                generation.update(&self.client, &mapping).await?;
                generation
            }
        };
        let identity = format!("{} {}", generation.copy(), mapping.digest);
        let (epochs, bookmark) = (self.epochs.clone(), expectation.bookmark.clone());
        let lease = Lease::take(&self.client, &generation, &self.name, epochs, bookmark).await?;
        let writer = writer::BulkWriter::new(self.client.clone(), lease, identity, mapping.untyped);
        // What a killed process wrote must count when the index is compared with its tables.
        writer.refresh().await?;
        Ok(Box::new(writer))
    }

    async fn check(&self, fields: &[Field]) -> Result<Vec<String>> {
        let (mapping, found) = (self.mapping(fields)?, self.find().await?);
        let name = found.as_ref().map_or(self.first_generation(), |(found, _)| found.name.clone());
        self.check_rights(&name, found.is_some()).await?;
        // It takes a right on the cluster that rea does not otherwise need, so only a 400 counts.
        let template =
            json!({ "index_patterns": [name], "priority": i32::MAX, "template": mapping.body() });
        let answer = self.client.post("_index_template/_simulate", &template).await?;
        if answer.status == StatusCode::BAD_REQUEST {
            return Err(self.client.refused(mapping.unfit(&answer.fault().reason)));
        }
        let Some((generation, owner)) = found else {
            pipeline::require_all(&self.client, &mapping.settings, false).await?;
            return Ok(Vec::new());
        };
        generation.require_room_for(&self.client, &mapping)?;
        pipeline::require_all(&self.client, &generation.settings_with(&mapping), false).await?;
        let changed = (!generation.has(&mapping)).then(|| {
            format!("its mapping has changed; `rea run` applies it if `{name}` allows that")
        });
        Ok(self.owner.doubt(&owner, &self.name).into_iter().chain(changed).collect())
    }

    fn reader(&self) -> Arc<dyn IndexReader> {
        Arc::new(reader::Reader { client: self.client.clone(), name: self.name.clone() })
    }
}
