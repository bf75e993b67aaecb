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

use crate::error::Result;
use crate::index::{Index, RETRY, Stage};
use crate::journal::{Journal, POSITIONS, append_ids, encode};
use crate::plan::{JoinId, Plan};
use crate::resolve::{Task, append_tasks};
use crate::source::{Captured, RowChange, Shape};
use crate::value::{Value, Values, id_of};

const BATCH_ROWS: usize = 8_192;
/// Long enough for a small page to arrive whole, and so to cost one commit.
const BATCH_WAIT: Duration = Duration::from_micros(500);

pub(crate) struct Selector {
    pub source: String,
    pub indexes: Vec<(Arc<Index>, Arc<Plan>)>,
    pub journal: Journal,
}

impl Selector {
    pub fn subscribe(self, bus: &Bus) -> Result<Subscription> {
        let builder = bus
            .subscribe(&format!("change.{}.*", self.source))
            .name(format!("select.{}", self.source));
        let this = Arc::new(self);
        let store = move |changes: Vec<Event<Captured>>| {
            let this = this.clone();
            async move {
                let outcome =
                    this.journal.log.commit(this.select(&changes)).await.map_err(Into::into);
                this.indexes
                    .iter()
                    .fold(outcome, |outcome, (index, _)| index.report(Stage::Select, outcome))
            }
        };
        Ok(builder.retry(RETRY).handle_batch_async(BATCH_ROWS, BATCH_WAIT, store)?)
    }

    fn select(&self, changes: &[Event<Captured>]) -> Commit {
        let mut commit = Commit::default();
        let mut by_shape = BTreeMap::<&Shape, Vec<&RowChange>>::new();
        for change in changes {
            match change.payload() {
                Captured::Row(row) => by_shape.entry(&row.shape).or_default().push(row),
                Captured::EndOfPage(position) => {
                    commit.put(POSITIONS, &self.source, encode(position))
                }
            }
        }
        let origin = self.journal.new_origin();
        for (index, plan) in &self.indexes {
            let ids: Vec<_> = images(&by_shape, &plan.root.table, &plan.key)
                .iter()
                .map(|key| id_of(key))
                .collect();
            append_ids(&mut commit, &index.topics.live_ids, origin, &ids);

            let links_of = |join: JoinId| {
                let far = &plan.joins[join].far;
                Task::parents(join, images(&by_shape, &far.table, &far.columns))
            };
            let tasks: Vec<_> = (0..plan.joins.len()).filter_map(links_of).collect();
            append_tasks(&mut commit, &index.topics.links.pending, origin, &tasks);
        }
        commit
    }
}

/// The distinct values of these columns, old and new: the old ones are how a row that was deleted
/// or moved finds its parent.
fn images(
    by_shape: &BTreeMap<&Shape, Vec<&RowChange>>,
    table: &str,
    columns: &[String],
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
        found.extend(rows.iter().flat_map(|row| row.before.iter().chain(&row.after)).map(pick));
    }
    found
}
