//! Comparing an index with its source by content. It serves `rea verify`, and mends an index
//! whenever the log cannot say what has changed.

mod condition;
mod equal;

use std::sync::Arc;

use crate::build::{Builder, Built};
use crate::error::Result;
use crate::resolve::Resolver;
use crate::sink::{IndexReader, Write};
pub(crate) use condition::Condition;

/// Fewer unlogged deletions than this are never held back, whatever their share of the index.
const FEW_DOCUMENTS: u64 = 100;

/// Most of an index losing its rows unlogged is more often the wrong database than a real change.
pub(crate) fn is_too_many(orphans: u64, documents: u64) -> bool {
    orphans > FEW_DOCUMENTS && orphans > documents / 2
}

pub(crate) struct Comparison {
    pub resolver: Arc<dyn Resolver>,
    pub builder: Arc<dyn Builder>,
    pub reader: Arc<dyn IndexReader>,
    /// Whether a row can be there, and yet have no document.
    pub is_filtered: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Difference {
    Missing,
    Stale,
    Orphaned,
    /// Its rows give no document, but an error.
    Unbuildable,
}

impl Comparison {
    /// Those of `ids` that should have no document.
    pub async fn unwanted(&self, ids: Vec<String>) -> Result<Vec<String>> {
        if self.is_filtered {
            self.builder.absent(&ids, false).await
        } else {
            self.resolver.missing(ids).await
        }
    }

    /// Those of `ids` whose documents differ just now, which a change on its way may be the reason
    /// for. It holds one of the builder's chunks at a time.
    pub async fn differences(&self, mut ids: &[String]) -> Result<Vec<(String, Difference)>> {
        let (mut found, rounds) = (Vec::new(), self.reader.rounds_numbers());
        while !ids.is_empty() {
            let Built { writes, failed } = self.builder.build(ids).await?;
            ids = &ids[writes.len() + failed.len()..];
            found.extend(failed.into_iter().map(|failed| (failed.id, Difference::Unbuildable)));
            if writes.is_empty() {
                continue;
            }
            let built = Vec::from_iter(writes.iter().map(|write| write.id.clone()));
            let stored = self.reader.get_many(&built).await?;
            for (Write { id, json }, stored) in writes.into_iter().zip(stored) {
                let difference = match (json, stored) {
                    (Some(json), Some(stored)) if equal::is_equal(&json, stored.get(), rounds) => {
                        continue;
                    }
                    (None, None) => continue,
                    (Some(_), Some(_)) => Difference::Stale,
                    (Some(_), None) => Difference::Missing,
                    (None, Some(_)) => Difference::Orphaned,
                };
                found.push((id, difference));
            }
        }
        Ok(found)
    }
}
