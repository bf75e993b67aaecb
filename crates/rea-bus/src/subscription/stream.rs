//! Subscriptions that are pulled from.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use super::mailbox::{Job, Outbox};
use super::subscriber::{Handler, Subscriber};
use super::{AnySubscriber, Subscription};
use crate::event::{Event, Payload};
use crate::wait::block_on;

/// A subscription whose events wait in its buffer until they are asked for. Nothing is prefetched.
///
/// Dropping it unsubscribes. Cancelling a receive loses nothing.
///
/// ```
/// use rea_bus::{Bus, Overflow};
///
/// let bus = Bus::new();
/// let mut feed = bus.subscribe::<f64>("px.>").buffer(64, Overflow::DropOldest).stream()?;
/// bus.publish_blocking("px.eur.usd", 1.09)?;
/// assert_eq!(feed.recv_blocking().unwrap().payload(), &1.09);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[must_use = "dropping a stream unsubscribes"]
pub struct EventStream<T> {
    subscriber: Arc<Subscriber<T>>,
    subscription: Subscription,
    job: Job<T>,
}

/// Why [`EventStream::try_recv`] has no event.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TryRecvError {
    /// None waits now.
    Empty,
    /// The stream has ended.
    Closed,
}

impl fmt::Display for TryRecvError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Empty {
            "no event is waiting"
        } else {
            "the stream has ended"
        })
    }
}

impl std::error::Error for TryRecvError {}

impl<T: Payload> EventStream<T> {
    pub(super) fn new(subscriber: Arc<Subscriber<T>>) -> Self {
        Self {
            subscription: Subscription::new(subscriber.clone()),
            subscriber,
            job: Job::default(),
        }
    }

    /// The next event, or `None` once the stream has ended.
    pub async fn recv(&mut self) -> Option<Event<T>> {
        std::future::poll_fn(|cx| self.poll_event(Some(cx.waker()))).await
    }

    /// As [`recv`](Self::recv), blocking this thread.
    pub fn recv_blocking(&mut self) -> Option<Event<T>> {
        self.try_recv().ok().or_else(|| block_on(self.recv()))
    }

    /// The next event, if one waits now.
    pub fn try_recv(&mut self) -> Result<Event<T>, TryRecvError> {
        match self.poll_event(None) {
            Poll::Ready(event) => event.ok_or(TryRecvError::Closed),
            Poll::Pending => Err(TryRecvError::Empty),
        }
    }

    /// Takes nothing that is published from now on. The stream ends after the earlier events.
    pub fn close(&self) {
        self.subscriber.clone().begin_close();
    }

    /// Its name, counters and dead letters.
    pub fn subscription(&self) -> &Subscription {
        &self.subscription
    }

    fn poll_event(&mut self, waker: Option<&Waker>) -> Poll<Option<Event<T>>> {
        let subscriber = &self.subscriber;
        let mut waker = waker.cloned();
        let mut outbox = Outbox::default();
        let mut state = subscriber.state.lock();
        state.mailbox.hand_out(&mut self.job, 1, &subscriber.rules, &mut outbox);
        let has_ended = state.mailbox.has_ended();
        if let (0, Handler::Stream(reader)) = (self.job.len(), &mut state.handler) {
            std::mem::swap(reader, &mut waker);
        }
        subscriber.settle(state, &mut outbox, None);
        match self.job.drain().next() {
            Some(entry) => {
                entry.ticket.receipts.into_iter().for_each(|receipt| receipt.handled());
                Poll::Ready(Some(entry.event))
            }
            None if has_ended => Poll::Ready(None),
            None => Poll::Pending,
        }
    }
}

impl<T: Payload> futures_core::Stream for EventStream<T> {
    type Item = Event<T>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Event<T>>> {
        self.get_mut().poll_event(Some(cx.waker()))
    }
}

/// Payloads are only ever moved in and out whole.
impl<T> Unpin for EventStream<T> {}

impl<T> fmt::Debug for EventStream<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("EventStream").field(&self.subscription.name()).finish()
    }
}
