//! Deciding, when a pipeline starts, which indexes must be compared with their tables afresh.

use rea_log::Commit;
use serde::{Deserialize, Serialize};

use crate::config::Config;
use crate::error::Result;
use crate::index::Index;
use crate::journal::{FOLLOWED, Journal, encode};
use crate::plan::Plan;
use crate::resolve::{Task, append_tasks};

/// What an index was last built from. Stored in the log.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
struct Followed {
    definition: Vec<u8>,
    plan: Vec<u8>,
    footing: Vec<u8>,
    sink: String,
    /// False once its source has gone on without it.
    has_every_change: bool,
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
    let now = Followed {
        definition: encode(&index.config),
        plan: encode(plan),
        footing,
        sink: index.sink.identity(),
        has_every_change: true,
    };
    let before = journal.get::<Followed>(FOLLOWED, index.name()).await?;
    let mut tasks = Vec::new();
    if before.as_ref() != Some(&now) || !is_continuous {
        if before
            .as_ref()
            .is_none_or(|before| (&before.plan, &before.footing) != (&now.plan, &now.footing))
        {
            // They name the old plan's joins and the old columns' values, and the load does all that they would have.
            index.topics.tasks().into_iter().for_each(|topic| commit.clear(topic));
        }
        tasks.push(Task::LOAD);
        if index.reader.count().await? > 0 {
            // An edited definition is the user's own word that documents should go.
            let was_edited =
                before.as_ref().is_some_and(|before| before.definition != now.definition);
            tasks.push(if was_edited { Task::SWEEP } else { Task::AUDIT });
        }
        let reason = match &before {
            None => "it is new",
            Some(before) if before.definition != now.definition => "its definition has changed",
            Some(before) if before.sink != now.sink => "its files were lost",
            Some(_) => "the database's schema has changed, or changes may have been missed",
        };
        tracing::info!("index `{}`: loading every document, as {reason}", index.name());
        commit.put(FOLLOWED, index.name(), encode(&now));
    }
    if journal.log.count(&index.topics.parked).await? > 0 {
        tasks.push(Task::UNPARK);
    }
    append_tasks(commit, &index.topics.loads.pending, journal.new_origin(), &tasks);
    Ok(())
}
