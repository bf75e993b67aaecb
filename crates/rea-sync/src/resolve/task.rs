//! The work of finding dirty documents, in pieces that can be stored and resumed.

use std::collections::{BTreeMap, VecDeque};

use indexmap::IndexSet;
use rea_log::{Amount, Commit, Record};
use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::journal::{Journal, Topics, encode};
use crate::plan::JoinId;
use crate::value::{Value, Values};

/// Stored in the log, so its variants keep their order.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Task {
    /// Find the rows that have these links on the far side of a join. With `after` there is one link.
    Parents { join: JoinId, links: Vec<Values>, after: Option<Values> },
    /// Every row of the root table. `left` is an estimate, for showing progress.
    Load { kind: Load, after: Option<Values>, left: u64 },
    /// Count the documents whose rows are gone, before any is deleted.
    Audit { after: Option<String>, seen: u64, gone: u64 },
    /// The documents whose rows are gone.
    Sweep { after: Option<String> },
    /// The parked documents, for another try.
    Unpark { after: Option<String> },
    /// The documents that a refill has not touched, as far as `cleanup` chooses them.
    Clean { after: Option<String> },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Load {
    All,
    /// Only the documents that differ from what the sink holds.
    Differing,
    /// All, and then a `Clean`. Both are dropped if their rebuild is cancelled.
    Refill,
}

impl Task {
    pub const LOAD: Self = Self::Load { kind: Load::All, after: None, left: 0 };
    pub const COMPARE: Self = Self::Load { kind: Load::Differing, after: None, left: 0 };
    pub const REFILL: Self = Self::Load { kind: Load::Refill, after: None, left: 0 };
    pub const AUDIT: Self = Self::Audit { after: None, seen: 0, gone: 0 };
    pub const SWEEP: Self = Self::Sweep { after: None };
    pub const UNPARK: Self = Self::Unpark { after: None };

    /// `None` if no link can lead anywhere: NULL joins nothing.
    pub fn parents(join: JoinId, links: impl IntoIterator<Item = Values>) -> Option<Self> {
        let links: Vec<_> = links.into_iter().filter(|link| !link.contains(&Value::Null)).collect();
        (!links.is_empty()).then_some(Self::Parents { join, links, after: None })
    }

    fn items(&self) -> u64 {
        match self {
            Self::Parents { links, .. } => links.len() as u64,
            Self::Load { left, .. } => *left,
            Self::Audit { .. } | Self::Sweep { .. } | Self::Unpark { .. } | Self::Clean { .. } => 0,
        }
    }
}

pub(crate) fn append_tasks(commit: &mut Commit, topic: &str, origin: u64, tasks: &[Task]) {
    if !tasks.is_empty() {
        commit.append(
            topic,
            Record { origin, items: tasks.iter().map(Task::items).sum(), body: encode(&tasks) },
        );
    }
}

/// Asking again and again takes no more room, also while the index is paused.
pub(crate) async fn append_unpark(
    journal: &Journal,
    topics: &Topics,
    commit: &mut Commit,
) -> Result<()> {
    let (topic, tasks) = (&topics.loads.pending, &[Task::UNPARK][..]);
    let (pending, body) =
        (journal.log.read(topic, 0, Amount::items(u64::MAX)).await?, encode(&tasks));
    if pending.iter().all(|entry| entry.record.body != body) {
        append_tasks(commit, topic, journal.new_origin(), tasks);
    }
    Ok(())
}

/// Makes one of tasks that have not begun and would do the same. This is why a row that many
/// documents share can change at any rate: the work for it never piles up.
pub(super) fn merge(pending: impl IntoIterator<Item = Task>) -> VecDeque<Task> {
    let (mut by_join, mut others) = (BTreeMap::<JoinId, IndexSet<Values>>::new(), IndexSet::new());
    for task in pending {
        match task {
            Task::Parents { join, links, after: None } => {
                by_join.entry(join).or_default().extend(links)
            }
            other => drop(others.insert(other)),
        }
    }
    // A sweep has the database's word behind it, and leaves an audit nothing to find.
    if others.contains(&Task::SWEEP) {
        others.shift_remove(&Task::AUDIT);
    }
    by_join
        .into_iter()
        .filter_map(|(join, links)| Task::parents(join, links))
        .chain(others)
        .collect()
}
