//! Where a pushed document is found again: among the parked ones, or in what readers see.

use std::sync::Arc;

use async_trait::async_trait;

use crate::build::ChunkReader;
use crate::error::{Error, Result};
use crate::index::Generation;
use crate::sink::Write;

pub(crate) struct Recall(pub Arc<Generation>);

#[async_trait]
impl ChunkReader for Recall {
    async fn read(&self, ids: &[String]) -> Result<Result<Vec<Write>, String>> {
        let Generation { journal, topics, equipment, .. } = &*self.0;
        let held = journal.log.get_many(&topics.held, ids).await?;
        let others = ids.iter().zip(&held).filter(|(_, held)| held.is_none());
        let others = Vec::from_iter(others.map(|(id, _)| id.clone()));
        let mut seen = Vec::new().into_iter();
        if !others.is_empty() {
            seen =
                equipment.reader.get_many(&others).await.map_err(Error::from_opening)?.into_iter();
        }
        let write = |(id, held): (&String, Option<Vec<u8>>)| {
            let json = match held {
                Some(held) => journal.decode(&held)?,
                None => seen.next().flatten().map(|document| Box::<str>::from(document).into()),
            };
            Ok(Write { id: id.clone(), json })
        };
        ids.iter().zip(held).map(write).collect::<Result<_>>().map(Ok)
    }
}
