//! Which name a generation has now. No request is under way while a swap changes that.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::Arc;

use tokio::sync::{OwnedRwLockReadGuard, RwLock, RwLockWriteGuard};

use super::Index;
use crate::sink::engine::generation_name;

/// By generation.
type Names = BTreeMap<u32, String>;

#[derive(Clone, Default)]
pub(super) struct Places(Arc<RwLock<Names>>);

pub(super) struct Place {
    places: Places,
    readers: Index,
    /// `None` for whichever readers use.
    generation: Option<u32>,
}

/// The index keeps its name while this lives. Asking for a second one meanwhile can deadlock.
pub(super) struct Held {
    index: Index,
    _names: Option<OwnedRwLockReadGuard<Names>>,
}

impl Places {
    pub fn of(&self, readers: &Index, generation: Option<u32>) -> Place {
        Place { places: self.clone(), readers: readers.clone(), generation }
    }

    pub async fn lock(&self) -> RwLockWriteGuard<'_, Names> {
        self.0.write().await
    }
}

impl Place {
    pub async fn hold(&self) -> Held {
        let Some(generation) = self.generation else {
            return Held { index: self.readers.clone(), _names: None };
        };
        let names = self.places.0.clone().read_owned().await;
        let unopened = generation_name(&self.readers.name, generation);
        let index = self.readers.named(names.get(&generation).unwrap_or(&unopened));
        Held { index, _names: Some(names) }
    }

    pub fn is_served(&self, held: &Held) -> bool {
        held.name == self.readers.name
    }
}

impl Deref for Held {
    type Target = Index;

    fn deref(&self) -> &Index {
        &self.index
    }
}
