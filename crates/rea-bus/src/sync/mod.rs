//! The locks and threads that the bus uses, in one place. In this crate's unit tests they are
//! shuttle's, so that `models` can run the real code under many schedules.
//!
//! Locks are taken in this order only: the list of waits, a subscription's state, the table of
//! lanes, a lane's routes or intake, a gate, a clock, the pool, a tracked event's tally.
//! No user code runs under any of them, and that includes wakers and payloads' `Clone` and `Drop`.

use std::any::Any;
use std::ops::Deref;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::PoisonError;
use std::time::Duration;

#[cfg(test)]
use shuttle as platform;
#[cfg(not(test))]
use std as platform;

#[cfg(not(test))]
pub(crate) use brief::{BriefGuard, BriefLock};
pub(crate) use platform::sync::{Condvar, MutexGuard, atomic};
pub(crate) use platform::{thread, thread_local};
#[cfg(test)]
pub(crate) use {Mutex as BriefLock, MutexGuard as BriefGuard};

/// How long to spin. A model gains nothing by it, and its steps must not depend on real time.
pub(crate) const fn spin_for(micros: u64) -> Duration {
    Duration::from_micros(if cfg!(test) { 0 } else { micros })
}

/// A mutex without poisoning: no user code runs under it, and a guest must not spread a panic.
#[derive(Default)]
pub(crate) struct Mutex<T>(platform::sync::Mutex<T>);

impl<T> Mutex<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(platform::sync::Mutex::new(value))
    }

    #[inline]
    pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(not(test))]
mod brief;

/// Keeps a value off its neighbours' cache lines. Processors fetch lines in pairs, hence 128.
#[derive(Default)]
#[repr(align(128))]
pub(crate) struct Padded<T>(pub(crate) T);

impl<T> Deref for Padded<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.0
    }
}

/// Runs user code. A panic comes back as its message.
#[inline]
pub(crate) fn shielded<R>(user_code: impl FnOnce() -> R) -> Result<R, String> {
    catch_unwind(AssertUnwindSafe(user_code)).map_err(panic_message)
}

/// Runs user code that has no verdict to give, such as a destructor or a waker.
#[inline]
pub(crate) fn survive(user_code: impl FnOnce()) {
    if let Err(panic) = shielded(user_code) {
        tracing::error!(panic, "a destructor or a waker panicked; the bus goes on");
    }
}

#[cold]
fn panic_message(panic: Box<dyn Any + Send>) -> String {
    match panic.downcast::<String>() {
        Ok(message) => *message,
        Err(other) => other.downcast_ref::<&str>().unwrap_or(&"(no message)").to_string(),
    }
}
