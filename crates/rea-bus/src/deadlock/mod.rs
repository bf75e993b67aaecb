//! Finds waits that could never end: handlers that wait for each other's buffers, outcomes or closing.
//!
//! The answer is exact: a wait is on the list only between two attempts, and the list is locked
//! while subscriptions are looked at, so a call that is found stuck stays so.

mod graph;

use std::sync::Arc;
use std::task::Context;
use std::time::{Duration, Instant};

use crate::bus::{Core, unique_id};
use crate::clock::Timer;
use crate::context::{self, CallId, Caller};
use crate::publish::Owed;
use crate::subscription::AnySubscriber;
pub(crate) use graph::Waits;

/// A cycle may turn hopeless without anyone starting to wait, as when its last event is routed.
const FIRST_LOOK_AGAIN: Duration = Duration::from_millis(1);
const RAREST_LOOK_AGAIN: Duration = Duration::from_millis(200);

/// What a handler waits for, by the id of the subscription that must provide it.
pub(crate) enum Need {
    RoomIn(u64),
    EndOf(u64),
    OutcomeFrom(u64, Owed),
}

impl Need {
    fn provider(&self) -> u64 {
        let (Self::RoomIn(id) | Self::EndOf(id) | Self::OutcomeFrom(id, _)) = self;
        *id
    }
}

/// What must move before a subscription can meet a need.
pub(crate) enum Obstacle {
    /// This call of its own, which holds a key.
    Call(CallId),
    /// Any one of its running calls, of which there are this many.
    AllCalls(usize),
}

/// One wait. It is watched only if it is made by a handler of this bus.
pub(crate) struct Wait {
    core: Option<Arc<Core>>,
    id: u64,
    listed_under: Option<u64>,
    look_again: Duration,
    timer: Option<Timer>,
    has_lent_thread: bool,
}

impl Wait {
    pub(crate) fn new(core: impl FnOnce() -> Option<Arc<Core>>) -> Self {
        let core =
            context::current().and_then(|caller| core().filter(|core| core.id == caller.bus));
        let id = core.as_ref().map_or(0, |_| unique_id());
        Self {
            core,
            id,
            listed_under: None,
            look_again: FIRST_LOOK_AGAIN,
            timer: None,
            has_lent_thread: false,
        }
    }

    /// Call it before each attempt.
    pub(crate) fn lift(&mut self) {
        if let (Some(core), Some(subscription)) = (&self.core, self.listed_under.take()) {
            core.waits.lock().unlist(subscription, self.id);
        }
    }

    /// Call it after an attempt that failed. The wait ends once all of `needs` are met; there are
    /// none if it is only for routing to catch up.
    pub(crate) fn is_hopeless(
        &mut self,
        needs: impl IntoIterator<Item = Need>,
        cx: &Context<'_>,
    ) -> bool {
        let (Some(core), Some((Caller { subscription, .. }, call))) =
            (&self.core, context::current_call())
        else {
            return false;
        };
        if subscription == Caller::ROUTING {
            return true;
        }
        let needs = Vec::from_iter(needs);
        if needs.is_empty() {
            return false;
        }
        if !std::mem::replace(&mut self.has_lent_thread, true) {
            // The provider may need a thread, and all could be waiting like this one.
            core.clock.pool.lend_threads(1);
            let own = core.registry.lock().get(subscription);
            own.into_iter().for_each(AnySubscriber::count_progress);
        }
        // Outlives the lock, as dropping the last handle on one runs user code.
        let mut providers = Vec::new();
        let obstacle_to = |need: &Need| {
            providers.push(core.registry.lock().get(need.provider())?);
            providers.last()?.obstacle_to(need)
        };
        let mut waits = core.waits.lock();
        waits.list(subscription, self.id, call, needs);
        let is_cycle = waits.awaited_from(subscription).contains(&subscription);
        if is_cycle && waits.is_deadlocked(subscription, self.id, obstacle_to) {
            waits.unlist(subscription, self.id);
            return true;
        }
        drop(waits);
        self.listed_under = Some(subscription);
        self.timer = is_cycle.then(|| {
            core.clock.real().set_timer(Instant::now() + self.look_again, cx.waker().clone())
        });
        self.look_again = (self.look_again * 2).min(RAREST_LOOK_AGAIN);
        false
    }
}

impl Drop for Wait {
    fn drop(&mut self) {
        self.lift();
        if let Some(core) = self.core.as_ref().filter(|_| self.has_lent_thread) {
            core.clock.pool.lend_threads(-1);
        }
    }
}
