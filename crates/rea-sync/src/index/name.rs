//! Keeping the roster and the sink agreed on which generation has the readers' name.

use std::time::Duration;

use rea_log::Commit;

use super::{Editing, Generation, Index, Way, followed};
use crate::error::{Error, Result};
use crate::journal::{ALERTS, generation_key};
use crate::sink::{Holder, SinkError, Survey, Vouch};

/// A switch that is broken off has an unknown outcome, so only a sink that hangs is left at that.
const TIME_TO_SWITCH: Duration = Duration::from_secs(10);

impl Index {
    pub async fn vouch(&self, force: bool) -> Result<Vouch> {
        let (roster, mut known) = (self.lineup().roster.clone(), Vec::new());
        let retired = roster.retired.iter().map(|retired| retired.number);
        for number in Vec::from_iter(roster.members().map(|member| member.number).chain(retired)) {
            let key = generation_key(self.name(), number);
            known.extend(followed::known_copy(self.journal(), &key).await?);
        }
        Ok(Vouch { known, force })
    }

    /// Looks at the sink, and brings the roster in line with it.
    pub async fn survey(&self, force: bool) -> Result<Survey> {
        self.survey_while(&mut self.editing().await, force).await
    }

    pub(super) async fn survey_while(
        &self,
        editing: &mut Editing<'_>,
        force: bool,
    ) -> Result<Survey> {
        let vouch = self.vouch(force).await?;
        self.finish_switch(editing, &vouch).await?;
        let shelf = self.equipment().shelf.clone();
        let survey = self
            .unless_impatient(Duration::ZERO, shelf.survey(&vouch))
            .await?
            .map_err(Error::from_opening)?;
        let lineup = self.lineup();
        let moved = match survey.holder {
            Holder::Generation(number) => Some(number).filter(|n| *n != lineup.serving.number),
            Holder::Nobody | Holder::Stranger(_) => None,
        };
        let is_other = moved == lineup.other.as_ref().map(|other| other.number);
        if let Some(number) = moved {
            self.info(format_args!("readers use generation {number}, so rea goes on with that"));
            if !is_other {
                let mut commit = Commit::default();
                followed::note_left_behind(
                    self.journal(),
                    &generation_key(self.name(), number),
                    &mut commit,
                )
                .await?;
                self.journal().log.commit(commit).await?;
            }
        }
        self.edit(editing, false, |roster, facts| {
            roster.avoid(survey.last_number);
            match moved {
                Some(_) if is_other => roster.switched(facts),
                Some(number) => roster.restart_from(number, facts),
                None => {}
            }
            Ok(())
        })
        .await?;
        Ok(survey)
    }

    /// If the roster says that a switch has begun, ends it one way or the other.
    pub(super) async fn finish_switch(
        &self,
        editing: &mut Editing<'_>,
        vouch: &Vouch,
    ) -> Result<()> {
        let lineup = self.lineup();
        let rebuild = lineup.roster.rebuild().filter(|rebuild| rebuild.is_switching);
        let Some((next, rebuild)) = lineup.next().zip(rebuild) else { return Ok(()) };
        let shelf = self.equipment().shelf.clone();
        let served = self
            .unless_impatient(
                TIME_TO_SWITCH,
                shelf.serve(next.number, rebuild.options.adopt, vouch),
            )
            .await?;
        if let Err(unsure @ SinkError::Unavailable(_)) = served {
            return Err(unsure.into());
        }
        let journal = self.journal();
        if rebuild.way == Way::Fresh
            && !next.can_list()
            && let Some(alert) = journal.log.get(ALERTS, &lineup.serving.key).await?
        {
            // A copy lacks what its original did.
            let mut commit = Commit::default();
            commit.put(ALERTS, &next.key, alert);
            journal.log.commit(commit).await?;
        }
        let has_served = followed::known_copy(self.journal(), &lineup.serving.key).await?.is_some();
        self.edit(editing, false, |roster, facts| {
            if served.is_err() {
                roster.rebuild_mut().into_iter().for_each(|rebuild| rebuild.is_switching = false);
                return Ok(());
            }
            roster.switched(facts);
            if !has_served {
                roster.retire_other(facts);
            }
            Ok(())
        })
        .await?;
        served.map_err(Error::from_opening)?;
        self.info(format_args!("readers now use generation {}", next.number));
        Ok(())
    }

    /// While a stranger has the name, only a generation that is to adopt it may be written.
    pub fn admit(&self, generation: &Generation, survey: &Survey) -> Result<()> {
        let (lineup, duty) = (self.lineup(), *generation.duty.borrow());
        let adopts = !duty.is_serving && lineup.roster.rebuild().is_some_and(|it| it.options.adopt);
        match &survey.holder {
            _ if duty.has_ended => Err(Error::Transient("it is no longer needed".into())),
            Holder::Stranger(refusal) if !adopts => Err(Error::from_opening(refusal.clone())),
            _ => Ok(()),
        }
    }

    /// For when a generation has a new session, which shows that this process has the index.
    pub async fn opened(
        &self,
        generation: &Generation,
        survey: &Survey,
        force: bool,
    ) -> Result<()> {
        let mut editing = self.editing().await;
        let is_serving = generation.duty.borrow().is_serving;
        if is_serving && matches!(survey.holder, Holder::Nobody) {
            self.take_name(generation, force).await?;
        }
        self.edit(&mut editing, force, |roster, facts| {
            roster.retire_unknown(survey.own.iter().copied().filter(|_| is_serving), facts);
            Ok(())
        })
        .await
    }

    /// For a generation that readers do not use, and that has lost documents which it cannot get again.
    pub async fn discard(&self, generation: &Generation) -> Result<()> {
        generation.warn(format_args!("it was lost or changed in its sink, and is given up"));
        self.edit(&mut self.editing().await, false, |roster, facts| {
            let is_switching = roster.rebuild().is_some_and(|rebuild| rebuild.is_switching);
            if !is_switching
                && roster.other.as_ref().is_some_and(|it| it.member.number == generation.number)
            {
                roster.discard_other(facts);
            }
            Ok(())
        })
        .await
    }

    /// For when a session has said whether its generation has the name.
    pub async fn follow_name(
        &self,
        generation: &Generation,
        is_served: bool,
        force: bool,
    ) -> Result<()> {
        if is_served == generation.duty.borrow().is_serving {
            return Ok(());
        }
        let mut editing = self.editing().await;
        let survey = self.survey_while(&mut editing, force).await?;
        self.admit(generation, &survey)?;
        if generation.duty.borrow().is_serving && matches!(survey.holder, Holder::Nobody) {
            self.take_name(generation, force).await?;
        }
        Ok(())
    }

    async fn take_name(&self, generation: &Generation, force: bool) -> Result<()> {
        let (vouch, shelf) = (self.vouch(force).await?, self.equipment().shelf.clone());
        self.unless_impatient(TIME_TO_SWITCH, shelf.serve(generation.number, false, &vouch))
            .await?
            .map_err(Error::from_opening)
    }
}
