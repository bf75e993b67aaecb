//! Pages of changes from the replication stream.
//!
//! Nothing is read while a page is being stored, so the socket's buffer is the only queue, and pages
//! grow by themselves under load. The slot is never confirmed past the stored position; so if it is
//! ahead of that, someone else has moved or remade it, and changes may be missing.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use postgres_protocol::escape::{escape_identifier, escape_literal};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout_at};
use tokio_postgres::types::PgLsn;

use super::Database;
use super::connection::{PATIENCE, silent, within};
use super::pgoutput::Decoder;
use super::slot::Slot;
use super::visibility::{Commits, Snapshot};
use super::walsender::{Failure, Streamed, WalSender};
use crate::error::{Error, Result};
use crate::plan::Watched;
use crate::source::{Detail, Feed, Following, Page, Position};

const PAGE_CHANGES: usize = 8_000;
/// A page of changes that all belong to other tables must end too.
const PAGE_BYTES: usize = 8 << 20;
/// How often the schema is looked at, the server is told that rea is there, and a position that has
/// passed only others' changes is saved, so that an idle source retains no WAL.
const TICK: Duration = Duration::from_secs(1);
/// A server that is busy skipping a large transaction answers after half its `wal_sender_timeout`.
const MAX_SILENCE: Duration = Duration::from_secs(120);
/// More than this make a position large.
const MAX_PENDING_XIDS: usize = 1_024;
/// SQLSTATEs that a slot can never get past: a time at which the publication did not exist, and text
/// that has no form in UTF-8.
const IMPASSABLE: [&str; 3] = ["42704", "22021", "22P05"];

/// Stored in the log.
#[derive(Serialize, Deserialize)]
struct Place {
    system: i64,
    timeline: String,
    lsn: u64,
    /// Commits before `lsn` that no reader had seen yet.
    xids: Vec<u32>,
}

struct PostgresFeed {
    database: Arc<Database>,
    watched: Watched,
    /// `None` once it has failed.
    stream: Option<WalSender>,
    /// Unless its slot is a temporary one.
    owns_the_slot: bool,
    decoder: Decoder,
    /// The position of the last page that had one, and of the last that is stored.
    offered: u64,
    confirmed: u64,
    next_tick: Instant,
    last_heard: Instant,
    has_more: bool,
    retained_bytes: Option<u64>,
}

pub(super) async fn follow(
    database: Arc<Database>,
    watched: &Watched,
    saved: Option<Position>,
    detail: Detail,
) -> Result<Following> {
    let (server, slot) = (&database.schema.server, &database.schema.slot_name);
    let kept_from = Slot::ready(&database.admin, slot).await?;
    let saved = saved.and_then(|saved| saved.read::<Place>()).filter(|saved| {
        (saved.system, &saved.timeline) == (server.system, &server.timeline)
            && (kept_from..=server.flushed_lsn).contains(&saved.lsn)
    });
    let is_continuous = saved.is_some();
    let (lsn, xids) = saved.map_or((kept_from, Vec::new()), |saved| (saved.lsn, saved.xids));
    database.visibility.add(Commits { lsn, xids });
    let stream = WalSender::open(&database.servers.primary).await?;
    let feed = PostgresFeed::start(&database, watched, stream, slot, lsn, detail).await?;
    Ok(Following { position: feed.position(), feed: Box::new(feed), is_continuous })
}

pub(super) async fn tail(database: Arc<Database>, watched: &Watched) -> Result<Box<dyn Feed>> {
    let (address, slot) =
        (&database.servers.primary, format!("rea_changes_{:016x}", fastrand::u64(..)));
    let mut stream = WalSender::open(address).await?;
    let create =
        format!("CREATE_REPLICATION_SLOT {slot} TEMPORARY LOGICAL pgoutput (SNAPSHOT 'nothing')");
    stream.execute(&create).await.map_err(|failure| failure.explain(address))?;
    Ok(Box::new(PostgresFeed::start(&database, watched, stream, &slot, 0, Detail::Rows).await?))
}

impl PostgresFeed {
    async fn start(
        database: &Arc<Database>,
        watched: &Watched,
        mut stream: WalSender,
        slot: &str,
        lsn: u64,
        detail: Detail,
    ) -> Result<Self> {
        let (address, schema) = (&database.servers.primary, &database.schema);
        let start = format!(
            "START_REPLICATION SLOT {slot} LOGICAL {} (proto_version '1', publication_names {}, messages 'true')",
            PgLsn::from(lsn),
            escape_literal(&escape_identifier(&schema.publication.name)),
        );
        within(PATIENCE, address, stream.execute(&start)).await?.map_err(|f| f.explain(address))?;
        let owns_the_slot = slot == schema.slot_name;
        Ok(Self {
            database: database.clone(),
            watched: watched.clone(),
            stream: Some(stream),
            owns_the_slot,
            decoder: Decoder::new(schema, watched, lsn, detail),
            offered: lsn,
            confirmed: lsn,
            next_tick: Instant::now() + TICK,
            last_heard: Instant::now(),
            has_more: true,
            retained_bytes: None,
        })
    }

    fn position(&self) -> Position {
        let (server, xids) =
            (&self.database.schema.server, self.database.visibility.pending().xids);
        let (system, timeline) = (server.system, server.timeline.clone());
        Position::new(&Place { system, timeline, lsn: self.decoder.lsn, xids })
    }

    /// Decodes what has arrived, up to a page.
    async fn read(&mut self, is_tick: bool) -> Result<(), Failure> {
        let stream = self.stream.as_mut().expect("a feed that has failed is not used again");
        if is_tick {
            stream.confirm(self.confirmed, self.last_heard.elapsed() > 5 * TICK);
        }
        let mut bytes = 0;
        self.has_more = true;
        while self.decoder.changes.len() < PAGE_CHANGES && bytes < PAGE_BYTES {
            match stream.take()? {
                Some(Streamed::Data(message)) => {
                    bytes += message.len();
                    self.decoder.decode(&message, &self.database.schema).ok_or_else(|| {
                        let kind = char::from(message[0]);
                        Failure::Other(Error::Blocked(format!(
                            "PostgreSQL's log has a message of kind {kind:?} that this rea cannot read; upgrade rea"
                        )))
                    })?;
                }
                Some(Streamed::Keepalive { lsn, wants_reply }) => {
                    self.decoder.keepalive(lsn);
                    if wants_reply {
                        stream.confirm(self.confirmed, false);
                    }
                }
                None if stream.receive_now()? => continue,
                None => {
                    self.has_more = false;
                    break;
                }
            }
            self.last_heard = Instant::now();
        }
        let address = &self.database.servers.primary;
        if self.last_heard.elapsed() > MAX_SILENCE {
            return Err(Failure::Other(silent(address, MAX_SILENCE)));
        }
        Ok(within(PATIENCE, address, stream.send()).await.map_err(Failure::Other)??)
    }

    async fn explain(&mut self, failure: Failure) -> Error {
        let Database { admin, schema, .. } = &*self.database;
        self.stream = None;
        if self.owns_the_slot
            && matches!(&failure, Failure::Said { code, .. } if IMPASSABLE.contains(&&**code))
            && let Err(error) = Slot::discard(admin, &schema.slot_name).await
        {
            return passing(error);
        }
        match failure {
            Failure::Other(error) => error,
            other => passing(other.explain(&admin.address)),
        }
    }

    /// The readers forget commits as they see them, but there may be nothing for them to read.
    async fn forget_visible(&self, more_than: usize) -> Result<()> {
        let Database { admin, visibility, .. } = &*self.database;
        if visibility.pending().xids.len() > more_than {
            let found = admin.texts("SELECT pg_current_snapshot()").await.map_err(passing)?;
            found[0].get(0).and_then(Snapshot::parse).inspect(|now| visibility.forget_shown(now));
        }
        Ok(())
    }
}

/// Whatever the server refuses, connecting anew does no harm, and finds out what is wrong.
fn passing(error: Error) -> Error {
    Error::Transient(error.to_string())
}

#[async_trait]
impl Feed for PostgresFeed {
    async fn next(&mut self) -> Result<Option<Page>> {
        let is_tick = Instant::now() >= self.next_tick;
        // A temporary slot ends with its feed, so that one goes on while the log explains itself.
        if is_tick && (self.owns_the_slot || self.decoder.has_met_stranger) {
            let Database { schema, admin, .. } = &*self.database;
            if !schema.is_current(admin, &self.watched).await.map_err(passing)? {
                return Ok(None);
            }
            let slot = Slot::read(admin, &schema.slot_name).await.map_err(passing)?;
            self.retained_bytes = slot.and_then(|slot| slot.retained_bytes);
        }
        if is_tick {
            self.next_tick = Instant::now() + TICK;
        }
        if let Err(failure) = self.read(is_tick).await {
            return Err(self.explain(failure).await);
        }
        let (changes, offset) = (std::mem::take(&mut self.decoder.changes), self.decoder.lsn);
        self.database.visibility.add(std::mem::take(&mut self.decoder.commits));
        self.forget_visible(if is_tick { 0 } else { MAX_PENDING_XIDS }).await?;
        let is_worth_saving = offset > self.offered && (is_tick || !changes.is_empty());
        if is_worth_saving {
            self.offered = offset;
        }
        Ok(Some(Page { changes, position: is_worth_saving.then(|| self.position()), offset }))
    }

    /// A message is a commit of rea's own, which flushes the log and comes down the stream in its turn.
    async fn newest_offset(&mut self) -> Result<u64> {
        let mark = "BEGIN; SET LOCAL synchronous_commit = local; \
                    SELECT pg_logical_emit_message(true, 'rea', '') - '0/0'; COMMIT";
        let found = self.database.admin.texts(mark).await.map_err(passing)?;
        self.next_tick = Instant::now();
        Ok(found[0].get(0).and_then(|lsn| lsn.parse().ok()).expect("a position is a number"))
    }

    fn confirm(&mut self) {
        if let Some(stream) = self.stream.as_mut().filter(|_| self.confirmed < self.offered) {
            self.confirmed = self.offered;
            stream.confirm(self.confirmed, false);
        }
    }

    async fn pause(&mut self) {
        let Some(stream) = self.stream.as_mut().filter(|_| !self.has_more) else { return };
        let receive = async {
            stream.send().await?;
            stream.receive().await
        };
        // `next` meets any error again.
        let _ = timeout_at(self.next_tick, receive).await;
    }

    fn retained_bytes(&self) -> Option<u64> {
        self.retained_bytes
    }

    async fn finish(mut self: Box<Self>) {
        if let Some(stream) = &mut self.stream {
            // The slot only keeps a little more WAL if this is lost.
            let _ = tokio::time::timeout(TICK, stream.send()).await;
        }
    }
}
