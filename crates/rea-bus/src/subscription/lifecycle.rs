//! A subscriber's beginning and end, and its face to code that does not know its type.

use std::any::type_name;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Wake};

use super::mailbox::{Entry, Phase};
use super::subscriber::{Departure, Handler, State, Subscriber};
use super::{DeadLetter, SubscribeError};
use crate::context;
use crate::event::Payload;
use crate::stats::{Counts, SubscriptionStats};
use crate::sync::survive;
use crate::wait::Place;

#[derive(Clone, Copy)]
pub(crate) enum Until {
    /// Nothing is queued or in flight.
    Idle,
    /// It has ended, its last call has returned and its handler is dropped.
    Gone,
}

pub(crate) trait AnySubscriber: Send + Sync {
    fn name(&self) -> &str;
    /// Also whether it has not ended.
    fn stats(&self) -> (SubscriptionStats, bool);
    /// Has it end once all that was published so far is dealt with.
    fn begin_close(self: Arc<Self>);
    /// Ends it now, discarding what waits.
    fn end(self: Arc<Self>);
    fn hurry(self: Arc<Self>);
    fn poll_until(&self, until: Until, place: &mut Option<Place>, cx: &mut Context<'_>)
    -> Poll<()>;
    fn stop_waiting(&self, place: Place);
    fn dead_letters(&self) -> Vec<DeadLetter>;
    /// Takes those of `letters` that it holds out of its store, and returns their number.
    fn remove_dead_letters(self: Arc<Self>, letters: &[DeadLetter], replay: bool) -> usize;
}

/// Waits for a subscriber. Its own handler would wait for ever, and so does not wait at all.
pub(crate) async fn wait_until(subscriber: &dyn AnySubscriber, until: Until) {
    struct Waiting<'a>(&'a dyn AnySubscriber, Option<Place>);

    impl Drop for Waiting<'_> {
        fn drop(&mut self) {
            self.1.into_iter().for_each(|place| self.0.stop_waiting(place));
        }
    }

    let mut waiting = Waiting(subscriber, None);
    std::future::poll_fn(|cx| subscriber.poll_until(until, &mut waiting.1, cx)).await;
}

/// The steps of leaving that fall to one thread, outside the lock.
pub(super) struct Leaving<T> {
    unlink: bool,
    last: Option<(Handler<T>, Counts)>,
}

impl<T: Payload> State<T> {
    pub(super) fn begin_leaving(&mut self) -> Option<Box<Leaving<T>>> {
        self.alarm = None;
        let unlink = self.departure == Departure::Present;
        let is_last = self.departure < Departure::DroppingHandler && self.mailbox.is_at_rest();
        let reached = if is_last { Departure::DroppingHandler } else { Departure::Unlinked };
        self.departure = self.departure.max(reached);
        let last = is_last
            .then(|| (std::mem::replace(&mut self.handler, Handler::Dropped), self.mailbox.counts));
        (unlink || is_last).then(|| Box::new(Leaving { unlink, last }))
    }
}

struct Seal<T>(Arc<Subscriber<T>>);

impl<T: Payload> Wake for Seal<T> {
    fn wake(self: Arc<Self>) {
        self.0.change(|state, _| state.mailbox.phase = state.mailbox.phase.max(Phase::Sealed));
    }
}

impl<T: Payload> Subscriber<T> {
    pub(super) fn go_live(self: &Arc<Self>) -> Result<(), SubscribeError> {
        // It is routed to before its window opens, so it can miss nothing from then on.
        self.lane.routes.lock().add(self);
        let erased = self.clone() as Arc<dyn AnySubscriber>;
        let added = self.core.registry.lock().add(self.caller.subscription, &erased);
        if let Err(error) = added {
            self.lane.routes.lock().remove(self);
            return Err(error);
        }
        let mut state = self.state.lock();
        if state.mailbox.phase == Phase::Live {
            state.gate_stands = self.rules.gate_counts;
            self.lane.at_position(|position, tolls| {
                self.window[0].store(position, Relaxed);
                if self.rules.gate_counts {
                    tolls.add(&self.pattern, &self.rules.gate);
                }
            });
        }
        Ok(())
    }

    #[cold]
    pub(super) fn leave(self: &Arc<Self>, Leaving { unlink, last }: Leaving<T>) {
        if unlink {
            self.lane.routes.lock().remove(self);
            self.core.registry.lock().free_name(self.name(), self.caller.subscription);
        }
        let Some((handler, counts)) = last else { return };
        survive(|| drop(handler));
        self.core.registry.lock().retire(self.name(), self.caller.subscription, counts);
        self.change(|state, outbox| {
            state.departure = Departure::Gone;
            state.waiters.take_all(&mut outbox.wakers);
        });
    }
}

impl<T: Payload> AnySubscriber for Subscriber<T> {
    fn name(&self) -> &str {
        &self.rules.name
    }

    fn stats(&self) -> (SubscriptionStats, bool) {
        let (name, pattern) = (self.name().into(), self.pattern.to_string());
        let mailbox = &self.state.lock().mailbox;
        let stats = SubscriptionStats {
            name,
            pattern,
            payload_type: type_name::<T>(),
            counts: mailbox.current_counts(&self.control),
            dead_letters: mailbox.dead_letters().len(),
            paused: mailbox.is_paused(&self.rules),
        };
        (stats, mailbox.phase != Phase::Ended)
    }

    fn begin_close(self: Arc<Self>) {
        let was_live = self.change(|state, _| {
            let was_live = state.mailbox.phase == Phase::Live;
            if was_live {
                (state.mailbox.phase, state.mailbox.hurried) = (Phase::Closing, true);
                self.lane.at_position(|position, _| self.window[1].store(position, Relaxed));
            }
            was_live
        });
        if was_live {
            self.lane.after_routing(Arc::new(Seal(self.clone())).into());
        }
    }

    fn end(self: Arc<Self>) {
        self.change(|state, outbox| state.mailbox.end(outbox));
    }

    fn hurry(self: Arc<Self>) {
        self.change(|state, _| state.mailbox.hurried = true);
    }

    fn poll_until(
        &self,
        until: Until,
        place: &mut Option<Place>,
        cx: &mut Context<'_>,
    ) -> Poll<()> {
        let waker = cx.waker().clone();
        let mut state = self.state.lock();
        let is_reached = match until {
            Until::Idle => state.mailbox.is_empty(),
            Until::Gone => state.departure == Departure::Gone,
        };
        if is_reached || context::current() == Some(self.caller) {
            return Poll::Ready(());
        }
        let replaced = state.waiters.enter(place, waker);
        drop(state);
        drop(replaced);
        Poll::Pending
    }

    fn stop_waiting(&self, place: Place) {
        let waker = self.state.lock().waiters.leave(place);
        drop(waker);
    }

    fn dead_letters(&self) -> Vec<DeadLetter> {
        self.state.lock().mailbox.dead_letters().cloned().collect()
    }

    fn remove_dead_letters(self: Arc<Self>, letters: &[DeadLetter], replay: bool) -> usize {
        let copy = |letter: &DeadLetter| {
            let mut entry = Entry::copy(letter.event::<T>()?.borrowed())?;
            entry.ticket.credits = 0;
            Some(entry)
        };
        let mut copies: Vec<_> =
            letters.iter().map(|l| replay.then(|| copy(l)).flatten()).collect();
        // The caller holds each letter too, so none is really dropped under the lock.
        self.change(|state, outbox| {
            let mut removed = 0;
            let mut replayed = Vec::new();
            for (letter, copy) in letters.iter().zip(&mut copies) {
                if replay == copy.is_some() && state.mailbox.remove_dead_letter(letter).is_some() {
                    removed += 1;
                    replayed.extend(copy.take());
                }
            }
            if !replayed.is_empty() {
                state.mailbox.receive_copies(replayed, &self.rules, outbox);
            }
            removed
        })
    }
}
