//! Which workers there are, by the beats that each process hears.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::protocol::{Beat, SILENCE, Tenure};

/// A worker that the capturing process hears from.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct WorkerStatus {
    /// Its process and its host.
    pub name: String,
    /// How many batches of documents it is working on.
    pub jobs: usize,
}

/// By worker: its last beat, and when that was heard.
#[derive(Default)]
pub(super) struct Members(BTreeMap<u64, (Beat, Instant)>);

impl Members {
    pub fn hear(&mut self, beat: Beat, now: Instant) {
        if beat.is_leaving {
            self.0.remove(&beat.worker);
        } else {
            self.0.insert(beat.worker, (beat, now));
        }
    }

    pub fn has(&self, worker: u64) -> bool {
        self.0.contains_key(&worker)
    }

    pub fn forget_silent(&mut self, now: Instant) {
        self.0.retain(|_, (_, heard)| now < *heard + SILENCE);
    }

    /// The same for all who have heard the same workers.
    pub fn share_of(&self, worker: u64) -> (u32, u32) {
        let others = || self.0.keys().filter(|other| **other != worker);
        (others().filter(|other| **other < worker).count() as u32, others().count() as u32 + 1)
    }

    /// While the workers disagree, a partition may have two, of which either will do; or none.
    pub fn reader_of(&self, index: &str, partition: u32) -> Option<Tenure> {
        self.0.values().find(|(beat, _)| beat.reads(index, partition)).map(|(beat, _)| beat.tenure)
    }

    pub fn in_tenure(&self, tenure: Tenure) -> Option<&Beat> {
        self.0.values().map(|(beat, _)| beat).find(|beat| beat.tenure == tenure)
    }

    /// Why a partition of this index has no worker.
    pub fn explain_vacancy(&self, index: &str) -> String {
        match self
            .0
            .values()
            .find(|(beat, _)| beat.share.is_some() && !beat.indexes.contains(index))
        {
            Some((beat, _)) => format!(
                "the worker in {} does not take it; see its log, and give it the same rea.toml",
                beat.name
            ),
            None if self.0.is_empty() => {
                "there is no worker; start one with `rea run --role index`".into()
            }
            None => "its workers are sharing out their partitions".into(),
        }
    }

    pub fn status(&self) -> Vec<WorkerStatus> {
        self.0
            .values()
            .map(|(beat, _)| WorkerStatus { name: beat.name.clone(), jobs: beat.jobs.len() })
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_partition_has_one_of_the_workers_that_are_heard() {
        let (mut members, start) = (Members::default(), Instant::now());
        let beat = |worker, share| Beat {
            worker,
            tenure: worker,
            share,
            indexes: ["a".into()].into(),
            ..Beat::default()
        };
        let agree = |members: &mut Members, workers: &[u64], now| {
            workers.iter().for_each(|worker| members.hear(beat(*worker, None), now));
            members.forget_silent(now);
            workers.iter().for_each(|worker| {
                members.hear(beat(*worker, Some(members.share_of(*worker))), now)
            });
            [0, 1, 2, 3].map(|partition| members.reader_of("a", partition).unwrap())
        };
        assert_eq!(agree(&mut members, &[30, 10, 20], start), [10, 20, 30, 10]);
        assert_eq!(agree(&mut members, &[30, 20], start + SILENCE / 2), [10, 20, 30, 10]);
        assert_eq!(agree(&mut members, &[30, 20], start + SILENCE), [20, 30, 20, 30]);
        assert_eq!(members.reader_of("b", 0), None);
    }
}
