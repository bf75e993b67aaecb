//! Which generations an index has, and what each is for. A plain state machine, stored in the log.
//!
//! Two are written at most: the one that readers use, and another that is being filled, stands by,
//! or is kept for a rollback.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::config::{Definition, IndexConfig};
use crate::error::{Error, Result};
use crate::sink::engine::short_digest;

/// What running searches get on a generation whose grace period is cut short, and at the least.
const LINGER: Duration = Duration::from_secs(30);
const SHORTEST_LINGER: Duration = Duration::from_secs(2);

/// Times are since 1970. They say only when to delete; what is stale never depends on them.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Roster {
    pub serving: Member,
    pub other: Option<Other>,
    /// No longer written, and still to be deleted.
    pub retired: Vec<Retired>,
    pub created: Duration,
    pub is_paused: bool,
    last_number: u32,
    /// The `fingerprint` of a file whose rebuild was cancelled or rolled back.
    declined: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Member {
    pub number: u32,
    pub definition: Definition,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Other {
    pub member: Member,
    /// When readers left it, unless they never used it as it is now.
    pub left: Option<Duration>,
    /// Set while readers are to go to it.
    pub rebuild: Option<Rebuild>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct Retired {
    pub number: u32,
    pub due: Duration,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct Rebuild {
    pub way: Way,
    pub options: RebuildOptions,
    /// Whether the generation that readers use differs from the file.
    pub is_for_an_edit: bool,
    /// It has passed its checks, and the sink may have been told to switch.
    pub is_switching: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Way {
    Fresh,
    Refill,
    /// An edit was undone, and the previous generation still has the definition from before it.
    Return,
    Rollback,
    /// A client sends the documents.
    Load {
        is_finished: bool,
    },
}

/// How to rebuild an index. Asking again while it runs adds to them.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RebuildOptions {
    /// Switches though the new generation has parked documents, or is much smaller.
    pub force: bool,
    /// Takes the readers' name from an index that this deployment did not create.
    pub adopt: bool,
    /// The most documents to load in a second; 0 for no limit.
    pub rate: Option<u32>,
}

/// What a roster is held against.
pub(crate) struct Facts<'a> {
    pub config: &'a IndexConfig,
    pub now: Duration,
    /// The generations that are known to have another mapping than they would get now.
    pub outdated: Vec<u32>,
}

impl Facts<'_> {
    pub fn conforms(&self, member: &Member) -> bool {
        member.definition == self.config.definition && !self.outdated.contains(&member.number)
    }

    fn fingerprint(&self) -> String {
        let mapping = self.config.placement.as_ref().map(|placement| &placement.mapping);
        short_digest(serde_json::json!([self.config.definition, mapping]).to_string())
    }

    fn refusal(&self, problem: &str) -> Error {
        Error::Blocked(format!("index `{}` {problem}", self.config.name))
    }
}

impl Roster {
    pub fn new(facts: &Facts<'_>) -> Self {
        Self {
            serving: Member { number: 1, definition: facts.config.definition.clone() },
            other: None,
            retired: Vec::new(),
            created: facts.now,
            is_paused: false,
            last_number: 1,
            declined: None,
        }
    }

    pub fn members(&self) -> impl Iterator<Item = &Member> {
        [&self.serving].into_iter().chain(self.other.as_ref().map(|other| &other.member))
    }

    pub fn rebuild(&self) -> Option<Rebuild> {
        self.other.as_ref()?.rebuild
    }

    pub fn rebuild_mut(&mut self) -> Option<&mut Rebuild> {
        self.other.as_mut()?.rebuild.as_mut()
    }

    /// Whether the file's definition or mapping was turned down.
    pub fn has_declined(&self, facts: &Facts<'_>) -> bool {
        !facts.conforms(&self.serving) && self.declined == Some(facts.fingerprint())
    }

    /// When the other generation's grace period ends, unless it stays anyway.
    pub fn grace_ends(&self, facts: &Facts<'_>) -> Option<Duration> {
        let Other { member, left, rebuild } = self.other.as_ref()?;
        let stands_by = facts.config.upkeep.standby.is_some() && facts.conforms(member);
        let ends = left.map_or(Duration::ZERO, |left| left + facts.config.upkeep.grace_period);
        (rebuild.is_none() && !stands_by).then_some(ends)
    }

    /// Begins and ends what the file and the time call for.
    pub fn review(&mut self, facts: &Facts<'_>) {
        // A rollback that is held back must not outlast the file that it was asked for under.
        if self.declined.take_if(|declined| *declined != facts.fingerprint()).is_some()
            && let Some(other) = &mut self.other
        {
            other.rebuild.take_if(|it| it.way == Way::Rollback && !it.is_switching);
        }
        if let Some(Other { member, rebuild: Some(rebuild), .. }) = self.other.clone() {
            if rebuild.is_switching || rebuild.way == Way::Rollback || facts.conforms(&member) {
                return;
            }
            self.retire_other(facts);
            if !rebuild.is_for_an_edit {
                // What was forced is not what would be switched to now.
                return self.begin(RebuildOptions { force: false, ..rebuild.options }, true, facts);
            }
        }
        if !facts.conforms(&self.serving) && !self.has_declined(facts) {
            let served = |other: &&mut Other| other.left.is_some() && facts.conforms(&other.member);
            return match self.other.as_mut().filter(served) {
                Some(other) => other.aim(Way::Return, RebuildOptions::default(), true),
                None => self.begin(RebuildOptions::default(), true, facts),
            };
        }
        if self.grace_ends(facts).is_some_and(|ends| ends <= facts.now) {
            self.retire_other(facts);
        }
        if self.other.is_none()
            && facts.config.upkeep.standby.is_some()
            && !self.has_declined(facts)
        {
            self.add_other(facts);
        }
    }

    /// Begins a rebuild. A standby is refilled if it conforms and `is_sound`, and else replaced.
    pub fn begin(&mut self, options: RebuildOptions, is_sound: bool, facts: &Facts<'_>) {
        let is_for_an_edit = !facts.conforms(&self.serving);
        let refills = is_sound && facts.config.upkeep.standby.is_some();
        match self.other.as_mut().filter(|other| refills && facts.conforms(&other.member)) {
            Some(other) => {
                other.left = None;
                other.aim(Way::Refill, options, is_for_an_edit);
            }
            None => {
                self.retire_other(facts);
                self.add_other(facts).aim(Way::Fresh, options, is_for_an_edit);
            }
        }
    }

    pub fn begin_load(&mut self, facts: &Facts<'_>) -> Result<()> {
        if self.rebuild().is_some_and(|rebuild| rebuild.is_switching) {
            return Err(Error::Transient(format!(
                "index `{}` is being switched just now; try again",
                facts.config.name
            )));
        }
        self.retire_other(facts);
        self.add_other(facts).aim(
            Way::Load { is_finished: false },
            RebuildOptions::default(),
            false,
        );
        Ok(())
    }

    /// Gives up the other generation, which cannot be mended. A rebuild begins anew, unless it was a client's.
    pub fn discard_other(&mut self, facts: &Facts<'_>) {
        let rebuild = self.rebuild().filter(|rebuild| rebuild.way == Way::Fresh);
        self.retire_other(facts);
        rebuild.into_iter().for_each(|rebuild| self.begin(rebuild.options, false, facts));
    }

    pub fn begin_rollback(&mut self, force: bool, facts: &Facts<'_>) -> Result<()> {
        match &mut self.other {
            Some(Other { rebuild: Some(rebuild), .. }) if rebuild.way == Way::Rollback => {
                rebuild.options.force |= force;
            }
            Some(Other { rebuild: Some(_), .. }) => {
                return Err(facts.refusal(
                    "is being rebuilt, and readers have not left their generation; to stop that, \
                     use `rea rebuild --cancel`",
                ));
            }
            Some(other @ Other { left: Some(_), .. }) => {
                other.aim(Way::Rollback, RebuildOptions { force, ..Default::default() }, false);
                self.declined = Some(facts.fingerprint());
            }
            _ => {
                return Err(facts.refusal(
                    "has no earlier generation that is still current: one is kept from a switch \
                     until its `grace_period` ends or another rebuild begins",
                ));
            }
        }
        Ok(())
    }

    pub fn cancel(&mut self, facts: &Facts<'_>) -> Result<()> {
        let rebuild = self.rebuild().ok_or_else(|| facts.refusal("is not being rebuilt"))?;
        if rebuild.is_switching {
            return Err(facts.refusal("is being switched already; then use `rea rollback`"));
        }
        self.other.iter_mut().for_each(|other| other.rebuild = None);
        if matches!(rebuild.way, Way::Fresh | Way::Load { .. }) {
            self.retire_other(facts);
        }
        self.declined = rebuild.is_for_an_edit.then(|| facts.fingerprint());
        Ok(())
    }

    /// Readers have gone to the other generation.
    pub fn switched(&mut self, facts: &Facts<'_>) {
        let Some(Other { member, rebuild, .. }) = self.other.take() else { return };
        let is_forward = rebuild.is_some_and(|rebuild| rebuild.way != Way::Rollback);
        self.declined = (!is_forward && !facts.conforms(&member)).then(|| facts.fingerprint());
        let member = std::mem::replace(&mut self.serving, member);
        self.other = Some(Other { member, left: Some(facts.now), rebuild: None });
    }

    /// Readers use a generation that the log knows nothing of, as when the log was lost.
    pub fn restart_from(&mut self, number: u32, facts: &Facts<'_>) {
        self.retire_other(facts);
        self.retire(self.serving.number, facts.now + LINGER);
        self.retired.retain(|retired| retired.number != number);
        self.serving = Member { number, definition: facts.config.definition.clone() };
        self.declined = None;
    }

    /// New generations get higher numbers.
    pub fn avoid(&mut self, number: u32) {
        self.last_number = self.last_number.max(number);
    }

    /// Has those of the sink's generations deleted that it does not know.
    pub fn retire_unknown(&mut self, found: impl Iterator<Item = u32>, facts: &Facts<'_>) {
        for number in found {
            if self.members().all(|member| member.number != number) {
                self.retire(number, facts.now + LINGER);
            }
        }
    }

    fn retire(&mut self, number: u32, due: Duration) {
        if self.retired.iter().all(|retired| retired.number != number) {
            self.retired.push(Retired { number, due });
        }
    }

    pub fn retire_other(&mut self, facts: &Facts<'_>) {
        if let Some(Other { member, left, .. }) = self.other.take() {
            let linger = facts.config.upkeep.grace_period.clamp(SHORTEST_LINGER, LINGER);
            self.retire(member.number, left.map_or(Duration::ZERO, |left| left + linger));
        }
    }

    fn add_other(&mut self, facts: &Facts<'_>) -> &mut Other {
        self.last_number += 1;
        let member =
            Member { number: self.last_number, definition: facts.config.definition.clone() };
        self.other.insert(Other { member, left: None, rebuild: None })
    }
}

impl Other {
    fn aim(&mut self, way: Way, options: RebuildOptions, is_for_an_edit: bool) {
        self.rebuild = Some(Rebuild { way, options, is_for_an_edit, is_switching: false });
    }
}

impl RebuildOptions {
    pub(crate) fn add(&mut self, more: Self) {
        *self = Self {
            force: self.force || more.force,
            adopt: self.adopt || more.adopt,
            rate: more.rate.or(self.rate),
        };
    }
}
