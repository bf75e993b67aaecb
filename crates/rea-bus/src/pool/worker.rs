//! One thread of the pool: take a task, run it, spin briefly, park.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use super::{Pool, State, TaskRef};
use crate::sync::thread::{self, Thread, ThreadId};
use crate::sync::{Mutex, MutexGuard, spin_for, survive};

/// Waking a parked thread takes about a third of this, so a short spin pays for itself.
const SPIN: Duration = spin_for(20);
/// How long a thread beyond the base number stays parked before it ends.
const RETIRE_AFTER: Duration = Duration::from_secs(5);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Status {
    Active,
    Blocked,
    Parked,
}

#[derive(Default)]
#[repr(align(128))]
pub(crate) struct Worker {
    /// Tasks taken and not yet begun. They go back to the queue if this worker blocks.
    hand: Mutex<VecDeque<TaskRef>>,
    /// Goes up when a task begins and when it ends, so it is odd during one.
    steps: AtomicU64,
    steps_at_last_tick: AtomicU64,
    /// Written only under the pool's lock.
    status: AtomicU8,
    thread: OnceLock<Thread>,
}

impl Worker {
    pub(super) fn status(&self) -> Status {
        [Status::Active, Status::Blocked, Status::Parked][usize::from(self.status.load(Relaxed))]
    }

    fn set_status(&self, status: Status) {
        self.status.store(status as u8, Relaxed);
    }

    pub(super) fn thread_id(&self) -> Option<ThreadId> {
        self.thread.get().map(Thread::id)
    }

    pub(super) fn unpark(&self) {
        self.set_status(Status::Active);
        if let Some(thread) = self.thread.get() {
            thread.unpark();
        }
    }

    /// Whether it is in the same task as when the monitor last asked.
    pub(super) fn is_stuck(&self) -> bool {
        let steps = self.steps.load(Relaxed);
        self.steps_at_last_tick.swap(steps, Relaxed) == steps && steps % 2 == 1
    }

    /// Says that the running task is about to block, so that others need not wait for a tick.
    pub(crate) fn expect_blocking(&self, pool: &Arc<Pool>) {
        if self.status() == Status::Active {
            let mut state = pool.state.lock();
            self.mark_blocked(pool, &mut state);
            pool.staff(&mut state, 1);
        }
    }

    pub(super) fn mark_blocked(&self, pool: &Pool, state: &mut State) {
        if self.status() == Status::Active {
            self.set_status(Status::Blocked);
            state.active -= 1;
            for task in self.hand.lock().drain(..).rev() {
                state.ready.plain.push_front(task);
                pool.has_ready.store(true, Relaxed);
            }
        }
    }

    pub(super) fn work(self: &Arc<Self>, pool: &Arc<Pool>) {
        self.thread.get_or_init(thread::current);
        let mut again = None;
        let mut holds_more = false;
        loop {
            let held = (holds_more && again.is_none()).then(|| self.hand.lock().pop_front());
            let task = match held.flatten() {
                Some(task) => task,
                None => match self.next_task(pool, again.take(), &mut holds_more) {
                    Some(task) => task,
                    None => return,
                },
            };
            self.step();
            survive(|| again = task.run(self));
            self.step();
        }
    }

    fn step(&self) {
        self.steps.store(self.steps.load(Relaxed) + 1, Relaxed);
    }

    /// Waits for a task. `None` ends the thread.
    fn next_task(
        self: &Arc<Self>,
        pool: &Arc<Pool>,
        again: Option<TaskRef>,
        holds_more: &mut bool,
    ) -> Option<TaskRef> {
        let mut state = pool.state.lock();
        state.ready.plain.extend(again);
        let was_blocked = self.status() == Status::Blocked;
        if was_blocked {
            self.set_status(Status::Active);
            state.active += 1;
        }
        let mut may_spin = true;
        // A new worker was started for a task, and one back from blocking will likely block again.
        let is_new = self.steps.load(Relaxed) == 0;
        let mut is_surplus = state.active > pool.base && !was_blocked && !is_new;
        while !state.stopped {
            let mut hand = self.hand.lock();
            if hand.is_empty() && !is_surplus {
                state.ready.deal(&mut hand);
                state.taken += hand.len() as u64;
            }
            pool.has_ready.store(!state.ready.is_empty(), Relaxed);
            if let Some(task) = hand.pop_front() {
                *holds_more = !hand.is_empty();
                drop(hand);
                pool.start_ticking(&mut state);
                return Some(task);
            }
            drop(hand);
            if may_spin && state.active == 1 {
                drop(state);
                may_spin = spin_for_work(pool);
                state = pool.state.lock();
            } else {
                state = self.park(pool, state);
                if self.status() == Status::Parked {
                    state.parked.retain(|parked| !Arc::ptr_eq(parked, self));
                    break;
                }
                (may_spin, is_surplus) = (true, false);
            }
        }
        state.workers.retain(|worker| !Arc::ptr_eq(worker, self));
        pool.exit_signal.notify_all();
        let unstarted = state.stopped.then(|| std::mem::take(&mut state.ready));
        drop(state);
        drop(unstarted);
        None
    }

    /// Returns when woken or, still parked, when it is time to retire.
    fn park<'a>(
        self: &Arc<Self>,
        pool: &'a Pool,
        mut state: MutexGuard<'a, State>,
    ) -> MutexGuard<'a, State> {
        self.set_status(Status::Parked);
        state.active -= 1;
        state.parked.push(self.clone());
        let parked_at = Instant::now();
        while self.status() == Status::Parked {
            if state.workers.len() <= pool.base {
                drop(state);
                thread::park();
            } else if let Some(time_left) = RETIRE_AFTER.checked_sub(parked_at.elapsed()) {
                drop(state);
                thread::park_timeout(time_left);
            } else {
                break;
            }
            state = pool.state.lock();
        }
        state
    }
}

fn spin_for_work(pool: &Pool) -> bool {
    let began = Instant::now();
    while began.elapsed() < SPIN {
        for _ in 0..8 {
            if pool.has_ready() {
                return true;
            }
            std::hint::spin_loop();
        }
    }
    false
}
