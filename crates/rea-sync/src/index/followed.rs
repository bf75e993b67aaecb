//! Deciding which generations must be compared with their tables afresh.
//!
//! A pipeline's start notes that a load is owed, without asking the sink. The generation's own task
//! turns that into work, once the sink answers.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use rea_log::Commit;
use serde::{Deserialize, Serialize};

use super::{Context, Generation, Index, Origin};
use crate::error::Result;
use crate::journal::{ALERTS, FOLLOWED, Journal, Topics, encode};
use crate::plan::Outline;
use crate::resolve::{Task, append_tasks};
use crate::sink::Bookmark;

/// What a generation was last built from. Stored in the log.
#[derive(Serialize, Deserialize)]
struct Followed {
    plan: Vec<u8>,
    footing: Vec<u8>,
    /// The identity of the copy in the sink, once that has answered.
    sink: Option<String>,
    /// False once its source has gone on without it.
    has_every_change: bool,
    can_list: bool,
    /// The reason for a load that is not yet among its tasks.
    owed: Option<Reason>,
}

/// Each says more than those before it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
enum Reason {
    Empty,
    Listed,
    Gap,
    Disturbed,
    Lost,
    New,
}

impl Reason {
    fn text(self) -> &'static str {
        match self {
            Self::Empty => "it is empty",
            Self::Listed => "its ids can now be listed",
            Self::Gap => "the database's schema has changed, or changes may have been missed",
            Self::Disturbed => "something else may have changed it",
            Self::Lost => "it was lost, replaced or restored in its sink",
            Self::New => "it is new",
        }
    }
}

impl Followed {
    fn owe(&mut self, reason: Reason) {
        self.owed = self.owed.max(Some(reason));
    }
}

/// Indexes that are no longer in the file keep their data, and miss changes from now on. So does a
/// generation whose source is no longer there.
pub(crate) async fn note_removed(context: &Context, indexes: &[Arc<Index>]) -> Result<()> {
    let journal = &context.journal;
    let generations = Vec::from_iter(indexes.iter().flat_map(|index| index.lineup().all()));
    let can_run = |it: &&Arc<Generation>| context.source(it.source_name()).is_some();
    let mut commit = Commit::default();
    for (key, _) in journal.log.list(FOLLOWED, None, u32::MAX).await? {
        if generations.iter().filter(can_run).all(|generation| generation.key != key) {
            note_left_behind(journal, &key, &mut commit).await?;
        }
    }
    Ok(journal.log.commit(commit).await?)
}

pub(crate) async fn note_left_behind(
    journal: &Journal,
    key: &str,
    commit: &mut Commit,
) -> Result<()> {
    if let Some(before) = journal.get::<Followed>(FOLLOWED, key).await? {
        commit.put(FOLLOWED, key, encode(&Followed { has_every_change: false, ..before }));
    }
    Ok(())
}

/// Adds to `commit` whatever brings the generation in line with `outline`.
pub(crate) async fn resume(
    generation: &Generation,
    outline: &Outline,
    footing: Vec<u8>,
    is_continuous: bool,
    commit: &mut Commit,
) -> Result<()> {
    let Generation { journal, key, topics, .. } = generation;
    let before = journal.get::<Followed>(FOLLOWED, key).await?;
    let mut now = Followed {
        plan: encode(outline),
        footing,
        sink: None,
        has_every_change: true,
        can_list: generation.can_list(),
        owed: None,
    };
    let has_new_plan = before
        .as_ref()
        .is_none_or(|before| (&before.plan, &before.footing) != (&now.plan, &now.footing));
    if has_new_plan {
        // They name the old plan's joins and the old columns' values, and the load does all that they would have.
        // Loads and sweeps that have not begun name neither, and a sweep may have a TRUNCATE behind it.
        let outdated = topics.tasks().into_iter().filter(|t| *t != topics.loads.pending);
        outdated.for_each(|topic| commit.clear(topic));
        generation.setbacks.fetch_add(1, SeqCst);
    }
    if let Some(before) = before {
        (now.sink, now.owed) = (before.sink, before.owed);
        if has_new_plan || !before.has_every_change || !is_continuous {
            now.owe(Reason::Gap);
        }
        if now.can_list && !before.can_list {
            now.owe(Reason::Listed);
        }
    } else {
        now.owe(Reason::New);
    }
    commit.put(FOLLOWED, key, encode(&now));
    if generation.parked() > 0 {
        append_tasks(commit, &topics.loads.pending, journal.new_origin(), &[Task::UNPARK]);
    }
    Ok(())
}

/// What `resume` stored.
async fn stored(Generation { journal, key, .. }: &Generation) -> Result<Followed> {
    let missing = || journal.log.damaged(format!("it lacks generation `{key}`")).into();
    journal.get(FOLLOWED, key).await?.ok_or_else(missing)
}

/// The identity of the copy that was last written.
pub(crate) async fn known_copy(journal: &Journal, key: &str) -> Result<Option<String>> {
    Ok(journal.get::<Followed>(FOLLOWED, key).await?.and_then(|followed| followed.sink))
}

pub(crate) async fn note_disturbed(generation: &Generation) -> Result<()> {
    let (mut followed, mut commit) = (stored(generation).await?, Commit::default());
    followed.owe(Reason::Disturbed);
    Bookmark::forget(&generation.key, &mut commit);
    commit.put(FOLLOWED, &generation.key, encode(&followed));
    Ok(generation.journal.log.commit(commit).await?)
}

/// For when the sink has a session, and before anything is written in that. Returns `false` if a
/// generation that readers do not use has lost what it cannot get again.
pub(crate) async fn begin_owed_load(generation: &Generation) -> Result<bool> {
    let Generation { journal, key, topics, .. } = generation;
    let (mut followed, identity) = (stored(generation).await?, generation.sink.identity());
    if followed.sink.replace(identity.clone()) != Some(identity) {
        followed.owe(Reason::Lost);
    }
    let is_empty = generation.reader.count().await? == 0;
    // Nothing else tells of one that was emptied while rea was stopped.
    if is_empty && journal.log.total(&topics.bulk()).bytes == 0 {
        followed.owe(Reason::Empty);
    }
    let Some(reason) = followed.owed.take() else { return Ok(true) };
    let (duty, is_pushed) = (*generation.duty.borrow(), generation.origin() == Origin::Pushed);
    let (load, reconcile) = (&[Task::LOAD][..], &[Task::COMPARE, Task::AUDIT][..]);
    let tasks = match reason {
        Reason::New | Reason::Empty if duty.is_dumped_into => &[],
        _ if generation.can_list() => {
            if is_empty {
                load
            } else {
                reconcile
            }
        }
        Reason::New if !duty.is_serving => load,
        Reason::New if !is_pushed && !is_empty => reconcile,
        Reason::Gap if !is_pushed => reconcile,
        Reason::New | Reason::Empty | Reason::Listed | Reason::Gap => &[],
        Reason::Disturbed | Reason::Lost if !duty.is_serving => return Ok(false),
        Reason::Disturbed | Reason::Lost => {
            generation
                .raise_alert(&format!("{}, and has no source to be restored from", reason.text()))
                .await?;
            if is_pushed || is_empty { &[] } else { reconcile }
        }
    };
    if !tasks.is_empty() {
        let doing = if tasks == load {
            "loading every document"
        } else {
            "comparing every document with its source"
        };
        generation.info(format_args!("{doing}, as {}", reason.text()));
        let counter = if reason == Reason::Gap { &generation.gaps } else { &generation.setbacks };
        counter.fetch_add(1, SeqCst);
    }
    let mut commit = Commit::default();
    commit.put(FOLLOWED, key, encode(&followed));
    append_tasks(&mut commit, &topics.loads.pending, journal.new_origin(), tasks);
    Ok(journal.log.commit(commit).await.map(|()| true)?)
}

/// Has the log forget a generation whose stages have ended.
pub(crate) async fn forget(journal: &Journal, key: &str) -> Result<()> {
    let (topics, mut commit) = (Topics::of(key), Commit::default());
    topics.all().into_iter().chain(topics.spaces()).for_each(|name| commit.clear(name));
    commit.remove(FOLLOWED, key);
    commit.remove(ALERTS, key);
    Bookmark::forget(key, &mut commit);
    Ok(journal.log.commit(commit).await?)
}
