//! Meilisearch. It has no aliases, so readers and writes both use the index `NAME`; another
//! generation can take its place by a swap. All that rea stores travels with an index through one.

mod keys;
mod query;
mod reader;
mod settings;
mod tasks;
mod writer;

use std::sync::Arc;

use async_trait::async_trait;
use reqwest::Method;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::engine::{Client, Engine, Field, Owner, Result, Writer, newer_format};
use super::{Expectation, IndexReader};
use keys::{FORMAT, Mark};
use settings::Settings;

pub(super) struct Meilisearch {
    index: Index,
    owner: Owner,
    own_settings: Option<Map<String, Value>>,
}

#[derive(Clone)]
struct Index {
    client: Client,
    name: String,
}

#[derive(Clone, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Description {
    /// Differs between indexes that have had the same name.
    created_at: String,
    primary_key: Option<String>,
}

impl Index {
    fn path(&self, rest: &str) -> String {
        format!("indexes/{}{rest}", self.name)
    }

    async fn describe(&self) -> Result<Option<Description>> {
        let answer = self.client.get(&self.path("")).await?;
        if answer.lacks_index() { Ok(None) } else { answer.read().map(Some) }
    }
}

impl Meilisearch {
    pub fn new(
        client: Client,
        name: String,
        owner: Owner,
        own_settings: Option<Map<String, Value>>,
    ) -> Self {
        Self { index: Index { client, name }, owner, own_settings }
    }

    /// The index, if there is one. Another's is refused.
    async fn find(&self) -> Result<Option<(Description, Owner)>> {
        let Index { client, name } = &self.index;
        let Some(found) = self.index.describe().await? else { return Ok(None) };
        let mark = found.primary_key.as_deref().and_then(Mark::parse);
        if let Some(mark) = mark.as_ref().filter(|mark| mark.format > FORMAT) {
            return Err(client.refused(newer_format(name, mark.format)));
        }
        let owner = mark.map(|mark| mark.owner);
        let claim = self.owner.require_deployment(owner.as_ref(), name);
        claim.map_err(|problem| client.refused(problem))?;
        Ok(owner.map(|owner| (found, owner)))
    }

    async fn create(&self) -> Result<Description> {
        let Index { client, name } = &self.index;
        let body = json!({ "uid": name, "primaryKey": keys::primary_key(&self.owner) });
        let fault =
            tasks::follow(client, tasks::uid(&client.post("indexes", &body).await?)?).await?;
        let reason = fault.map(|fault| fault.reason).unwrap_or_default();
        let failed = || client.unavailable(format!("`{name}` could not be created: {reason}"));
        Ok(self.find().await?.ok_or_else(failed)?.0)
    }
}

#[async_trait]
impl Engine for Meilisearch {
    async fn open(&self, expectation: &Expectation) -> Result<Box<dyn Writer>> {
        let index = &self.index;
        let found = match self.find().await? {
            None => self.create().await?,
            Some((found, owner)) => match self.owner.doubt(&owner, &index.name) {
                Some(doubt) if !expectation.vouches_for(&found.created_at) => {
                    return Err(index.client.refused(doubt));
                }
                _ => found,
            },
        };
        // What a killed process sent must count when the index is compared with its tables.
        let newest = tasks::newest_writes(index).await?.first().map(|task| task.uid);
        if let Some(task) = newest {
            tasks::follow(&index.client, task).await?;
        }
        let settings = Settings::new(&expectation.fields, self.own_settings.as_ref());
        settings.apply(index, expectation.applied_to(&found.created_at)).await?;
        let identity = format!("{} {}", found.created_at, settings.summary());
        let bookmark = expectation.bookmark.clone();
        let writer = writer::TaskWriter::open(index.clone(), found, identity, bookmark, newest);
        Ok(Box::new(writer.await?))
    }

    async fn check(&self, fields: &[Field]) -> Result<Vec<String>> {
        let (index, client) = (&self.index, &self.index.client);
        let found = self.find().await?;
        // Each body is refused, and so makes no task, once the key has been accepted.
        let calls = [
            (Method::POST, "indexes".into(), "indexes.create"),
            (Method::POST, index.path("/documents"), "documents.add"),
            (Method::POST, index.path("/documents/delete-batch"), "documents.delete"),
            (Method::POST, index.path("/documents/fetch"), "documents.get"),
            (Method::POST, index.path("/search"), "search"),
        ];
        for (method, path, action) in calls {
            let answer = client.send(method, &path, "application/json", b"{".into()).await?;
            answer.require_right(&format!("do `{action}`"))?;
        }
        client.get("tasks?limit=0").await?.require_right("do `tasks.get`")?;
        client.get(&index.path("/settings")).await?.require_right("do `settings.get`")?;
        Settings::new(fields, self.own_settings.as_ref()).check(index).await?;
        Ok(Vec::from_iter(found.and_then(|(_, owner)| self.owner.doubt(&owner, &index.name))))
    }

    fn reader(&self) -> Arc<dyn IndexReader> {
        Arc::new(reader::Reader(self.index.clone()))
    }
}
