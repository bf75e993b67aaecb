//! A bus's subscriptions, whatever their types.

use std::any::TypeId;
use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashMap;
use smol_str::SmolStr;

use crate::observe::Counts;
use crate::subscription::{AnySubscriber, SubscribeError};

/// A pattern and the type of a handler.
pub(crate) type Kind = (SmolStr, TypeId);

#[derive(Default)]
pub(crate) struct Registry {
    /// By id. An ended subscription stays until its last call has returned.
    subscribers: BTreeMap<u64, Arc<dyn AnySubscriber>>,
    /// A name is free again as soon as its subscription ends.
    names: HashMap<SmolStr, u64>,
    /// How many live subscriptions each pattern has of each handler type.
    twins: HashMap<Kind, usize>,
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

    /// Returns how many of this kind there are now.
    pub(crate) fn add_kind(&mut self, kind: Kind) -> usize {
        let twins = self.twins.entry(kind).or_default();
        *twins += 1;
        *twins
    }

    /// Frees its name and its kind, once.
    pub(crate) fn release(&mut self, name: &str, id: u64, kind: Option<Kind>) {
        if self.names.get(name) != Some(&id) {
            return;
        }
        self.names.remove(name);
        if let Some(kind) = kind
            && let Some(twins) = self.twins.remove(&kind).filter(|twins| *twins > 1)
        {
            self.twins.insert(kind, twins - 1);
        }
    }

    pub(crate) fn get(&self, id: u64) -> Option<Arc<dyn AnySubscriber>> {
        self.subscribers.get(&id).cloned()
    }

    /// The caller still holds the subscriber, so nothing of the user's is dropped here.
    pub(crate) fn retire(&mut self, id: u64, counts: Counts) {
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
