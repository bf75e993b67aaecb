//! The pool's overseer. While there is work it ticks, finds blocked workers and replaces them. It
//! also fires timers. With neither work nor timers it sleeps without a deadline.

use std::sync::{Arc, PoisonError};
use std::time::{Duration, Instant};

use super::{Pool, State, Status, TaskRef, Worker};
use crate::sync::survive;
use crate::wait::wake_all;

/// In a model it never comes, so that it cannot hide a lost wake-up.
pub(super) const TICK: Duration = Duration::from_millis(if cfg!(test) { 1 << 30 } else { 1 });

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub(super) enum Monitor {
    #[default]
    Absent,
    Ticking,
    Asleep,
}

/// The queue as the last tick saw it.
#[derive(Default)]
struct Seen {
    taken: u64,
    ready: usize,
}

impl Pool {
    #[inline]
    pub(super) fn start_ticking(self: &Arc<Self>, state: &mut State) {
        if state.monitor != Monitor::Ticking {
            self.rouse_monitor(state);
        }
    }

    pub(super) fn rouse_monitor(self: &Arc<Self>, state: &mut State) {
        if state.monitor == Monitor::Absent {
            let pool = self.clone();
            if !state.spawn("rea-monitor", move || pool.monitor()) {
                return;
            }
        }
        state.monitor = Monitor::Ticking;
        self.monitor_signal.notify_one();
    }

    fn monitor(self: &Arc<Self>) {
        let mut seen = Seen::default();
        let mut next_tick = Some(Instant::now() + TICK);
        let mut state = self.state.lock();
        while !state.stopped {
            let now = Instant::now();
            let mut routing = None;
            if state.monitor == Monitor::Ticking && *next_tick.get_or_insert(now + TICK) <= now {
                routing = self.on_tick(&mut state, &mut seen);
                next_tick = (state.monitor == Monitor::Ticking).then(|| now + TICK);
            }
            let due = state.timers.take_due(now);
            if routing.is_some() || !due.is_empty() {
                drop(state);
                wake_all(due);
                if let Some(task) = routing {
                    survive(|| {
                        task.run(&Worker::default()).into_iter().for_each(|t| self.push(t, 0))
                    });
                }
                state = self.state.lock();
                continue;
            }
            let next_timer = state.timers.next_due();
            let signal = &self.monitor_signal;
            state = match next_tick.into_iter().chain(next_timer).min() {
                None => signal.wait(state).unwrap_or_else(PoisonError::into_inner),
                Some(at) => {
                    let woken = signal.wait_timeout(state, at.saturating_duration_since(now));
                    woken.unwrap_or_else(PoisonError::into_inner).0
                }
            };
        }
        state.monitor = Monitor::Absent;
        self.exit_signal.notify_all();
    }

    /// Returns a routing task to run here, if no worker is left to do it.
    fn on_tick(self: &Arc<Self>, state: &mut State, seen: &mut Seen) -> Option<TaskRef> {
        self.advance_tick();
        let mut newly_blocked = 0;
        for index in 0..state.workers.len() {
            if state.workers[index].is_stuck() && state.workers[index].status() == Status::Active {
                state.workers[index].clone().mark_blocked(self, state);
                newly_blocked += 1;
            }
        }
        let a_task_waited_a_tick = state.taken < seen.taken + seen.ready as u64;
        if newly_blocked > 0 {
            // The tasks behind a blocker often block too: doubling absorbs many in a few ticks.
            self.staff(state, self.base.max(4 * newly_blocked));
        } else {
            self.staff(state, if a_task_waited_a_tick { self.base } else { 1 });
        }
        if state.active == 0 && state.ready.is_empty() && state.taken == seen.taken {
            state.monitor = Monitor::Asleep;
        }
        *seen = Seen { taken: state.taken, ready: state.ready.len() };
        if state.active > 0 {
            return None;
        }
        let routing = state.ready.plain.iter().position(|task| task.is_routing())?;
        state.ready.plain.remove(routing)
    }
}
