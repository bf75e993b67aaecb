//! Setting aside the documents that have failed, within the budget, and trying again those that an
//! owner has not given.

use std::collections::HashSet;
use std::convert::Infallible;
use std::time::Duration;

use rea_log::{Commit, key_bytes};

use super::Building;
use crate::error::{Error, Result};
use crate::journal::{append_ids, encode};
use crate::sink::Rejected;
use crate::source::Watcher;
use crate::supply::{Puller, UNANSWERED};

const FIRST_RETRY: Duration = Duration::from_millis(500);
const RAREST_RETRIES: Duration = Duration::from_secs(30);

pub(super) struct Failed {
    pub rejected: Rejected,
    /// The only copy of a pushed document, or of its deletion.
    pub held: Option<Option<String>>,
}

impl Building {
    /// Parks what has failed and clears what is `done`. The sink keeps a parked document's last
    /// version. Returns the ids for which there is no room.
    pub(super) async fn update_parked(
        &self,
        done: impl Iterator<Item = &String>,
        failed: Vec<Failed>,
    ) -> Result<Vec<String>> {
        let (generation, log, mut commit) =
            (&self.generation, &self.journal.log, Commit::default());
        let (parked, held) = (&generation.topics.parked, &generation.topics.held);
        let ids = Vec::from_iter(failed.iter().map(|failed| failed.rejected.id.clone()));
        let has_failed: HashSet<_> = ids.iter().collect();
        let spaces = Vec::from_iter(
            [parked, held].into_iter().filter(|space| log.total(&[space]).items > 0),
        );
        for id in done.filter(|id| !spaces.is_empty() && !has_failed.contains(id)) {
            spaces.iter().for_each(|space| commit.remove(space, id));
        }
        let ((mut used, limit), mut unparked) = (generation.aside_bytes(), Vec::new());
        let (mut first, mut count) = (None, 0);
        let earlier =
            log.get_many(parked, &ids).await?.into_iter().zip(log.get_many(held, &ids).await?);
        for (failed, (before, held_before)) in failed.into_iter().zip(earlier) {
            let (Rejected { id, reason }, body) =
                (failed.rejected, failed.held.as_ref().map(encode));
            let size = |values: [Option<&[u8]>; 2]| {
                values.iter().flatten().map(|it| key_bytes(&id, it)).sum::<u64>()
            };
            let growth = size([Some(reason.as_bytes()), body.as_deref()])
                .saturating_sub(size([before.as_deref(), held_before.as_deref()]));
            // Another reason for the same is always taken.
            let is_new = before.is_none() || body.is_some() && body != held_before;
            if is_new && growth > 0 && used + growth > limit {
                unparked.push(id);
                continue;
            }
            used += growth;
            if before.is_none_or(|before| before != reason.as_bytes()) {
                first.get_or_insert_with(|| (id.clone(), reason.clone()));
                count += 1;
            }
            body.into_iter().for_each(|body| commit.put(held, &id, body));
            commit.put(parked, &id, reason.into_bytes());
        }
        if let Some((id, reason)) = first {
            let others =
                if count > 1 { format!(" (and {} more)", count - 1) } else { String::new() };
            generation.warn(format_args!("document {id:?} is parked{others}: {reason}"));
        }
        if !commit.is_empty() {
            log.commit(commit).await?;
        }
        if !ids.is_empty() {
            self.has_parked.notify_one();
        }
        Ok(unparked)
    }

    /// Asks for the documents that `puller` has not given, ever more rarely, and has those built that it gives now.
    pub async fn keep_retrying(&self, puller: &Puller, watcher: &dyn Watcher) -> Infallible {
        let (generation, mut pause) = (&self.generation, FIRST_RETRY);
        loop {
            let request = generation.retries.latest_request();
            // Whatever keeps a round from its end also fails the stages, which report it.
            let has_left_some = self.retry(puller, watcher).await.unwrap_or(true);
            generation.retries.pass(request);
            pause = if has_left_some { RAREST_RETRIES.min(pause * 2) } else { FIRST_RETRY };
            let after_another = async {
                self.has_parked.notified().await;
                tokio::time::sleep(FIRST_RETRY).await;
            };
            tokio::select! {
                () = tokio::time::sleep(pause), if has_left_some => {}
                () = after_another => {}
                () = generation.retries.request_after(request) => {}
            }
        }
    }

    /// Returns whether some are still not given.
    async fn retry(&self, puller: &Puller, watcher: &dyn Watcher) -> Result<bool> {
        let (log, topics) = (&self.journal.log, &self.generation.topics);
        let (mut after, mut has_left_some) = (None, false);
        loop {
            let page =
                log.list(&topics.parked, after.as_deref(), puller.config.batch as u32).await?;
            let Some((last, _)) = page.last() else { return Ok(has_left_some) };
            after = Some(last.clone());
            let ids =
                page.into_iter().filter(|(_, reason)| reason.starts_with(UNANSWERED.as_bytes()));
            let ids = Vec::from_iter(ids.map(|(id, _)| id));
            if !ids.is_empty() {
                let recovered = puller.recovered(&ids, watcher.visible_position().await?).await;
                has_left_some |= recovered.len() < ids.len();
                let mut commit = Commit::default();
                append_ids(&mut commit, &topics.live_ids, self.journal.new_origin(), &recovered);
                log.commit(commit).await?;
            }
        }
    }
}

pub(super) fn no_room_to_park() -> Error {
    Error::Blocked(
        "its parked documents fill their quarter of its `backlog`, so others that fail must wait; mend \
         what `rea dead list` shows and replay them, drop them, or raise `backlog`"
            .into(),
    )
}
