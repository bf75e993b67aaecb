//! Changing an index's roster: in the log and in memory, both or neither.

use std::sync::Arc;
use std::time::Duration;

use rea_log::Commit;
use tokio::sync::MutexGuard;

use super::roster::{Facts, Rebuild};
use super::{Equipment, Generation, Index, Lineup, Roster, Way};
use crate::error::{Error, Result};
use crate::journal::{ROSTERS, encode};
use crate::lock;
use crate::resolve::{Task, append_tasks};

const PATIENCE_WITH_A_SINK: Duration = Duration::from_millis(500);

pub(super) type Editing<'a> = MutexGuard<'a, ()>;

/// The rebuild that an edit begins.
fn begun<'a>(before: &Lineup, after: &'a Lineup) -> Option<(&'a Arc<Generation>, Rebuild)> {
    let number = |lineup: &Lineup| lineup.next().map(|next| next.number);
    after.next().zip(after.roster.rebuild()).filter(|_| number(before) != number(after))
}

impl Index {
    /// Also waits for an edit whose caller has gone.
    pub(super) async fn editing(&self) -> Editing<'_> {
        let editing = self.editing.lock().await;
        drop(self.intake.read().await);
        editing
    }

    /// Does not wait long for a sink that hangs.
    pub(super) async fn editing_soon(&self) -> Editing<'_> {
        let mut editing = std::pin::pin!(self.editing());
        loop {
            match tokio::time::timeout(PATIENCE_WITH_A_SINK, &mut editing).await {
                Ok(editing) => return editing,
                Err(_) => self.impatience.notify_waiters(),
            }
        }
    }

    /// For calls to the sink that are made while editing. Each gets `at_least` this long.
    pub(super) async fn unless_impatient<T>(
        &self,
        at_least: Duration,
        call: impl Future<Output = T>,
    ) -> Result<T> {
        let impatience = async {
            tokio::time::sleep(at_least).await;
            self.impatience.notified().await;
        };
        tokio::select! {
            outcome = call => Ok(outcome),
            () = impatience => Err(Error::Transient("its sink is slow to answer".into())),
        }
    }

    /// Changes the roster, reviews it, stores it, and has the generations follow it. `force` is
    /// that of the service's start, and covers a rebuild for an edit.
    pub(super) async fn edit(
        &self,
        editing: &mut Editing<'_>,
        force: bool,
        change: impl FnOnce(&mut Roster, &Facts<'_>) -> Result<()>,
    ) -> Result<()> {
        self.edit_with(editing, &self.equipment(), force, change).await
    }

    pub(super) async fn edit_with(
        &self,
        _: &mut Editing<'_>,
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
        let intake = self.intake.clone().write_owned().await;
        let this = self.this.upgrade().expect("it is borrowed");
        // A commit cannot be taken back, so what follows it must outlive a caller who hangs up.
        let storing = tokio::spawn(async move {
            let _intake = intake;
            this.store(&before, &after, is_reconfigured).await?;
            this.follow(&before, &after, is_reconfigured);
            Ok(())
        });
        storing.await.map_err(|error| Error::Transient(error.to_string()))?
    }

    async fn store(&self, before: &Lineup, after: &Lineup, is_reconfigured: bool) -> Result<()> {
        let begun = begun(before, after);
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
        Ok(self.journal().log.commit(commit).await?)
    }

    fn follow(&self, before: &Lineup, after: &Arc<Lineup>, is_reconfigured: bool) {
        let begun = begun(before, after);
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
        for ended in before.all().into_iter().filter(|it| !is_in(after, it)) {
            ended.end();
            if after.roster.members().all(|member| member.number != ended.number) {
                lock(&self.retiring).push(ended);
            }
        }
        for added in after.all().into_iter().filter(|it| !is_in(before, it)) {
            added.source.joined.send_replace(());
        }
    }
}
