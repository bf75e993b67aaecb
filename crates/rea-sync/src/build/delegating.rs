//! Having a worker read and write a batch, inside its ids' turn.

use std::sync::Arc;

use super::{Batch, Failed};
use crate::error::Result;
use crate::fleet::{Answer, Order, Route};
use crate::index::Generation;
use crate::source::Source;

/// With the rest of an order, they must fit a record.
const MAX_IDS_BYTES: usize = 256 << 10;

pub(crate) struct Workers {
    pub route: Arc<Route>,
    pub source: Arc<dyn Source>,
    /// As in an [`Order`].
    pub database: String,
    pub footing: String,
}

impl Workers {
    pub(super) async fn write(
        &self,
        generation: &Generation,
        batch: &mut Batch,
        is_live: bool,
    ) -> Result<()> {
        let session = generation.sink.session().await?;
        while let ids @ [first, ..] = &batch.ids[batch.reached..] {
            let mut bytes = 0;
            let fits = |id: &&String| {
                let has_room = bytes < MAX_IDS_BYTES;
                bytes += id.len();
                has_room
            };
            let ids = Vec::from_iter(ids.iter().take_while(fits).cloned());
            let worker = self.route.worker(self.route.lane_of(first)).await?;
            let _delegated = generation.until_free_to_delegate().await;
            generation.journal.log.require_lead().await?;
            let delegation = session.delegate(&ids).await?;
            let order = Order {
                definition: generation.definition.clone(),
                database: self.database.clone(),
                footing: self.footing.clone(),
                told: self.source.told(),
                permit: delegation.permit(),
                ids,
            };
            let Answer { reached, failed, unwritten, problem, receipt } =
                match self.route.ask(worker, is_live, order).await {
                    Ok(answer) => answer,
                    Err(unanswered) => {
                        // Another turn fences the worker off now, rather than when a hold has ended.
                        drop(delegation);
                        session.delegate(&[]).await?.conclude(None);
                        return Err(unanswered);
                    }
                };
            if problem.is_some() && unwritten.len() == reached && !delegation.is_withdrawn() {
                self.route.avoid(worker);
            }
            delegation.conclude(receipt.as_deref());
            batch.reached += reached;
            batch.unwritten.extend(unwritten);
            batch.failed.extend(failed.into_iter().map(|rejected| Failed { held: None, rejected }));
            problem.map_or(Ok(()), Err)?;
        }
        Ok(())
    }
}
