//! A subscription's buffer by itself: as a channel, or around a stream.

use std::fmt;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::{Context, Poll};
use std::time::Duration;

use futures_core::Stream;
use smol_str::SmolStr;

use super::builder::SubscriptionBuilder;
use super::mailbox::{Entry, Outbox, Phase};
use super::subscriber::Subscriber;
use super::{
    AnySubscriber, Discard, EventStream, Overflow, RecvError, SubscribeError, Until, wait_until,
};
use crate::clock::ManualClock;
use crate::event::{Event, EventId, Header, Key, Payload};
use crate::lane::{Toll, Waiter};
use crate::observe::Counts;
use crate::sync::Mutex;
use crate::wait::{block_on, yield_now};
use crate::{Bus, BusBuilder};

const ITEMS_BETWEEN_YIELDS: usize = 128;

type KeyFn<T> = Box<dyn Fn(&T) -> Key + Send + Sync>;
type Setting<T> = Box<dyn FnOnce(SubscriptionBuilder<T>) -> SubscriptionBuilder<T> + Send>;

/// A bounded buffer with an [`Overflow`] policy, without a bus. Its capacity is always exact.
///
/// ```
/// use rea_bus::{Buffer, Overflow};
///
/// let (sender, mut receiver) = Buffer::new(2, Overflow::DropOldest).channel()?;
/// (1..=5).try_for_each(|n| sender.try_send(n))?;
/// assert_eq!((receiver.try_recv()?, receiver.try_recv()?), (4, 5));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[must_use]
pub struct Buffer<T> {
    bus: BusBuilder,
    overflow: Overflow,
    key: Option<KeyFn<T>>,
    settings: Vec<Setting<T>>,
}

impl<T: Payload> Buffer<T> {
    fn with(
        overflow: Overflow,
        size: impl FnOnce(SubscriptionBuilder<T>) -> SubscriptionBuilder<T> + Send + 'static,
    ) -> Self {
        Self { bus: Bus::builder().workers(1), overflow, key: None, settings: vec![Box::new(size)] }
    }

    /// Holds up to `capacity` items.
    pub fn new(capacity: usize, overflow: Overflow) -> Self {
        Self::with(overflow, move |builder| builder.buffer(capacity, overflow))
    }

    /// Holds any number of items.
    pub fn unbounded() -> Self {
        Self::with(Overflow::Wait, SubscriptionBuilder::unbounded)
    }

    /// Keeps an item only while the receiver is waiting for one.
    pub fn none() -> Self {
        Self::with(Overflow::DropNewest, SubscriptionBuilder::no_buffer)
    }

    /// Gives each item the key that [`Overflow::LatestPerKey`] goes by.
    pub fn key<K: Into<Key>>(mut self, key: impl Fn(&T) -> K + Send + Sync + 'static) -> Self {
        self.key = Some(Box::new(move |item| key(item).into()));
        self
    }

    /// As [`SubscriptionBuilder::merge`].
    pub fn merge(mut self, merge: impl Fn(&T, &T) -> T + Send + Sync + 'static) -> Self {
        self.settings.push(Box::new(|builder| builder.merge(merge)));
        self
    }

    /// Discards items that have waited this long.
    pub fn time_to_live(mut self, time_to_live: Duration) -> Self {
        self.settings.push(Box::new(move |builder| builder.time_to_live(time_to_live)));
        self
    }

    /// Is told of each item that is lost, once, with the reason.
    pub fn on_discard(mut self, hook: impl Fn(&T, Discard) + Send + Sync + 'static) -> Self {
        self.settings.push(Box::new(|builder| {
            builder.on_discard(move |event, why| hook(event.payload(), why))
        }));
        self
    }

    /// Has items age by a manual clock, for tests.
    pub fn clock(self, clock: &ManualClock) -> Self {
        Self { bus: self.bus.clock(clock), ..self }
    }

    /// Makes a channel. It ends, after its last item, when every sender is dropped.
    pub fn channel(self) -> Result<(Sender<T>, Receiver<T>), SubscribeError> {
        let refuse = |problem| Err(SubscribeError::InvalidSetting(problem));
        if self.overflow == Overflow::DeadLetter {
            return refuse(
                "a buffer by itself keeps no dead letters; use `DropNewest` with `on_discard`",
            );
        }
        if self.key.is_some() != (self.overflow == Overflow::LatestPerKey) {
            return refuse("`key` and `Overflow::LatestPerKey` go together");
        }
        let bus = self.bus.build();
        let builder = self
            .settings
            .into_iter()
            .fold(SubscriptionBuilder::alone(bus.core()), |builder, set| set(builder));
        let stream = builder.stream()?;
        let subscriber = stream.subscriber.clone();
        let toll = Mutex::new(Toll::new(subscriber.gate().clone()));
        let inlet = Inlet { subscriber, toll, key: self.key, sent: AtomicU64::new(0), bus };
        Ok((Sender(Arc::new(inlet)), Receiver(stream)))
    }

    /// Reads `upstream` as fast as the policy lets it, however slowly the receiver is read.
    ///
    /// That happens where an async handler would run, and stops when the receiver is dropped.
    ///
    /// ```
    /// use futures::{StreamExt, executor::block_on, stream};
    /// use rea_bus::{Buffer, Overflow};
    ///
    /// let ticks = Buffer::new(1, Overflow::DropOldest).around(stream::iter(1..=1_000))?;
    /// assert_eq!(block_on(ticks.collect::<Vec<_>>()).last(), Some(&1_000));
    /// # Ok::<(), rea_bus::SubscribeError>(())
    /// ```
    pub fn around(
        self,
        upstream: impl Stream<Item = T> + Send + 'static,
    ) -> Result<Receiver<T>, SubscribeError> {
        let (sender, receiver) = self.channel()?;
        sender.0.bus.core().current_spawner(0)(Box::pin(async move {
            let mut gone = pin!(wait_until(&*sender.0.subscriber, Until::Gone));
            let mut pump = pin!(sender.send_all(upstream));
            std::future::poll_fn(|cx| {
                if gone.as_mut().poll(cx).is_ready() {
                    Poll::Ready(())
                } else {
                    pump.as_mut().poll(cx)
                }
            })
            .await;
        }));
        Ok(receiver)
    }
}

/// Dropping the bus, its last part, is what closes the channel.
struct Inlet<T> {
    subscriber: Arc<Subscriber<T>>,
    toll: Mutex<Toll>,
    key: Option<KeyFn<T>>,
    sent: AtomicU64,
    bus: Bus,
}

/// The sending end of a [`Buffer::channel`]. Clones send to the same buffer.
#[derive(Clone)]
pub struct Sender<T>(Arc<Inlet<T>>);

/// An item that was not sent.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SendError<T> {
    /// There is no room now. Only `try_send` says this.
    Full(T),
    /// The receiver is gone, or the buffer has overflowed under [`Overflow::Fail`].
    Closed(T),
}

impl<T> fmt::Display for SendError<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if matches!(self, Self::Full(_)) {
            "the buffer is full"
        } else {
            "the buffer takes no more items"
        })
    }
}

/// Leaves the item out: it need not be `Debug`, and may hold secrets.
impl<T> fmt::Debug for SendError<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if matches!(self, Self::Full(_)) { "Full(..)" } else { "Closed(..)" })
    }
}

impl<T> std::error::Error for SendError<T> {}

impl<T: Payload> Sender<T> {
    /// Sends, waiting for room if the policy says so. If it is cancelled, the item was not sent.
    pub async fn send(&self, item: T) -> Result<(), SendError<T>> {
        let (mut outcome, mut waiter) = (Some(self.try_send(item)), Waiter::default());
        std::future::poll_fn(|cx| {
            if let Some(Err(SendError::Full(item))) =
                outcome.take_if(|outcome| matches!(outcome, Err(SendError::Full(_))))
            {
                waiter.before_attempt(cx.waker());
                outcome = Some(self.attempt(item, Some(&mut waiter)));
                waiter.after_attempt();
            }
            outcome
                .take_if(|outcome| !matches!(outcome, Err(SendError::Full(_))))
                .map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }

    /// As [`send`](Self::send), blocking this thread.
    pub fn send_blocking(&self, item: T) -> Result<(), SendError<T>> {
        match self.try_send(item) {
            Err(SendError::Full(item)) => block_on(self.send(item)),
            outcome => outcome,
        }
    }

    /// Sends without waiting. An item that the policy discards counts as sent.
    pub fn try_send(&self, item: T) -> Result<(), SendError<T>> {
        self.attempt(item, None)
    }

    async fn send_all(&self, upstream: impl Stream<Item = T>) {
        let mut upstream = pin!(upstream);
        for sent in 1.. {
            let Some(item) = std::future::poll_fn(|cx| upstream.as_mut().poll_next(cx)).await
            else {
                return;
            };
            if self.send(item).await.is_err() {
                return;
            }
            if sent % ITEMS_BETWEEN_YIELDS == 0 {
                yield_now().await;
            }
        }
    }

    fn attempt(&self, payload: T, waiter: Option<&mut Waiter>) -> Result<(), SendError<T>> {
        let Inlet { subscriber, toll, sent, .. } = &*self.0;
        let (rules, key) = (&subscriber.rules, self.0.key.as_ref().map(|key| key(&payload)));
        let mut state = subscriber.state.lock();
        if state.mailbox.phase != Phase::Live {
            return Err(SendError::Closed(payload));
        }
        if rules.gate_counts() {
            let mut toll = toll.lock();
            if toll.check(key.as_ref(), waiter).is_err() {
                return Err(SendError::Full(payload));
            }
            toll.pay(key.as_ref(), sent.load(Relaxed));
        }
        // Only their age is ever looked at.
        let time = rules
            .policies()
            .time_to_live
            .map_or(std::time::UNIX_EPOCH, |_| rules.clock.system_time());
        let id = EventId::new(0, sent.fetch_add(1, Relaxed));
        let header = Header { id, topic: SmolStr::default(), time, priority: 0, key, trace: None };
        let mut outbox = Outbox::default();
        let merges = state.mailbox.receive_copies(
            vec![Entry::new(Event { header, payload })],
            rules,
            &mut outbox,
        );
        subscriber.merge_and_settle(state, merges, &mut outbox, None);
        Ok(())
    }
}

/// The receiving end of a [`Buffer`]. It behaves as an [`EventStream`] does, and gives bare items.
#[derive(Debug)]
#[must_use = "dropping it discards what waits"]
pub struct Receiver<T>(EventStream<T>);

impl<T: Payload> Receiver<T> {
    /// The next item. Cancelling it loses nothing.
    pub async fn recv(&mut self) -> Result<T, RecvError> {
        self.0.recv().await.map(Event::into_payload)
    }

    /// Waits for at least one item, and takes up to `limit`.
    pub async fn recv_many(&mut self, limit: usize) -> Result<Vec<T>, RecvError> {
        Ok(self.0.recv_many(limit).await?.into_iter().map(Event::into_payload).collect())
    }

    /// As [`recv`](Self::recv), blocking this thread.
    pub fn recv_blocking(&mut self) -> Result<T, RecvError> {
        self.0.recv_blocking().map(Event::into_payload)
    }

    /// The next item, if one waits now.
    pub fn try_recv(&mut self) -> Result<T, RecvError> {
        self.0.try_recv().map(Event::into_payload)
    }

    /// As [`Subscription::set_capacity`](crate::Subscription::set_capacity).
    pub fn set_capacity(&self, capacity: usize) -> Result<(), SubscribeError> {
        self.0.subscriber.clone().set_capacity(capacity)
    }

    /// What became of its items.
    pub fn counts(&self) -> Counts {
        self.0.subscription().stats().counts
    }
}

impl<T: Payload> Stream for Receiver<T> {
    type Item = T;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<T>> {
        self.get_mut().0.poll_one(cx).map(|event| event.ok().map(Event::into_payload))
    }
}

impl<T> fmt::Debug for Sender<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sender").finish_non_exhaustive()
    }
}
