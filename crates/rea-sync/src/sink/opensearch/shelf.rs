//! The readers' alias, and the generations that it can stand for.

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use reqwest::{Method, StatusCode};
use serde_json::{Value, json};

use super::deputy::BulkDeputy;
use super::generation::Generation;
use super::lease::{change_aliases, write_aliases};
use super::reader::Reader;
use super::{OpenSearch, pipeline};
use crate::sink::Deputy;
use crate::sink::engine::Batches;
use crate::sink::engine::{
    EngineSink, Field, OUTDATED, Result, generation_in, short_digest, unowned,
};
use crate::sink::{Holder, IndexReader, Shelf, Sink, SinkError, Survey, Vouch};

impl OpenSearch {
    fn number_of(&self, generation: &Generation) -> Option<u32> {
        let (index, number) = generation_in(&generation.name)?;
        (index == self.name.to_lowercase()).then_some(number)
    }

    /// Also returns the indexes that readers see.
    async fn holder(&self, vouch: &Vouch) -> Result<(Holder, Vec<Generation>)> {
        let found = Generation::all_behind(&self.client, &self.name).await?;
        let number = found.first().filter(|_| found.len() == 1).and_then(|it| self.number_of(it));
        let claim = match (found.first(), number) {
            (None, _) => return Ok((Holder::Nobody, found)),
            (Some(only), Some(number)) => self.claim(only, &self.name, vouch).map(|()| number),
            // An index by the readers' name, even a copy of one of ours, leaves no room for the alias.
            (Some(_), None) => Err(self.client.refused(unowned(&self.name))),
        };
        Ok((claim.map_or_else(Holder::Stranger, Holder::Generation), found))
    }

    /// An alias can take an index's name only by deleting it, so its documents get another name
    /// first. If that fails, the index takes writes again.
    async fn replace(&self, original: &Generation, actions: Vec<Value>) -> Result<()> {
        const BLOCK: &str = "index.blocks.write";
        let kept = self.keep_a_clone(original).await;
        let Err(error) = kept else { return change_aliases(&self.client, actions).await };
        let (path, before) = (format!("{}/_settings", self.name), original.settings.get(BLOCK));
        let _ = self.client.json(Method::PUT, &path, &json!({ BLOCK: before })).await;
        Err(SinkError::Refused(error.to_string()))
    }

    async fn keep_a_clone(&self, original: &Generation) -> Result<()> {
        let (client, name) = (&self.client, &self.name);
        // An attempt that was cut short finds its own clone again, and never another's.
        let clone = format!("{name}_before_rea_{}", short_digest(original.uuid()));
        // A block that is only a setting would not wait for the writes that are under way.
        let block = format!("{name}/_block/write");
        client.send(Method::PUT, &block, "application/json", Vec::new()).await?.read::<Value>()?;
        if Generation::all_behind(client, &clone).await?.is_empty() {
            client.post(&format!("{name}/_clone/{clone}"), &json!({})).await?.read::<Value>()?;
        }
        // Until its shards have started, the clone needs the original's files.
        let search = format!("{clone}/_search?allow_partial_search_results=false");
        client.post(&search, &json!({ "size": 0 })).await?.read::<Value>()?;
        tracing::info!("{}", client.about(format!("the earlier `{name}` is kept as `{clone}`")));
        Ok(())
    }
}

#[async_trait]
impl Shelf for OpenSearch {
    fn generation(self: Arc<Self>, number: u32) -> (Arc<dyn Sink>, Arc<dyn IndexReader>) {
        let reader = Reader { client: self.client.clone(), name: self.name_of(number) };
        (Arc::new(EngineSink::new(self, number)), Arc::new(reader))
    }

    fn reader(&self) -> Arc<dyn IndexReader> {
        Arc::new(Reader { client: self.client.clone(), name: self.name.clone() })
    }

    fn deputy(&self) -> Option<Arc<dyn Deputy>> {
        Some(Arc::new(BulkDeputy { client: self.client.clone(), batches: Batches::new() }))
    }

    async fn survey(&self, vouch: &Vouch) -> Result<Survey> {
        let pattern = format!("{}_rea*", self.name.to_lowercase());
        let ((holder, _), all) =
            tokio::try_join!(self.holder(vouch), Generation::all_behind(&self.client, &pattern))?;
        let own = all.iter().filter(|found| self.claim(found, &found.name, vouch).is_ok());
        Ok(Survey {
            holder,
            own: own.filter_map(|found| self.number_of(found)).collect(),
            last_number: all.iter().filter_map(|found| self.number_of(found)).max().unwrap_or(0),
        })
    }

    async fn serve(&self, number: u32, adopts: bool, vouch: &Vouch) -> Result<()> {
        let ((holder, behind), found) =
            tokio::try_join!(self.holder(vouch), self.find(number, vouch))?;
        let generation = found.ok_or_else(|| self.client.lost(&self.name_of(number)))?;
        match holder {
            Holder::Generation(held_by) if held_by == number => return Ok(()),
            Holder::Stranger(ref refusal) if !adopts => return Err(refusal.clone()),
            _ => {}
        }
        let add = |alias: &str, properties: &Value| {
            let mut add = properties.clone();
            (add["index"], add["alias"]) = (json!(generation.name), json!(alias));
            json!({ "add": add })
        };
        let (mut actions, mut adopted) =
            (BTreeMap::from([(&self.name, add(&self.name, &json!({})))]), None);
        let mut removals = Vec::new();
        for other in behind.iter().filter(|other| other.name != generation.name) {
            let is_replaced = other.name == self.name;
            // Users' own aliases go with the readers', unless their index is a stranger's, and stays.
            let moves = |alias: &String| match holder {
                Holder::Stranger(_) => is_replaced || *alias == self.name,
                _ => write_aliases(other).all(|(own, _)| own != alias),
            };
            for (alias, properties) in other.aliases.iter().filter(|(alias, _)| moves(alias)) {
                actions.insert(alias, add(alias, properties));
                let remove = json!({ "remove": { "index": other.name, "alias": alias } });
                removals.extend((!is_replaced).then_some(remove));
            }
            if is_replaced {
                removals.push(json!({ "remove_index": { "index": other.name } }));
                adopted = Some(other);
            }
        }
        let actions = actions.into_values().chain(removals).collect();
        match adopted {
            Some(original) => self.replace(original, actions).await,
            None => change_aliases(&self.client, actions).await,
        }
    }

    async fn delete(&self, number: u32, vouch: &Vouch) -> Result<()> {
        let found = Generation::all_behind(&self.client, &self.name_of(number)).await?.pop();
        let found = found.filter(|found| {
            self.claim(found, &found.name, vouch).is_ok() && !found.aliases.contains_key(&self.name)
        });
        if let Some(found) = found {
            let answer = self.client.delete(&found.name).await?;
            if !answer.lacks_index() {
                answer.read::<Value>()?;
            }
        }
        crate::lock(&self.epochs).remove(&number);
        Ok(())
    }

    async fn check(&self, fields: &[Field]) -> Result<Vec<String>> {
        let (mapping, (holder, mut behind)) =
            (self.mapping(fields)?, self.holder(&Vouch::ANY).await?);
        if let Holder::Stranger(refusal) = holder {
            return Err(refusal);
        }
        let found = behind.pop();
        let name = found.as_ref().map_or(self.name_of(1), |found| found.name.clone());
        self.check_rights(&name).await?;
        // It takes a right on the cluster that rea does not otherwise need, so only a 400 counts.
        let template =
            json!({ "index_patterns": [name], "priority": i32::MAX, "template": mapping.body() });
        let answer = self.client.post("_index_template/_simulate", &template).await?;
        if answer.status == StatusCode::BAD_REQUEST {
            return Err(self.client.refused(mapping.unfit(&answer.fault().reason)));
        }
        pipeline::require_all(&self.client, &mapping.settings, false).await?;
        let Some(found) = found else { return Ok(Vec::new()) };
        let doubt = found.owner(&self.name).and_then(|owner| self.owner.doubt(&owner, &self.name));
        Ok(doubt.into_iter().chain((!found.has(&mapping)).then(|| OUTDATED.into())).collect())
    }
}
