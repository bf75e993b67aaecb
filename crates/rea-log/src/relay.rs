//! Feeding a topic to a bus, at least once.
//!
//! Events finish in any order, and entries are acknowledged only as a contiguous prefix: after a
//! crash, some finished ones come again, and no unfinished one is missed.

use std::convert::Infallible;

use rea_bus::Tracked;
use tokio::sync::{Semaphore, SemaphorePermit, mpsc, watch};

use crate::{Commit, Log, LogError, Record};

struct InFlight<'a> {
    number: u64,
    events: Vec<Tracked>,
    _room: SemaphorePermit<'a>,
}

impl Log {
    /// Gives each of a topic's records to `publish`, as they come and for ever, with at most
    /// `max_items` unfinished (or one entry, if that is larger).
    ///
    /// It ends only on an error, which an event that is not handled is. Cancelling loses nothing.
    pub async fn relay<F, E>(
        &self,
        topic: &str,
        max_items: u32,
        publish: impl Fn(Record) -> F,
    ) -> Result<Infallible, E>
    where
        F: Future<Output = Result<Vec<Tracked>, E>>,
        E: From<LogError>,
    {
        let room = Semaphore::new(max_items as usize);
        // Bounded by `room`.
        let (published, in_flight) = mpsc::unbounded_channel();
        let (finished, to_acknowledge) = watch::channel(0);
        let feed = async {
            let mut changes = self.watch(&[topic]);
            let mut last = 0;
            loop {
                let entries = self.read(topic, last, max_items.into()).await?;
                if entries.is_empty() {
                    Self::changed(&mut changes).await;
                }
                for entry in entries {
                    let items = entry.record.items.max(1).min(max_items.into()) as u32;
                    let _room = room.acquire_many(items).await.expect("it is never closed");
                    last = entry.number;
                    let events = publish(entry.record).await?;
                    // The receiver lives as long as this loop.
                    let _ = published.send(InFlight { number: last, events, _room });
                }
            }
        };
        tokio::select! {
            failed = feed => failed,
            error = await_in_order(topic, in_flight, &finished) => Err(error.into()),
            error = self.acknowledge(topic, to_acknowledge) => Err(error.into()),
        }
    }

    /// Apart from the waiting, so that one commit covers all that finished during the last.
    async fn acknowledge(&self, topic: &str, mut finished: watch::Receiver<u64>) -> LogError {
        loop {
            finished.changed().await.expect("the sender outlives the relay");
            let mut commit = Commit::default();
            commit.acknowledge(topic, *finished.borrow_and_update());
            if let Err(error) = self.commit(commit).await {
                return error;
            }
        }
    }
}

async fn await_in_order(
    topic: &str,
    mut in_flight: mpsc::UnboundedReceiver<InFlight<'_>>,
    finished: &watch::Sender<u64>,
) -> LogError {
    loop {
        let entry = in_flight.recv().await.expect("the sender outlives the relay");
        for event in entry.events {
            if !event.await.is_handled() {
                return LogError::NotHandled(topic.into());
            }
        }
        finished.send_replace(entry.number);
    }
}
