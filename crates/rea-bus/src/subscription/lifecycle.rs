//! A subscriber's beginning, its end, and its place among the lanes in between.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Wake, Waker};

use super::mailbox::{Outbox, Phase};
use super::rules::UNBOUNDED;
use super::subscriber::{Handler, State, Subscriber};
use super::{AnySubscriber, Overflow, SubscribeError};
use crate::event::Payload;
use crate::lane::{LANE_CAPACITY, Lane, Member};
use crate::observe::Counts;
use crate::sync::survive;

/// Where its events come from.
pub(super) enum Home<T> {
    Lane(Arc<Lane<T>>),
    EveryLane,
    /// It is a buffer by itself, and its senders hand events to it directly.
    Alone,
}

/// How far an ended subscription has got with leaving the bus.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Departure {
    Present,
    Unlinked,
    DroppingHandler,
    Gone,
}

/// The steps of leaving that fall to one thread, outside the lock.
pub(super) struct Leaving<T> {
    unlink: bool,
    last: Option<(Handler<T>, Counts)>,
}

impl<T: Payload> State<T> {
    pub(super) fn begin_leaving(&mut self, outbox: &mut Outbox<T>) -> Option<Box<Leaving<T>>> {
        self.timers = [None, None];
        if let Handler::Stream(reader) = &mut self.handler {
            outbox.wakers.extend(reader.take());
        }
        let unlink = self.departure == Departure::Present;
        let is_last = self.departure < Departure::DroppingHandler && self.mailbox.is_at_rest();
        let reached = if is_last { Departure::DroppingHandler } else { Departure::Unlinked };
        self.departure = self.departure.max(reached);
        let last = is_last
            .then(|| (std::mem::replace(&mut self.handler, Handler::Dropped), self.mailbox.counts));
        (unlink || is_last).then(|| Box::new(Leaving { unlink, last }))
    }
}

/// Each lane holds it until it has routed all that came before the close. The last to let go seals.
struct Seal<T: Payload>(Arc<Subscriber<T>>);

impl<T: Payload> Wake for Seal<T> {
    fn wake(self: Arc<Self>) {
        drop(self);
    }
}

impl<T: Payload> Drop for Seal<T> {
    fn drop(&mut self) {
        self.0.change(|state, _| state.mailbox.phase = state.mailbox.phase.max(Phase::Sealed));
    }
}

impl<T: Payload> Subscriber<T> {
    pub(super) fn go_live(self: &Arc<Self>) -> Result<(), SubscribeError> {
        let (id, erased) = (self.caller.subscription, self.clone() as Arc<dyn AnySubscriber>);
        let mut registry = self.core.registry.lock();
        registry.add(id, &erased)?;
        let twins = self
            .handler_type
            .map_or(0, |handler| registry.add_kind((self.pattern.clone(), handler)));
        drop(registry);
        if twins == 2 {
            tracing::warn!(
                subscription = self.name(),
                pattern = %self.pattern,
                "the same handler is already subscribed to this pattern, so each event will be handled twice",
            );
        }
        // Shutdown may have ended it already, and then nothing would take it out of the lanes.
        let mut state = self.state.lock();
        if state.mailbox.phase != Phase::Live {
            return Ok(());
        }
        state.gate_stands = self.rules.gate_counts();
        let Home::Lane(lane) = &self.home else {
            self.window.open_at(0);
            let tapping = (self.clone() as Arc<dyn Any + Send + Sync>).downcast().ok();
            if let (Home::EveryLane, Some(tapping)) = (&self.home, tapping) {
                self.core.lanes.add_tapping(tapping, state.gate_stands);
            }
            return Ok(());
        };
        // It is routed to before its window opens, so it can miss nothing from then on.
        lane.routes.lock().add(&self.pattern, id, Member::Typed(self.clone()));
        self.place_gate(state.gate_stands, |position| self.window.open_at(position));
        Ok(())
    }

    /// In a lane of its own, `also` happens at the same point in the order of events.
    pub(super) fn place_gate(&self, stands: bool, also: impl FnOnce(u64)) {
        match &self.home {
            Home::Lane(lane) => lane.at_position(|position, tolls| {
                tolls.place(&self.pattern, self.gate(), stands);
                also(position);
            }),
            Home::EveryLane => self.core.lanes.set_tapping_gate(self.caller.subscription, stands),
            Home::Alone => {}
        }
    }

    pub(super) fn resize(self: &Arc<Self>, capacity: usize) -> Result<(), SubscribeError> {
        if capacity == 0 {
            return Err(SubscribeError::InvalidSetting("a buffer's capacity must be at least 1"));
        }
        let (rules, capacity) = (&self.rules, capacity.min(UNBOUNDED));
        self.change(|state, outbox| {
            state.mailbox.recall(rules, &self.control, outbox);
            let before = rules.capacity.swap(capacity, Relaxed);
            if state.mailbox.phase != Phase::Live {
                return;
            }
            if rules.gate_counts() {
                rules.gate.adjust(capacity as isize - before as isize, &mut outbox.wakers);
                // This takes back what the lane had in advance.
                self.place_gate(true, |_| {});
            } else if rules.overflow == Overflow::Wait && capacity < LANE_CAPACITY {
                rules.gate_counts.store(true, Relaxed);
                state.gate_stands = true;
                let free = capacity as isize - state.mailbox.counts.queued as isize;
                self.place_gate(true, |position| {
                    rules.gate.adjust(free, &mut outbox.wakers);
                    state.paid_from = position;
                });
            }
            rules.gate.wake_waiters(&mut outbox.wakers);
        });
        let mut outbox = Outbox::default();
        let mut state = self.enforce_capacity(self.state.lock(), &mut outbox);
        state.mailbox.trim(rules, &mut outbox);
        self.settle(state, &mut outbox, None);
        Ok(())
    }

    pub(super) fn close_window(self: &Arc<Self>) {
        let was_live = self.change(|state, _| {
            let was_live = state.mailbox.phase == Phase::Live;
            if was_live {
                (state.mailbox.phase, state.mailbox.hurried) = (Phase::Closing, true);
                match &self.home {
                    Home::Lane(lane) => {
                        lane.at_position(|position, _| self.window.close_at(position))
                    }
                    Home::EveryLane => self.core.lanes.close_tapping(self.caller.subscription),
                    Home::Alone => {}
                }
            }
            was_live
        });
        if !was_live {
            return;
        }
        let seal = Waker::from(Arc::new(Seal(self.clone())));
        match &self.home {
            Home::Lane(lane) => lane.after_routing(seal),
            Home::EveryLane => {
                self.core.lanes.all().into_iter().for_each(|lane| lane.after_routing(seal.clone()))
            }
            Home::Alone => {}
        }
    }

    #[cold]
    pub(super) fn leave(self: &Arc<Self>, Leaving { unlink, last }: Leaving<T>) {
        let id = self.caller.subscription;
        match &self.home {
            Home::Lane(lane) if unlink => lane.routes.lock().remove(&self.pattern, id),
            Home::EveryLane if unlink => self.core.lanes.remove_tapping(id),
            _ => {}
        }
        let kind = self.handler_type.map(|handler| (self.pattern.clone(), handler));
        self.core.registry.lock().release(self.name(), id, kind);
        let Some((handler, counts)) = last else { return };
        survive(|| drop(handler));
        self.own_pool.iter().for_each(|pool| pool.stop());
        self.core.registry.lock().retire(id, counts);
        self.change(|state, outbox| {
            state.departure = Departure::Gone;
            state.waiters.take_all(&mut outbox.wakers);
        });
    }
}
