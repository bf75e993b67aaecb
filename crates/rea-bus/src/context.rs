//! Which subscription's handler, if any, the current thread is inside.

use std::cell::Cell;

/// Names a subscription among those of every bus in the process.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Caller {
    pub(crate) bus: u64,
    pub(crate) subscription: u64,
}

thread_local! {
    static CURRENT: Cell<Option<Caller>> = const { Cell::new(None) };
}

pub(crate) fn current() -> Option<Caller> {
    CURRENT.get()
}

/// Marks this thread as inside a handler until dropped.
pub(crate) struct Inside(Option<Caller>);

impl Inside {
    #[inline]
    pub(crate) fn enter(caller: Caller) -> Self {
        Self(CURRENT.replace(Some(caller)))
    }
}

impl Drop for Inside {
    #[inline]
    fn drop(&mut self) {
        CURRENT.set(self.0);
    }
}
