//! OpenSearch and Elasticsearch, by the calls that they share.
//!
//! Readers use the alias `NAME`. Behind it is a generation, such as `name_rea1`, whose `_meta` says who
//! owns it. Writes go through a second alias: see `lease`.

mod blame;
mod bulk;
mod deputy;
mod generation;
mod lease;
mod mapping;
mod pipeline;
mod query;
mod reader;
mod shelf;
mod witnesses;
mod writer;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use reqwest::{Method, StatusCode};
use serde_json::{Map, Value, json};

use super::engine::{Client, Engine, Field, Owner, Result, Writer, generation_name, newer_format};
use super::{Expectation, Vouch};
use crate::lock;
use generation::{FORMAT, Generation};
use lease::{Epochs, Lease};
use mapping::Mapping;

pub(super) struct OpenSearch {
    client: Client,
    name: String,
    owner: Owner,
    own_mapping: Option<Map<String, Value>>,
    /// By generation.
    epochs: Mutex<BTreeMap<u32, Arc<Epochs>>>,
}

impl OpenSearch {
    pub fn new(
        client: Client,
        name: String,
        owner: Owner,
        own_mapping: Option<Map<String, Value>>,
    ) -> Self {
        Self { client, name, owner, own_mapping, epochs: Mutex::default() }
    }

    /// Always the same, so a request to create it may be repeated, or arrive late. An alias may have
    /// capitals, and an index may not.
    fn name_of(&self, generation: u32) -> String {
        generation_name(&self.name.to_lowercase(), generation)
    }

    fn mapping(&self, fields: &[Field]) -> Result<Mapping> {
        Mapping::new(fields, self.own_mapping.as_ref(), &self.owner, &self.name)
            .map_err(|problem| self.client.refused(problem))
    }

    /// Refuses another's index, which goes by `name` in the message.
    fn claim(&self, found: &Generation, name: &str, vouch: &Vouch) -> Result<()> {
        let claim = match found.format() {
            Some(format) if format > FORMAT => Err(newer_format(name, format)),
            _ => self.owner.claim(found.owner(&self.name).as_ref(), name, found.uuid(), vouch),
        };
        claim.map_err(|problem| self.client.refused(problem))
    }

    async fn find(&self, generation: u32, vouch: &Vouch) -> Result<Option<Generation>> {
        let name = self.name_of(generation);
        let found = Generation::all_behind(&self.client, &name).await?.pop();
        found.map(|found| self.claim(&found, &name, vouch).map(|()| found)).transpose()
    }

    async fn create(
        &self,
        generation: u32,
        mapping: &Mapping,
        vouch: &Vouch,
    ) -> Result<Generation> {
        let name = self.name_of(generation);
        let answer = self.client.json(Method::PUT, &name, &mapping.body()).await?;
        let fault = answer.fault();
        // A full cluster is a `validation_exception`.
        let may_pass = ["resource_already_exists_exception", "validation_exception"];
        if answer.status == StatusCode::BAD_REQUEST && !may_pass.contains(&fault.code.as_str()) {
            return Err(self.client.refused(mapping.unfit(&fault.reason)));
        }
        answer.read::<Value>()?;
        self.find(generation, vouch).await?.ok_or_else(|| answer.strange())
    }

    /// Each request is one that fails, or finds nothing, once it has passed the check of rights.
    async fn check_rights(&self, generation: &str) -> Result<()> {
        let (client, nothing) = (&self.client, json!({ "size": 0 }));
        let (never, impossible) =
            (self.name_of(0), json!({ "settings": { "number_of_shards": 0 } }));
        let answer = client.json(Method::PUT, &never, &impossible).await?;
        answer.require_right(&format!("create `{generation}`"))?;
        client.delete(&never).await?.require_right("delete old generations")?;
        let unused = lease::alias(generation, 0);
        let action = json!({ "actions": [{ "remove": { "index": generation, "alias": unused } }] });
        client.post("_aliases", &action).await?.require_right("manage aliases")?;
        bulk::require_right_to_write(client, &unused).await?;
        bulk::refresh(client, &unused).await?.require_right("refresh")?;
        client.post(&format!("{}/_search", self.name), &nothing).await?.require_right("search")
    }
}

#[async_trait]
impl Engine for OpenSearch {
    async fn open(&self, number: u32, expectation: &Expectation) -> Result<Box<dyn Writer>> {
        let Expectation { fields, bookmark, vouch } = expectation;
        let mapping = self.mapping(fields)?;
        let epochs = lock(&self.epochs).entry(number).or_default().clone();
        let generation = match self.find(number, vouch).await? {
            None => self.create(number, &mapping, vouch).await?,
            Some(generation) => generation,
        };
        epochs.require_latest(&self.client, &generation)?;
        let lease = Lease::take(&self.client, &generation, epochs, bookmark.clone()).await?;
        let is_outdated = !generation.has(&mapping);
        let writer = writer::BulkWriter::new(self, lease, &generation, fields, is_outdated);
        // What a killed process wrote must count when the index is compared with its tables.
        writer.refresh().await?;
        let reader = reader::Reader { client: self.client.clone(), name: generation.name };
        writer.witnesses.add(reader.own_ids(witnesses::CANDIDATES).await?.iter());
        Ok(Box::new(writer))
    }
}
