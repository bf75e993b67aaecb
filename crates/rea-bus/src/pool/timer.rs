//! Timers, so that retries and deadlines need no runtime and hold no thread.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Instant;

use super::{Pool, State};
use crate::wait::Latch;

/// Wakes a waker at a time. Dropping it cancels that.
pub(crate) struct Timer {
    pool: Arc<Pool>,
    key: (Instant, u64),
}

impl Timer {
    pub(crate) fn due(&self) -> Instant {
        self.key.0
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        let waker = self.pool.state.lock().timers.remove(&self.key);
        drop(waker);
    }
}

impl Pool {
    pub(crate) fn set_timer(self: &Arc<Self>, due: Instant, waker: Waker) -> Timer {
        let mut state = self.state.lock();
        state.timers_set += 1;
        let key = (due, state.timers_set);
        if !state.stopped {
            state.timers.insert(key, waker);
            if state.timers.first_key_value().is_some_and(|(first, _)| *first == key) {
                self.rouse_monitor(&mut state);
            }
        }
        Timer { pool: self.clone(), key }
    }

    /// Runs `future` until the deadline, if there is one, or until the pool stops: then `None`.
    pub(crate) async fn until<F: Future>(
        self: &Arc<Self>,
        deadline: Option<Instant>,
        future: F,
    ) -> Option<F::Output> {
        let passed = Arc::new(Latch::default());
        let _timer = deadline.map(|deadline| self.set_timer(deadline, passed.clone().into()));
        let is_stopped = self.state.lock().stopped;
        let mut future = pin!(future);
        std::future::poll_fn(|cx| match future.as_mut().poll(cx) {
            Poll::Ready(output) => Poll::Ready(Some(output)),
            Poll::Pending if is_stopped => Poll::Ready(None),
            Poll::Pending => passed.poll_open(cx).map(|()| None),
        })
        .await
    }
}

impl State {
    pub(super) fn take_due_timers(&mut self, now: Instant) -> Vec<Waker> {
        let due = || self.timers.first_entry().filter(|t| t.key().0 <= now).map(|t| t.remove());
        std::iter::from_fn(due).collect()
    }
}
