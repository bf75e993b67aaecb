//! Deciding which indexes must be compared with their tables afresh.
//!
//! A pipeline's start notes that a load is owed, without asking the sink. The index's own task turns
//! that into work, once the sink answers.

use std::sync::atomic::Ordering::SeqCst;

use rea_log::Commit;
use serde::{Deserialize, Serialize};

use crate::config::Config;
use crate::error::Result;
use crate::index::Index;
use crate::journal::{FOLLOWED, Journal, encode};
use crate::plan::Plan;
use crate::resolve::{Task, append_tasks};
use crate::sink::Bookmark;

/// What an index was last built from. Stored in the log.
#[derive(Serialize, Deserialize)]
struct Followed {
    definition: Vec<u8>,
    plan: Vec<u8>,
    footing: Vec<u8>,
    /// The identity of the copy in the sink, once that has answered.
    sink: Option<String>,
    /// False once its source has gone on without it.
    has_every_change: bool,
    owed: Option<Owed>,
}

/// A load that is not yet among the index's tasks.
#[derive(Serialize, Deserialize)]
struct Owed {
    reason: String,
    /// An edited definition is the user's own word that documents should go.
    was_edited: bool,
}

impl Followed {
    fn owe(&mut self, reason: impl Into<String>) -> &mut Owed {
        self.owed.get_or_insert_with(|| Owed { reason: reason.into(), was_edited: false })
    }
}

/// Indexes that are no longer in the file keep their data, and miss changes from now on.
pub(super) async fn note_removed(journal: &Journal, config: &Config) -> Result<()> {
    let mut commit = Commit::default();
    for (name, _) in journal.log.list(FOLLOWED, None, u32::MAX).await? {
        if config.require_index(&name).is_err() {
            note_left_behind(journal, &name, &mut commit).await?;
        }
    }
    Ok(journal.log.commit(commit).await?)
}

pub(super) async fn note_left_behind(
    journal: &Journal,
    index: &str,
    commit: &mut Commit,
) -> Result<()> {
    if let Some(before) = journal.get::<Followed>(FOLLOWED, index).await? {
        commit.put(FOLLOWED, index, encode(&Followed { has_every_change: false, ..before }));
    }
    Ok(())
}

/// Adds to `commit` whatever brings the index in line with `plan`.
pub(super) async fn resume(
    journal: &Journal,
    index: &Index,
    plan: &Plan,
    footing: Vec<u8>,
    is_continuous: bool,
    commit: &mut Commit,
) -> Result<()> {
    let before = journal.get::<Followed>(FOLLOWED, index.name()).await?;
    let mut now = Followed {
        definition: encode(&index.config),
        plan: encode(plan),
        footing,
        sink: None,
        has_every_change: true,
        owed: None,
    };
    let has_new_plan = before
        .as_ref()
        .is_none_or(|before| (&before.plan, &before.footing) != (&now.plan, &now.footing));
    if has_new_plan {
        // They name the old plan's joins and the old columns' values, and the load does all that they would have.
        // Loads and sweeps that have not begun name neither, and a sweep may have a TRUNCATE behind it.
        let outdated =
            index.topics.tasks().into_iter().filter(|t| *t != index.topics.loads.pending);
        outdated.for_each(|topic| commit.clear(topic));
        index.setbacks.fetch_add(1, SeqCst);
    }
    if let Some(before) = before {
        (now.sink, now.owed) = (before.sink, before.owed);
        if before.definition != now.definition {
            now.owe("its definition has changed").was_edited = true;
        } else if has_new_plan || !before.has_every_change || !is_continuous {
            now.owe("the database's schema has changed, or changes may have been missed");
        }
    } else {
        now.owe("it is new");
    }
    commit.put(FOLLOWED, index.name(), encode(&now));
    if journal.log.count(&index.topics.parked).await? > 0 {
        append_tasks(commit, &index.topics.loads.pending, journal.new_origin(), &[Task::UNPARK]);
    }
    Ok(())
}

/// What `resume` stored.
async fn stored(journal: &Journal, index: &Index) -> Result<Followed> {
    let missing = || journal.log.damaged(format!("it lacks index `{}`", index.name())).into();
    journal.get(FOLLOWED, index.name()).await?.ok_or_else(missing)
}

/// The identity of the copy that was last written.
pub(super) async fn known_copy(journal: &Journal, index: &Index) -> Result<Option<String>> {
    Ok(stored(journal, index).await?.sink)
}

pub(super) async fn note_disturbed(journal: &Journal, index: &Index) -> Result<()> {
    let (mut followed, mut commit) = (stored(journal, index).await?, Commit::default());
    followed.owe("something else may have changed it");
    Bookmark::forget(index.name(), &mut commit);
    commit.put(FOLLOWED, index.name(), encode(&followed));
    Ok(journal.log.commit(commit).await?)
}

/// For when the sink has a session, and before anything is written in that.
pub(super) async fn begin_owed_load(journal: &Journal, index: &Index) -> Result<()> {
    let (mut followed, identity) = (stored(journal, index).await?, index.sink.identity());
    if followed.sink.replace(identity.clone()) != Some(identity) {
        followed.owe("it was lost, replaced or restored in its sink, or its mapping has changed");
    }
    let Some(Owed { reason, was_edited }) = followed.owed.take() else { return Ok(()) };
    let mut tasks = vec![Task::LOAD];
    if index.reader.count().await? > 0 {
        tasks.push(if was_edited { Task::SWEEP } else { Task::AUDIT });
    }
    tracing::info!("index `{}`: loading every document, as {reason}", index.name());
    index.setbacks.fetch_add(1, SeqCst);
    let mut commit = Commit::default();
    commit.put(FOLLOWED, index.name(), encode(&followed));
    append_tasks(&mut commit, &index.topics.loads.pending, journal.new_origin(), &tasks);
    Ok(journal.log.commit(commit).await?)
}
