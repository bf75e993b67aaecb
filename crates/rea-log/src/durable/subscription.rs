//! A named subscription: from the store to a handler on the bus, and its progress back.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use rea_bus::{
    Bus, Delivery, Inlet, Payload, SubscribeError, Subscription, SubscriptionBuilder,
    SubscriptionStats, Tracked,
};
use serde::de::DeserializeOwned;
use tokio::sync::{MutexGuard, oneshot, watch};
use tokio::task::JoinHandle;

use super::backend::Following;
use super::frame::{Frame, frames};
use super::{Durable, DurableError, StoredLetter, is_plain};
use crate::relay::relay;
use crate::{Amount, Destination, LogError, Record, lock};

/// How far it reads ahead of the oldest event that is not handled.
const READ_AHEAD: Amount = Amount { items: 4_096, bytes: 16 << 20 };
/// While events keep coming, progress is stored this often.
const LINGER: Duration = Duration::from_millis(100);
/// For what it has read, when its partitions are shared out anew.
const FINISH_WITHIN: Duration = Duration::from_secs(2);
const LOOK_AGAIN: Duration = Duration::from_millis(10);
const TRY_AGAIN: Duration = Duration::from_secs(1);
/// For a store to take the last progress.
const CLOSE_WITHIN: Duration = Duration::from_secs(30);
const LETTERS_AT_ONCE: u32 = 4_096;

/// A live subscription to a [`Durable`] topic.
///
/// Dropping it, like a crash, loses nothing: what was not known to be handled comes again to the next
/// subscription of its name. [`close`](Self::close) avoids those repeats.
#[must_use = "dropping a subscription ends it"]
pub struct DurableSubscription<T: Payload> {
    consumer: Arc<Consumer<T>>,
    /// Dropping it stops the relay too.
    stop: Option<oneshot::Sender<()>>,
    relaying: JoinHandle<Result<(), DurableError>>,
}

struct Consumer<T> {
    topic: Durable<T>,
    name: String,
    inlet: Inlet<T>,
    /// `None` once it is being ended.
    subscription: Mutex<Option<Subscription>>,
    /// Held while a piece is published.
    feeding: tokio::sync::Mutex<()>,
    /// Each piece holds a receiver until its outcomes are known.
    under_way: watch::Sender<()>,
    /// They are stored before their events are acknowledged.
    unstored: Mutex<Vec<StoredLetter>>,
}

impl<T: Payload + DeserializeOwned> Durable<T> {
    /// Goes on where the subscription of this name left off; a new one begins with the oldest event
    /// that is still stored. `handle` sets it up as any other, and ends with a handler.
    ///
    /// In Kafka, processes that use one name share its events by partition.
    pub async fn subscribe(
        &self,
        bus: &Bus,
        name: &str,
        handle: impl FnOnce(SubscriptionBuilder<T>) -> Result<Subscription, SubscribeError>,
    ) -> Result<DurableSubscription<T>, DurableError> {
        require_plain(name)?;
        let full_name = format!("{}/{name}", self.name);
        let inlet = bus.inlet(&full_name);
        let subscription = Mutex::new(Some(handle(inlet.subscribe(&self.name).name(&full_name))?));
        let following = self.backend.clone().follow(name).await?;
        let (feeding, under_way, unstored) = Default::default();
        let consumer = Consumer {
            topic: self.clone(),
            name: name.into(),
            inlet,
            subscription,
            feeding,
            under_way,
            unstored,
        };
        let (consumer, (stop, stopped)) = (Arc::new(consumer), oneshot::channel());
        let own = consumer.clone();
        let relaying = self.runtime.spawn(async move {
            let relayed = own.run(&*following, stopped).await;
            let is_wanted = lock(&own.subscription).take().is_some();
            let relayed = match relayed {
                Err(LogError::NotHandled(_)) if !is_wanted => Ok(()),
                Err(LogError::NotHandled(_)) => Err(DurableError::Ended(full_name)),
                other => Ok(other
                    .inspect_err(|error| tracing::error!("`{full_name}` has stopped: {error}"))?),
            };
            following.finish().await?;
            relayed
        });
        Ok(DurableSubscription { consumer, stop: Some(stop), relaying })
    }

    /// Removes a subscription that is not live, with its dead letters. Nothing is kept for it any more.
    pub async fn unsubscribe(&self, name: &str) -> Result<(), DurableError> {
        require_plain(name)?;
        self.backend.forget(name).await?;
        while let letters @ [_, ..] = &self.backend.letters(name, LETTERS_AT_ONCE).await?[..] {
            let removals = Vec::from_iter(letters.iter().map(|(key, _)| (key.clone(), None)));
            self.backend.change_letters(name, &removals).await?;
        }
        Ok(())
    }
}

fn require_plain(name: &str) -> Result<(), DurableError> {
    is_plain(name).then_some(()).ok_or_else(|| DurableError::InvalidName(name.into()))
}

enum Outcome {
    Done,
    Dead(StoredLetter),
    /// The subscription ended first.
    Owed,
}

impl<T: Payload + DeserializeOwned> Consumer<T> {
    async fn run(
        &self,
        following: &dyn Following,
        mut stopped: oneshot::Receiver<()>,
    ) -> Result<(), LogError> {
        loop {
            let mut is_recalled = false;
            let recalled = async {
                following.recalled().await;
                // A handler that keeps up leaves nothing to be repeated.
                drop(tokio::time::timeout(FINISH_WITHIN, self.drained()).await);
            };
            let ended = async {
                tokio::select! {
                    _ = &mut stopped => {}
                    () = recalled => is_recalled = true,
                }
            };
            // A dead letter that cannot be stored holds up the last acknowledgement, and must not hold up the group.
            let overdue = async {
                following.recalled().await;
                tokio::time::sleep(3 * FINISH_WITHIN).await;
            };
            tokio::select! {
                relayed = relay(&self.topic.name, following, self, ended) => relayed?,
                () = overdue => {}
            }
            if !is_recalled {
                return Ok(());
            }
            loop {
                // First, so that the last events have been routed.
                tokio::time::sleep(LOOK_AGAIN).await;
                let is_idle = lock(&self.subscription).as_ref().map(Subscription::discard_waiting);
                match is_idle {
                    Some(true) => break following.release().await,
                    Some(false) => {}
                    // It is being ended, which waits for its running calls.
                    None => return stopped.await.or(Ok(())),
                }
            }
        }
    }

    /// Returns once all that the bus was given has an outcome. It is given no more while the result lives.
    async fn drained(&self) -> MutexGuard<'_, ()> {
        let fed = self.feeding.lock().await;
        self.under_way.closed().await;
        fed
    }

    /// Without a `Tracked`, the outcome is known already.
    async fn offer(&self, frame: Frame<'_>) -> Result<Tracked, Outcome> {
        let payload = serde_json::from_slice(frame.json).map_err(|error| {
            let cause = format!("its payload is no {}: {error}", std::any::type_name::<T>());
            tracing::error!(
                topic = &*self.topic.name,
                subscription = self.name,
                cause,
                "an event is kept as a dead letter"
            );
            Outcome::Dead(StoredLetter::new(frame, &cause))
        })?;
        let stamp = frame.stamp.unwrap_or_default();
        let mut event =
            self.inlet.event(&self.topic.name, payload).id(stamp.id()).time(stamp.time());
        if let Some(key) = frame.key {
            event = event.key(key);
        }
        if let Some(trace) = frame.trace() {
            event = event.trace(trace);
        }
        event.priority(frame.priority).publish_tracked().await.map_err(|_| Outcome::Owed)
    }

    fn judge<'a>(&self, delivery: Delivery, frame: impl FnOnce() -> Frame<'a>) -> Outcome {
        let is_live = || lock(&self.subscription).as_ref().is_some_and(Subscription::is_live);
        match delivery.dead_lettered.first() {
            Some((_, cause)) => Outcome::Dead(StoredLetter::new(frame(), cause)),
            // While it is live, only its filters and its own policies keep an event from its handler.
            None if delivery.handled > 0 || !delivery.would_deadlock && is_live() => Outcome::Done,
            None => Outcome::Owed,
        }
    }
}

impl<T: Payload + DeserializeOwned> Destination for Consumer<T> {
    type Error = LogError;

    fn max_unhandled(&self) -> Amount {
        READ_AHEAD
    }

    fn linger(&self) -> Duration {
        LINGER
    }

    async fn publish(&self, piece: Record) -> Result<impl Future<Output = bool> + Send, LogError> {
        let _feeding = self.feeding.lock().await;
        let mut offered = Vec::with_capacity(piece.items as usize);
        for frame in frames(&piece.body) {
            offered.push(self.offer(frame).await);
        }
        if offered.len() as u64 != piece.items {
            return Err(LogError::Conflict(format!(
                "topic `{}` holds a damaged event",
                self.topic.name
            )));
        }
        let under_way = self.under_way.subscribe();
        Ok(async move {
            let _under_way = under_way;
            for (nth, offer) in offered.into_iter().enumerate() {
                let frame = || frames(&piece.body).nth(nth).expect("they were counted");
                let outcome = match offer {
                    Ok(tracked) => self.judge(tracked.await, frame),
                    Err(known) => known,
                };
                match outcome {
                    Outcome::Done => {}
                    Outcome::Dead(letter) => lock(&self.unstored).push(letter),
                    Outcome::Owed => return false,
                }
            }
            true
        })
    }

    async fn settle(&self) -> Result<(), LogError> {
        // They stay in the list until they are stored, as this may be cancelled.
        let change = |letter: &StoredLetter| (letter.key.clone(), Some(letter.stored.clone()));
        let letters = Vec::from_iter(lock(&self.unstored).iter().map(change));
        if !letters.is_empty() {
            persist(|| self.topic.backend.change_letters(&self.name, &letters)).await;
            lock(&self.unstored).drain(..letters.len());
        }
        Ok(())
    }
}

/// A full disk or an absent broker holds a subscription up, and does not end it.
pub(super) async fn persist<R, F: Future<Output = Result<R, LogError>>>(
    attempt: impl Fn() -> F,
) -> R {
    let mut has_warned = false;
    loop {
        match attempt().await {
            Ok(done) => return done,
            Err(error) if !std::mem::replace(&mut has_warned, true) => {
                tracing::warn!("{error}; trying again")
            }
            Err(_) => {}
        }
        tokio::time::sleep(TRY_AGAIN).await;
    }
}

impl<T: Payload + DeserializeOwned> DurableSubscription<T> {
    /// Its counters since it went live, or `None` if it has ended; [`close`](Self::close) then says why.
    pub fn stats(&self) -> Option<SubscriptionStats> {
        lock(&self.consumer.subscription)
            .as_ref()
            .filter(|it| it.is_live())
            .map(Subscription::stats)
    }

    /// Up to `most` of its dead letters, those of the oldest events first.
    pub async fn dead_letters(&self, most: u32) -> Result<Vec<StoredLetter>, DurableError> {
        let Consumer { topic, name, .. } = &*self.consumer;
        let newer = || {
            LogError::Conflict(format!(
                "a dead letter of `{name}` has a format newer than this program's; upgrade it"
            ))
        };
        let stored = topic.backend.letters(name, most).await?.into_iter();
        Ok(stored
            .map(|(key, stored)| StoredLetter::read(key, stored).ok_or_else(newer))
            .collect::<Result<_, _>>()?)
    }

    /// Gives these events to the handler again, and waits for that. Returns how many it has handled;
    /// the others stay dead letters, with their new causes.
    pub async fn replay_dead_letters(
        &self,
        letters: &[StoredLetter],
    ) -> Result<usize, DurableError> {
        let (consumer, mut offered, mut changes) = (&self.consumer, Vec::new(), Vec::new());
        for letter in letters {
            offered.push(consumer.offer(letter.frame()).await);
        }
        for (letter, offer) in letters.iter().zip(offered) {
            let outcome = match offer {
                Ok(tracked) => match tracked.await {
                    // A filter or a time to live has left it out, which is no reason to forget it.
                    Delivery { handled: 0, dead_lettered, .. } if dead_lettered.is_empty() => {
                        Outcome::Owed
                    }
                    delivery => consumer.judge(delivery, || letter.frame()),
                },
                Err(known) => known,
            };
            match outcome {
                Outcome::Done => changes.push((letter.key.clone(), None)),
                Outcome::Dead(again) => changes.push((again.key, Some(again.stored))),
                Outcome::Owed => {}
            }
        }
        consumer.topic.backend.change_letters(&consumer.name, &changes).await?;
        Ok(changes.iter().filter(|(_, again)| again.is_none()).count())
    }

    /// Forgets these dead letters.
    pub async fn drop_dead_letters(&self, letters: &[StoredLetter]) -> Result<(), DurableError> {
        let removals = Vec::from_iter(letters.iter().map(|letter| (letter.key.clone(), None)));
        Ok(self.consumer.topic.backend.change_letters(&self.consumer.name, &removals).await?)
    }

    /// Reads no more, handles what it has read, and stores its progress. None of that comes again.
    pub async fn close(mut self) -> Result<(), DurableError> {
        let consumer = self.consumer.clone();
        // It stays live meanwhile, so that what its filters leave out still counts as done.
        let _fed = consumer.drained().await;
        self.end().await
    }

    /// Lets the running calls return, and stores its progress. A few handled events may come again.
    pub async fn abort(mut self) -> Result<(), DurableError> {
        self.end().await
    }

    async fn end(&mut self) -> Result<(), DurableError> {
        let subscription = lock(&self.consumer.subscription).take();
        if let Some(subscription) = subscription {
            subscription.abort().await;
        }
        self.stop = None;
        let cause = || {
            LogError::Conflict(format!(
                "the progress of `{}` could not be stored in time",
                self.consumer.name
            ))
        };
        match tokio::time::timeout(CLOSE_WITHIN, &mut self.relaying).await {
            Ok(Ok(relayed)) => relayed,
            _ => Err(cause().into()),
        }
    }
}

impl<T: Payload> Drop for DurableSubscription<T> {
    fn drop(&mut self) {
        self.relaying.abort();
        drop(lock(&self.consumer.subscription).take());
    }
}

impl<T: Payload> std::fmt::Debug for DurableSubscription<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("DurableSubscription").field(&self.consumer.name).finish()
    }
}
