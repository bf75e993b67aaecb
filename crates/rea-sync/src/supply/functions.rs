//! An owner in the same process.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use async_trait::async_trait;
use futures::FutureExt;
use futures::future::BoxFuture;
use serde::Serialize;
use serde_json::value::to_raw_value;

use super::{Documents, Owner, Trouble};
use crate::sink::Ids;

/// Why one of the application's [`Functions`] has failed. The call is tried again.
pub type FunctionError = Box<dyn std::error::Error + Send + Sync>;

type Function<In, Out> =
    Arc<dyn Fn(In) -> BoxFuture<'static, Result<Out, FunctionError>> + Send + Sync>;

/// The documents that an owner is asked for.
#[derive(Debug, Clone, Serialize)]
pub struct Wanted {
    /// Their index.
    pub index: String,
    /// Their ids.
    pub ids: Vec<String>,
    /// A replica must have got this far to be read from: PostgreSQL's LSN, or the GTIDs of MySQL
    /// and MariaDB. The source itself has.
    pub position: Option<String>,
}

/// What an application supplies for its indexes that say `pull = { function = true }`.
///
/// The functions are called as an owner's API would be: in batches, with a timeout, and again
/// after an error or a panic.
#[derive(Clone, Default)]
pub struct Functions {
    documents: BTreeMap<String, Function<Wanted, Documents>>,
    ids: BTreeMap<String, Function<Option<String>, Ids>>,
}

impl Functions {
    /// Builds an index's documents, each of which must serialise as an object. `None` deletes one;
    /// one that is left out is asked for again later.
    pub fn documents<T, F>(
        mut self,
        index: &str,
        build: impl Fn(Wanted) -> F + Send + Sync + 'static,
    ) -> Self
    where
        T: Serialize,
        F: Future<Output = Result<HashMap<String, Option<T>>, FunctionError>> + Send + 'static,
    {
        let encode = |built: HashMap<String, Option<T>>| {
            built
                .into_iter()
                .map(|(id, doc)| Ok((id, doc.map(|doc| to_raw_value(&doc)).transpose()?)))
                .collect()
        };
        let function = move |wanted| build(wanted).map(move |built| built.and_then(encode)).boxed();
        self.documents.insert(index.into(), Arc::new(function));
        self
    }

    /// Lists all of an index's ids, a page at a time, for full loads and verification. It is given
    /// the last page's `next`.
    pub fn ids<F>(
        mut self,
        index: &str,
        list: impl Fn(Option<String>) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<Ids, FunctionError>> + Send + 'static,
    {
        self.ids.insert(index.into(), Arc::new(move |from| list(from).boxed()));
        self
    }

    pub(super) fn owner(&self, index: &str) -> Option<FunctionOwner> {
        Some(FunctionOwner {
            documents: self.documents.get(index)?.clone(),
            ids: self.ids.get(index).cloned(),
        })
    }
}

pub(super) struct FunctionOwner {
    documents: Function<Wanted, Documents>,
    ids: Option<Function<Option<String>, Ids>>,
}

async fn call<In, Out>(function: &Function<In, Out>, argument: In) -> Result<Out, Trouble> {
    match AssertUnwindSafe(async { function(argument).await }).catch_unwind().await {
        Ok(outcome) => outcome.map_err(|error| Trouble::Fault(format!("failed: {error}"))),
        Err(_) => Err(Trouble::Fault("panicked".into())),
    }
}

#[async_trait]
impl Owner for FunctionOwner {
    async fn documents(&self, wanted: Wanted) -> Result<Documents, Trouble> {
        call(&self.documents, wanted).await
    }

    fn lists(&self) -> bool {
        self.ids.is_some()
    }

    async fn ids(&self, from: Option<&str>) -> Result<Ids, Trouble> {
        call(self.ids.as_ref().expect("it lists"), from.map(String::from)).await
    }
}

impl fmt::Display for FunctionOwner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the application's function")
    }
}
