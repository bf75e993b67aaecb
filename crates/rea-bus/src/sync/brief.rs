//! The lock that every publish takes.

use std::time::Duration;

use spin::mutex::{SpinMutex, SpinMutexGuard};

/// Unlocking is a plain store, which saves a quarter of a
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
