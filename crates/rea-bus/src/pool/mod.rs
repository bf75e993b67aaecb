//! The shared threads: `base` workers that run, plus one for each that is blocked in a handler.
//!
//! Ready tasks wait in one queue, first in, first out. Invariant: while that queue holds a task,
//! either a worker is active, or the pool is at its limit and the monitor is ticking.

mod future;
mod monitor;
mod timer;
mod worker;

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Condvar, PoisonError};
use std::task::Waker;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crate::stats::PoolStats;
use crate::sync::{Mutex, Padded};
use crate::wait::wake_all;
use monitor::Monitor;
pub(crate) use timer::Timer;
use worker::Status;
pub(crate) use worker::Worker;

/// How long `join` waits for threads that are still inside a handler.
const JOIN_GRACE: Duration = Duration::from_millis(100);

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
    ready: VecDeque<TaskRef>,
    /// How many tasks ever left `ready`.
    taken: u64,
    workers: Vec<Arc<Worker>>,
    /// The last to park is the first to be woken, so that spare threads can retire.
    parked: Vec<Arc<Worker>>,
    /// Workers that are neither parked nor blocked.
    active: usize,
    timers: BTreeMap<(Instant, u64), Waker>,
    timers_set: u64,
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

    /// A clock that costs one load: it changes every millisecond while the pool has work.
    #[inline]
    pub(crate) fn tick(&self) -> u32 {
        self.tick.load(Relaxed)
    }

    #[inline]
    pub(crate) fn has_ready(&self) -> bool {
        self.has_ready.load(Relaxed)
    }

    pub(crate) fn push(self: &Arc<Self>, task: TaskRef) {
        self.push_all([task], 1);
    }

    /// Queues tasks that are worth `hands` workers. Waking one costs more than a small task does.
    pub(crate) fn push_all(
        self: &Arc<Self>,
        tasks: impl IntoIterator<Item = TaskRef>,
        hands: usize,
    ) {
        let mut state = self.state.lock();
        if state.stopped {
            return;
        }
        state.ready.extend(tasks);
        self.has_ready.store(!state.ready.is_empty(), Relaxed);
        self.staff(&mut state, hands.min(self.base));
        self.start_ticking(&mut state);
    }

    /// Wakes or starts workers until `wanted` are active, as far as there are tasks for them.
    fn staff(self: &Arc<Self>, state: &mut State, wanted: usize) {
        for _ in 0..wanted.saturating_sub(state.active).min(state.ready.len()) {
            if let Some(worker) = state.parked.pop() {
                worker.unpark();
            } else if state.workers.len() < self.limit {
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
        let (unstarted, timers) =
            (std::mem::take(&mut state.ready), std::mem::take(&mut state.timers));
        drop(state);
        drop(unstarted);
        wake_all(timers.into_values());
    }

    /// After `stop`, waits for the threads to end. Those stuck in a handler end when it returns.
    pub(crate) fn join(&self) {
        let this_thread = thread::current().id();
        let others_left = |state: &mut State| {
            state.workers.iter().any(|worker| worker.thread_id() != Some(this_thread))
                || state.monitor != Monitor::Absent
        };
        let (mut state, _) = self
            .exit_signal
            .wait_timeout_while(self.state.lock(), JOIN_GRACE, others_left)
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
