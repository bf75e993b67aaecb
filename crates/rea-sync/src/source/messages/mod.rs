//! A source whose changes another program writes to Kafka.
//!
//! With a database, a message only says which rows have changed, as any log does, and the rest is
//! the database's own (`linked`). Without one, the rows of the messages are kept in the log, and stand
//! in for it (`mirror`).

mod feed;
mod format;
mod linked;
mod mirror;
mod topics;

use std::sync::Arc;

use super::Source;
use crate::config::{Location, Messages, SourceConfig};
use crate::error::Result;
use crate::journal::Journal;
use topics::Topics;

pub(super) async fn connect(
    config: &SourceConfig,
    messages: &Messages,
    deployment: &str,
    journal: Option<&Journal>,
) -> Result<Arc<dyn Source>> {
    let topics = Topics::find(&config.name, messages, deployment, journal).await?;
    Ok(match config.location {
        Location::Topics(_) => Arc::new(mirror::Mirror::new(topics, &messages.mirrored)),
        _ => Arc::new(linked::Linked::connect(topics, config, deployment).await?),
    })
}
