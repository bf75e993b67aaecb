//! A few documents that the index is known to hold. If all are gone, something has emptied it.
//!
//! A count would show that only after a refresh, and not at all while rea's own deletes are under way.

use std::collections::BTreeMap;
use std::sync::Mutex;

use serde::Deserialize;
use serde_json::json;

use super::bulk::engine_id;
use crate::lock;
use crate::sink::engine::{Client, Result};

pub(super) const WANTED: usize = 16;
/// They are spread over this many, so that deleting a few neighbours is not taken for all.
pub(super) const CANDIDATES: usize = 512;

#[derive(Default)]
pub(super) struct Witnesses(Mutex<Known>);

#[derive(Default)]
struct Known {
    /// Each with a number of its own, which tells one that was deleted and written again.
    ids: BTreeMap<String, u64>,
    added: u64,
}

impl Witnesses {
    /// For before a write that may delete these.
    pub fn before<'a>(&self, ids: impl Iterator<Item = &'a String>) {
        let mut known = lock(&self.0);
        ids.for_each(|id| _ = known.ids.remove(id));
    }

    /// Takes some of these, if it has room. The index holds them all.
    pub fn add<'a>(&self, ids: impl Iterator<Item = &'a String> + Clone) {
        let Known { ids: known, added } = &mut *lock(&self.0);
        let room = WANTED - known.len();
        if room == 0 {
            return;
        }
        for id in ids.clone().step_by(ids.count().div_ceil(room).max(1)) {
            *added += 1;
            known.entry(id.clone()).or_insert(*added);
        }
    }

    pub async fn require_any(&self, client: &Client, generation: &str) -> Result<()> {
        #[derive(Deserialize)]
        struct Got {
            docs: Vec<Looked>,
        }
        #[derive(Deserialize)]
        struct Looked {
            /// `None` if its shard did not answer.
            found: Option<bool>,
        }
        let asked = lock(&self.0).ids.clone();
        if asked.is_empty() {
            return Ok(());
        }
        let body = json!({ "ids": Vec::from_iter(asked.keys().map(|id| engine_id(id))) });
        let path = format!("{generation}/_mget?_source=false");
        let Got { docs } = client.post(&path, &body).await?.read()?;
        let known = lock(&self.0);
        if docs.iter().all(|doc| doc.found == Some(false))
            && asked.iter().any(|(id, number)| known.ids.get(id) == Some(number))
        {
            return Err(client.disturbed(format!("something else has emptied `{generation}`")));
        }
        Ok(())
    }
}
