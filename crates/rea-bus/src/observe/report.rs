//! The periodic one-line report. Only traffic sets its timer, so an idle bus stays asleep.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::task::Wake;
use std::time::Duration;

use crate::bus::Core;
use crate::clock::{Clock, Timer};
use crate::sync::Mutex;

pub(crate) struct Reporter {
    core: Weak<Core>,
    clock: Clock,
    interval: Option<Duration>,
    is_due: AtomicBool,
    timer: Mutex<Option<Timer>>,
}

impl Reporter {
    pub(crate) fn new(core: Weak<Core>, clock: Clock, interval: Option<Duration>) -> Arc<Self> {
        Arc::new(Self {
            core,
            clock,
            interval,
            is_due: AtomicBool::new(false),
            timer: Mutex::default(),
        })
    }

    #[inline]
    pub(crate) fn note_traffic(self: &Arc<Self>) {
        if !self.is_due.load(Relaxed) && !self.is_due.swap(true, Relaxed) {
            let due = self.interval.and_then(|interval| self.clock.now().checked_add(interval));
            *self.timer.lock() = due.map(|due| self.clock.set_timer(due, self.clone().into()));
        }
    }

    /// Its timer holds it, and it holds its timer.
    pub(crate) fn stop(&self) {
        self.is_due.store(true, Relaxed);
        let timer = self.timer.lock().take();
        drop(timer);
    }
}

impl Wake for Reporter {
    fn wake(self: Arc<Self>) {
        let Some(core) = self.core.upgrade().filter(|_| !self.clock.pool.is_stopped()) else {
            return;
        };
        self.is_due.store(false, Relaxed);
        let snapshot = core.snapshot();
        if snapshot.total.queued + snapshot.total.in_flight > 0 {
            self.note_traffic();
        }
        tracing::info!("{snapshot}");
    }
}
