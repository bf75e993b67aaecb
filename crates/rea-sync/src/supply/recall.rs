//! Where a pushed document is found again: among the parked ones, or in what readers see.

use std::sync::Arc;

use async_trait::async_trait;

use crate::build::ChunkReader;
use crate::error::{Error, Result};
use crate::index::Generation;
use crate::sink::Write;

pub(crate) async fn as_readers_see(generation: &Generation, ids: &[String]) -> Result<Vec<Write>> {
    if ids.is_empty() {
        return Ok(Vec::new());
    }
    let seen = generation.equipment.reader.get_many(ids).await.map_err(Error::from_opening)?;
    let write = |(id, seen): (&String, Option<_>)| Write {
        id: id.clone(),
        json: seen.map(|it| Box::<str>::from(it).into()),
    };
    Ok(ids.iter().zip(seen).map(write).collect())
}

pub(crate) struct Recall(pub Arc<Generation>);

#[async_trait]
impl ChunkReader for Recall {
    async fn read(&self, ids: &[String]) -> Result<Result<Vec<Write>, String>> {
        let Generation { journal, topics, .. } = &*self.0;
        let held = journal.log.get_many(&topics.held, ids).await?;
        let others = ids.iter().zip(&held).filter(|(_, held)| held.is_none());
        let others = Vec::from_iter(others.map(|(id, _)| id.clone()));
        let mut seen = as_readers_see(&self.0, &others).await?.into_iter();
        let write = |(id, held): (&String, Option<Vec<u8>>)| match held {
            Some(held) => Ok(Write { id: id.clone(), json: journal.decode(&held)? }),
            None => Ok(seen.next().expect("there is one for each")),
        };
        ids.iter().zip(held).map(write).collect::<Result<_>>().map(Ok)
    }
}
