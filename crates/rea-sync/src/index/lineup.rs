//! The running generations of a roster, and what it asks of each.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use tokio::time::Instant;

use super::generation::{Duty, Hold};
use super::roster::{Facts, Member};
use super::{Context, Equipment, Generation, Origin, Roster, Stage, Way};
use crate::error::Error;
use crate::journal::now;

/// A search that was routed just before a switch must not find the old generation ahead of the new.
const HOLD_AFTER_SWITCH: Duration = Duration::from_millis(500);

/// A roster, with the generations that it names.
pub(crate) struct Lineup {
    pub roster: Roster,
    pub serving: Arc<Generation>,
    pub other: Option<Arc<Generation>>,
}

impl Lineup {
    /// `earlier` has those that they replace.
    pub(super) fn new(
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

    pub(super) fn facts<'a>(&self, equipment: &'a Equipment) -> Facts<'a> {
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

    pub(super) fn assign_duties(&self) {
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
