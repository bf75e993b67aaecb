//! The second stage: which indexes care about a changed row, and which of its values they need.
//!
//! It runs no query. What it finds is stored in one commit with the source's position.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use foldhash::fast::RandomState;
use indexmap::IndexSet;
use rea_bus::{Bus, Event, Subscription};
use rea_log::Commit;
use tokio::sync::RwLock;

use crate::error::Result;
use crate::index::{Generation, RETRY, Stage};
use crate::journal::{Journal, POSITIONS, append_ids, encode};
use crate::plan::{Join, Plan, Unlogged};
use crate::resolve::{Task, append_tasks};
use crate::source::{Captured, Change, RowChange, Shape};
use crate::value::{Value, Values, id_of};

const BATCH_ROWS: usize = 8_192;
/// Long enough for a small page to arrive whole, and so to cost one commit.
const BATCH_WAIT: Duration = Duration::from_micros(500);

pub(crate) struct Selector {
    pub source: String,
    /// Read until a batch is stored, so one that is taken out gets nothing more.
    pub generations: RwLock<Vec<(Arc<Generation>, Arc<Plan>)>>,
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
                generations.iter().fold(stored.map_err(Into::into), |outcome, (generation, _)| {
                    generation.report(Stage::Select, outcome)
                })
            }
        };
        Ok(builder.retry(RETRY).handle_batch_async(BATCH_ROWS, BATCH_WAIT, store)?)
    }

    fn select(
        &self,
        generations: &[(Arc<Generation>, Arc<Plan>)],
        changes: &[Event<Captured>],
    ) -> Commit {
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
        for (generation, plan) in generations {
            let repairs = unlogged.iter().flat_map(|(table, cause)| repairs(plan, table, cause));
            let repairs = Vec::from_iter(repairs.collect::<IndexSet<_>>());
            append_tasks(&mut commit, &generation.topics.loads.pending, origin, &repairs);

            let mut keys = images(&by_shape, plan, &plan.root.table, &plan.key);
            let mut tasks = Vec::new();
            for (join, Join { far, .. }) in plan.joins.iter().enumerate() {
                let links = images(&by_shape, plan, &far.table, &far.columns);
                let (own, others): (Vec<_>, _) =
                    links.into_iter().partition(|link| plan.is_key(join, link));
                keys.extend(own);
                tasks.extend(Task::parents(join, others));
            }
            let ids = Vec::from_iter(keys.iter().map(|key| id_of(key)));
            append_ids(&mut commit, &generation.topics.live_ids, origin, &ids);
            append_tasks(&mut commit, &generation.topics.links.pending, origin, &tasks);
        }
        commit
    }
}

fn repairs(plan: &Plan, table: &str, cause: &Unlogged) -> impl Iterator<Item = Task> + use<> {
    let repair = plan.repair(table, cause);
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
    plan: &Plan,
    table: &str,
    columns: &[String],
) -> IndexSet<Values, RandomState> {
    let (mut found, used) = (IndexSet::default(), &plan.used[table]);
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
        let matters = |row: &&&RowChange| match &row.changed {
            Some(changed) => {
                changed.iter().any(|&place| uses_others || is_used[usize::from(place)])
            }
            None => true,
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
