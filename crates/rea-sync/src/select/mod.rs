//! The second stage: which indexes care about a changed row, and which of its values they need.
//!
//! It runs no query. What it finds is stored in one commit with the source's position.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use foldhash::fast::RandomState;
use indexmap::IndexSet;
use rea_bus::{Bus, Event, Subscription};
use rea_log::Commit;
use tokio::sync::{RwLock, watch};

use crate::error::Result;
use crate::index::{Generation, RETRY, Stage};
use crate::journal::{Journal, POSITIONS, append_ids, encode};
use crate::plan::{Outline, Tap, Unlogged};
use crate::resolve::{Task, append_tasks};
use crate::source::{Captured, Change, RowChange, Shape};
use crate::value::{Value, Values, id_of};

const BATCH_ROWS: usize = 8_192;
/// Long enough for a small page to arrive whole, and so to cost one commit.
const BATCH_WAIT: Duration = Duration::from_micros(500);

pub(crate) struct Selected {
    pub generation: Arc<Generation>,
    pub outline: Outline,
    /// Keeps the log from forgetting it.
    pub _worker: watch::Receiver<()>,
}

pub(crate) struct Selector {
    pub source: String,
    /// Read until a batch is stored, so one that is taken out gets nothing more.
    pub generations: RwLock<Vec<Selected>>,
    pub journal: Journal,
}

impl Selector {
    pub fn subscribe(self: &Arc<Self>, bus: &Bus) -> Result<Subscription> {
        let builder = bus
            .subscribe(&format!("change.{}.*", self.source))
            .name(format!("select.{}", self.source));
        let this = self.clone();
        let store = move |changes: Vec<Event<Captured>>| {
            let this = this.clone();
            async move {
                let generations = this.generations.read().await;
                let stored = this.journal.log.commit(this.select(&generations, &changes)).await;
                generations.iter().fold(
                    stored.map_err(Into::into),
                    |outcome, Selected { generation, .. }| {
                        generation.has_reconcile_pending.fetch_and(outcome.is_ok(), SeqCst);
                        generation.report(Stage::Select, outcome)
                    },
                )
            }
        };
        Ok(builder.retry(RETRY).handle_batch_async(BATCH_ROWS, BATCH_WAIT, store)?)
    }

    fn select(&self, generations: &[Selected], changes: &[Event<Captured>]) -> Commit {
        let mut commit = Commit::default();
        let mut by_shape = BTreeMap::<&Shape, Vec<&RowChange>>::new();
        let mut unlogged = Vec::new();
        for change in changes {
            match change.payload() {
                Captured::Change(Change::Row(row)) => {
                    by_shape.entry(&row.shape).or_default().push(row)
                }
                Captured::Change(Change::Unlogged { table, cause, .. }) => {
                    unlogged.push((table, cause))
                }
                Captured::EndOfPage(Some(position)) => {
                    commit.put(POSITIONS, &self.source, encode(position))
                }
                Captured::EndOfPage(None) => {}
            }
        }
        let origin = self.journal.new_origin();
        for Selected { generation, outline, .. } in generations {
            let repairs = unlogged.iter().flat_map(|(table, cause)| repairs(outline, table, cause));
            let mut repairs = Vec::from_iter(repairs.collect::<IndexSet<_>>());
            let (mut keys, mut tasks) = (IndexSet::<_, RandomState>::default(), Vec::new());
            for tap in outline.taps() {
                let is_key = |link: &Values| tap.join.is_none_or(|join| outline.is_key(join, link));
                let (own, others): (Vec<_>, _) =
                    images(&by_shape, &tap).into_iter().partition(is_key);
                keys.extend(own);
                tasks.extend(tap.join.and_then(|join| Task::parents(join, others)));
            }
            let (topics, (used, limit)) = (&generation.topics, generation.live_bytes());
            if used < limit || keys.is_empty() && tasks.is_empty() && repairs.is_empty() {
                let ids = Vec::from_iter(keys.iter().map(|key| id_of(key)));
                append_ids(&mut commit, &topics.live_ids, origin, &ids);
                append_tasks(&mut commit, &topics.links.pending, origin, &tasks);
            } else {
                repairs = fall_back(generation);
            }
            append_tasks(&mut commit, &topics.loads.pending, origin, &repairs);
        }
        commit
    }
}

/// For changes that a full backlog has no room for. The source must not wait, so they are left to a
/// reconcile; one that has not begun covers them all.
fn fall_back(generation: &Generation) -> Vec<Task> {
    if generation.has_reconcile_pending.swap(true, SeqCst) {
        return Vec::new();
    }
    generation
        .warn(format_args!("its backlog is full, so it will be compared with its source instead"));
    vec![Task::COMPARE, Task::SWEEP, Task::UNPARK]
}

fn repairs(outline: &Outline, table: &str, cause: &Unlogged) -> impl Iterator<Item = Task> + use<> {
    let repair = outline.repair(table, cause);
    // TRUNCATE and a cascade are the database's own word that rows have gone.
    let sweep = if *cause == Unlogged::Unknown { Task::AUDIT } else { Task::SWEEP };
    // A sweep sees only what is in the index, and a parked document may never have got there.
    repair
        .sweeps
        .then_some([sweep, Task::UNPARK])
        .into_iter()
        .flatten()
        .chain(repair.reloads.then_some(Task::COMPARE))
}

/// The distinct values of these columns, old and new: the old ones are how a row that was deleted
/// or moved finds its parent.
fn images(
    by_shape: &BTreeMap<&Shape, Vec<&RowChange>>,
    &Tap { table, columns, used, .. }: &Tap<'_>,
) -> IndexSet<Values, RandomState> {
    let mut found = IndexSet::default();
    for (shape, rows) in by_shape.iter().filter(|(shape, _)| shape.table == table) {
        // Rows that lack a column are from before the setup that added it, and a full load follows that.
        let places: Option<Vec<_>> =
            columns.iter().map(|wanted| shape.columns.iter().position(|c| c == wanted)).collect();
        let Some(places) = places else { continue };
        let pick = |image: &Vec<Value>| {
            places.iter().map(|&place| image[place].clone()).collect::<Values>()
        };
        let is_used: Vec<_> = shape.compared.iter().map(|c| used.contains(c)).collect();
        let uses_others = is_used.iter().filter(|is_used| **is_used).count() < used.len();
        // A log that compares nothing may yet carry all that is used.
        let carried = used.iter().map(|wanted| shape.columns.iter().position(|c| c == wanted));
        let carried = carried.collect::<Option<Vec<_>>>().filter(|_| shape.compared.is_empty());
        let matters = |row: &&&RowChange| match &row.changed {
            Some(changed) => {
                changed.iter().any(|&place| uses_others || is_used[usize::from(place)])
            }
            None => match (&carried, &row.before, &row.after) {
                (Some(places), Some(old), Some(new)) => places.iter().any(|&at| old[at] != new[at]),
                _ => true,
            },
        };
        found.extend(
            rows.iter()
                .filter(matters)
                .flat_map(|row| row.before.iter().chain(&row.after))
                .map(pick),
        );
    }
    found
}
