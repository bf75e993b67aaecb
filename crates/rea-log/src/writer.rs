//! The one thread that writes. All commits that wait share a transaction, and so one disk flush.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;
use std::sync::{Mutex, mpsc};

use tokio::sync::{oneshot, watch};

use crate::store::Store;
use crate::{Amount, Commit, LogError, lock};

pub(crate) type Request = (Commit, oneshot::Sender<Result<(), LogError>>);

/// Those who wait for topics to change.
#[derive(Default)]
pub(crate) struct Watchers(Mutex<HashMap<String, Vec<watch::Sender<()>>>>);

impl Watchers {
    pub(crate) fn watch<'a>(
        &self,
        topics: impl IntoIterator<Item = &'a str>,
    ) -> watch::Receiver<()> {
        let (sender, receiver) = watch::channel(());
        let mut by_topic = lock(&self.0);
        for topic in topics {
            let senders = by_topic.entry(topic.into()).or_default();
            senders.retain(|sender| !sender.is_closed());
            senders.push(sender.clone());
        }
        receiver
    }

    fn notify<'a>(&self, topics: impl Iterator<Item = &'a str>) {
        let by_topic = lock(&self.0);
        topics.filter_map(|topic| by_topic.get(topic)).flatten().for_each(|s| s.send_replace(()));
    }
}

/// By topic or space, unless that is empty.
pub(crate) type Totals = Mutex<HashMap<String, Amount>>;

/// Returns when the log has been dropped.
pub(crate) fn write(
    mut store: Store,
    path: &Path,
    requests: &mpsc::Receiver<Request>,
    watchers: &Watchers,
    totals: &Totals,
) {
    while let Ok(first) = requests.recv() {
        let group: Vec<_> = std::iter::once(first).chain(requests.try_iter()).collect();
        let outcome = store.apply(group.iter().map(|(commit, _)| commit));
        let outcome = outcome.map_err(|error| LogError::from_sqlite(path, &error));
        let names = BTreeSet::from_iter(group.iter().flat_map(|(commit, _)| commit.names()));
        for &name in &names {
            // One that cannot be read keeps its last total.
            let Ok(total) = store.total(name) else { continue };
            let mut totals = lock(totals);
            match total.bytes {
                0 => totals.remove(name),
                _ => totals.insert(name.into(), total),
            };
        }
        watchers.notify(names.into_iter());
        for (_, reply) in group {
            // The caller may have stopped waiting.
            let _ = reply.send(outcome.clone());
        }
    }
}
