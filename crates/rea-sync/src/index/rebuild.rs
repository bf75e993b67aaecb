//! What a caller can ask of an index's generations, and wait for.

use std::sync::Arc;

use rea_log::Commit;
use serde::{Deserialize, Serialize};

use super::{Generation, Index, Lineup, Obstacle, RebuildOptions, Way};
use crate::error::{Error, Result};
use crate::resolve::append_unpark;
use crate::sink::Holder;

/// How waiting for a rebuild or a rollback ended.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase", tag = "outcome")]
pub enum RebuildEnd {
    /// Readers use this generation now.
    Switched {
        /// Its number.
        generation: u32,
    },
    /// A check holds the switch back. It still happens once the cause is gone.
    Held {
        /// Why, and what can be done.
        reason: String,
    },
    /// Someone has cancelled it.
    Cancelled,
}

impl Index {
    /// Begins a rebuild, or adds to the options of one that runs. Returns the generation that
    /// readers use until then.
    pub async fn begin_rebuild(&self, options: RebuildOptions) -> Result<u32> {
        let mut editing = self.editing().await;
        let survey = self.survey_while(&mut editing, false).await?;
        let lineup = self.lineup();
        let running = lineup.roster.rebuild();
        if running.is_some_and(|running| running.way == Way::Rollback) {
            return Err(Error::Blocked(format!(
                "index `{0}` is being rolled back; wait for that, or run `rea rebuild {0} --cancel`",
                self.name()
            )));
        }
        if let Holder::Stranger(refusal) = survey.holder
            && !options.adopt
            && !running.is_some_and(|running| running.options.adopt)
        {
            return Err(Error::from_opening(refusal));
        }
        let is_sound = lineup.other.as_ref().is_none_or(|other| {
            !other.health.borrow().problem().is_some_and(Error::needs_a_person)
        });
        self.edit(&mut editing, false, |roster, facts| {
            match roster.rebuild_mut() {
                Some(running) => running.options.add(options),
                None => roster.begin(options, is_sound, facts),
            }
            Ok(())
        })
        .await?;
        if let Some(Generation { journal, topics, .. }) = lineup.next().map(|next| &**next) {
            // What held it back may have been mended where no change of a row shows it.
            let mut commit = Commit::default();
            append_unpark(journal, topics, &mut commit).await?;
            journal.log.commit(commit).await?;
        }
        Ok(lineup.serving.number)
    }

    /// Returns the generation that readers use until then.
    pub async fn begin_rollback(&self, force: bool) -> Result<u32> {
        let mut editing = self.editing().await;
        self.survey_while(&mut editing, false).await?;
        let lineup = self.lineup();
        let staleness = staleness(&lineup);
        self.edit(&mut editing, false, |roster, facts| {
            roster.begin_rollback(force, facts)?;
            staleness.map_or(Ok(()), Err)
        })
        .await?;
        Ok(lineup.serving.number)
    }

    pub async fn cancel_rebuild(&self) -> Result<()> {
        let mut editing = self.editing().await;
        self.edit(&mut editing, false, |roster, facts| roster.cancel(facts)).await?;
        drop(editing);
        self.info(format_args!("its rebuild is cancelled"));
        // If the sink does not answer, the upkeep tries again.
        let _ = self.delete_retired().await;
        Ok(())
    }

    /// Waits until readers have left generation `from`, or that needs a person.
    pub async fn rebuilt(&self, from: u32) -> Result<RebuildEnd> {
        // It outlasts changes of the lineup, as each switch that fails makes two.
        let mut verdict = std::pin::pin!(self.rebuilding.verdicts.wait());
        loop {
            let lineup = self.lineup();
            if lineup.serving.number != from {
                return Ok(RebuildEnd::Switched { generation: lineup.serving.number });
            }
            if lineup.next().is_none() {
                return Ok(RebuildEnd::Cancelled);
            }
            tokio::select! {
                biased;
                () = self.until_changed_from(&lineup) => continue,
                () = lineup.serving.until(|duty| duty.has_ended) => return Ok(RebuildEnd::Cancelled),
                () = &mut verdict => verdict.set(self.rebuilding.verdicts.wait()),
            }
            match self.rebuilding.obstacle() {
                Some(Obstacle::Held(reason)) => return Ok(RebuildEnd::Held { reason }),
                Some(Obstacle::Failed(error)) if error.needs_a_person() => return Err(error),
                _ => {}
            }
        }
    }

    /// Returns once readers find all that was committed before the call, under the file's
    /// definition; or `false` if that needs a person. With `all`, every generation is waited for.
    pub async fn caught_up(&self, all: bool) -> Result<bool> {
        loop {
            let serving = self.lineup().serving.clone();
            let _hurry = serving.hurry();
            let caught_up = tokio::select! {
                biased;
                () = self.until_lineup(|now| !Arc::ptr_eq(&now.serving, &serving)) => continue,
                caught_up = serving.caught_up() => caught_up?.is_ok(),
                () = serving.until(|duty| duty.has_ended) => return Ok(false),
            };
            // By now its sink has said whether its mapping calls for a rebuild.
            let lineup = self.lineup();
            if lineup.roster.rebuild().is_some_and(|rebuild| all || rebuild.is_for_an_edit) {
                match self.rebuilt(serving.number).await {
                    Ok(RebuildEnd::Switched { .. } | RebuildEnd::Cancelled) => continue,
                    Ok(RebuildEnd::Held { .. }) | Err(_) => return Ok(false),
                }
            }
            if let Some(other) = lineup.other.as_ref().filter(|_| all) {
                let _hurry = other.hurry();
                tokio::select! {
                    // One that cannot run is of no concern to readers.
                    caught_up = other.caught_up() => drop(caught_up?),
                    () = self.until_changed_from(&lineup) => continue,
                }
            }
            if self.lineup().serving.number == serving.number {
                return Ok(caught_up);
            }
        }
    }
}

/// Why the other generation is not one to go back to.
fn staleness(lineup: &Lineup) -> Option<Error> {
    let other = lineup.other.as_ref()?;
    let problem = other.health.borrow().problem().filter(|it| it.needs_a_person()).cloned()?;
    Some(Error::Blocked(format!("{other} is no longer current: {problem}")))
}
