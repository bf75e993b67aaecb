//! Finds waits that could never end: handlers that wait for each other's buffers, or closing.
//!
//! A subscription is stuck when every call that it has is waiting, and it can start no other. A
//! wait is hopeless when all that it leads to is stuck. The answer is exact: a wait is on the list
//! only between two attempts, and the list is locked while subscriptions are looked at, so one that
//! is found stuck stays so.

use std::sync::Arc;
use std::task::Context;
use std::time::{Duration, Instant};

use foldhash::{HashMap, HashSet};

use crate::bus::{Core, unique_id};
use crate::clock::Timer;
use crate::context::{self, Caller};
use crate::subscription::AnySubscriber;

/// A cycle may turn hopeless without anyone starting to wait, as when its last event is routed.
const FIRST_LOOK_AGAIN: Duration = Duration::from_millis(1);
const RAREST_LOOK_AGAIN: Duration = Duration::from_millis(200);

/// What a handler waits for, by the id of the subscription that must provide it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Need {
    RoomIn(u64),
    EndOf(u64),
}

impl Need {
    fn provider(self) -> u64 {
        let (Self::RoomIn(id) | Self::EndOf(id)) = self;
        id
    }
}

/// By subscription, then by the wait's own id: which of its calls waits, and for what.
#[derive(Default)]
pub(crate) struct Waits(HashMap<u64, HashMap<u64, (usize, Need)>>);

impl Waits {
    /// `first`, and all that those who must provide it are waiting for in turn.
    fn leading_from(&self, first: Need) -> Vec<Need> {
        let (mut needs, mut seen, mut next) = (vec![first], HashSet::default(), 0);
        while let Some(need) = needs.get(next).copied() {
            let own = self.0.get(&need.provider()).filter(|_| seen.insert(need.provider()));
            needs.extend(own.into_iter().flatten().map(|(_, (_, need))| *need));
            next += 1;
        }
        needs
    }

    fn waiting_calls(&self, subscription: u64) -> usize {
        self.0
            .get(&subscription)
            .into_iter()
            .flatten()
            .map(|(_, (call, _))| call)
            .collect::<HashSet<_>>()
            .len()
    }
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
            unlist(&mut core.waits.lock(), subscription, self.id);
        }
    }

    /// Call it after an attempt that failed. `need` is `None` if that is only for routing to catch up.
    pub(crate) fn is_hopeless(&mut self, need: Option<Need>, cx: &Context<'_>) -> bool {
        let (Some(core), Some((Caller { subscription, .. }, call))) =
            (&self.core, context::current_call())
        else {
            return false;
        };
        if subscription == Caller::ROUTING {
            return true;
        }
        let Some(need) = need else { return false };
        if !std::mem::replace(&mut self.has_lent_thread, true) {
            // The provider may need a thread, and all could be waiting like this one.
            core.clock.pool.lend_threads(1);
            let own = core.registry.lock().get(subscription);
            own.into_iter().for_each(AnySubscriber::count_progress);
        }
        // Outlives the lock, as dropping the last handle on one runs user code.
        let mut providers = Vec::new();
        let mut waits = core.waits.lock();
        waits.0.entry(subscription).or_default().insert(self.id, (call, need));
        let needs = waits.leading_from(need);
        let is_cycle = needs.iter().any(|need| need.provider() == subscription);
        let is_hopeless = is_cycle
            && needs.iter().all(|need| {
                providers.push(core.registry.lock().get(need.provider()));
                let provider = providers.last().and_then(Option::as_ref);
                provider.is_some_and(|provider| {
                    provider.is_stuck(waits.waiting_calls(need.provider()), *need)
                })
            });
        if is_hopeless {
            unlist(&mut waits, subscription, self.id);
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

fn unlist(waits: &mut Waits, subscription: u64, id: u64) {
    if waits.0.get_mut(&subscription).is_some_and(|own| own.remove(&id).is_some() && own.is_empty())
    {
        waits.0.remove(&subscription);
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
