//! The writer of a worker. It holds no lease: each write comes with a turn of the process that does,
//! so that one can fence it off as it does its own late requests.

use std::ops::Range;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;

use super::bulk::{Aftermath, Bulk};
use crate::journal::encode;
use crate::sink::engine::{Batches, Client, Field, Result, Sender, Sent};
use crate::sink::{Deputy, Rejected, Write};

#[derive(Serialize, Deserialize)]
pub(super) struct Permit {
    pub alias: String,
    /// One for each request.
    pub versions: Range<u64>,
    pub untyped: Vec<Field>,
}

pub(super) struct BulkDeputy {
    pub client: Client,
    pub batches: Batches,
}

struct Permitted<'a> {
    bulk: Bulk<'a>,
    alias: &'a str,
    state: Mutex<(Range<u64>, Aftermath)>,
}

#[async_trait]
impl Sender for Permitted<'_> {
    async fn send(&self, writes: &[Write]) -> Result<Sent> {
        let (versions, aftermath) = &mut *self.state.lock().await;
        let version = versions
            .next()
            .ok_or_else(|| self.bulk.client.unavailable("a write took too many requests"))?;
        self.bulk.send(self.alias, version, writes, aftermath).await
    }
}

#[async_trait]
impl Deputy for BulkDeputy {
    async fn write(&self, permit: &[u8], writes: Vec<Write>) -> (Result<Vec<Rejected>>, Vec<u8>) {
        let Ok(Permit { alias, versions, untyped }) = postcard::from_bytes(permit) else {
            return (
                Err(self.client.unavailable("a permit to write to it is damaged")),
                Vec::new(),
            );
        };
        let (bulk, state) =
            (Bulk { client: &self.client, untyped: &untyped }, (versions, Aftermath::default()));
        let permitted = Permitted { bulk, alias: &alias, state: state.into() };
        let written = self.batches.write(&permitted, &writes).await;
        (written, encode(&permitted.state.into_inner().1))
    }
}
