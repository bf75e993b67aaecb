//! One index of a running service: its generations, and all that moves readers between them.
//!
//! The log says what is intended, and the sink says which generation readers use. Where the two
//! differ, a switch that was begun is finished; otherwise the sink is right.

pub(crate) mod followed;
mod generation;
mod meter;
mod name;
mod rebuild;
mod roster;
mod switch;
mod upkeep;
mod verify;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use rea_log::Commit;
use tokio::sync::{Mutex, MutexGuard, watch};
use tokio::time::Instant;

use crate::config::{Config, IndexConfig};
use crate::error::Result;
use crate::journal::{Journal, ROSTERS, encode, generation_key, now};
use crate::resolve::{Task, append_tasks};
use crate::sink::{IndexReader, Shelf, shelf};
use crate::source::Barriers;
use generation::{Duty, Hold};
pub(crate) use generation::{Generation, RETRY, Stage};
pub use meter::Progress;
pub use rebuild::RebuildEnd;
pub use roster::RebuildOptions;
use roster::{Facts, Member};
pub(crate) use roster::{Roster, Way};
pub(crate) use switch::Obstacle;
pub use verify::{Findings, Verification, VerifyOptions};

/// A search that was routed just before a switch must not find the old generation ahead of the new.
const HOLD_AFTER_SWITCH: Duration = Duration::from_millis(500);

/// What all indexes of a service share.
pub(crate) struct Context {
    pub journal: Journal,
    /// By name.
    pub sources: BTreeMap<String, Arc<Upstream>>,
}

/// A source, as the generations that follow it see it.
#[derive(Default)]
pub(crate) struct Upstream {
    pub barriers: Barriers,
    /// What its feed last said.
    pub retained_bytes: std::sync::Mutex<Option<u64>>,
    /// Changes when it gains a generation.
    pub joined: watch::Sender<()>,
}

pub(crate) struct Index {
    pub config: Arc<IndexConfig>,
    /// What readers see.
    pub reader: Arc<dyn IndexReader>,
    /// What that last said, for when it does not answer.
    pub last_count: AtomicU64,
    pub rebuilding: switch::Rebuilding,
    pub verifying: verify::Verifying,
    shelf: Arc<dyn Shelf>,
    context: Arc<Context>,
    lineup: watch::Sender<Arc<Lineup>>,
    /// Held from reading the roster to storing another. It has the generations that were retired.
    editing: Mutex<Vec<Arc<Generation>>>,
}

type Editing<'a> = MutexGuard<'a, Vec<Arc<Generation>>>;

/// A roster, with the generations that it names.
pub(crate) struct Lineup {
    pub roster: Roster,
    pub serving: Arc<Generation>,
    pub other: Option<Arc<Generation>>,
}

impl Context {
    fn source(&self, name: &str) -> Option<Arc<Upstream>> {
        self.sources.get(name).cloned()
    }
}

impl Lineup {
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
        self.serving.duty.send_replace(Duty { is_serving: true, hold, ..Duty::default() });
        let Some(other) = &self.other else { return };
        other.duty.send_modify(|duty| {
            *duty = Duty {
                is_refilled: rebuild.is_some_and(|rebuild| rebuild.way == Way::Refill),
                rate: rebuild.and_then(|rebuild| rebuild.options.rate).filter(|rate| *rate > 0),
                hold: match rebuild {
                    Some(_) => Hold::Free,
                    None if duty.is_serving => Hold::Until(Instant::now() + HOLD_AFTER_SWITCH),
                    None => duty.hold,
                },
                ..Duty::default()
            };
        });
    }
}

impl Index {
    /// Begins the rebuild that an edit calls for. The sink is not asked anything yet.
    pub async fn open(
        config: &Config,
        index: &IndexConfig,
        context: &Arc<Context>,
        force: bool,
    ) -> Result<Arc<Self>> {
        let (journal, shelf, index) =
            (&context.journal, shelf(config, index)?, Arc::new(index.clone()));
        let facts = Facts { config: &index, now: now(), outdated: Vec::new() };
        let stored = journal.get::<Roster>(ROSTERS, &index.name).await?;
        let mut roster = stored.unwrap_or_else(|| Roster::new(&facts));
        // One that never reached its sink has no readers to serve meanwhile.
        let serving = generation_key(&index.name, roster.serving.number);
        if followed::known_copy(journal, &serving).await?.is_none() {
            roster.serving.definition = index.definition.clone();
        }
        let mut commit = Commit::default();
        commit.put(ROSTERS, &index.name, encode(&roster));
        journal.log.commit(commit).await?;

        let generation = |member| Generation::new(&index, member, &shelf, context);
        let serving = generation(&roster.serving);
        let other = roster.other.as_ref().map(|other| generation(&other.member));
        let lineup = Lineup { serving, other, roster };
        lineup.assign_duties();
        let (last_count, rebuilding, verifying, editing) = Default::default();
        let this = Arc::new(Self {
            config: index,
            reader: shelf.reader(),
            last_count,
            rebuilding,
            verifying,
            shelf,
            context: context.clone(),
            lineup: watch::Sender::new(Arc::new(lineup)),
            editing,
        });
        this.edit(&mut this.editing.lock().await, force, |_, _| Ok(())).await?;
        Ok(this)
    }

    pub fn name(&self) -> &str {
        &self.config.name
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
    pub fn generations_of(&self, source: &str) -> Vec<(Arc<Generation>, watch::Receiver<()>)> {
        // While this is borrowed, none can be retired.
        let lineup = self.lineup.borrow();
        let own = lineup.all().into_iter().filter(|it| it.definition.source == source);
        own.map(|generation| (generation.clone(), generation.workers.subscribe())).collect()
    }

    fn facts(&self, lineup: &Lineup) -> Facts<'_> {
        let outdated = lineup.all().into_iter().filter(|it| it.is_outdated.load(SeqCst));
        Facts { config: &self.config, now: now(), outdated: outdated.map(|it| it.number).collect() }
    }

    /// Whether readers are kept on a generation that differs from the file.
    pub fn has_declined(&self, lineup: &Lineup) -> bool {
        lineup.roster.rebuild().is_none() && lineup.roster.has_declined(&self.facts(lineup))
    }

    /// How much longer the other generation is kept, unless it stays.
    pub fn grace_left(&self, lineup: &Lineup) -> Option<Duration> {
        Some(lineup.roster.grace_ends(&self.facts(lineup))?.saturating_sub(now()))
    }

    /// Changes the roster, reviews it, stores it, and has the generations follow it. `force` is
    /// that of the service's start, and covers a rebuild for an edit.
    async fn edit(
        &self,
        retiring: &mut Editing<'_>,
        force: bool,
        change: impl FnOnce(&mut Roster, &Facts<'_>) -> Result<()>,
    ) -> Result<()> {
        let before = self.lineup();
        let (mut roster, facts) = (before.roster.clone(), self.facts(&before));
        change(&mut roster, &facts)?;
        roster.review(&facts);
        if let Some(rebuild) = roster.rebuild_mut().filter(|rebuild| rebuild.is_for_an_edit) {
            rebuild.options.force |= force;
        }
        if roster == before.roster {
            return Ok(());
        }

        let generation = |member: &Member| {
            let known = before.all().into_iter().find(|it| it.number == member.number);
            known.unwrap_or_else(|| {
                Generation::new(&self.config, member, &self.shelf, &self.context)
            })
        };
        let other = roster.other.as_ref().map(|other| generation(&other.member));
        let after = Arc::new(Lineup { serving: generation(&roster.serving), other, roster });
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
        self.journal().log.commit(commit).await?;

        if let Some((next, rebuild)) = begun {
            self.rebuilding.begin(next);
            if rebuild.is_for_an_edit && rebuild.way != Way::Return {
                let (name, number) = (self.name(), next.number);
                tracing::info!(
                    "index `{name}`: its definition or mapping has changed, so it is rebuilt as generation {number}"
                );
            }
        }
        after.assign_duties();
        self.lineup.send_replace(after.clone());
        let is_in = |lineup: &Lineup, it: &Generation| {
            lineup.all().iter().any(|own| own.number == it.number)
        };
        for retired in before.all().into_iter().filter(|it| !is_in(&after, it)) {
            retired.duty.send_replace(Duty { is_retired: true, ..Duty::default() });
            retiring.push(retired);
        }
        for added in after.all().into_iter().filter(|it| !is_in(&before, it)) {
            added.source.joined.send_replace(());
        }
        Ok(())
    }
}
