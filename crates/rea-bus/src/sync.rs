//! The locks that the bus uses, in one place.
//!
//! Locks are taken in this order only: a subscription's state, a lane's intake, a gate, the pool.
//! No user code runs under any of them, and that includes wakers and payloads' `Clone` and `Drop`.

use std::any::Any;
use std::ops::Deref;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::PoisonError;
use std::time::Duration;

use spin::mutex::{SpinMutex, SpinMutexGuard};

pub(crate) use std::sync::MutexGuard;

/// A mutex without poisoning: no user code runs under it, and a guest must not spread a panic.
#[derive(Default)]
pub(crate) struct Mutex<T>(std::sync::Mutex<T>);

impl<T> Mutex<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(std::sync::Mutex::new(value))
    }

    #[inline]
    pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The lock that every publish takes. Unlocking is a plain store, which saves a quarter of a
/// publish; the price is that a waiter is not woken, and has to look again.
pub(crate) struct BriefLock<T>(SpinMutex<T>);

pub(crate) type BriefGuard<'a, T> = SpinMutexGuard<'a, T>;

impl<T> BriefLock<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(SpinMutex::new(value))
    }

    #[inline]
    pub(crate) fn lock(&self) -> BriefGuard<'_, T> {
        self.0.try_lock().unwrap_or_else(|| self.lock_contended())
    }

    /// Ends in sleeping, so that a holder who lost its core gets it back whatever its priority.
    #[cold]
    fn lock_contended(&self) -> BriefGuard<'_, T> {
        let mut round = 0;
        loop {
            match round {
                0..8 => (0..1 << round).for_each(|_| std::hint::spin_loop()),
                8..12 => std::thread::yield_now(),
                _ => std::thread::sleep(Duration::from_micros(50)),
            }
            if let Some(guard) = self.0.try_lock() {
                return guard;
            }
            round = (round + 1) % 13;
        }
    }
}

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
