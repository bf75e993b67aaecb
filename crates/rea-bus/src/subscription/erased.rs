//! A subscriber's face to code that does not know its type.

use std::any::type_name;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::task::{Context, Poll};

use super::lifecycle::Departure;
use super::mailbox::Entry;
use super::mailbox::Phase;
use super::rules::UNBOUNDED;
use super::subscriber::{Incidents, Launch, Subscriber};
use super::{DeadLetter, SubscribeError};
use crate::bus::Core;
use crate::context::{self, Caller};
use crate::deadlock::{Need, Obstacle, Wait};
use crate::event::Payload;
use crate::observe::{Histogram, SubscriptionStats};
use crate::wait::Place;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Until {
    /// It has done all that it can without the user's help.
    Idle,
    /// As `Idle`, but a stream's reader and the clock are waited for.
    Drained,
    /// It has ended, its last call has returned and its handler is dropped.
    Gone,
}

pub(crate) trait AnySubscriber: Send + Sync {
    fn name(&self) -> &str;
    fn identity(&self) -> (Caller, &Arc<Core>);
    /// Adds its handler's latencies to `all`. Also returns whether it has not ended.
    fn stats(&self, all: &mut Histogram) -> (SubscriptionStats, bool);
    fn is_live(&self) -> bool;
    /// Has it end once all that was published so far is dealt with.
    fn begin_close(self: Arc<Self>);
    /// Ends it now, discarding what waits.
    fn end(self: Arc<Self>);
    fn discard_waiting(self: Arc<Self>);
    fn hurry(self: Arc<Self>);
    fn set_capacity(self: Arc<Self>, capacity: usize) -> Result<(), SubscribeError>;
    /// `None` if it can meet `need` whether or not its running calls return.
    fn obstacle_to(&self, need: &Need) -> Option<Obstacle>;
    /// Frees the room of the events that a running slice has handled so far.
    fn count_progress(self: Arc<Self>);
    fn poll_until(&self, until: Until, place: &mut Option<Place>, cx: &mut Context<'_>)
    -> Poll<()>;
    fn stop_waiting(&self, place: Place);
    fn dead_letters(&self) -> Vec<DeadLetter>;
    /// Takes those of `letters` that it holds out of its store, and returns their number.
    fn remove_dead_letters(self: Arc<Self>, letters: &[DeadLetter], replay: bool) -> usize;
}

/// Waits for a subscriber, unless that could never end: as for its own handler, or for one that it
/// is waiting for in turn.
pub(crate) async fn wait_until(subscriber: &dyn AnySubscriber, until: Until) {
    struct Waiting<'a>(&'a dyn AnySubscriber, Option<Place>);

    impl Drop for Waiting<'_> {
        fn drop(&mut self) {
            self.1.into_iter().for_each(|place| self.0.stop_waiting(place));
        }
    }

    let (caller, core) = subscriber.identity();
    let (mut waiting, mut wait) = (Waiting(subscriber, None), Wait::new(|| Some(core.clone())));
    std::future::poll_fn(|cx| {
        wait.lift();
        let is_over = context::current() == Some(caller)
            || subscriber.poll_until(until, &mut waiting.1, cx).is_ready()
            || wait.is_hopeless(Some(Need::EndOf(caller.subscription)), cx);
        if is_over { Poll::Ready(()) } else { Poll::Pending }
    })
    .await;
}

impl<T: Payload> AnySubscriber for Subscriber<T> {
    fn name(&self) -> &str {
        &self.rules.name
    }

    fn identity(&self) -> (Caller, &Arc<Core>) {
        (self.caller, &self.core)
    }

    fn is_live(&self) -> bool {
        self.state.lock().mailbox.phase == Phase::Live
    }

    fn stats(&self, all: &mut Histogram) -> (SubscriptionStats, bool) {
        let (name, pattern) = (self.name().into(), self.pattern.to_string());
        let Incidents { timeouts, hook_panics, slow_callbacks } = &self.incidents;
        let mailbox = &self.state.lock().mailbox;
        mailbox.pace.histogram.iter().for_each(|own| all.add(own));
        let stats = SubscriptionStats {
            name,
            pattern,
            payload_type: type_name::<T>(),
            counts: mailbox.current_counts(&self.control),
            dead_letters: mailbox.dead_letters().len(),
            capacity: Some(self.rules.capacity()).filter(|capacity| *capacity < UNBOUNDED),
            waiting_publishers: self.rules.gate.waiting(),
            breaker: mailbox.breaker(),
            paused: mailbox.is_paused(&self.rules),
            overflowed: mailbox.overflowed,
            handle_latency: mailbox.pace.histogram.as_ref().and_then(|own| own.latency()),
            timeouts: timeouts.load(Relaxed).into(),
            hook_panics: hook_panics.load(Relaxed).into(),
            slow_callbacks: slow_callbacks.load(Relaxed).into(),
        };
        (stats, !mailbox.has_ended())
    }

    fn begin_close(self: Arc<Self>) {
        self.close_window();
    }

    fn end(self: Arc<Self>) {
        self.change(|state, outbox| {
            state.mailbox.recall(&self.rules, &self.control, outbox);
            state.mailbox.end(outbox);
        });
    }

    fn discard_waiting(self: Arc<Self>) {
        self.change(|state, outbox| state.mailbox.discard_waiting(&self.rules, outbox));
    }

    fn hurry(self: Arc<Self>) {
        self.change(|state, _| state.mailbox.hurried = true);
    }

    fn set_capacity(self: Arc<Self>, capacity: usize) -> Result<(), SubscribeError> {
        self.resize(capacity)
    }

    fn obstacle_to(&self, need: &Need) -> Option<Obstacle> {
        let (state, rules) = (self.state.lock(), &self.rules);
        let (is_unmet, key) = match need {
            Need::RoomIn(_) => {
                let keeps_out = state.gate_stands && state.mailbox.is_full(rules);
                (keeps_out && rules.policies().time_to_live.is_none(), None)
            }
            Need::EndOf(_) => (true, None),
            Need::OutcomeFrom(_, owed) => {
                (self.flushing.load(Acquire) == 0 && owed.is_open(), owed.key.as_ref())
            }
        };
        let threads = match (&self.launch, &self.own_pool) {
            (Launch::Pool, Some(pool)) => pool.limit(),
            _ => usize::MAX,
        };
        state.mailbox.obstacle(key, threads, rules).filter(|_| is_unmet)
    }

    fn count_progress(self: Arc<Self>) {
        self.change(|state, outbox| {
            state.mailbox.count_progress(&self.rules, &self.control, outbox)
        });
    }

    fn poll_until(
        &self,
        until: Until,
        place: &mut Option<Place>,
        cx: &mut Context<'_>,
    ) -> Poll<()> {
        let waker = cx.waker().clone();
        let mut state = self.state.lock();
        let (mailbox, rules) = (&state.mailbox, &self.rules);
        let is_drained =
            mailbox.is_empty() || mailbox.is_at_rest() && mailbox.needs_a_person(rules);
        let awaits_clock = || {
            rules.clock.is_manual()
                && mailbox.is_at_rest()
                && mailbox.startable(rules) == 0
                && !state.alarm_is_due(&rules.clock)
        };
        let is_reached = match until {
            Until::Idle => is_drained || matches!(self.launch, Launch::Never) || awaits_clock(),
            Until::Drained => is_drained,
            Until::Gone => state.departure == Departure::Gone,
        };
        if is_reached {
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
        let copy =
            |letter: &DeadLetter| Entry::copy(letter.event::<T>().filter(|_| replay)?.borrowed());
        let mut copies: Vec<_> = letters.iter().map(copy).collect();
        self.change(|state, outbox| {
            let (mut removed, mut replayed) = (0, Vec::new());
            let takes_events = !state.mailbox.has_ended() && !state.mailbox.overflowed;
            for (letter, copy) in letters.iter().zip(&mut copies) {
                if (!replay || takes_events && copy.is_some())
                    && state.mailbox.remove_dead_letter(letter)
                {
                    removed += 1;
                    replayed.extend(copy.take());
                }
            }
            for entry in &mut replayed {
                (entry.ticket.has_room, entry.ticket.is_replay) = (true, true);
                if self.rules.gate_counts() {
                    self.rules.gate.charge(entry.event.key());
                }
            }
            if !replayed.is_empty() {
                state.mailbox.receive_copies(replayed, &self.rules, outbox);
            }
            removed
        })
    }
}
