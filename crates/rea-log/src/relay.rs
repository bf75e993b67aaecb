//! Feeding a topic to a bus, at least once.
//!
//! Events finish in any order, and entries are acknowledged only as a contiguous prefix: after a
//! crash, some finished ones come again, and no unfinished one is missed.

use std::convert::Infallible;
use std::time::Duration;

use rea_bus::Tracked;
use tokio::sync::{Semaphore, SemaphorePermit, mpsc, watch};

use crate::{Commit, Log, LogError, Record};

/// The receiving end of a [relay](Log::relay).
pub trait Destination: Sync {
    /// What ends the relay.
    type Error: From<LogError>;

    /// How many items may be unhandled at once. One entry may hold more.
    fn max_items(&self) -> u32;

    /// While more is under way, how long handled entries may wait to be settled together.
    fn linger(&self) -> Duration {
        Duration::ZERO
    }

    /// Publishes a record's events.
    fn publish(
        &self,
        record: Record,
    ) -> impl Future<Output = Result<Vec<Tracked>, Self::Error>> + Send;

    /// Makes the effects of all handled events durable. Only then are their entries acknowledged.
    fn settle(&self) -> impl Future<Output = Result<(), Self::Error>> + Send;
}

struct InFlight<'a> {
    number: u64,
    events: Vec<Tracked>,
    room: SemaphorePermit<'a>,
}

#[derive(Clone, Copy, Default)]
struct Handled {
    through: u64,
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
        let max_items = destination.max_items();
        let room = Semaphore::new(max_items as usize);
        // Bounded by `room`.
        let (published, mut in_flight) = mpsc::unbounded_channel();
        let handled = watch::Sender::new(Handled::default());

        let feed = async {
            let (mut changes, mut last) = (self.watch(&[topic]), 0);
            loop {
                let entries = self.read(topic, last, max_items.into()).await?;
                if entries.is_empty() {
                    Self::changed(&mut changes).await;
                }
                for entry in entries {
                    let items = entry.record.items.max(1).min(max_items.into()) as u32;
                    let room = room.acquire_many(items).await.expect("it is never closed");
                    last = entry.number;
                    let events = destination.publish(entry.record).await?;
                    // The receiver lives as long as this loop.
                    let _ = published.send(InFlight { number: last, events, room });
                }
            }
        };
        let await_in_order = async {
            loop {
                let entry = in_flight.recv().await.expect("the sender outlives the relay");
                for event in entry.events {
                    if !event.await.is_handled() {
                        return LogError::NotHandled(topic.into());
                    }
                }
                drop(entry.room);
                let is_all = room.available_permits() == max_items as usize;
                handled.send_replace(Handled { through: entry.number, is_all });
            }
        };
        let failed: Result<Infallible, D::Error> = tokio::select! {
            failed = feed => failed,
            error = await_in_order => Err(error.into()),
            failed = self.keep_acknowledging(topic, handled.subscribe(), destination) => failed,
            () = stop => {
                let through = handled.borrow().through;
                return self.acknowledge(topic, through, destination).await;
            }
        };
        failed.map(|never| match never {})
    }

    async fn acknowledge<D: Destination>(
        &self,
        topic: &str,
        through: u64,
        destination: &D,
    ) -> Result<(), D::Error> {
        destination.settle().await?;
        let mut commit = Commit::default();
        commit.acknowledge(topic, through);
        Ok(self.commit(commit).await?)
    }

    /// Apart from the waiting, so that one round covers all that was handled during the last.
    async fn keep_acknowledging<D: Destination>(
        &self,
        topic: &str,
        mut handled: watch::Receiver<Handled>,
        destination: &D,
    ) -> Result<Infallible, D::Error> {
        loop {
            handled.changed().await.expect("the sender outlives the relay");
            if !destination.linger().is_zero() {
                let all_handled = handled.wait_for(|handled| handled.is_all);
                drop(tokio::time::timeout(destination.linger(), all_handled).await);
            }
            let through = handled.borrow_and_update().through;
            self.acknowledge(topic, through, destination).await?;
        }
    }
}
