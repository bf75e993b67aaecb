//! One index of a running service: its generations, and all that moves readers between them.
//!
//! The log says what is intended, and the sink says which generation readers use. Where the two
//! differ, a switch that was begun is finished; otherwise the sink is right.

mod context;
pub(crate) mod followed;
mod generation;
mod intake;
mod meter;
mod name;
mod rebuild;
mod roster;
mod switch;
mod upkeep;
mod verify;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use rea_log::Commit;
use tokio::sync::{Mutex, MutexGuard, Notify, RwLock, watch};
use tokio::time::Instant;

use crate::config::Definition;
use crate::error::{Error, Result};
use crate::journal::{ALERTS, Journal, ROSTERS, encode, generation_key, now};
use crate::resolve::{Task, append_tasks};
pub(crate) use context::{Context, Equipment, Upstream};
use generation::{Duty, Hold};
pub(crate) use generation::{Generation, Origin, RETRY, Stage};
pub use intake::{PushError, Room};
pub use meter::Progress;
pub use rebuild::RebuildEnd;
pub use roster::RebuildOptions;
use roster::{Facts, Member};
pub(crate) use roster::{Roster, Way};
pub(crate) use switch::Obstacle;
pub use verify::{Findings, Verification, VerifyOptions};

/// A search that was routed just before a switch must not find the old generation ahead of the new.
const HOLD_AFTER_SWITCH: Duration = Duration::from_millis(500);
const PATIENCE_WITH_A_SINK: Duration = Duration::from_millis(500);

pub(crate) struct Index {
    name: String,
    /// How many documents readers last saw, for when the sink does not answer.
    pub last_count: AtomicU64,
    pub rebuilding: switch::Rebuilding,
    pub verifying: verify::Verifying,
    pub context: Arc<Context>,
    lineup: watch::Sender<Arc<Lineup>>,
    /// Held from reading the roster to storing another. It has the generations that were retired.
    editing: Mutex<Vec<Arc<Generation>>>,
    /// Ends a look at the sink that keeps a pause or an edited file waiting for `editing`.
    impatience: Notify,
    /// Read while records are stored, so that none misses a generation that begins just then.
    intake: RwLock<()>,
    incoming: AtomicU64,
}

type Editing<'a> = MutexGuard<'a, Vec<Arc<Generation>>>;

/// A roster, with the generations that it names.
pub(crate) struct Lineup {
    pub roster: Roster,
    pub serving: Arc<Generation>,
    pub other: Option<Arc<Generation>>,
}

impl Lineup {
    /// `earlier` has those that they replace.
    fn new(
        roster: Roster,
        equipment: &Arc<Equipment>,
        context: &Context,
        earlier: &[Arc<Generation>],
    ) -> Self {
        let generation =
            |member: &Member| match earlier.iter().find(|it| it.number == member.number) {
                Some(known) if Arc::ptr_eq(&known.equipment, equipment) => known.clone(),
                known => Generation::new(equipment, member, context, known.map(|known| &**known)),
            };
        let other = roster.other.as_ref().map(|other| generation(&other.member));
        Self { serving: generation(&roster.serving), other, roster }
    }

    fn facts<'a>(&self, equipment: &'a Equipment) -> Facts<'a> {
        let outdated = self.all().into_iter().filter(|it| it.is_outdated.load(SeqCst));
        Facts {
            config: &equipment.config,
            now: now(),
            outdated: outdated.map(|it| it.number).collect(),
        }
    }

    /// Whether readers are kept on a generation that differs from the file.
    pub fn has_declined(&self) -> bool {
        self.roster.rebuild().is_none()
            && self.roster.has_declined(&self.facts(&self.serving.equipment))
    }

    /// When the other generation is deleted, unless it stays.
    pub fn grace_ends(&self) -> Option<Duration> {
        self.roster.grace_ends(&self.facts(&self.serving.equipment))
    }

    pub fn all(&self) -> Vec<Arc<Generation>> {
        [&self.serving].into_iter().chain(&self.other).cloned().collect()
    }

    /// The generation that readers are to go to.
    pub fn next(&self) -> Option<&Arc<Generation>> {
        self.other.as_ref().filter(|_| self.roster.rebuild().is_some())
    }

    fn assign_duties(&self) {
        let rebuild = self.roster.rebuild();
        let is_switching = rebuild.is_some_and(|rebuild| rebuild.is_switching);
        let hold = if is_switching { Hold::Held } else { Hold::Free };
        let (is_paused, all) = (self.roster.is_paused, self.all());
        let disk_bytes = self.serving.config.share.disk / all.len() as u64;
        let common = Duty { is_paused, disk_bytes, ..Duty::default() };
        for generation in all {
            let paused = format!("it is paused; run `rea resume {}`", generation.config.name);
            generation.record(Stage::Pause, is_paused.then_some(&Error::Blocked(paused)));
        }
        self.serving.duty.send_replace(Duty { is_serving: true, hold, ..common });
        let Some(other) = &self.other else { return };
        let way = rebuild.map(|rebuild| rebuild.way);
        other.duty.send_modify(|duty| {
            *duty = Duty {
                is_refilled: way == Some(Way::Refill),
                is_copied: way == Some(Way::Fresh) && other.origin() == Origin::Pushed,
                is_dumped_into: matches!(way, Some(Way::Load { .. })),
                rate: rebuild.and_then(|rebuild| rebuild.options.rate).filter(|rate| *rate > 0),
                hold: match rebuild {
                    Some(_) => Hold::Free,
                    None if duty.is_serving => Hold::Until(Instant::now() + HOLD_AFTER_SWITCH),
                    None => duty.hold,
                },
                ..common
            };
        });
    }
}

impl Index {
    /// Begins the rebuild that an edit calls for. The sink is not asked anything yet.
    pub async fn open(
        equipment: &Arc<Equipment>,
        context: &Arc<Context>,
        force: bool,
    ) -> Result<Arc<Self>> {
        let (journal, config) = (&context.journal, &*equipment.config);
        let facts = Facts { config, now: now(), outdated: Vec::new() };
        let stored = journal.get::<Roster>(ROSTERS, &config.name).await?;
        let (mut roster, mut commit) =
            (stored.unwrap_or_else(|| Roster::new(&facts)), Commit::default());
        roster.serving.definition = serving_definition(&roster, equipment, journal).await?;
        commit.put(ROSTERS, &config.name, encode(&roster));
        if force {
            commit.remove(ALERTS, &generation_key(&config.name, roster.serving.number));
        }
        journal.log.commit(commit).await?;

        let lineup = Lineup::new(roster, equipment, context, &[]);
        lineup.assign_duties();
        let (last_count, rebuilding, verifying, editing, intake, incoming) = Default::default();
        let this = Arc::new(Self {
            name: config.name.clone(),
            last_count,
            rebuilding,
            verifying,
            context: context.clone(),
            lineup: watch::Sender::new(Arc::new(lineup)),
            editing,
            impatience: Notify::new(),
            intake,
            incoming,
        });
        this.edit(&mut this.editing.lock().await, force, |_, _| Ok(())).await?;
        Ok(this)
    }

    /// Does not wait long for a sink that hangs.
    async fn editing_soon(&self) -> Editing<'_> {
        let mut editing = std::pin::pin!(self.editing.lock());
        loop {
            match tokio::time::timeout(PATIENCE_WITH_A_SINK, &mut editing).await {
                Ok(editing) => return editing,
                Err(_) => self.impatience.notify_waiters(),
            }
        }
    }

    /// Goes on under an edited file. Each generation is replaced by one that takes over its work.
    pub async fn reconfigure(&self, equipment: &Arc<Equipment>) -> Result<()> {
        let mut editing = self.editing_soon().await;
        let definition =
            serving_definition(&self.lineup().roster, equipment, self.journal()).await?;
        self.edit_with(&mut editing, equipment, false, |roster, _| {
            roster.serving.definition = definition;
            Ok(())
        })
        .await
    }

    /// For when it is no longer in the file. Returns once its stages have ended.
    pub async fn close(&self) {
        let all = self.lineup().all();
        all.iter().for_each(|generation| generation.end());
        for generation in all {
            drop(generation.turn.lock().await);
        }
    }

    /// Returns, if it pauses, once nothing more is asked of the index's sink or owner.
    pub async fn set_paused(&self, is_paused: bool) -> Result<()> {
        let pause = |roster: &mut Roster, _: &Facts<'_>| {
            roster.is_paused = is_paused;
            Ok(())
        };
        // Held to the end, so that nobody resumes it meanwhile.
        let mut editing = self.editing_soon().await;
        self.edit(&mut editing, false, pause).await?;
        for generation in self.lineup().all().iter().filter(|_| is_paused) {
            generation.active.closed().await;
        }
        Ok(())
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn equipment(&self) -> Arc<Equipment> {
        self.lineup.borrow().serving.equipment.clone()
    }

    fn info(&self, line: std::fmt::Arguments<'_>) {
        self.equipment().tenant.info(format_args!("index `{}`: {line}", self.name));
    }

    fn warn(&self, line: std::fmt::Arguments<'_>) {
        self.equipment().tenant.warn(format_args!("index `{}`: {line}", self.name));
    }

    pub fn journal(&self) -> &Journal {
        &self.context.journal
    }

    pub fn lineup(&self) -> Arc<Lineup> {
        self.lineup.borrow().clone()
    }

    async fn until_lineup(&self, holds: impl Fn(&Arc<Lineup>) -> bool) {
        // The sender is `self`'s, so the channel cannot close.
        let _ = self.lineup.subscribe().wait_for(holds).await;
    }

    async fn until_changed_from(&self, lineup: &Arc<Lineup>) {
        self.until_lineup(|now| !Arc::ptr_eq(now, lineup)).await;
    }

    /// Each generation of this source, with the receiver that its worker must hold.
    pub fn generations_of(
        &self,
        source: &Arc<Upstream>,
    ) -> Vec<(Arc<Generation>, watch::Receiver<()>)> {
        // While this is borrowed, none can be retired.
        let lineup = self.lineup.borrow();
        let own = lineup.all().into_iter().filter(|it| Arc::ptr_eq(&it.source, source));
        own.map(|generation| (generation.clone(), generation.workers.subscribe())).collect()
    }

    /// Changes the roster, reviews it, stores it, and has the generations follow it. `force` is
    /// that of the service's start, and covers a rebuild for an edit.
    async fn edit(
        &self,
        retiring: &mut Editing<'_>,
        force: bool,
        change: impl FnOnce(&mut Roster, &Facts<'_>) -> Result<()>,
    ) -> Result<()> {
        self.edit_with(retiring, &self.equipment(), force, change).await
    }

    async fn edit_with(
        &self,
        retiring: &mut Editing<'_>,
        equipment: &Arc<Equipment>,
        force: bool,
        change: impl FnOnce(&mut Roster, &Facts<'_>) -> Result<()>,
    ) -> Result<()> {
        let before = self.lineup();
        let (mut roster, mut facts) = (before.roster.clone(), before.facts(equipment));
        let is_reconfigured = !Arc::ptr_eq(equipment, &before.serving.equipment);
        // The sinks have yet to say that of the new mapping.
        facts.outdated.retain(|_| !is_reconfigured);
        change(&mut roster, &facts)?;
        roster.review(&facts);
        if let Some(rebuild) = roster.rebuild_mut().filter(|rebuild| rebuild.is_for_an_edit) {
            rebuild.options.force |= force;
        }
        if roster == before.roster && !is_reconfigured {
            return Ok(());
        }

        let after = Arc::new(Lineup::new(roster, equipment, &self.context, &before.all()));
        let number = |lineup: &Lineup| lineup.next().map(|next| next.number);
        let begun =
            after.next().zip(after.roster.rebuild()).filter(|_| number(&before) != number(&after));

        let mut commit = Commit::default();
        commit.put(ROSTERS, self.name(), encode(&after.roster));
        if let Some((next, _)) = begun.filter(|(_, rebuild)| rebuild.way == Way::Refill) {
            // The task would be dropped if it were found before its duty.
            next.duty.send_modify(|duty| duty.is_refilled = true);
            let origin = self.journal().new_origin();
            append_tasks(&mut commit, &next.topics.loads.pending, origin, &[Task::REFILL]);
        }
        if let Some((next, _)) = begun.filter(|(next, it)| it.way == Way::Fresh && !next.can_list())
        {
            // What readers do not see yet must not be left behind.
            let (from, to) = (&after.serving.topics, &next.topics);
            commit.copy(&from.live_ids, &to.live_ids);
            commit.copy(&from.parked, &to.parked);
            commit.copy(&from.held, &to.held);
        }
        if !Arc::ptr_eq(&before.serving, &after.serving) && !is_reconfigured {
            commit.clear(&after.serving.topics.marked);
        }
        let _intake = self.intake.write().await;
        self.journal().log.commit(commit).await?;

        if let Some(next) = after.next().filter(|_| begun.is_some() || is_reconfigured) {
            self.rebuilding.begin(next);
        }
        if let Some((next, _)) = begun.filter(|(_, it)| it.is_for_an_edit && it.way != Way::Return)
        {
            let number = next.number;
            self.info(format_args!(
                "its definition or mapping has changed, so it is rebuilt as generation {number}"
            ));
        }
        after.assign_duties();
        self.lineup.send_replace(after.clone());
        let is_in = |lineup: &Lineup, it: &Arc<Generation>| {
            lineup.all().iter().any(|own| Arc::ptr_eq(own, it))
        };
        for ended in before.all().into_iter().filter(|it| !is_in(&after, it)) {
            ended.end();
            if after.roster.members().all(|member| member.number != ended.number) {
                retiring.push(ended);
            }
        }
        for added in after.all().into_iter().filter(|it| !is_in(&before, it)) {
            added.source.joined.send_replace(());
        }
        Ok(())
    }
}

/// One that has never reached its sink has no readers to serve meanwhile, and takes the file's.
async fn serving_definition(
    roster: &Roster,
    equipment: &Equipment,
    journal: &Journal,
) -> Result<Definition> {
    let (config, Member { number, definition }) = (&equipment.config, &roster.serving);
    let copy = followed::known_copy(journal, &generation_key(&config.name, *number)).await?;
    Ok(if copy.is_some() { definition } else { &config.definition }.clone())
}
