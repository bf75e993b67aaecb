//! Empties the outbox, under no lock: receipts, the discard hook, log lines, destructors, wakers.

use std::sync::atomic::Ordering::{Relaxed, Release};
use std::time::{Duration, Instant};

use super::Discard;
use super::mailbox::{Outbox, Parcel, Settled};
use super::subscriber::{State, Subscriber};
use crate::event::{EventRef, Payload};
use crate::sync::{MutexGuard, shielded, survive};
use crate::wait::wake_all;

/// Filters and hooks hold up routing. They are reported when a run of them exceeds both of these.
const SLOW_RUN: Duration = Duration::from_millis(5);
const SLOW_CALL: Duration = Duration::from_micros(100);

impl<T: Payload> Subscriber<T> {
    #[inline(never)]
    pub(super) fn unlock_and_flush(&self, state: MutexGuard<'_, State<T>>, outbox: &mut Outbox<T>) {
        self.flushing.fetch_add(1, Relaxed);
        drop(state);
        let began = self
            .callbacks()
            .and_then(|callbacks| callbacks.on_discard.as_ref())
            .map(|_| Instant::now());
        let mut hooked = 0;
        for settled in outbox.settled.drain(..) {
            survive(|| self.conclude(settled, &mut hooked));
        }
        self.flushing.fetch_sub(1, Release);
        if let Some(began) = began.filter(|_| hooked > 0) {
            self.note_if_slow("discard hook", began, hooked);
        }
        wake_all(outbox.wakers.drain(..));
    }

    fn conclude(&self, settled: Settled<T>, hooked: &mut usize) {
        let subscription = self.rules.name.as_str();
        let mut discard = |event, reason| *hooked += usize::from(self.tell_hook(event, reason));
        match settled {
            Settled::Handled(entry) => entry.ticket.receipts.into_iter().for_each(|r| r.handled()),
            Settled::Discarded(ref entry, reason) => discard(entry.event.borrowed(), reason),
            Settled::Abandoned(Parcel::Borrowed(ref segment)) => {
                segment.events().for_each(|event| discard(event, Discard::Unsubscribed));
            }
            Settled::Abandoned(Parcel::Copied(ref entries)) => {
                entries
                    .iter()
                    .for_each(|entry| discard(entry.event.borrowed(), Discard::Unsubscribed));
            }
            Settled::Buried(letter, ticket) => {
                let (topic, attempts, cause) = (letter.topic(), letter.attempts(), letter.cause());
                tracing::error!(subscription, topic, id = %letter.id(), attempts, cause, "gave up on an event; it is kept as a dead letter");
                ticket
                    .receipts
                    .into_iter()
                    .for_each(|receipt| receipt.dead_lettered(subscription, cause));
            }
            Settled::Evicted(letter) => drop(letter),
            Settled::Spent(segment) => drop(segment),
            Settled::BreakerOpened => {
                tracing::warn!(subscription, "every call fails, so the breaker has paused it")
            }
            Settled::BreakerClosed => {
                tracing::info!(subscription, "a call succeeded, so the breaker has closed")
            }
            Settled::Overflowed => tracing::error!(
                subscription,
                "its buffer overflowed, so it ends once that is worked off"
            ),
        }
    }

    /// Returns whether there is a hook.
    pub(super) fn tell_hook(&self, event: EventRef<'_, T>, reason: Discard) -> bool {
        let Some(hook) = self.callbacks().and_then(|callbacks| callbacks.on_discard.as_ref())
        else {
            return false;
        };
        if let Err(panic) = shielded(|| hook(event, reason))
            && self.incidents.hook_panics.fetch_add(1, Relaxed) == 0
        {
            tracing::error!(subscription = %self.rules.name, panic, "its discard hook panicked; further panics are only counted");
        }
        true
    }

    pub(super) fn note_if_slow(&self, what: &str, began: Instant, calls: usize) {
        let took = began.elapsed();
        if took > SLOW_RUN.max(SLOW_CALL * calls as u32)
            && self.incidents.slow_callbacks.fetch_add(1, Relaxed) == 0
        {
            tracing::warn!(subscription = %self.rules.name, ?took, calls, "its {what} is slow, and holds up routing; move the work to a handler");
        }
    }
}
