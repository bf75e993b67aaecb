//! Feeding a topic to a bus, at least once.
//!
//! Events finish in any order, and entries are acknowledged only as a contiguous prefix: after a
//! crash, some finished ones come again, and no unfinished one is missed.

use std::convert::Infallible;
use std::time::Duration;

use async_trait::async_trait;
use rea_bus::Tracked;
use tokio::sync::{Semaphore, SemaphorePermit, mpsc, watch};

use crate::{Amount, Commit, Entry, Log, LogError, Record};

/// The receiving end of a [relay](Log::relay).
pub trait Destination: Sync {
    /// What ends the relay.
    type Error: From<LogError>;

    /// How much may be unhandled at once. One entry may hold more.
    fn max_unhandled(&self) -> Amount;

    /// How many items may be published and not yet acknowledged, if that matters: after a crash,
    /// only the entries that [`Log::read`] gives for this many can have been handled before.
    fn max_unacknowledged(&self) -> Option<u64> {
        None
    }

    /// While more is under way, how long handled entries may wait to be settled together.
    fn linger(&self) -> Duration {
        Duration::ZERO
    }

    /// Publishes a record's events. What it gives is awaited in its turn, and tells whether they
    /// were all handled; see [`all_handled`].
    fn publish(
        &self,
        record: Record,
    ) -> impl Future<Output = Result<impl Future<Output = bool> + Send, Self::Error>> + Send;

    /// Makes the effects of all handled events durable. Only then are their entries acknowledged.
    fn settle(&self) -> impl Future<Output = Result<(), Self::Error>> + Send;
}

/// Waits for these events. `false` as soon as one of them was not handled.
pub async fn all_handled(events: Vec<Tracked>) -> bool {
    for event in events {
        if !event.await.is_handled() {
            return false;
        }
    }
    true
}

/// One reader's way through a topic.
#[async_trait]
pub(crate) trait Cursor: Send + Sync {
    /// Waits for the entries that follow the one numbered `after`, and gives about `enough` of them.
    async fn next(&self, after: u64, enough: Amount) -> Result<Vec<Entry>, LogError>;

    /// These entries need not come again.
    async fn acknowledge(&self, through: u64) -> Result<(), LogError>;
}

/// The only reader of a topic, so what it acknowledges is removed.
struct SoleReader<'a> {
    log: &'a Log,
    topic: &'a str,
}

#[async_trait]
impl Cursor for SoleReader<'_> {
    async fn next(&self, after: u64, enough: Amount) -> Result<Vec<Entry>, LogError> {
        self.log.next(self.topic, after, enough).await
    }

    async fn acknowledge(&self, through: u64) -> Result<(), LogError> {
        let mut commit = Commit::default();
        commit.acknowledge(self.topic, through);
        self.log.commit(commit).await
    }
}

struct InFlight<'a, F> {
    number: u64,
    /// Those of this entry and of all before it.
    items_published: u64,
    events: F,
    room: SemaphorePermit<'a>,
}

#[derive(Clone, Copy, Default)]
struct Handled {
    through: u64,
    items: u64,
    is_all: bool,
}

impl Log {
    /// Gives a topic's records to `destination`, as they come. Once `stop` is ready it settles and
    /// acknowledges what is handled by then, and returns.
    ///
    /// An event that is not handled is an error. Cancelling loses nothing, but some work comes again.
    pub async fn relay<D: Destination>(
        &self,
        topic: &str,
        destination: &D,
        stop: impl Future<Output = ()>,
    ) -> Result<(), D::Error> {
        relay(topic, &SoleReader { log: self, topic }, destination, stop).await
    }
}

pub(crate) async fn relay<D: Destination>(
    topic: &str,
    cursor: &dyn Cursor,
    destination: &D,
    stop: impl Future<Output = ()>,
) -> Result<(), D::Error> {
    let most = destination.max_unhandled();
    let max_items = u32::try_from(most.items).unwrap_or(u32::MAX);
    // Bytes take up the same room as items, in proportion.
    let bytes_per_item = (most.bytes / most.items).max(1);
    let acknowledged = watch::Sender::new(0);
    let room = Semaphore::new(max_items as usize);
    // Bounded by `room`.
    let (published, mut in_flight) = mpsc::unbounded_channel();
    let handled = watch::Sender::new(Handled::default());

    let feed = async {
        let (mut last, mut items_published) = (0, 0);
        loop {
            for entry in cursor.next(last, Amount { bytes: most.bytes / 4 + 1, ..most }).await? {
                let (items, bytes) = (entry.record.items.max(1), entry.record.body.len() as u64);
                if let Some(most) = destination.max_unacknowledged() {
                    let is_near = |acknowledged: &u64| items_published - acknowledged < most;
                    drop(acknowledged.subscribe().wait_for(is_near).await);
                }
                items_published += items;
                let needed = items.max(bytes / bytes_per_item).min(max_items.into()) as u32;
                let room = room.acquire_many(needed).await.expect("it is never closed");
                last = entry.number;
                let events = destination.publish(entry.record).await?;
                // The receiver lives as long as this loop.
                let _ = published.send(InFlight { number: last, items_published, events, room });
            }
        }
    };
    let await_in_order = async {
        loop {
            let entry = in_flight.recv().await.expect("the sender outlives the relay");
            if !entry.events.await {
                return;
            }
            drop(entry.room);
            let is_all = room.available_permits() == max_items as usize;
            handled.send_replace(Handled {
                through: entry.number,
                items: entry.items_published,
                is_all,
            });
        }
    };

    let acknowledging = keep_acknowledging(cursor, handled.subscribe(), &acknowledged, destination);
    // In this order, and with no budget, so that `stop` finds every outcome counted that came before it.
    let ended = tokio::select! {
        biased;
        failed = feed => return failed,
        () = tokio::task::unconstrained(await_in_order) => Err(LogError::NotHandled(topic.into())),
        failed = acknowledging => return failed.map(|never| match never {}),
        () = stop => Ok(()),
    };
    let through = handled.borrow().through;
    destination.settle().await?;
    cursor.acknowledge(through).await?;
    Ok(ended?)
}

/// Apart from the waiting, so that one round covers all that was handled during the last.
async fn keep_acknowledging<D: Destination>(
    cursor: &dyn Cursor,
    mut handled: watch::Receiver<Handled>,
    acknowledged: &watch::Sender<u64>,
    destination: &D,
) -> Result<Infallible, D::Error> {
    loop {
        handled.changed().await.expect("the sender outlives the relay");
        if !destination.linger().is_zero() {
            let all_handled = handled.wait_for(|handled| handled.is_all);
            drop(tokio::time::timeout(destination.linger(), all_handled).await);
        }
        let Handled { through, items, .. } = *handled.borrow_and_update();
        destination.settle().await?;
        cursor.acknowledge(through).await?;
        acknowledged.send_replace(items);
    }
}
