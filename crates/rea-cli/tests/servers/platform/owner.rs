//! The API of a service that owns an index's documents.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard};

use serde_json::{Value, json};

use crate::engines::{Gateway, Reply, Request};

const IDS_PER_PAGE: usize = 150;

pub struct Owner {
    gateway: Gateway,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
pub struct State {
    pub documents: BTreeMap<String, Value>,
    /// The bodies of the calls for documents.
    pub calls: Vec<Value>,
}

pub fn ids_in(call: &Value) -> Vec<String> {
    serde_json::from_value(call["ids"].clone()).unwrap_or_default()
}

impl Owner {
    /// It has the document `{"n": 0}` for each of these ids.
    pub fn of(ids: impl IntoIterator<Item = u32>) -> Self {
        let owner = Self { gateway: Gateway::to(""), state: Arc::default() };
        owner.set(ids, 0);
        owner.heal();
        owner
    }

    /// An index's `pull`, with any further settings.
    pub fn pull(&self, settings: &str) -> String {
        format!("pull = {{ url = '{0}/docs', ids_url = '{0}/ids' {settings} }}\n", self.gateway.url)
    }

    pub fn url(&self) -> &str {
        &self.gateway.url
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn set(&self, ids: impl IntoIterator<Item = u32>, n: u32) {
        self.state()
            .documents
            .extend(ids.into_iter().map(|id| (id.to_string(), json!({ "n": n }))));
    }

    pub fn documents(&self) -> Value {
        json!(self.state().documents)
    }

    /// The ids that were asked for since the last time, with a space between them.
    pub fn asked(&self) -> String {
        let calls = std::mem::take(&mut self.state().calls);
        Vec::from_iter(BTreeSet::from_iter(calls.iter().flat_map(ids_in))).join(" ")
    }

    /// It answers rightly where `fault`, given a request and its ids, has no reply.
    pub fn misbehave(
        &self,
        fault: impl Fn(&Request, &[String]) -> Option<Reply> + Send + Sync + 'static,
    ) {
        let state = self.state.clone();
        self.gateway.set(move |request| {
            let call: Value = serde_json::from_str(&request.body).unwrap_or_default();
            let ids = ids_in(&call);
            state.lock().unwrap().calls.extend(call.is_object().then_some(call));
            fault(request, &ids).unwrap_or_else(|| answer(&state.lock().unwrap(), request, &ids))
        });
    }

    pub fn heal(&self) {
        self.misbehave(|_, _| None);
    }
}

fn answer(State { documents, .. }: &State, request: &Request, ids: &[String]) -> Reply {
    let body = if request.method == "POST" {
        json!({ "docs": BTreeMap::from_iter(ids.iter().map(|id| (id, documents.get(id)))) })
    } else {
        let after = request.path.split_once("after=").map_or("", |(_, after)| after);
        let ids =
            Vec::from_iter(documents.keys().filter(|id| id.as_str() > after).take(IDS_PER_PAGE));
        json!({ "ids": ids, "next": ids.last().filter(|_| ids.len() == IDS_PER_PAGE) })
    };
    Reply::Answer(200, format!("{body:#}"))
}
