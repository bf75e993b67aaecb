//! What clients send an index: documents, ids to build again, and full loads.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use futures::future::OptionFuture;
use rea_log::{Commit, key_bytes};
use tokio::sync::{OwnedMutexGuard, OwnedSemaphorePermit};

use super::{Generation, Index, Origin, Way};
use crate::config::Definition;
use crate::error::{Error, Result};
use crate::journal::{append_documents, append_ids};
use crate::supply::{Action, Record, require_id};

/// Why nothing of a request was accepted.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum PushError {
    /// The index's backlog is at its budget. The same may be sent again later.
    #[error("{0}")]
    OverBudget(String),
    /// It could never fit. Its parts may.
    #[error("{0}")]
    TooLarge(String),
    /// Anything else.
    #[error(transparent)]
    Other(#[from] Error),
}

/// A request's share of its index's memory, until it is dropped.
pub struct Room {
    /// How large the request may be.
    pub bytes: usize,
    _permit: OwnedSemaphorePermit,
    _turn: Option<OwnedMutexGuard<()>>,
}

/// What a request brings.
#[derive(Debug, Clone, Copy)]
pub enum Content {
    /// Documents and deletions.
    Records,
    /// Ids alone.
    Ids,
}

impl Content {
    /// An id of one digit takes this many times its bytes, once it is read.
    fn growth(self) -> usize {
        match self {
            Self::Records => 1,
            Self::Ids => 32,
        }
    }
}

impl Room {
    /// For a request of unknown size that has turned out larger.
    pub fn overflow(&self, index: &str) -> PushError {
        too_large(index, self.bytes)
    }
}

fn too_large(index: &str, most: usize) -> PushError {
    PushError::TooLarge(format!(
        "this request to index `{index}` may have {most} bytes; send what it has in several"
    ))
}

/// Bytes that have passed the budget, and are not yet in the log's totals.
struct Incoming<'a>(&'a AtomicU64, u64);

impl Drop for Incoming<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, SeqCst);
    }
}

/// A generation that is being filled marks each id that is updated meanwhile.
fn require_room_for_marks(
    generation: &Generation,
    live: &[(&str, Option<&str>)],
) -> Result<(), PushError> {
    let (Generation { journal, topics, .. }, duty) = (generation, *generation.duty.borrow());
    if live.is_empty() || !duty.is_filled_out_of_turn() {
        return Ok(());
    }
    let needed = live.iter().map(|(id, _)| key_bytes(id, &[])).sum::<u64>();
    // The backlog's ids are yet to be marked, and are taken to be like these.
    let owed = journal.log.total(&[&topics.live_ids]).items * (needed / live.len() as u64);
    match generation.aside_bytes() {
        (_, limit) if needed > limit => Err(PushError::TooLarge(format!(
            "the `backlog` of {generation} has no room for this many records at once; send them in several requests"
        ))),
        (used, limit) if used + owed + needed > limit => Err(PushError::OverBudget(format!(
            "the `backlog` of {generation} is full of the ids that were updated while it is filled; send this again later, and if that lasts, finish or cancel its load"
        ))),
        _ => Ok(()),
    }
}

impl Index {
    fn refusal(&self, problem: &str) -> Error {
        Error::Blocked(format!("index `{}` {problem}", self.name()))
    }

    fn require_supplied(&self) -> Result<()> {
        match self.equipment().config.definition {
            Definition::Supplied => Ok(()),
            Definition::Tables { .. } => Err(self.refusal(
                "is built from its tables, and takes no records; send ids to its `keys` route instead",
            )),
        }
    }

    /// Waits for it. Without a size, it is as much as a request may have.
    pub async fn room(&self, bytes: Option<u64>, content: Content) -> Result<Room, PushError> {
        let (equipment, growth) = (self.equipment(), content.growth());
        let most = equipment.config.share.max_request_bytes() / growth;
        // One at a time, so that a slow upload of unknown size leaves room for the others.
        let _turn = OptionFuture::from(
            bytes.is_none().then(|| equipment.unsized_request.clone().lock_owned()),
        )
        .await;
        let bytes = bytes.map_or(most, |bytes| bytes.try_into().unwrap_or(usize::MAX));
        if bytes > most {
            return Err(too_large(self.name(), most));
        }
        let permit =
            equipment.request_bytes.clone().acquire_many_owned((bytes * growth) as u32).await;
        Ok(Room { bytes, _permit: permit.expect("it is never closed"), _turn })
    }

    /// Fails unless each generation's live or bulk backlog can take this much more.
    fn require_disk(
        &self,
        generations: &[&Generation],
        is_live: bool,
        bytes: u64,
    ) -> Result<Incoming<'_>, PushError> {
        let (earlier, incoming) =
            (self.incoming.fetch_add(bytes, SeqCst), Incoming(&self.incoming, bytes));
        for generation in generations.iter().filter(|_| bytes > 0) {
            let (used, limit) =
                if is_live { generation.live_bytes() } else { generation.bulk_bytes() };
            if bytes > limit {
                return Err(PushError::TooLarge(format!(
                    "the `backlog` of {generation} has room for {limit} bytes of these; send them in several requests"
                )));
            }
            if used + earlier + bytes > limit {
                return Err(PushError::OverBudget(format!(
                    "the `backlog` of {generation} is full; send this again later, and see `rea status` if that lasts"
                )));
            }
        }
        Ok(incoming)
    }

    /// Returns once they are durable. `load` is the one that any dumped records are meant for.
    pub async fn push(&self, records: &[Record<'_>], load: Option<u32>) -> Result<(), PushError> {
        self.require_supplied()?;
        let _intake = self.intake.read().await;
        let (lineup, mut commit) = (self.lineup(), Commit::default());
        let all = lineup.all();
        let takers = Vec::from_iter(
            all.iter().filter(|it| it.definition == Definition::Supplied).map(|it| &**it),
        );
        let of = |is_dump: bool| {
            let own = records.iter().filter(|record| (record.action == Action::Dump) == is_dump);
            Vec::from_iter(own.map(|record| (&*record.id, record.json.as_deref())))
        };
        let (live, dumped) = (of(false), of(true));
        let size = |documents: &[(&str, Option<&str>)]| {
            documents.iter().map(|(id, json)| (id.len() + json.map_or(0, str::len)) as u64).sum()
        };
        // Any other generation may yet be given up, and these with it.
        if !live.is_empty() && lineup.serving.definition != Definition::Supplied {
            let name = self.name();
            return Err(self.refusal(&format!("takes updates only once its readers have left the generation that is built from tables; run `rea rebuild {name}`")).into());
        }
        takers.iter().try_for_each(|it| require_room_for_marks(it, &live))?;
        let loading = Vec::from_iter(
            (!dumped.is_empty()).then(|| self.open_load(&lineup, load)).transpose()?,
        );
        let _incoming = (
            self.require_disk(&takers, true, size(&live))?,
            self.require_disk(&loading, false, size(&dumped))?,
        );
        let origin = self.journal().new_origin();
        takers
            .iter()
            .for_each(|it| append_documents(&mut commit, &it.topics.live_ids, origin, &live));
        loading
            .iter()
            .for_each(|it| append_documents(&mut commit, &it.topics.bulk_ids, origin, &dumped));
        Ok(self.journal().log.commit(commit).await.map_err(Error::from)?)
    }

    /// Has these documents built again. Returns once that is durable.
    pub async fn touch(&self, ids: &[String]) -> Result<(), PushError> {
        ids.iter().try_for_each(|id| require_id(id)).map_err(Error::Invalid)?;
        let _intake = self.intake.read().await;
        let (all, mut commit) = (self.lineup().all(), Commit::default());
        let builders =
            Vec::from_iter(all.iter().filter(|it| it.origin() != Origin::Pushed).map(|it| &**it));
        if builders.is_empty() {
            return Err(self
                .refusal("has nothing to build documents from; send the documents themselves")
                .into());
        }
        let _incoming =
            self.require_disk(&builders, true, ids.iter().map(|id| id.len() as u64).sum())?;
        let origin = self.journal().new_origin();
        builders.iter().for_each(|it| append_ids(&mut commit, &it.topics.live_ids, origin, ids));
        Ok(self.journal().log.commit(commit).await.map_err(Error::from)?)
    }

    fn open_load<'a>(
        &self,
        lineup: &'a super::Lineup,
        load: Option<u32>,
    ) -> Result<&'a Generation> {
        let is_open =
            lineup.roster.rebuild().is_some_and(|it| it.way == Way::Load { is_finished: false });
        match (lineup.next().filter(|_| is_open), load) {
            (Some(next), Some(load)) if next.number != load => {
                Err(self.refusal(&format!("has ended load {load}, as another has begun")))
            }
            (Some(next), _) => Ok(next),
            (None, _) => Err(self.refusal(
                "has no load that is open; begin one with `rea load begin`, or its `load` route",
            )),
        }
    }

    /// Begins a generation that a client fills, in place of any rebuild. Returns its number.
    pub async fn begin_load(&self) -> Result<u32> {
        self.require_supplied()?;
        let mut editing = self.editing().await;
        self.survey_while(&mut editing, false).await?;
        self.edit(&mut editing, false, |roster, facts| roster.begin_load(facts)).await?;
        Ok(self.lineup().next().expect("it has just begun").number)
    }

    /// Returns the generation that readers use until the switch.
    pub async fn finish_load(&self, load: Option<u32>, force: bool) -> Result<u32> {
        let mut editing = self.editing().await;
        let lineup = self.lineup();
        // A client that has lost the answer may ask again.
        if load == Some(lineup.serving.number) {
            return Ok(0);
        }
        let is_finished =
            lineup.roster.rebuild().is_some_and(|it| it.way == Way::Load { is_finished: true });
        if !is_finished
            || load.is_some_and(|load| lineup.next().is_some_and(|next| next.number != load))
        {
            self.open_load(&lineup, load)?;
        }
        self.edit(&mut editing, false, |roster, _| {
            let rebuild = roster.rebuild_mut().expect("a load is one");
            (rebuild.way, rebuild.options.force) =
                (Way::Load { is_finished: true }, rebuild.options.force || force);
            Ok(())
        })
        .await?;
        Ok(lineup.serving.number)
    }
}
