//! Publishing: one attempt to enter the lane, and the ways of waiting to repeat it.

mod error;
mod receipt;
mod tracked;

use std::convert::identity;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant, SystemTime};

use crate::deadlock::{Need, Wait};
use crate::event::{EventId, Key, Options, Overrides, Payload, TraceContext};
use crate::lane::{Lane, Waiter};
use crate::wait::block_until;
pub use error::{PublishError, Refusal};
pub(crate) use receipt::{Owed, Receipt};
pub use tracked::{Delivery, Tracked};

/// An event about to be published. [`Bus::event`](crate::Bus::event) makes one.
///
/// ```
/// # let bus = rea_bus::Bus::new();
/// bus.event("order.paid", "order 42").key(42_u64).priority(7).publish_blocking()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[must_use = "nothing is sent until one of the publish methods is called"]
pub struct Draft<'a, T> {
    lane: &'a Arc<Lane<T>>,
    topic: &'a str,
    payload: T,
    options: Options,
}

impl<'a, T: Payload> Draft<'a, T> {
    #[inline]
    pub(crate) fn new(lane: &'a Arc<Lane<T>>, topic: &'a str, payload: T) -> Self {
        Self { lane, topic, payload, options: Options::default() }
    }

    /// Events with equal keys are handled one at a time, in the order of publishing.
    #[inline]
    pub fn key(mut self, key: impl Into<Key>) -> Self {
        self.options.key = Some(key.into());
        self
    }

    /// Higher goes first, but never ahead of an earlier event with the same key. The default is 0.
    #[inline]
    pub fn priority(mut self, priority: u8) -> Self {
        self.options.priority = priority;
        self
    }

    /// Keeps an id that the event already has elsewhere.
    pub fn id(mut self, id: impl Into<EventId>) -> Self {
        self.overrides().id = Some(id.into());
        self
    }

    /// Sets when it happened, in place of now.
    pub fn time(mut self, time: SystemTime) -> Self {
        self.overrides().time = Some(time);
        self
    }

    /// Attaches a trace context. Without one, an event that a handler publishes inherits the one of
    /// the event that it is handling.
    pub fn trace(mut self, trace: TraceContext) -> Self {
        self.overrides().trace = Some(trace);
        self
    }

    fn overrides(&mut self) -> &mut Overrides {
        self.options.overrides.get_or_insert_default()
    }

    /// Publishes, waiting for room. It works on any executor.
    ///
    /// Cancelling is safe: if the future is dropped before it is done, the event reached nobody.
    #[inline]
    pub async fn publish(self) -> Result<(), PublishError<T>> {
        match self.first_attempt(|draft, refusal| Box::pin(draft.wait(refusal))) {
            Ok(()) => Ok(()),
            // Boxed, to keep the future that every publish builds small.
            Err(wait) => wait.await,
        }
    }

    /// Publishes, blocking this thread until there is room.
    #[inline(always)]
    pub fn publish_blocking(self) -> Result<(), PublishError<T>> {
        self.first_attempt(|draft, refusal| draft.wait_blocking(refusal, None)).or_else(identity)
    }

    /// Publishes, blocking this thread for at most `timeout`.
    #[inline]
    pub fn publish_timeout(self, timeout: Duration) -> Result<(), PublishError<T>> {
        let deadline = || Instant::now().checked_add(timeout);
        self.first_attempt(|draft, refusal| draft.wait_blocking(refusal, deadline()))
            .or_else(identity)
    }

    /// Publishes if there is room now.
    #[inline]
    pub fn try_publish(self) -> Result<(), PublishError<T>> {
        self.first_attempt(|draft, refusal| PublishError::new(refusal, draft.payload))
    }

    /// As [`publish`](Self::publish); what it returns resolves once every subscriber is done.
    ///
    /// ```
    /// # futures::executor::block_on(async {
    /// let bus = rea_bus::Bus::new();
    /// let _mail = bus.subscribe::<u32>("order.paid").handle(|_| {})?;
    ///
    /// let tracked = bus.event("order.paid", 42_u32).publish_tracked().await?;
    /// assert!(tracked.await.is_handled());
    /// # Ok::<(), Box<dyn std::error::Error>>(()) }).unwrap();
    /// ```
    pub async fn publish_tracked(mut self) -> Result<Tracked, PublishError<T>> {
        let tracked = self.track();
        self.publish().await.map(|()| tracked)
    }

    /// As [`publish_tracked`](Self::publish_tracked), blocking this thread until there is room.
    pub fn publish_tracked_blocking(mut self) -> Result<Tracked, PublishError<T>> {
        let tracked = self.track();
        self.publish_blocking().map(|()| tracked)
    }

    fn track(&mut self) -> Tracked {
        let (tracked, receipt) = Tracked::new(self.lane.core.clone(), self.options.key.clone());
        self.options.receipt = Some(receipt);
        tracked
    }

    /// The quick way in borrows nothing of the draft, which can therefore stay in registers.
    #[inline(always)]
    fn first_attempt<R>(self, if_refused: impl FnOnce(Self, Box<Refusal>) -> R) -> Result<(), R> {
        let Self { lane, topic, payload, options } = self;
        if let Some(admitted) = lane.admit_quickly(topic) {
            admitted.append(payload, options);
            return Ok(());
        }
        // Rebuilt from its parts, so that only this path has it in memory.
        let Options { key, priority, overrides, receipt } = options;
        let draft =
            Self { lane, topic, payload, options: Options { key, priority, overrides, receipt } };
        draft.attempt(None).map_err(|(draft, refusal)| if_refused(draft, refusal))
    }

    #[inline(never)]
    fn attempt(self, waiter: Option<&mut Waiter>) -> Result<(), (Self, Box<Refusal>)> {
        match self.lane.admit(self.topic, self.options.key.as_ref(), waiter) {
            Ok(admitted) => {
                admitted.append(self.payload, self.options);
                Ok(())
            }
            Err(refusal) => Err((self, refusal)),
        }
    }

    async fn wait(self, refusal: Box<Refusal>) -> Result<(), PublishError<T>> {
        let mut refused = Some((self, refusal));
        repeat_while_full(&mut refused).await;
        refused.map_or(Ok(()), |(draft, refusal)| Err(PublishError::new(refusal, draft.payload)))
    }

    #[cold]
    fn wait_blocking(
        self,
        refusal: Box<Refusal>,
        deadline: Option<Instant>,
    ) -> Result<(), PublishError<T>> {
        let mut refused = Some((self, refusal));
        block_until(deadline, repeat_while_full(&mut refused));
        let Some((draft, mut refusal)) = refused else { return Ok(()) };
        if let Refusal::Full { subscription } = *refusal {
            *refusal = Refusal::TimedOut { subscription };
        }
        Err(PublishError::new(refusal, draft.payload))
    }
}

/// Leaves `None` once the event is in, and otherwise the draft with its last refusal.
async fn repeat_while_full<T: Payload>(refused: &mut Option<(Draft<'_, T>, Box<Refusal>)>) {
    let Some(lane) = refused.as_ref().map(|(draft, _)| draft.lane) else { return };
    let is_full = |(_, refusal): &(_, Box<Refusal>)| matches!(**refusal, Refusal::Full { .. });
    let (mut waiter, mut wait, mut began) =
        (Waiter::default(), Wait::new(|| lane.core.upgrade()), None);
    std::future::poll_fn(|cx| {
        if let Some((draft, _)) = refused.take_if(|refused| is_full(refused)) {
            wait.lift();
            waiter.before_attempt(cx.waker());
            *refused = draft.attempt(Some(&mut waiter)).err();
            waiter.after_attempt();
        }
        let Some((_, refusal)) = refused else { return Poll::Ready(()) };
        let Refusal::Full { subscription } = &mut **refusal else { return Poll::Ready(()) };
        if wait.is_hopeless(waiter.awaited().map(Need::RoomIn), cx) {
            **refusal = Refusal::WouldDeadlock { subscription: subscription.take() };
            return Poll::Ready(());
        }
        began.get_or_insert_with(Instant::now);
        Poll::Pending
    })
    .await;
    if let (Some(began), None) = (began, refused) {
        lane.traffic.lock().note_wait(began.elapsed());
    }
}
