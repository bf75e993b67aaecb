//! One index of a running service: its generations, and all that moves readers between them.
//!
//! The log says what is intended, and the sink says which generation readers use. Where the two
//! differ, a switch that was begun is finished; otherwise the sink is right.

mod context;
mod edit;
pub(crate) mod followed;
mod generation;
mod intake;
mod lineup;
mod meter;
mod name;
mod rebuild;
mod roster;
mod switch;
mod upkeep;
mod verify;

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Weak};

use rea_log::Commit;
use tokio::sync::{Mutex, Notify, RwLock, watch};

use crate::config::Definition;
use crate::error::Result;
use crate::journal::{ALERTS, Journal, ROSTERS, encode, generation_key, now};
pub(crate) use context::{Context, Equipment, Upstream};
use edit::Editing;
use generation::Hold;
pub(crate) use generation::{Generation, Origin, RETRY, Stage};
pub use intake::{Content, PushError, Room};
pub(crate) use lineup::Lineup;
pub use meter::Progress;
pub use rebuild::RebuildEnd;
pub use roster::RebuildOptions;
use roster::{Facts, Member};
pub(crate) use roster::{Roster, Way};
pub(crate) use switch::Obstacle;
pub use verify::{Findings, Verification, VerifyOptions};

pub(crate) struct Index {
    name: String,
    this: Weak<Self>,
    /// How many documents readers last saw, for when the sink does not answer.
    pub last_count: AtomicU64,
    pub rebuilding: switch::Rebuilding,
    pub verifying: verify::Verifying,
    pub context: Arc<Context>,
    lineup: watch::Sender<Arc<Lineup>>,
    /// Held from reading the roster to storing another.
    editing: Mutex<()>,
    /// Those that this process has run, until they are deleted.
    retiring: std::sync::Mutex<Vec<Arc<Generation>>>,
    /// Ends a look at the sink that keeps a pause or an edited file waiting for `editing`.
    impatience: Notify,
    /// Read while records are stored, so that none misses a generation that begins just then.
    intake: Arc<RwLock<()>>,
    incoming: AtomicU64,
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
        let this = Arc::new_cyclic(|this| Self {
            name: config.name.clone(),
            this: this.clone(),
            retiring: Default::default(),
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
        this.edit(&mut this.editing().await, force, |_, _| Ok(())).await?;
        Ok(this)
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
