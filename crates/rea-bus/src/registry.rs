//! A bus's subscriptions, whatever their types.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashMap;
use smol_str::SmolStr;

use crate::stats::Counts;
use crate::subscription::{AnySubscriber, SubscribeError};

#[derive(Default)]
pub(crate) struct Registry {
    /// By id. An ended subscription stays until its last call has returned.
    subscribers: BTreeMap<u64, Arc<dyn AnySubscriber>>,
    /// A name is free again as soon as its subscription ends.
    names: HashMap<SmolStr, u64>,
    /// The final counts of those that have left.
    retired: Counts,
    refuses_new: bool,
}

impl Registry {
    pub(crate) fn add(
        &mut self,
        id: u64,
        new: &Arc<dyn AnySubscriber>,
    ) -> Result<(), SubscribeError> {
        if self.refuses_new {
            return Err(SubscribeError::ShutDown);
        }
        if *self.names.entry(new.name().into()).or_insert(id) != id {
            return Err(SubscribeError::NameInUse(new.name().into()));
        }
        self.subscribers.insert(id, new.clone());
        Ok(())
    }

    pub(crate) fn free_name(&mut self, name: &str, id: u64) {
        if self.names.get(name) == Some(&id) {
            self.names.remove(name);
        }
    }

    /// The caller still holds the subscriber, so nothing of the user's is dropped here.
    pub(crate) fn retire(&mut self, name: &str, id: u64, counts: Counts) {
        self.free_name(name, id);
        self.subscribers.remove(&id);
        self.retired += counts;
    }

    pub(crate) fn refuse_new(&mut self) {
        self.refuses_new = true;
    }

    /// Those present, and the counts of all others.
    pub(crate) fn list(&self) -> (Vec<Arc<dyn AnySubscriber>>, Counts) {
        (self.subscribers.values().cloned().collect(), self.retired)
    }
}
