//! Swapping a generation into the readers' name.
//!
//! A second swap undoes the first, so none is asked for until all earlier tasks have ended and the
//! indexes have been looked at.

use std::sync::Arc;

use async_trait::async_trait;
use reqwest::Method;
use serde_json::json;

use super::keys::Mark;
use super::reader::Reader;
use super::settings::Settings;
use super::{Index, Listed, Meilisearch, tasks};
use crate::sink::engine::{EngineSink, Field, OUTDATED, Result, generation_in, generation_name};
use crate::sink::{Holder, IndexReader, Shelf, Sink, Survey, Vouch};

/// Only indexes that exist can be swapped, so an empty one with this number takes a free name first.
const PLACEHOLDER: u32 = 0;

impl Meilisearch {
    fn named_for_readers<'a>(&self, listed: &'a [Listed]) -> Option<&'a Listed> {
        listed.first().filter(|first| first.uid == self.index.name)
    }

    fn holder(&self, listed: &[Listed], vouch: &Vouch) -> Holder {
        match self.named_for_readers(listed).map(|found| self.claim(found, vouch)) {
            None | Some(Ok(Mark { generation: PLACEHOLDER, .. })) => Holder::Nobody,
            Some(Ok(mark)) => Holder::Generation(mark.generation),
            Some(Err(refusal)) => Holder::Stranger(refusal),
        }
    }

    /// No index has this name.
    fn unused(&self) -> Index {
        self.index.named(&generation_name(&self.index.name, PLACEHOLDER))
    }

    /// The indexes, once every task that exists now has ended. A key for some indexes cannot see
    /// the task of a swap, so this waits for a later task that does nothing.
    async fn list_when_settled(&self) -> Result<Vec<Listed>> {
        let client = &self.index.client;
        let answer = client.delete(&self.unused().path("")).await?;
        tasks::follow(client, tasks::uid(&answer)?).await?;
        self.list().await
    }

    async fn delete_all(&self, listed: &[Listed], generation: u32, vouch: &Vouch) -> Result<()> {
        let Index { client, name } = &self.index;
        for found in listed.iter().filter(|found| found.uid != *name) {
            if self.claim(found, vouch).is_ok_and(|mark| mark.generation == generation) {
                let answer = client.delete(&self.index.named(&found.uid).path("")).await?;
                let fault = tasks::follow(client, tasks::uid(&answer)?).await?;
                if let Some(fault) = fault.filter(|fault| fault.code != "index_not_found") {
                    let problem = format!("`{}` was not deleted: {}", found.uid, fault.reason);
                    return Err(client.unavailable(problem));
                }
            }
        }
        Ok(())
    }
}

#[async_trait]
impl Shelf for Meilisearch {
    fn generation(self: Arc<Self>, number: u32) -> (Arc<dyn Sink>, Arc<dyn IndexReader>) {
        let reader = Reader(self.places.of(&self.index, Some(number)));
        (Arc::new(EngineSink::new(self, number)), Arc::new(reader))
    }

    fn reader(&self) -> Arc<dyn IndexReader> {
        Arc::new(Reader(self.places.of(&self.index, None)))
    }

    async fn survey(&self, vouch: &Vouch) -> Result<Survey> {
        let listed = self.list().await?;
        let own = listed.iter().filter_map(|found| Some(self.claim(found, vouch).ok()?.generation));
        let named = listed.iter().filter_map(|found| Some(generation_in(&found.uid)?.1));
        Ok(Survey {
            holder: self.holder(&listed, vouch),
            last_number: own.clone().chain(named).max().unwrap_or(0),
            own: own.collect(),
        })
    }

    async fn serve(&self, number: u32, adopts: bool, vouch: &Vouch) -> Result<()> {
        let Index { client, name } = &self.index;
        let mut names = self.places.lock().await;
        let mut listed = self.list_when_settled().await?;
        match self.holder(&listed, vouch) {
            Holder::Generation(held_by) if held_by == number => {}
            Holder::Stranger(refusal) if !adopts => return Err(refusal),
            holder => {
                let found = self.find(&listed, number, vouch).map(|(found, _)| found.uid.clone());
                let other = found.ok_or_else(|| client.lost(&generation_name(name, number)))?;
                if self.named_for_readers(&listed).is_none() {
                    let (settings, owner) = (String::new(), self.owner.clone());
                    self.index.create(&Mark { generation: PLACEHOLDER, settings, owner }).await?;
                }
                let swap = json!([{ "indexes": [name, other] }]);
                tasks::uid(&client.post("swap-indexes", &swap).await?)?;
                listed = self.list_when_settled().await?;
                if !matches!(self.holder(&listed, vouch), Holder::Generation(it) if it == number) {
                    return Err(client.unavailable(format!(
                        "`{name}` and `{other}` were not swapped; see the engine's tasks"
                    )));
                }
                if matches!(holder, Holder::Stranger(_)) {
                    let kept = format!("the earlier `{name}` is kept as `{other}`");
                    tracing::info!("{}", client.about(kept));
                }
            }
        }
        let own = listed.iter().rev().filter_map(|found| {
            Some((self.claim(found, vouch).ok()?.generation, found.uid.clone()))
        });
        *names = own.collect();
        self.delete_all(&listed, PLACEHOLDER, vouch).await
    }

    async fn delete(&self, number: u32, vouch: &Vouch) -> Result<()> {
        // No swap may put another generation under the name before the deletion is done.
        let place = self.places.of(&self.index, Some(number));
        let _held = place.hold().await;
        self.delete_all(&self.list().await?, number, vouch).await
    }

    async fn check(&self, fields: &[Field]) -> Result<Vec<String>> {
        let (index, client) = (&self.index, &self.index.client);
        let listed = self.list().await?;
        let found = self.named_for_readers(&listed).map(|found| self.claim(found, &Vouch::ANY));
        let found = found.transpose()?;
        // Each body is refused, and so makes no task, once the key has been accepted.
        let other = self.unused();
        let calls = [
            ("indexes".into(), "do `indexes.create`"),
            ("swap-indexes".into(), "do `indexes.swap`"),
            (index.path("/documents"), "do `documents.add`"),
            (index.path("/documents/delete-batch"), "do `documents.delete`"),
            (index.path("/documents/fetch"), "do `documents.get`"),
            (index.path("/search"), "do `search`"),
            (other.path("/documents"), &format!("write to `{}_rea*`", index.name)),
        ];
        for (path, right) in calls {
            let answer = client.send(Method::POST, &path, "application/json", b"{".into()).await?;
            answer.require_right(right)?;
        }
        // No index can have a name with a space.
        client.delete(&other.path("%20")).await?.require_right("do `indexes.delete`")?;
        client.get("tasks?limit=0").await?.require_right("do `tasks.get`")?;
        client.get(&index.path("/settings")).await?.require_right("do `settings.get`")?;
        let settings = Settings::new(fields, self.own_settings.as_ref());
        settings.check(index).await?;
        let Some(mark) = found else { return Ok(Vec::new()) };
        let outdated = (mark.settings != settings.digest()).then(|| OUTDATED.into());
        Ok(self.owner.doubt(&mark.owner, &index.name).into_iter().chain(outdated).collect())
    }
}
