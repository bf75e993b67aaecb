//! The shared threads: `base` workers that run, plus one for each that is blocked in a handler.
//!
//! Ready tasks wait in one queue, first in, first out. Invariant: while that queue holds a task,
//! either a worker is active, or the pool is at its limit and the monitor is ticking.

mod future;
mod monitor;
mod ready;
mod worker;

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, PoisonError};
use std::task::Waker;
use std::time::Instant;

use crate::clock::{TimerKey, Timers};
use crate::observe::PoolStats;
use crate::sync::thread::{self, JoinHandle};
use crate::sync::{Condvar, Mutex, Padded};
use crate::wait::wake_all;
use monitor::Monitor;
use ready::Ready;
use worker::Status;
pub(crate) use worker::Worker;

pub(crate) type TaskRef = Arc<dyn Task>;

/// A piece of work. It should return soon after [`Pool::tick`] changes.
pub(crate) trait Task: Send + Sync {
    /// Returns the task to queue again, if it has more to do.
    fn run(self: Arc<Self>, worker: &Worker) -> Option<TaskRef>;

    /// Routing runs no handler, so the monitor may do it when every worker is blocked.
    fn is_routing(&self) -> bool {
        false
    }
}

pub(crate) struct Pool {
    state: Padded<Mutex<State>>,
    /// Whether `State::ready` holds a task, for workers that spin.
    has_ready: Padded<AtomicBool>,
    tick: Padded<AtomicU32>,
    monitor_signal: Condvar,
    exit_signal: Condvar,
    base: usize,
    limit: usize,
}

#[derive(Default)]
struct State {
    ready: Ready,
    /// How many tasks ever left `ready`.
    taken: u64,
    workers: Vec<Arc<Worker>>,
    /// The last to park is the first to be woken, so that spare threads can retire.
    parked: Vec<Arc<Worker>>,
    /// Workers that are neither parked nor blocked.
    active: usize,
    /// How many threads there may be beyond the limit, for handlers that wait for other handlers.
    lent: usize,
    timers: Timers,
    monitor: Monitor,
    threads: Vec<JoinHandle<()>>,
    stopped: bool,
}

impl Pool {
    /// Starts no thread until there is work.
    pub(crate) fn new(base: usize, limit: usize) -> Arc<Self> {
        Arc::new(Self {
            state: Padded::default(),
            has_ready: Padded::default(),
            tick: Padded::default(),
            monitor_signal: Condvar::new(),
            exit_signal: Condvar::new(),
            base,
            limit,
        })
    }

    pub(crate) fn limit(&self) -> usize {
        self.limit
    }

    /// A clock that costs one load: it changes every millisecond while the pool has work.
    #[inline]
    pub(crate) fn tick(&self) -> u32 {
        self.tick.load(Relaxed)
    }

    #[inline]
    pub(crate) fn has_ready(&self) -> bool {
        self.has_ready.load(Relaxed)
    }

    pub(crate) fn advance_tick(&self) {
        self.tick.fetch_add(1, Relaxed);
    }

    pub(crate) fn push(self: &Arc<Self>, task: TaskRef, priority: u8) {
        self.push_all([task], priority, 1);
    }

    /// Queues tasks that are worth `hands` workers. Waking one costs more than a small task does.
    pub(crate) fn push_all(
        self: &Arc<Self>,
        tasks: impl IntoIterator<Item = TaskRef>,
        priority: u8,
        hands: usize,
    ) {
        let mut state = self.state.lock();
        if state.stopped {
            return;
        }
        state.ready.extend(tasks, priority);
        self.has_ready.store(!state.ready.is_empty(), Relaxed);
        self.staff(&mut state, hands.min(self.base));
        self.start_ticking(&mut state);
    }

    /// What a task that has more to do returns. Workers queue it again only at the plain priority.
    #[inline]
    pub(crate) fn requeue(self: &Arc<Self>, task: TaskRef, priority: u8) -> Option<TaskRef> {
        if priority == 0 {
            return Some(task);
        }
        self.push(task, priority);
        None
    }

    pub(crate) fn lend_threads(&self, more: isize) {
        let mut state = self.state.lock();
        state.lent = state.lent.saturating_add_signed(more);
    }

    pub(crate) fn add_timer(self: &Arc<Self>, due: Instant, waker: Waker) -> TimerKey {
        let mut state = self.state.lock();
        let is_first = state.timers.next_due().is_none_or(|next| due < next);
        let key = state.timers.add(due, waker);
        // A monitor that is ticking sees it soon enough, and waking it would cost a system call.
        let is_soon = || due < Instant::now() + monitor::TICK;
        if !state.stopped && is_first && (state.monitor != Monitor::Ticking || is_soon()) {
            self.rouse_monitor(&mut state);
        }
        key
    }

    #[must_use]
    pub(crate) fn remove_timer(&self, key: TimerKey) -> Option<Waker> {
        self.state.lock().timers.remove(key)
    }

    pub(crate) fn is_stopped(&self) -> bool {
        self.state.lock().stopped
    }

    /// Wakes or starts workers until `wanted` are active, as far as there are tasks for them.
    fn staff(self: &Arc<Self>, state: &mut State, wanted: usize) {
        for _ in 0..wanted.saturating_sub(state.active).min(state.ready.len()) {
            if let Some(worker) = state.parked.pop() {
                worker.unpark();
            } else if state.workers.len() < self.limit + state.lent {
                let worker = Arc::new(Worker::default());
                let (pool, own) = (self.clone(), worker.clone());
                if !state.spawn("rea-worker", move || own.work(&pool)) {
                    return;
                }
                state.workers.push(worker);
            } else {
                return;
            }
            state.active += 1;
        }
    }

    /// Tells every thread to end, drops the tasks that have not started and fires the timers.
    pub(crate) fn stop(&self) {
        let mut state = self.state.lock();
        state.stopped = true;
        while let Some(worker) = state.parked.pop() {
            worker.unpark();
            state.active += 1;
        }
        self.monitor_signal.notify_one();
        let (unstarted, timers) = (std::mem::take(&mut state.ready), state.timers.take_all());
        drop(state);
        drop(unstarted);
        wake_all(timers);
    }

    pub(crate) fn owns_this_thread(&self) -> bool {
        let (this_thread, state) = (thread::current().id(), self.state.lock());
        state.workers.iter().any(|worker| worker.thread_id() == Some(this_thread))
            || state.threads.iter().any(|thread| thread.thread().id() == this_thread)
    }

    /// After `stop`, waits for the threads to end. Those stuck in a handler end when it returns.
    pub(crate) fn join(&self, deadline: Instant) {
        let this_thread = thread::current().id();
        let others_left = |state: &mut State| {
            state.workers.iter().any(|worker| worker.thread_id() != Some(this_thread))
                || state.monitor != Monitor::Absent
        };
        let (mut state, _) = self
            .exit_signal
            .wait_timeout_while(
                self.state.lock(),
                deadline.saturating_duration_since(Instant::now()),
                others_left,
            )
            .unwrap_or_else(PoisonError::into_inner);
        let busy: Vec<_> = state.workers.iter().filter_map(|worker| worker.thread_id()).collect();
        let threads = std::mem::take(&mut state.threads);
        drop(state);
        for thread in threads {
            let id = thread.thread().id();
            if id != this_thread && !busy.contains(&id) {
                // Tasks run under `catch_unwind`, so there is no panic to pass on.
                let _ = thread.join();
            }
        }
    }

    pub(crate) fn stats(&self) -> PoolStats {
        let state = self.state.lock();
        let blocked = state.workers.iter().filter(|w| w.status() == Status::Blocked).count();
        PoolStats {
            threads: state.workers.len(),
            idle: state.parked.len(),
            blocked,
            ready_tasks: state.ready.len(),
        }
    }
}

impl State {
    fn spawn(&mut self, name: &str, body: impl FnOnce() + Send + 'static) -> bool {
        #[cfg(not(test))]
        self.threads.retain(|thread| !thread.is_finished());
        match thread::Builder::new().name(name.into()).spawn(body) {
            Ok(thread) => {
                self.threads.push(thread);
                true
            }
            // The queue keeps its tasks; the next tick or push tries again.
            Err(_) => false,
        }
    }
}
