//! Reading a mirrored table.

use async_trait::async_trait;
use indexmap::IndexMap;

use super::Stored;
use crate::build::{Builder, Built};
use crate::error::Result;
use crate::journal::Journal;
use crate::plan::{JoinId, RESERVED_FIELD};
use crate::resolve::{Found, Resolver};
use crate::sink::{Ids, Rejected, Write};
use crate::source::messages::format::{Row, find};
use crate::value::{Value, Values, id_of};

/// A row may take most of a megabyte.
const ROWS_AT_ONCE: usize = 64;

pub(super) struct Rows {
    /// Without one there are none.
    pub journal: Option<Journal>,
    pub space: String,
    /// Empty for all.
    pub fields: Vec<String>,
}

pub(super) fn read(stored: &[u8]) -> Option<Row> {
    serde_json::from_str(postcard::from_bytes::<Stored<'_>>(stored).ok()?.json).ok()
}

impl Rows {
    async fn get(&self, ids: &[String]) -> Result<Vec<Option<Vec<u8>>>> {
        let Some(journal) = &self.journal else { return Ok(vec![None; ids.len()]) };
        Ok(journal.log.get_many(&self.space, ids).await?)
    }

    fn document(&self, stored: &[u8]) -> Result<String, String> {
        let row = read(stored).ok_or("its row is damaged")?;
        let document: IndexMap<_, _> = match &self.fields[..] {
            [] => row.iter().map(|(name, value)| (name, Some(&**value))).collect(),
            fields => fields.iter().map(|name| (name, find(&row, name))).collect(),
        };
        if document.keys().any(|name| *name == RESERVED_FIELD) {
            return Err("the field name `_rea` is reserved; name the others in `fields`".into());
        }
        Ok(serde_json::to_string(&document).expect("it is JSON already"))
    }
}

#[async_trait]
impl Builder for Rows {
    async fn build(&self, ids: &[String]) -> Result<Built> {
        let (ids, mut built) = (&ids[..ids.len().min(ROWS_AT_ONCE)], Built::default());
        for (id, row) in ids.iter().cloned().zip(self.get(ids).await?) {
            match row.map(|row| self.document(&row)).transpose() {
                Ok(json) => built.writes.push(Write { id, json }),
                Err(reason) => built.failed.push(Rejected { id, reason }),
            }
        }
        Ok(built)
    }

    fn best_batch(&self) -> usize {
        ROWS_AT_ONCE
    }
}

#[async_trait]
impl Resolver for Rows {
    async fn parents(
        &self,
        _: JoinId,
        _: Vec<Values>,
        _: Option<Values>,
        _: usize,
    ) -> Result<Vec<Found>> {
        unreachable!("a plan with a join is not opened")
    }

    async fn ids(&self, from: Option<Values>, count: usize) -> Result<Ids<Values>> {
        let Some(journal) = &self.journal else { return Ok(Found::listing(Vec::new(), count)) };
        let ids = journal
            .log
            .keys(&self.space, from.map(|from| id_of(&from)).as_deref(), count as u32)
            .await?;
        Ok(Found::listing(ids.into_iter().map(|id| Found::id(0, Value::Text(id))).collect(), count))
    }

    async fn count(&self) -> Result<u64> {
        Ok(self.journal.as_ref().map_or(0, |journal| journal.log.total(&[&self.space]).items))
    }

    async fn missing(&self, ids: Vec<String>) -> Result<Vec<String>> {
        let mut missing = Vec::new();
        for ids in ids.chunks(ROWS_AT_ONCE) {
            missing.extend(
                ids.iter()
                    .zip(self.get(ids).await?)
                    .filter(|(_, row)| row.is_none())
                    .map(|(id, _)| id.clone()),
            );
        }
        Ok(missing)
    }
}
