//! Reading the binlog: `stream` fetches events, `transactions` makes changes of them, and the
//! [`Reader`] here hands those on in batches.

mod bytes;
mod cell;
mod dump;
mod event;
mod expiry;
mod layout;
mod rows;
mod savepoints;
mod shown;
mod statement;
mod stream;
mod table_map;
mod transactions;
mod xa;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;

use super::Database;
use super::connection::Flavor;
use super::gtid::Gtids;
use super::schema::Schema;
use super::visibility;
use crate::error::{Error, Result};
use crate::plan::Watched;
use crate::source::Change;
use crate::source::Detail;
use event::Event;
use expiry::ExpiryAlarm;
use stream::kind;
pub(super) use stream::{Fault, File, Stream};
use transactions::{Decoder, Doubt};

pub(super) const PAGE_CHANGES: usize = 4_096;
/// However few changes they hold, this many bytes of events end a batch.
const BATCH_BYTES: usize = 4 << 20;
/// How often an idle reader asks whether the server has transactions that its binlog never had.
const GAP_CHECK: Duration = Duration::from_secs(2);

/// Between two transactions. Stored in the log.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Place {
    pub server: String,
    pub gtids: Gtids,
    pub file: File,
    /// The XA transactions that await their commits, each with the tables that it wrote to.
    pub prepared: BTreeMap<String, BTreeSet<String>>,
}

pub(super) struct Batch {
    pub changes: Vec<Change>,
    /// After the last transaction that ended in it, if one did.
    pub place: Option<Place>,
    /// Whether the schema has changed, or the binlog cannot be read any further.
    pub is_last: bool,
}

pub(super) struct Reader {
    database: Arc<Database>,
    stream: Stream,
    decoder: Decoder,
    batches: mpsc::Sender<Result<Batch>>,
    /// Those whose schemas matter.
    databases: BTreeSet<String>,
    /// The schema is known to be as it was after these, so that their DDL needs no look at it.
    checked: Gtids,
    detail: Detail,
    expiry: ExpiryAlarm,
    /// The kinds of event that could not be decoded, and why. Each is logged once.
    undecoded: BTreeSet<(u8, &'static str)>,
}

impl Reader {
    pub fn new(
        database: &Arc<Database>,
        stream: Stream,
        place: Place,
        watched: &Watched,
        detail: Detail,
        batches: mpsc::Sender<Result<Batch>>,
    ) -> Self {
        let mut databases = database.schema.databases_around(watched);
        databases
            .extend(crate::lock(&database.calls).iter().map(|(_, called)| called.database.clone()));
        let decoder = Decoder::new(database, place, watched, detail);
        Self {
            database: database.clone(),
            stream,
            decoder,
            batches,
            databases,
            checked: Gtids::default(),
            detail,
            expiry: ExpiryAlarm::default(),
            undecoded: BTreeSet::new(),
        }
    }

    /// Returns after the last batch, or when nobody listens.
    pub async fn run(mut self) -> Result<()> {
        let (mut bytes, mut gap_checked) = (0, Instant::now());
        loop {
            let ready = if bytes < BATCH_BYTES && !self.decoder.is_due() {
                self.stream.ready()
            } else {
                None
            };
            let event = match ready {
                Some(event) => event,
                None if self.flush().await? => {
                    bytes = 0;
                    self.stream.next().await
                }
                None => return Ok(()),
            };
            let taken = event.and_then(|event| {
                bytes += event.data.len();
                self.take(&event)?;
                Ok(kind::HEARTBEATS.contains(&event.kind))
            });
            match taken {
                Ok(true) if gap_checked.elapsed() >= GAP_CHECK => {
                    self.check_for_gap().await?;
                    gap_checked = Instant::now();
                }
                Ok(_) => {}
                // What came before the fault is sound.
                Err(Fault::Failed(error)) => return self.flush().await.and(Err(error)),
                Err(Fault::Unreadable(cause)) => return self.lose_place(&cause).await,
            }
        }
    }

    fn take(&mut self, event: &Event) -> Result<(), Fault> {
        let Err(problem) = self.decoder.take(event, self.stream.file) else { return Ok(()) };
        let cause = self.stream.describe(event, problem);
        if !self.decoder.give_up_transaction(event.kind) {
            return Err(Fault::Unreadable(cause));
        }
        if self.undecoded.insert((event.kind, problem)) {
            let address = &self.database.primary.address;
            tracing::warn!(
                "in the binlog of {address}, {cause}; its transaction is taken to have changed every table"
            );
        }
        Ok(())
    }

    /// Ends the feed with a place that cannot be resumed from, so that the next begins at the binlog's
    /// end and has the indexes reconciled. An error would only have it meet the same fault again.
    async fn lose_place(&mut self, cause: &str) -> Result<()> {
        if !self.flush().await? {
            return Ok(());
        }
        let address = &self.database.primary.address;
        let message = format!("the binlog of {address} cannot be read any further: {cause}");
        // A tail has no place to save, and its next is at the end anyway.
        if self.detail == Detail::Rows {
            return Err(Error::Transient(message));
        }
        tracing::warn!("{message}");
        let place = Place { file: File::UNREADABLE, ..self.decoder.place().clone() };
        let last = Batch { changes: Vec::new(), place: Some(place), is_last: true };
        let _ = self.batches.send(Ok(last)).await;
        Ok(())
    }

    /// Returns whether to go on.
    async fn flush(&mut self) -> Result<bool> {
        let Database { told, primary, settings, .. } = &*self.database;
        let output = self.decoder.drain();
        if !output.changes.is_empty() || output.doubt > Doubt::None {
            let (gtids, coordinates) = self.decoder.reach();
            told.add(&gtids, coordinates);
        }
        if let Some(oldest) = output.oldest.filter(|_| self.detail != Detail::Rows) {
            self.expiry.check(&self.database, oldest).await?;
        }
        for xid in output.committed_xids.iter().filter(|_| settings.flavor == Flavor::Mariadb) {
            xa::wait_until_committed(primary, xid).await?;
        }
        let is_last = match output.doubt {
            Doubt::None => false,
            Doubt::Statement if self.checked.covers(&self.decoder.reach().0) => false,
            Doubt::Statement | Doubt::Unexplained => self.has_schema_changed().await?,
        };
        let batch = Batch { changes: output.changes, place: output.place, is_last };
        let is_empty = batch.changes.is_empty() && batch.place.is_none() && !is_last;
        Ok(is_empty || self.batches.send(Ok(batch)).await.is_ok() && !is_last)
    }

    async fn has_schema_changed(&mut self) -> Result<bool> {
        let Database { told, primary, schema, .. } = &*self.database;
        let snapshot = told.snapshot(primary).await?;
        visibility::release(primary, snapshot).await;
        let mut lease = primary.live().await?;
        self.checked = Gtids::committed(&mut lease.session).await?;
        let now = Schema::read(&mut lease.session, &schema.naming, Some(&self.databases)).await?;
        primary.give_back(lease);
        Ok(!schema.agrees_with(&now, &self.databases))
    }

    /// Loading a dump adds to `gtid_purged`, and the server does not tell those who are connected.
    async fn check_for_gap(&mut self) -> Result<()> {
        let Database { primary, settings, .. } = &*self.database;
        if settings.flavor == Flavor::Mysql {
            let (lease, purged) =
                primary.lease::<String>(|_| "SELECT @@global.gtid_purged".into()).await?;
            primary.give_back(lease);
            if !self.decoder.reach().0.covers(&Gtids::parse(&purged.concat())?) {
                return Err(Error::Transient(format!(
                    "{} has transactions that its binlog lacks",
                    primary.address
                )));
            }
        }
        Ok(())
    }
}
