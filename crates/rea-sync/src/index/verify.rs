//! Finding what is wrong in the generation that readers use, while writes go on.
//!
//! One pass goes through the source's keys and another through the sink's ids, a page at a time. A
//! difference is only a suspicion, since its change may be on its way. It counts if it is seen again
//! and rea has had no reason to build that document, from before that look until all that was
//! committed by then has been written.

use std::collections::HashSet;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use futures::{Stream, TryStreamExt, stream};
use rea_log::Commit;
use serde::{Deserialize, Serialize};

use super::meter::{Meter, Progress};
use super::{Generation, Index, Origin};
use crate::error::{Error, Result};
use crate::journal::{Topics, VERIFICATIONS, append_ids, encode, now};
use crate::lock;
use crate::reconcile::{Comparison, Difference, is_too_many};
use crate::resolve::{Task, append_tasks};
use crate::sink::Ids;

const PAGE: usize = 4_096;
/// The source and the sink then work at the same time.
const PAGES_AT_ONCE: usize = 2;
const SUSPECTS_AT_ONCE: usize = 4_096;
const IDS_SHOWN: usize = 20;
/// An outage of this long ends a verification.
const PATIENCE: Duration = Duration::from_secs(60);
const TRY_AGAIN: Duration = Duration::from_secs(1);

/// How to verify an index.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct VerifyOptions {
    /// Writes or deletes each document that differs.
    pub repair: bool,
    /// Lets a repair delete most of the index.
    pub force: bool,
    /// The most rows to compare in a second; 0 for no limit.
    pub rate: Option<u32>,
}

/// What a verification found. Stored in the log.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Verification {
    /// The generation that it looked at.
    pub generation: u32,
    /// How many rows of the root table it compared.
    pub compared: u64,
    /// Documents that the index lacks.
    pub missing: Findings,
    /// Documents whose content is not their rows'.
    pub stale: Findings,
    /// Documents that have no row, or one that the `where` leaves out.
    pub orphaned: Findings,
    /// How many documents were parked at its end. They are in none of the above, unless a repair parked them.
    pub parked: u64,
    /// Whether all that it found has been written or deleted.
    pub repaired: bool,
    /// Why a repair has kept the orphans.
    pub held_back: Option<String>,
    /// How long it took.
    pub seconds: f64,
    /// In seconds since 1970.
    pub finished_at: f64,
}

/// Documents that are wrong in one way.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Findings {
    /// How many they are.
    pub count: u64,
    /// The first few.
    pub ids: Vec<String>,
}

impl Verification {
    /// How many documents were missing, stale or orphaned.
    pub fn differences(&self) -> u64 {
        self.missing.count + self.stale.count + self.orphaned.count
    }
}

#[derive(Default)]
pub(crate) struct Verifying {
    turn: tokio::sync::Mutex<()>,
    meter: Mutex<Option<Meter>>,
}

impl Verifying {
    /// `None` unless one runs.
    pub fn progress(&self) -> Option<Progress> {
        lock(&self.meter).as_ref().map(|meter| meter.progress)
    }
}

/// One attempt, on one generation under one schema.
struct Run<'a> {
    index: &'a Index,
    generation: &'a Generation,
    comparison: &'a Comparison,
    options: VerifyOptions,
    /// Locked while suspects are tried, as a generation has one set of untouched ids.
    report: tokio::sync::Mutex<Verification>,
}

impl Drop for Run<'_> {
    fn drop(&mut self) {
        *lock(&self.index.verifying.meter) = None;
        *lock(&self.generation.untouched) = HashSet::new();
    }
}

impl Index {
    pub async fn last_verification(&self) -> Result<Option<Verification>> {
        self.journal().get(VERIFICATIONS, self.name()).await
    }

    /// It begins again after a switch, and when its source is connected anew. Cancelling it keeps
    /// the repairs that it has begun.
    pub async fn verify(&self, options: VerifyOptions) -> Result<Verification> {
        let _turn = self.verifying.turn.lock().await;
        let began = Instant::now();
        let mut report = loop {
            let generation = self.lineup().serving.clone();
            if generation.origin() == Origin::Pushed || generation.duty.borrow().has_ended {
                return Err(Error::Blocked(format!(
                    "{generation} has no source to be compared with"
                )));
            }
            tokio::select! {
                report = self.verify_once(&generation, options) => match report? {
                    Some(report) => break report,
                    None => continue,
                },
                () = generation.until(|duty| !duty.is_serving || duty.has_ended) => {}
            }
        };
        (report.seconds, report.finished_at) = (began.elapsed().as_secs_f64(), now().as_secs_f64());
        let mut commit = Commit::default();
        commit.put(VERIFICATIONS, self.name(), encode(&report));
        self.journal().log.commit(commit).await?;
        if report.differences() > 0 {
            let Verification { missing, stale, orphaned, repaired, .. } = &report;
            self.warn(format_args!(
                "{} documents were missing, {} stale and {} orphaned; {}",
                missing.count,
                stale.count,
                orphaned.count,
                if *repaired { "they are repaired" } else { "`rea verify --repair` mends them" }
            ));
        }
        Ok(report)
    }

    /// `None` if the generation's stages have ended meanwhile.
    async fn verify_once(
        &self,
        generation: &Generation,
        options: VerifyOptions,
    ) -> Result<Option<Verification>> {
        generation.caught_up().await??;
        let mut running = generation.comparison.subscribe();
        let Some(comparison) = running.borrow_and_update().clone() else {
            tokio::time::sleep(TRY_AGAIN).await;
            return Ok(None);
        };
        let report = Verification { generation: generation.number, ..Verification::default() };
        let run = Run {
            index: self,
            generation,
            comparison: &comparison,
            options,
            report: report.into(),
        };
        tokio::select! {
            biased;
            _ = running.changed() => Ok(None),
            report = run.run() => report.map(Some),
        }
    }
}

async fn retried<T, F: Future<Output = Result<T>>>(attempt: impl Fn() -> F) -> Result<T> {
    let began = Instant::now();
    loop {
        match attempt().await {
            Err(Error::Transient(_)) if began.elapsed() < PATIENCE => {
                tokio::time::sleep(TRY_AGAIN).await
            }
            outcome => return outcome,
        }
    }
}

impl Run<'_> {
    async fn run(&self) -> Result<Verification> {
        retried(|| async { Ok(self.generation.sink.session().await?.reveal().await?) }).await?;
        let _busy = self.rate().is_none().then(|| self.generation.busy.subscribe());
        let parked_before = self.generation.parked();
        let (compared, documents) = tokio::try_join!(self.compare_rows(), self.find_rowless())?;
        let mut report = Verification { compared, ..self.report.lock().await.clone() };
        if self.options.repair {
            let orphans = report.orphaned.count;
            report.held_back = (is_too_many(orphans, documents) && !self.options.force).then(|| {
                format!(
                    "{orphans} of its {documents} documents are orphaned, and are kept for now; if \
                     this is the right database, add --force to delete them"
                )
            });
            if orphans > 0 && report.held_back.is_none() {
                self.repair_everywhere(|topics, origin, commit| {
                    append_tasks(commit, &topics.loads.pending, origin, &[Task::SWEEP]);
                })
                .await?;
            }
            self.generation.caught_up().await??;
        }
        report.parked = self.generation.parked();
        report.repaired =
            self.options.repair && report.held_back.is_none() && report.parked <= parked_before;
        Ok(report)
    }

    /// What the log has missed, the other generation has too, and a switch must not undo a repair.
    async fn repair_everywhere(&self, repair: impl Fn(&Topics, u64, &mut Commit)) -> Result<()> {
        let (journal, mut commit) = (&self.generation.journal, Commit::default());
        for Generation { definition, topics, .. } in
            self.index.lineup().all().iter().map(|it| &**it)
        {
            if *definition == self.generation.definition {
                repair(topics, journal.new_origin(), &mut commit);
            } else {
                let tasks = [Task::COMPARE, Task::AUDIT];
                append_tasks(&mut commit, &topics.loads.pending, journal.new_origin(), &tasks);
            }
        }
        Ok(journal.log.commit(commit).await?)
    }

    fn rate(&self) -> Option<u32> {
        self.options.rate.filter(|rate| *rate > 0)
    }

    fn page_size(&self) -> usize {
        self.rate().map_or(PAGE, |rate| PAGE.min(rate.div_ceil(4) as usize))
    }

    /// Keeps a pass to the rate.
    async fn pace(&self, began: Instant, done: u64) {
        if let Some(rate) = self.rate() {
            tokio::time::sleep_until((began + Duration::from_secs(done) / rate).into()).await;
        }
    }

    fn keys(&self) -> impl Stream<Item = Result<Vec<String>>> {
        let (resolver, size, began) = (&self.comparison.resolver, self.page_size(), Instant::now());
        stream::try_unfold((Some(None), 0), move |(cursor, done)| async move {
            let Some(after) = cursor else { return Ok(None) };
            self.pace(began, done).await;
            let Ids { ids, next } = retried(|| resolver.ids(Option::clone(&after), size)).await?;
            let done = done + ids.len() as u64;
            Ok(Some((ids, (next.map(Some), done))))
        })
    }

    /// Returns how many rows there were.
    async fn compare_rows(&self) -> Result<u64> {
        let total = retried(|| self.comparison.resolver.count()).await?;
        let note = |done: u64| {
            let mut meter = lock(&self.index.verifying.meter);
            meter.get_or_insert_default().note(done, total.saturating_sub(done), Instant::now());
        };
        note(0);
        let (compared, suspects) = (Mutex::new(0), Mutex::new(Vec::new()));
        let compare = async |ids: Vec<String>| {
            let found = retried(|| self.comparison.differences(&ids)).await?;
            let full = {
                let (mut compared, mut suspects) = (lock(&compared), lock(&suspects));
                *compared += ids.len() as u64;
                note(*compared);
                suspects.extend(found.into_iter().map(|(id, _)| id));
                if suspects.len() < SUSPECTS_AT_ONCE {
                    Vec::new()
                } else {
                    std::mem::take(&mut *suspects)
                }
            };
            self.judge_and_repair(full).await
        };
        self.keys().try_for_each_concurrent(PAGES_AT_ONCE, compare).await?;
        let rest = std::mem::take(&mut *lock(&suspects));
        self.judge_and_repair(rest).await?;
        Ok(*lock(&compared))
    }

    /// Returns how many documents there were.
    async fn find_rowless(&self) -> Result<u64> {
        let Comparison { resolver, reader, .. } = self.comparison;
        let (mut documents, mut suspects) = (0, Vec::new());
        let (mut from, size, began) = (None::<String>, self.page_size(), Instant::now());
        loop {
            self.pace(began, documents).await;
            let list =
                || async { reader.ids(from.as_deref(), size).await.map_err(Error::from_opening) };
            let Ids { ids, next } = retried(list).await?;
            (documents, from) = (documents + ids.len() as u64, next);
            suspects.extend(retried(|| resolver.missing(ids.clone())).await?);
            if from.is_none() || suspects.len() >= SUSPECTS_AT_ONCE {
                self.judge(std::mem::take(&mut suspects)).await?;
            }
            if from.is_none() {
                return Ok(documents);
            }
        }
    }

    async fn judge_and_repair(&self, suspects: Vec<String>) -> Result<()> {
        let wrong = self.judge(suspects).await?;
        if !self.options.repair || wrong.is_empty() {
            return Ok(());
        }
        self.repair_everywhere(|topics, origin, commit| {
            append_ids(commit, &topics.bulk_ids, origin, &wrong)
        })
        .await
    }

    /// Reports those that are really wrong, and returns them but for the orphans, which go only
    /// once they are all counted.
    async fn judge(&self, suspects: Vec<String>) -> Result<Vec<String>> {
        if suspects.is_empty() {
            return Ok(suspects);
        }
        let (generation, mut report) = (self.generation, self.report.lock().await);
        let _hurry = generation.hurry();
        *lock(&generation.untouched) = suspects.iter().cloned().collect();
        generation.drained().await??;
        let found = retried(|| self.comparison.differences(&suspects)).await?;
        if !found.is_empty() {
            generation.caught_up().await??;
        }
        let untouched = std::mem::take(&mut *lock(&generation.untouched));
        let (log, space) = (&generation.journal.log, &generation.topics.parked);
        let (mut wrong, has_parked) = (Vec::new(), !log.list(space, None, 1).await?.is_empty());
        for (id, difference) in found.into_iter().filter(|(id, _)| untouched.contains(id)) {
            if has_parked && log.get(space, &id).await?.is_some() {
                continue;
            }
            let findings = match difference {
                Difference::Missing => &mut report.missing,
                // One that was dropped from the parked ones. A repair parks it again, with the reason.
                Difference::Stale | Difference::Unbuildable => &mut report.stale,
                Difference::Orphaned => &mut report.orphaned,
            };
            findings.count += 1;
            if findings.ids.len() < IDS_SHOWN {
                findings.ids.push(id.clone());
            }
            wrong.extend((difference != Difference::Orphaned).then_some(id));
        }
        Ok(wrong)
    }
}
