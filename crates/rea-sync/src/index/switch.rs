//! Taking readers to the next generation, once it is full and has passed its checks.
//!
//! Two generations read their documents at different moments, so either may be ahead. For no reader
//! to see a document go back, the old one is *held* while the next catches up with all that was
//! committed by then. The hold lasts until the switch is known to have happened, across a crash too.

use std::convert::Infallible;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::meter::{Meter, Progress};
use super::roster::Rebuild;
use super::{Generation, Hold, Index, Lineup, Way};
use crate::error::{Error, Result};
use crate::lock;
use crate::sink::Holder;
use crate::source::Barriers;

/// Live changes wait for a hold, so one that lasts is given up. The next may last twice as long.
const FIRST_HOLD: Duration = Duration::from_millis(500);
/// Unless the switch is forced.
const LONGEST_HOLD: Duration = Duration::from_secs(4);
/// How long a moment without fan-outs is waited for, before a hold is tried anyway.
const LULL_WITHIN: Duration = Duration::from_secs(5);
const LOOK_AGAIN: Duration = Duration::from_secs(2);
const MEASURE_EVERY: Duration = Duration::from_millis(200);
/// How long the old generation may take over deletes that the new one has had already.
const OLD_CATCHES_UP: Duration = Duration::from_secs(10);
/// A generation may lack this share of the old one's documents, or this few unless it has none.
const TOLERATED_PERCENT: u64 = 10;
const FEW_DOCUMENTS: u64 = 10;

/// Why there has been no switch yet.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Obstacle {
    /// A check, which `force` overrides.
    Held(String),
    Failed(Error),
}

impl<E: Into<Error>> From<E> for Obstacle {
    fn from(error: E) -> Self {
        Self::Failed(error.into())
    }
}

#[derive(Default)]
pub(crate) struct Rebuilding {
    pub(super) obstacle: Mutex<Option<Obstacle>>,
    /// Passed once an attempt that began after the request has met what needs a person.
    pub(super) verdicts: Barriers,
    tally: Mutex<Tally>,
}

#[derive(Default)]
struct Tally {
    /// The generation's `bulk_done` from before the rebuild.
    earlier: u64,
    /// The log is acknowledged only every few seconds, so its largest backlog is counted down instead.
    total: u64,
    meter: Meter,
}

impl Rebuilding {
    pub(super) fn begin(&self, next: &Generation) {
        *lock(&self.obstacle) = None;
        *lock(&self.tally) = Tally { earlier: next.bulk_done.load(Relaxed), ..Tally::default() };
    }

    pub fn obstacle(&self) -> Option<Obstacle> {
        lock(&self.obstacle).clone()
    }

    pub fn progress(&self) -> Progress {
        lock(&self.tally).meter.progress
    }

    async fn measure(&self, next: &Generation) -> Infallible {
        loop {
            if let Ok(backlog) = next.journal.log.backlog(&next.topics.bulk()).await {
                let mut tally = lock(&self.tally);
                let done = next.bulk_done.load(Relaxed).saturating_sub(tally.earlier);
                tally.total = tally.total.max(backlog.items);
                let left = tally.total.saturating_sub(done).min(backlog.items);
                tally.meter.note(done, left, Instant::now());
            }
            tokio::time::sleep(MEASURE_EVERY).await;
        }
    }
}

/// Holds the serving generation until it is dropped. From then on the roster decides.
struct Holding<'a>(&'a Index);

impl Drop for Holding<'_> {
    fn drop(&mut self) {
        let lineup = self.0.lineup.borrow();
        if !lineup.roster.rebuild().is_some_and(|rebuild| rebuild.is_switching) {
            lineup.serving.duty.send_modify(|duty| duty.hold = Hold::Free);
        }
    }
}

impl Index {
    /// Sees each rebuild and rollback through.
    pub(super) async fn keep_switching(&self) -> Infallible {
        loop {
            let lineup = self.lineup();
            let Some((next, rebuild)) = lineup.next().zip(lineup.roster.rebuild()) else {
                self.until_changed_from(&lineup).await;
                continue;
            };
            let request = self.rebuilding.verdicts.latest_request();
            if rebuild.way == (Way::Load { is_finished: false }) {
                let waits = format!(
                    "a client's load is open; end it with `rea load finish {} {}`",
                    self.name(),
                    next.number
                );
                *lock(&self.rebuilding.obstacle) = Some(Obstacle::Held(waits));
                self.rebuilding.verdicts.pass(request);
                tokio::select! {
                    () = self.rebuilding.verdicts.request_after(request) => {}
                    () = self.until_changed_from(&lineup) => {}
                }
                *lock(&self.rebuilding.obstacle) = None;
                continue;
            }
            let ready = tokio::select! {
                ready = self.until_ready(&lineup, next, rebuild) => ready,
                never = self.rebuilding.measure(next) => match never {},
                never = hurry_once_loaded(&lineup.serving, next) => match never {},
                () = self.until_changed_from(&lineup) => continue,
            };
            let switched = match ready {
                Ok(holding) => self.switch(&lineup, holding).await,
                Err(obstacle) => Err(obstacle),
            };
            let Err(obstacle) = switched else { continue };
            let may_pass = matches!(&obstacle, Obstacle::Failed(error) if !error.needs_a_person());
            self.note_obstacle(next, obstacle);
            if !may_pass {
                self.rebuilding.verdicts.pass(request);
            }
            // A switch that fails changes the lineup itself.
            let lineup = self.lineup();
            tokio::select! {
                () = tokio::time::sleep(LOOK_AGAIN) => {}
                () = self.rebuilding.verdicts.request_after(request), if !may_pass => {}
                () = self.until_changed_from(&lineup) => {}
            }
        }
    }

    fn note_obstacle(&self, next: &Generation, obstacle: Obstacle) {
        let before = lock(&self.rebuilding.obstacle).replace(obstacle.clone());
        match obstacle {
            // Its numbers move with every change.
            Obstacle::Held(_) if matches!(before, Some(Obstacle::Held(_))) => {}
            Obstacle::Held(reason) => self.warn(format_args!("{reason}")),
            Obstacle::Failed(_) if before.as_ref() == Some(&obstacle) => {}
            // The generation has logged its own.
            Obstacle::Failed(error) if next.health.borrow().problem() == Some(&error) => {}
            Obstacle::Failed(error) => {
                next.warn(format_args!("it is not switched to yet: {error}"))
            }
        }
    }

    /// Returns when `next` is checked, and no older in any document than the one that is held.
    async fn until_ready(
        &self,
        lineup: &Lineup,
        next: &Generation,
        rebuild: Rebuild,
    ) -> Result<Holding<'_>, Obstacle> {
        if rebuild.is_switching {
            return Ok(Holding(self));
        }
        if matches!(self.rebuilding.obstacle(), Some(Obstacle::Failed(error)) if error != too_slow())
            && next.health.borrow().problem().is_none()
        {
            *lock(&self.rebuilding.obstacle) = None;
        }
        let mut patience = FIRST_HOLD;
        loop {
            next.caught_up().await??;
            // The load is over, and the limit would only keep fan-outs behind.
            next.duty.send_modify(|duty| duty.rate = None);
            let loads_owed = next.loads_owed();
            self.check(lineup, next, rebuild).await?;
            // All that has come in meanwhile, so that the hold has little to wait for.
            next.drained().await??;
            let bulk = [&next.topics.fan_outs.both()[..], &[&next.topics.bulk_ids]].concat();
            let lull = next.journal.log.wait_for(&bulk, |backlog| backlog.oldest_origin.is_none());
            let _ = tokio::time::timeout(LULL_WITHIN, lull).await;

            let holding = Holding(self);
            lineup.serving.duty.send_modify(|duty| duty.hold = Hold::Held);
            let overtaken = async {
                lineup.serving.delegated.closed().await;
                next.source.barriers.wait().await;
                next.drained().await
            };
            match tokio::time::timeout(patience, overtaken).await {
                Ok(drained) => drained??,
                Err(_) if patience >= LONGEST_HOLD && !rebuild.options.force => {
                    return Err(too_slow().into());
                }
                Err(_) => {
                    patience = patience.saturating_mul(2);
                    continue;
                }
            }
            if next.is_open() && next.loads_owed() == loads_owed {
                return require_none_parked(next, rebuild).await.map(|()| holding);
            }
        }
    }

    async fn check(
        &self,
        lineup: &Lineup,
        next: &Generation,
        rebuild: Rebuild,
    ) -> Result<(), Obstacle> {
        require_none_parked(next, rebuild).await?;
        if rebuild.options.force
            || rebuild.way == Way::Rollback
            || self.shortfall(next).await?.is_none()
        {
            return Ok(());
        }
        let _ = tokio::time::timeout(OLD_CATCHES_UP, lineup.serving.caught_up()).await;
        self.shortfall(next).await?.map_or(Ok(()), |(new, old)| {
            let fact = format!("it has {new} documents, and the one that readers use has {old}");
            Err(held(next, rebuild, &fact))
        })
    }

    /// Both counts, if the new one is suspiciously small.
    async fn shortfall(&self, next: &Generation) -> Result<Option<(u64, u64)>> {
        let old = match self.equipment().reader.count().await {
            Ok(old) => old,
            // Readers have nothing to lose in an index that is gone or damaged.
            Err(error) if Error::from_opening(error.clone()).needs_a_person() => 0,
            Err(_) if matches!(self.survey(false).await?.holder, Holder::Nobody) => 0,
            Err(error) => return Err(error.into()),
        };
        let new = next.reader.count().await?;
        Ok(is_suspicious(new, old).then_some((new, old)))
    }

    async fn switch(&self, checked: &Arc<Lineup>, _holding: Holding<'_>) -> Result<(), Obstacle> {
        let vouch = self.vouch(false).await?;
        let mut editing = self.editing().await;
        // Any change has ended the hold.
        if !Arc::ptr_eq(checked, &self.lineup()) {
            return Ok(());
        }
        self.edit(&mut editing, false, |roster, _| {
            roster.rebuild_mut().into_iter().for_each(|rebuild| rebuild.is_switching = true);
            Ok(())
        })
        .await?;
        Ok(self.finish_switch(&mut editing, &vouch).await?)
    }
}

/// A generation that nobody reads rests between commits, which suits its load and would delay its switch.
async fn hurry_once_loaded(serving: &Generation, next: &Generation) -> Infallible {
    next.probes.wait().await;
    let busy = next.duty.borrow().rate.is_none().then(|| serving.busy.subscribe());
    let _ = next.journal.drained(&next.topics.bulk(), next.journal.new_origin()).await;
    drop(busy);
    let _hurry = next.hurry();
    std::future::pending().await
}

fn too_slow() -> Error {
    Error::Transient(format!(
        "it cannot catch up within the {} s that live changes may be held for; rea tries again, \
         and `rea rebuild --force` holds them for as long as it takes",
        LONGEST_HOLD.as_secs()
    ))
}

fn is_suspicious(new: u64, old: u64) -> bool {
    let lost = old.saturating_sub(new);
    lost * 100 > old * TOLERATED_PERCENT && (lost >= FEW_DOCUMENTS || new == 0)
}

async fn require_none_parked(next: &Generation, rebuild: Rebuild) -> Result<(), Obstacle> {
    let (log, space) = (&next.journal.log, &next.topics.parked);
    let first = log.list(space, None, 1).await?.pop().filter(|_| !rebuild.options.force);
    let Some((id, reason)) = first else { return Ok(()) };
    let (count, reason) = (next.parked(), String::from_utf8_lossy(&reason));
    let fact =
        format!("it has {count} parked documents, such as {id:?} ({reason}); see `rea dead list`");
    Err(held(next, rebuild, &fact))
}

fn held(next: &Generation, rebuild: Rebuild, fact: &str) -> Obstacle {
    let (index, number) = (&next.config.name, next.number);
    let command = if rebuild.way == Way::Rollback { "rollback" } else { "rebuild" };
    Obstacle::Held(format!(
        "generation {number} is not switched to, as {fact}. It is kept current, and switched to \
         once that is mended; or run `rea {command} {index} --force` to switch anyway, or \
         `rea rebuild {index} --cancel`"
    ))
}

#[cfg(test)]
mod tests {
    use super::is_suspicious;

    #[test]
    fn a_tenth_or_a_few_may_go_but_never_all() {
        let cases = [(900, 1_000), (899, 1_000), (1, 10), (1, 11), (0, 1), (0, 0), (5, 2)];
        let verdicts = cases.map(|(new, old)| is_suspicious(new, old));
        assert_eq!(verdicts, [false, true, false, true, true, false, false]);
    }
}
