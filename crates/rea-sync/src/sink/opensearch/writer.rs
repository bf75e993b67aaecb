//! The writer of the process that holds a generation's lease.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use async_trait::async_trait;
use serde_json::Value;

use super::bulk::{Aftermath, Bulk, refresh};
use super::deputy::Permit;
use super::generation::Generation;
use super::lease::{Lease, Turn};
use super::mapping::copied_fields;
use super::witnesses::Witnesses;
use super::{OpenSearch, pipeline};
use crate::journal::encode;
use crate::sink::engine::{Client, Field, Result, Sender, Sent, Writer};
use crate::sink::{Delegation, Write};

/// Smaller requests cost more for each document.
const FULL_REQUEST_BYTES: usize = 512 << 10;
pub(super) struct BulkWriter {
    client: Client,
    lease: Lease,
    readers_alias: String,
    identity: String,
    is_outdated: bool,
    /// The fields whose words are copied to `_rea.text`.
    untyped: Vec<Field>,
    /// Whether the last document failed for want of an ingest pipeline.
    missed_pipeline: AtomicBool,
    pub witnesses: Witnesses,
}

impl BulkWriter {
    pub fn new(
        index: &OpenSearch,
        lease: Lease,
        generation: &Generation,
        fields: &[Field],
        is_outdated: bool,
    ) -> Self {
        Self {
            client: index.client.clone(),
            lease,
            readers_alias: index.name.clone(),
            identity: generation.copy(),
            is_outdated,
            untyped: copied_fields(fields, &generation.mappings),
            missed_pipeline: AtomicBool::new(false),
            witnesses: Witnesses::default(),
        }
    }

    fn conclude(&self, turn: Turn<'_>, aftermath: Aftermath) {
        if !aftermath.is_unsettled {
            turn.settled();
        }
        aftermath.overtaken.inspect(|version| self.lease.overtake(*version));
        aftermath.missed_pipeline.inspect(|missed| self.missed_pipeline.store(*missed, Relaxed));
        self.witnesses.add(aftermath.witnesses.iter());
    }
}

#[async_trait]
impl Sender for BulkWriter {
    async fn send(&self, writes: &[Write]) -> Result<Sent> {
        self.witnesses
            .before(writes.iter().filter(|write| write.json.is_none()).map(|write| &write.id));
        let (turn, mut aftermath) = (self.lease.turn(&self.client, 1).await?, Aftermath::default());
        let bulk = Bulk { client: &self.client, untyped: &self.untyped };
        let sent = bulk.send(&turn.alias, turn.version, writes, &mut aftermath).await;
        self.conclude(turn, aftermath);
        sent
    }
}

struct Delegated<'a> {
    writer: &'a BulkWriter,
    turn: Turn<'a>,
    requests: u64,
}

impl Delegation for Delegated<'_> {
    fn permit(&self) -> Vec<u8> {
        let Self { writer, turn: Turn { alias, version, .. }, requests } = self;
        encode(&Permit {
            alias: alias.clone(),
            versions: *version..version + requests,
            untyped: writer.untyped.clone(),
        })
    }

    fn is_withdrawn(&self) -> bool {
        self.turn.is_outlived()
    }

    fn conclude(self: Box<Self>, receipt: Option<&[u8]>) {
        if let Ok(aftermath) = receipt.map_or(Ok(Aftermath::default()), postcard::from_bytes) {
            self.writer.conclude(self.turn, aftermath);
        }
    }
}

#[async_trait]
impl Writer for BulkWriter {
    fn identity(&self) -> String {
        self.identity.clone()
    }

    fn is_outdated(&self) -> bool {
        self.is_outdated
    }

    async fn delegate<'a>(&'a self, ids: &[String]) -> Option<Result<Box<dyn Delegation + 'a>>> {
        // Any of them may turn out to be deleted.
        self.witnesses.before(ids.iter());
        // Enough to halve a request until each document is alone, for its size and then for its fault.
        let requests = 4 * ids.len() as u64 + 1;
        let turn = self.lease.turn(&self.client, requests).await;
        Some(turn.map(|turn| Box::new(Delegated { writer: self, turn, requests }) as _))
    }

    fn has_few_threads(&self) -> bool {
        true
    }

    async fn refresh(&self) -> Result<()> {
        let turn = self.lease.turn(&self.client, 1).await?;
        let answer: Value = refresh(&self.client, &turn.alias).await?.read()?;
        turn.settled();
        if answer["_shards"]["failed"] != 0 || answer["_shards"]["successful"] == 0 {
            return Err(self
                .client
                .unavailable("a shard does not answer; check the cluster's health"));
        }
        Ok(())
    }

    async fn probe(&self) -> Result<bool> {
        let found = self.lease.verify(&self.client).await?;
        self.lease.remember().await?;
        self.witnesses.require_any(&self.client, &found.name).await?;
        let was_missed = self.missed_pipeline.load(Relaxed);
        pipeline::require_all(&self.client, &found.settings, was_missed).await?;
        Ok(found.aliases.contains_key(&self.readers_alias))
    }

    fn preferred_bytes(&self) -> usize {
        FULL_REQUEST_BYTES
    }
}
