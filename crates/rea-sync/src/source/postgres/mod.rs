//! PostgreSQL, followed by logical replication.

use std::sync::Arc;

use super::Source;
use crate::config::Servers;
use crate::error::{Error, Result};

pub(super) async fn connect(_servers: &Servers, _deployment: &str) -> Result<Arc<dyn Source>> {
    Err(Error::Invalid("this version does not read PostgreSQL".into()))
}
