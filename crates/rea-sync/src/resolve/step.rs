//! One step of one lane.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use foldhash::fast::RandomState;
use indexmap::IndexSet;
use rea_log::{Amount, Commit};

use super::task::{Load, Task, append_tasks, merge};
use super::{Lane, Resolution};
use crate::error::{Error, Result};
use crate::index::Stage;
use crate::journal::append_ids;
use crate::plan::{JoinId, Outline};
use crate::reconcile::{Difference, is_too_many};
use crate::sink::Ids;
use crate::value::{Values, id_of};

/// Rows to a query. A link that fills a page by itself is a large fan-out.
const PAGE: usize = 4_096;
const QUERIES_PER_STEP: usize = 16;
/// How many pending links are merged at once.
const LINKS_PER_MERGE: u64 = 16_384;

struct Step {
    lane: Lane,
    /// A task's follow-ups go to the front, which keeps this short.
    tasks: VecDeque<Task>,
    ids: IndexSet<String, RandomState>,
    /// For the fan-outs' lane, or for a later round of the loads'.
    deferred: Vec<Task>,
    /// For the loads' lane.
    repairs: &'static [Task],
}

impl Resolution {
    pub(super) async fn step(&self, lane: Lane) -> Result<()> {
        let ((queue, ids_topic), log) = (self.topics(lane), &self.journal.log);
        let mut topic = &queue.current;
        let mut entries = log.read(topic, 0, Amount::items(1)).await?;
        let has_begun = !entries.is_empty();
        if !has_begun {
            topic = &queue.pending;
            if lane == Lane::Loads {
                self.generation.has_reconcile_pending.store(false, SeqCst);
            }
            entries = log.read(topic, 0, Amount::items(LINKS_PER_MERGE)).await?;
        }
        let (Some(last), Some(origin)) =
            (entries.last(), entries.iter().map(|entry| entry.record.origin).min())
        else {
            return Ok(());
        };
        let tasks =
            entries.iter().map(|entry| self.journal.decode::<Vec<Task>>(&entry.record.body));
        let tasks = tasks.collect::<Result<Vec<_>>>()?.into_iter().flatten();
        let tasks = if has_begun { tasks.collect() } else { merge(tasks) };

        let mut step =
            Step { lane, tasks, ids: IndexSet::default(), deferred: Vec::new(), repairs: &[] };
        for _ in 0..QUERIES_PER_STEP {
            let Some(task) = step.tasks.pop_front() else { break };
            let is_slow = matches!(task, Task::Load { .. });
            self.work(task, &mut step).await?;
            if is_slow || step.ids.len() >= PAGE {
                break;
            }
        }

        let mut commit = Commit::default();
        commit.acknowledge(topic, last.number);
        append_ids(&mut commit, ids_topic, origin, &Vec::from_iter(step.ids));
        append_tasks(&mut commit, &queue.current, origin, step.tasks.make_contiguous());
        let later = if lane == Lane::Links { &self.generation.topics.fan_outs } else { queue };
        append_tasks(&mut commit, &later.pending, origin, &step.deferred);
        append_tasks(&mut commit, &self.generation.topics.loads.pending, origin, step.repairs);
        Ok(log.commit(commit).await?)
    }

    /// Runs one query of `task`.
    async fn work(&self, task: Task, step: &mut Step) -> Result<()> {
        match task {
            Task::Parents { join, links, after } => {
                self.find_parents(join, links, after, step).await?
            }
            Task::Load { kind: Load::Refill, .. } | Task::Clean { .. }
                if !self.generation.duty.borrow().is_refilled => {}
            Task::Load { kind, after, left } => self.load(kind, after, left, step).await?,
            Task::Clean { after } => {
                let Some(condition) = &self.cleanup else { return Ok(()) };
                let (_, missing, after) = self.find_missing(after).await?;
                step.ids.extend(condition.choose(missing, &self.generation).await?);
                step.go_on(after.is_some().then_some(Task::Clean { after }));
            }
            Task::Audit { .. } if self.force => step.go_on(Some(Task::SWEEP)),
            Task::Audit { after, seen, gone } => {
                let (listed, missing, after) = self.find_missing(after).await?;
                let (seen, gone) = (seen + listed, gone + missing.len() as u64);
                match after {
                    Some(_) => step.go_on(Some(Task::Audit { after, seen, gone })),
                    None => self.judge(seen, gone, step),
                }
            }
            Task::Sweep { after } => {
                let (_, missing, after) = self.find_missing(after).await?;
                step.ids.extend(missing);
                step.go_on(after.is_some().then_some(Task::Sweep { after }));
            }
            Task::Unpark { after } => {
                let parked = self
                    .journal
                    .log
                    .list(&self.generation.topics.parked, after.as_deref(), PAGE as u32)
                    .await?;
                step.go_on(
                    last_of_full(&parked).map(|(id, _)| Task::Unpark { after: Some(id.clone()) }),
                );
                step.ids.extend(parked.into_iter().map(|(id, _)| id));
            }
        }
        Ok(())
    }

    async fn load(
        &self,
        kind: Load,
        after: Option<Values>,
        left: u64,
        step: &mut Step,
    ) -> Result<()> {
        if after.is_none() {
            self.before_loading(kind).await?;
        }
        let left = if after.is_none() { self.resolver.count().await? } else { left };
        let Ids { mut ids, next } = self.resolver.ids(after, PAGE).await?;
        let left = left.saturating_sub(ids.len() as u64);
        if kind == Load::Differing {
            // Deleting is left to the audit or the sweep that comes with it.
            let differences = self.comparison.differences(&ids).await?.into_iter();
            ids = differences
                .filter(|(_, how)| *how != Difference::Orphaned)
                .map(|(id, _)| id)
                .collect();
        }
        step.ids.extend(ids);
        step.go_on(match next {
            Some(_) => Some(Task::Load { kind, after: next, left }),
            None => (kind == Load::Refill).then_some(Task::Clean { after: None }),
        });
        Ok(())
    }

    async fn before_loading(&self, kind: Load) -> Result<()> {
        let (generation, serving) = (&self.generation, self.index.lineup().serving.clone());
        match (kind, generation.can_list()) {
            (Load::Differing, true) => self.until_written().await,
            (Load::Differing, false) => {
                let cause = "changes may have been missed, and without `ids_url` new documents cannot be found";
                generation.raise_alert(cause).await?;
                self.until_written().await
            }
            // The ids come from what readers see. If that is stuck, its backlog was copied here.
            (_, false) if !Arc::ptr_eq(&serving, generation) => tokio::select! {
                caught_up = serving.caught_up() => caught_up.map(drop),
                () = serving.until_failing() => Ok(()),
            },
            _ => Ok(()),
        }
    }

    /// A document that is on its way to the index may have been read before an unlogged change.
    async fn until_written(&self) -> Result<()> {
        let (topics, now) = (&self.generation.topics, self.journal.new_origin());
        self.journal.drained(&[&topics.live_ids, &topics.bulk_ids], now).await
    }

    async fn find_parents(
        &self,
        join: JoinId,
        mut links: Vec<Values>,
        after: Option<Values>,
        step: &mut Step,
    ) -> Result<()> {
        let mut unasked = links.split_off(links.len().min(PAGE));
        let mut found = match self.resolver.parents(join, links.clone(), after, PAGE).await {
            Err(Error::Invalid(problem)) if matches!(self.outline, Outline::Watch(_)) => {
                step.go_on(Task::parents(join, unasked));
                self.isolate(join, links, &problem, step);
                return Ok(());
            }
            found => found?,
        };
        let mut unfinished = None;
        if let Some(last) = last_of_full(&found) {
            let (matched, fills_the_page) = (last.matched, found[0].matched == last.matched);
            unasked.splice(0..0, links.drain(matched + 1..));
            let link = links.swap_remove(matched);
            if !fills_the_page {
                unasked.insert(0, link);
            } else if step.lane == Lane::Links {
                step.deferred.extend(Task::parents(join, [link]));
            } else {
                unfinished = Some(Task::Parents {
                    join,
                    links: vec![link],
                    after: Some(last.cursor.clone()),
                });
            }
            if unfinished.is_none() {
                found.retain(|row| row.matched < matched);
            }
        }
        step.go_on(Task::parents(join, unasked));
        step.go_on(unfinished);
        let above = found.into_iter().map(|row| row.values);
        match self.outline.up(join) {
            Some(up) => {
                let (keys, links): (IndexSet<_, RandomState>, _) =
                    above.partition(|link| self.outline.is_key(up, link));
                step.ids.extend(keys.iter().map(|key| id_of(key)));
                step.go_on(Task::parents(up, links));
            }
            None => step.ids.extend(above.map(|key| id_of(&key))),
        }
        Ok(())
    }

    /// Halves the links until the one on which a `keys_query` fails is alone. Nobody knows its documents then.
    fn isolate(&self, join: JoinId, mut links: Vec<Values>, problem: &str, step: &mut Step) {
        if links.len() > 1 {
            step.go_on(Task::parents(join, links.split_off(links.len() / 2)));
            step.go_on(Task::parents(join, links));
        } else {
            self.generation
                .warn(format_args!("{problem}; so every document is compared with its source"));
            step.repairs = &[Task::COMPARE, Task::AUDIT];
        }
    }

    /// Of one page of the index: how many ids it has, those without a row, and where to go on.
    async fn find_missing(
        &self,
        after: Option<String>,
    ) -> Result<(u64, Vec<String>, Option<String>)> {
        if after.is_none() {
            self.until_written().await?;
        }
        let Ids { ids, next } = self.generation.reader.ids(after.as_deref(), PAGE).await?;
        Ok((ids.len() as u64, self.comparison.unwanted(ids).await?, next))
    }

    fn judge(&self, seen: u64, gone: u64, step: &mut Step) {
        let mut verdict = Ok(());
        if is_too_many(gone, seen) {
            step.deferred.push(Task::AUDIT);
            verdict = Err(Error::Blocked(format!(
                "{gone} of its {seen} documents have lost their rows with no logged delete, and are kept for now; \
                 if this is the right database, restart with `rea run --force` to delete them"
            )));
        } else if gone > 0 {
            step.go_on(Some(Task::SWEEP));
        }
        // The step itself has gone well either way.
        let _ = self.generation.report(Stage::Sweep, verdict);
    }
}

impl Step {
    fn go_on(&mut self, next: Option<Task>) {
        next.into_iter().for_each(|task| self.tasks.push_front(task));
    }
}

/// The last row of a page that may have another after it.
fn last_of_full<T>(page: &[T]) -> Option<&T> {
    page.last().filter(|_| page.len() == PAGE)
}
