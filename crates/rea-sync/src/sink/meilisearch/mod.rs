//! Meilisearch. It has no aliases, so the generation that readers use is the index `NAME` itself,
//! and another takes its place by a swap.

mod keys;
mod place;
mod query;
mod reader;
mod settings;
mod shelf;
mod tasks;
mod writer;

use async_trait::async_trait;
use reqwest::StatusCode;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::engine::{
    Client, Engine, Owner, Result, Writer, generation_in, generation_name, newer_format,
};
use super::{Expectation, SinkError, Vouch};
use keys::{FORMAT, Mark};
use place::Places;
use settings::Settings;

pub(super) struct Meilisearch {
    /// By the readers' name.
    index: Index,
    owner: Owner,
    own_settings: Option<Map<String, Value>>,
    places: Places,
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

#[derive(Deserialize)]
struct Listed {
    uid: String,
    #[serde(flatten)]
    description: Description,
}

impl Index {
    fn named(&self, name: &str) -> Self {
        Self { client: self.client.clone(), name: name.into() }
    }

    fn path(&self, rest: &str) -> String {
        format!("indexes/{}{rest}", self.name)
    }

    async fn describe(&self) -> Result<Option<Description>> {
        let answer = self.client.get(&self.path("")).await?;
        if answer.lacks_index() { Ok(None) } else { answer.read().map(Some) }
    }

    async fn create(&self, mark: &Mark) -> Result<Description> {
        let (Self { client, name }, primary_key) = (self, mark.primary_key());
        let body = json!({ "uid": name, "primaryKey": primary_key });
        let fault =
            tasks::follow(client, tasks::uid(&client.post("indexes", &body).await?)?).await?;
        let reason = fault.map(|fault| fault.reason).unwrap_or_default();
        let created = self.describe().await?.filter(|it| it.primary_key == Some(primary_key));
        created
            .ok_or_else(|| client.unavailable(format!("`{name}` could not be created: {reason}")))
    }
}

impl Meilisearch {
    pub fn new(
        client: Client,
        name: String,
        owner: Owner,
        own_settings: Option<Map<String, Value>>,
    ) -> Self {
        Self { index: Index { client, name }, owner, own_settings, places: Places::default() }
    }

    /// The index by the readers' name, if there is one, and then all that are named after it.
    async fn list(&self) -> Result<Vec<Listed>> {
        #[derive(Deserialize)]
        struct Listing {
            results: Vec<Listed>,
        }
        let Index { client, name } = &self.index;
        // One request is one moment, so no swap comes between its parts.
        let answer = client.get(&format!("indexes?limit={}", u32::MAX)).await?;
        if answer.status == StatusCode::BAD_REQUEST {
            return Err(SinkError::Refused(answer.strange().to_string()));
        }
        let Listing { mut results } = answer.read()?;
        results.retain(|it| generation_in(&it.uid).map_or(&*it.uid, |(index, _)| index) == name);
        results.sort_by_key(|it| it.uid != *name);
        Ok(results)
    }

    /// Refuses another's index.
    fn claim(&self, Listed { uid, description }: &Listed, vouch: &Vouch) -> Result<Mark> {
        let primary_key = description.primary_key.as_deref().unwrap_or_default();
        let (mark, client) = (Mark::parse(primary_key), &self.index.client);
        if let Some(format) = keys::format(primary_key).filter(|format| *format > FORMAT) {
            return Err(client.refused(newer_format(uid, format)));
        }
        let owner = mark.as_ref().map(|mark| &mark.owner);
        let claim = self.owner.claim(owner, uid, &description.created_at, vouch);
        claim.map_err(|problem| client.refused(problem))?;
        Ok(mark.expect("an index without one is refused"))
    }

    fn find<'a>(
        &self,
        listed: &'a [Listed],
        generation: u32,
        vouch: &Vouch,
    ) -> Option<(&'a Listed, Mark)> {
        let mut own = listed.iter().filter_map(|it| Some((it, self.claim(it, vouch).ok()?)));
        own.find(|(_, mark)| mark.generation == generation)
    }

    /// A swap leaves one generation under the name that another was created with.
    fn free_name(&self, listed: &[Listed], generation: u32) -> String {
        let mut names = (generation..).map(|number| generation_name(&self.index.name, number));
        names.find(|name| listed.iter().all(|it| it.uid != *name)).expect("few names are taken")
    }
}

#[async_trait]
impl Engine for Meilisearch {
    async fn open(&self, generation: u32, expectation: &Expectation) -> Result<Box<dyn Writer>> {
        let Expectation { fields, bookmark, vouch } = expectation;
        let settings = Settings::new(fields, self.own_settings.as_ref());
        let mut names = self.places.lock().await;
        let listed = self.list().await?;
        let (name, copy, is_outdated) = match self.find(&listed, generation, vouch) {
            Some((found, mark)) => {
                (found.uid.clone(), found.description.clone(), mark.settings != settings.digest())
            }
            None => {
                // Settings that are refused would leave an index that is marked as having them.
                settings.check(&self.index).await?;
                let name = self.free_name(&listed, generation);
                let mark =
                    Mark { generation, settings: settings.digest(), owner: self.owner.clone() };
                let created = self.index.named(&name).create(&mark).await?;
                (name, created, false)
            }
        };
        names.insert(generation, name);
        drop(names);
        let place = self.places.of(&self.index, Some(generation));
        settings.ensure(&*place.hold().await, is_outdated).await?;
        Ok(Box::new(writer::TaskWriter::open(place, copy, is_outdated, bookmark.clone()).await?))
    }
}
