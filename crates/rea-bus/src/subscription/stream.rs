//! Subscriptions that are pulled from.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use super::mailbox::{Entry, Job, Outbox, Step};
use super::subscriber::{Handler, Subscriber};
use super::{AnySubscriber, Subscription};
use crate::event::{Event, Payload};
use crate::lane::Segment;
use crate::wait::block_on;

/// A stream that is always ready would otherwise keep its executor's thread to itself.
const POLLS_BETWEEN_YIELDS: u16 = 512;

/// A subscription whose events wait in its buffer until they are asked for. Nothing is prefetched.
///
/// Dropping it unsubscribes. Cancelling a receive loses nothing. As a `Stream` it ends with `None`
/// whatever the cause; `try_recv` then tells which.
///
/// ```
/// use rea_bus::{Bus, Overflow};
///
/// let bus = Bus::new();
/// let mut feed = bus.subscribe::<f64>("px.>").buffer(64, Overflow::DropOldest).stream()?;
/// bus.publish_blocking("px.eur.usd", 1.09)?;
/// assert_eq!(feed.recv_blocking()?.payload(), &1.09);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[must_use = "dropping a stream unsubscribes"]
pub struct EventStream<T> {
    pub(crate) subscriber: Arc<Subscriber<T>>,
    subscription: Subscription,
    job: Job<T>,
    outbox: Outbox<T>,
    /// Events that it may take without the lock, and how many of them it has.
    loan: Option<(Segment<T>, usize)>,
    ready_polls: u16,
}

/// Why a receive has no event.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RecvError {
    /// None waits now. Only `try_recv` says this.
    Empty,
    /// It was closed, and all that came before has been received.
    Closed,
    /// Its buffer overflowed under [`Overflow::Fail`](crate::Overflow::Fail), and all that came
    /// before has been received.
    Overflowed,
}

impl fmt::Display for RecvError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Empty => "no event is waiting",
            Self::Closed => "the stream has ended",
            Self::Overflowed => {
                "the stream ended as its buffer overflowed; read faster, or enlarge it"
            }
        })
    }
}

impl std::error::Error for RecvError {}

impl<T: Payload> EventStream<T> {
    pub(super) fn new(subscriber: Arc<Subscriber<T>>) -> Self {
        let subscription = Subscription::new(subscriber.clone());
        Self {
            subscription,
            subscriber,
            job: Job::default(),
            outbox: Outbox::default(),
            loan: None,
            ready_polls: 0,
        }
    }

    /// The next event.
    pub async fn recv(&mut self) -> Result<Event<T>, RecvError> {
        let reader = Waiting(self);
        std::future::poll_fn(|cx| reader.0.poll_one(cx)).await
    }

    /// Waits for at least one event, and takes up to `limit`. That is much quicker than one by one.
    ///
    /// ```
    /// # futures::executor::block_on(async {
    /// # let bus = rea_bus::Bus::new();
    /// let mut feed = bus.subscribe::<u32>("n").stream()?;
    /// (1..=5_u32).try_for_each(|n| bus.try_publish("n", n))?;
    /// bus.wait_idle().await;
    /// assert_eq!(feed.recv_many(3).await?.len(), 3);
    /// # Ok::<(), Box<dyn std::error::Error>>(()) }).unwrap();
    /// ```
    pub async fn recv_many(&mut self, limit: usize) -> Result<Vec<Event<T>>, RecvError> {
        let mut events = Vec::new();
        if limit > 0 {
            let reader = Waiting(self);
            std::future::poll_fn(|cx| reader.0.poll_fairly(limit, cx, |event| events.push(event)))
                .await?;
        }
        // One step takes from one batch only.
        while events.len() < limit
            && self.take(limit - events.len(), None, |event| events.push(event)).is_ok()
        {}
        Ok(events)
    }

    /// As [`recv`](Self::recv), blocking this thread.
    pub fn recv_blocking(&mut self) -> Result<Event<T>, RecvError> {
        self.try_recv().or_else(|_| block_on(self.recv()))
    }

    /// The next event, if one waits now.
    #[inline]
    pub fn try_recv(&mut self) -> Result<Event<T>, RecvError> {
        if let Some(event) = self.take_lent() {
            return Ok(event);
        }
        let mut taken = None;
        self.take(1, None, |event| taken = Some(event))?;
        taken.ok_or(RecvError::Empty)
    }

    /// Takes nothing that is published from now on. The stream ends after the earlier events.
    pub fn close(&self) {
        self.subscriber.clone().begin_close();
    }

    /// Its name, counters, capacity and dead letters.
    pub fn subscription(&self) -> &Subscription {
        &self.subscription
    }

    #[inline]
    pub(crate) fn poll_one(&mut self, cx: &mut Context<'_>) -> Poll<Result<Event<T>, RecvError>> {
        if let Some(event) = self.take_lent() {
            self.ready_polls = self.ready_polls.saturating_add(1);
            return Poll::Ready(Ok(event));
        }
        let mut taken = None;
        self.poll_fairly(1, cx, |event| taken = Some(event))
            .map(|outcome| outcome.and_then(|()| taken.ok_or(RecvError::Empty)))
    }

    #[inline]
    fn poll_fairly(
        &mut self,
        limit: usize,
        cx: &mut Context<'_>,
        mut give: impl FnMut(Event<T>),
    ) -> Poll<Result<(), RecvError>> {
        self.ready_polls = self.ready_polls.saturating_add(1);
        if self.ready_polls < POLLS_BETWEEN_YIELDS {
            // Only a poll that finds nothing pays for a waker. With no buffer, though, a take without
            // one would say for a moment that nobody waits.
            if self.subscriber.rules.capacity() > 0 && self.take(limit, None, &mut give).is_ok() {
                return Poll::Ready(Ok(()));
            }
            match self.take(limit, Some(cx.waker().clone()), give) {
                Err(RecvError::Empty) => {}
                outcome => return Poll::Ready(outcome),
            }
        } else {
            cx.waker().wake_by_ref();
        }
        self.ready_polls = 0;
        Poll::Pending
    }

    /// The last of a loan is left to `take`, so that the counts are settled once all are read.
    #[inline(always)]
    fn take_lent(&mut self) -> Option<Event<T>> {
        let (segment, taken) = self.loan.as_mut()?;
        if *taken + 1 == segment.len() || !self.subscriber.control.claim_next(*taken, true) {
            return None;
        }
        *taken += 1;
        let event = Entry::copy_event(segment.event(*taken - 1));
        if event.is_none() {
            self.subscriber.count_uncopyable(1);
        }
        event
    }

    /// Gives at least one event, or leaves `waker` to be woken when there is one.
    #[inline]
    fn take(
        &mut self,
        limit: usize,
        mut waker: Option<Waker>,
        mut give: impl FnMut(Event<T>),
    ) -> Result<(), RecvError> {
        let Self { subscriber, job, outbox, loan, .. } = self;
        loop {
            *loan = None;
            let (mut state, step) =
                subscriber.next_step(subscriber.state.lock(), job, limit, outbox);
            let mailbox = &mut state.mailbox;
            let found_none = matches!(step, Step::Stop);
            mailbox.wanted = Some(if found_none && waker.is_some() { limit } else { 0 });
            if matches!(step, Step::Call) {
                mailbox.hand_out(job, &subscriber.rules);
            }
            let end = if mailbox.overflowed { RecvError::Overflowed } else { RecvError::Closed };
            let why_none = if mailbox.has_ended() { end } else { RecvError::Empty };
            if let (true, Some(_), Handler::Stream(reader)) =
                (found_none, &waker, &mut state.handler)
            {
                std::mem::swap(reader, &mut waker);
            }
            subscriber.settle(state, outbox, None);
            match step {
                Step::Stop => return Err(why_none),
                Step::Call => {
                    for entry in job.drain() {
                        entry.ticket.receipts.into_iter().for_each(|receipt| receipt.handled());
                        give(entry.event);
                    }
                    return Ok(());
                }
                Step::Slice(segment) => {
                    let wanted = segment.len().min(limit);
                    let given = segment
                        .events()
                        .take(wanted)
                        .filter_map(Entry::copy_event)
                        .map(&mut give)
                        .count();
                    if given < wanted {
                        subscriber.count_uncopyable(wanted - given);
                    }
                    *loan = (wanted < segment.len()).then_some((segment, wanted));
                    if given > 0 {
                        return Ok(());
                    }
                }
            }
        }
    }
}

/// A receive under way. With no buffer, events are kept only as long as there is one.
struct Waiting<'a, T: Payload>(&'a mut EventStream<T>);

impl<T: Payload> Drop for Waiting<'_, T> {
    #[inline]
    fn drop(&mut self) {
        if self.0.subscriber.rules.capacity() == 0 {
            self.0.subscriber.state.lock().mailbox.wanted = Some(0);
        }
    }
}

impl<T: Payload> Subscriber<T> {
    #[cold]
    fn count_uncopyable(self: &Arc<Self>, events: usize) {
        self.change(|state, outbox| {
            state.mailbox.recall(&self.rules, &self.control, outbox);
            state.mailbox.counts.handled -= events as u64;
            state.mailbox.counts.discarded += events as u64;
        });
    }
}

impl<T: Payload> futures_core::Stream for EventStream<T> {
    type Item = Event<T>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Event<T>>> {
        self.get_mut().poll_one(cx).map(Result::ok)
    }
}

/// Payloads are only ever moved in and out whole.
impl<T> Unpin for EventStream<T> {}

impl<T> fmt::Debug for EventStream<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("EventStream").field(&self.subscription.name()).finish()
    }
}
