//! What an index does unasked: switching, deleting old generations, and verifying on a schedule.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures::future::OptionFuture;

use super::{Index, VerifyOptions, followed};
use crate::config::Schedule;
use crate::error::Result;
use crate::journal::{generation_key, now};
use crate::lock;

const TRY_AGAIN: Duration = Duration::from_secs(5);
/// Times are the calendar's, which a sleep does not follow.
const LONGEST_SLEEP: Duration = Duration::from_secs(60);
const VERIFY_AGAIN: Duration = Duration::from_secs(300);

async fn sleep_towards(time: Duration) {
    tokio::time::sleep(time.saturating_sub(now()).min(LONGEST_SLEEP)).await;
}

impl Index {
    pub async fn keep_up(self: Arc<Self>) -> Infallible {
        let verifying = async {
            loop {
                let schedule = self.equipment().config.upkeep.schedule;
                let edited =
                    self.until_lineup(|now| now.serving.config.upkeep.schedule != schedule);
                tokio::select! {
                    Some(never) = OptionFuture::from(schedule.map(|it| self.keep_verifying(it))) => match never {},
                    () = edited => {}
                }
            }
        };
        tokio::join!(self.keep_switching(), self.keep_tidy(), verifying).0
    }

    async fn keep_tidy(&self) -> Infallible {
        let mut last_error = None;
        loop {
            let tidied = async {
                self.edit(&mut self.editing().await, false, |_, _| Ok(())).await?;
                self.delete_retired().await
            };
            let error = tidied.await.err();
            if let Some(error) = error.as_ref().filter(|_| error != last_error) {
                self.warn(format_args!("an old generation is not deleted yet: {error}"));
            }
            last_error = error;
            if last_error.is_some() {
                tokio::time::sleep(TRY_AGAIN).await;
                continue;
            }
            let lineup = self.lineup();
            let due = lineup.roster.retired.iter().map(|retired| retired.due);
            let due = due.chain(lineup.grace_ends()).min();
            tokio::select! {
                () = sleep_towards(due.unwrap_or_default()), if due.is_some() => {}
                () = self.until_changed_from(&lineup) => {}
            }
        }
    }

    /// Deletes those that are due, from the sink and then from the log.
    pub async fn delete_retired(&self) -> Result<()> {
        let mut retired = self.lineup().roster.retired.clone();
        retired.retain(|retired| retired.due <= now());
        for number in retired.into_iter().map(|retired| retired.number) {
            let known = lock(&self.retiring).iter().find(|it| it.number == number).cloned();
            if let Some(generation) = known {
                generation.workers.closed().await;
            }
            self.equipment().shelf.delete(number, &self.vouch(false).await?).await?;
            let mut editing = self.editing().await;
            // The sink may have brought it back into use meanwhile.
            if self.lineup().roster.retired.iter().any(|retired| retired.number == number) {
                followed::forget(self.journal(), &generation_key(self.name(), number)).await?;
                self.edit(&mut editing, false, |roster, _| {
                    roster.retired.retain(|retired| retired.number != number);
                    Ok(())
                })
                .await?;
            }
            lock(&self.retiring).retain(|generation| generation.number != number);
        }
        Ok(())
    }

    /// The time counts from the last verification, so restarts do not put it off.
    async fn keep_verifying(&self, Schedule { every, repairs }: Schedule) -> Infallible {
        let options = VerifyOptions { repair: repairs, ..VerifyOptions::default() };
        loop {
            let attempt = async {
                let last = self.last_verification().await?;
                let last = last.map(|last| Duration::from_secs_f64(last.finished_at));
                let due = last.unwrap_or(self.lineup().roster.created) + every;
                if now() < due {
                    sleep_towards(due).await;
                    return Ok(());
                }
                self.verify(options).await.map(drop)
            };
            if let Err(error) = attempt.await {
                self.warn(format_args!("it could not be verified: {error}"));
                tokio::time::sleep(every.min(VERIFY_AGAIN)).await;
            }
        }
    }
}
