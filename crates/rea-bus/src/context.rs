//! What the current thread is doing for a bus, if anything.

use std::cell::Cell;

use crate::event::TraceContext;
use crate::sync::thread_local;

/// Names a subscription among those of every bus in the process.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Caller {
    pub(crate) bus: u64,
    pub(crate) subscription: u64,
}

impl Caller {
    /// In place of a subscription: a filter or a hook, which routing is waiting for.
    pub(crate) const ROUTING: u64 = 0;
}

thread_local! {
    /// With the caller, a number that tells its concurrent calls apart.
    static CURRENT: Cell<Option<(Caller, usize)>> = const { Cell::new(None) };
    static TRACE: Cell<Option<TraceContext>> = const { Cell::new(None) };
}

pub(crate) fn current() -> Option<Caller> {
    current_call().map(|(caller, _)| caller)
}

pub(crate) fn current_call() -> Option<(Caller, usize)> {
    CURRENT.with(Cell::get)
}

/// The trace context of the event that is being handled.
#[inline]
pub(crate) fn trace() -> Option<TraceContext> {
    TRACE.with(Cell::get)
}

#[inline]
pub(crate) fn has_trace() -> bool {
    trace().is_some()
}

#[inline]
pub(crate) fn set_trace(trace: Option<TraceContext>) {
    TRACE.with(|current| current.set(trace));
}

/// Marks this thread as inside a handler until dropped.
pub(crate) struct Inside(Option<(Caller, usize)>);

impl Inside {
    /// `own` is anything that no concurrent call shares.
    #[inline]
    pub(crate) fn enter<T>(caller: Caller, own: &T) -> Self {
        Self(
            CURRENT.with(|current| current.replace(Some((caller, std::ptr::from_ref(own).addr())))),
        )
    }
}

impl Drop for Inside {
    #[inline]
    fn drop(&mut self) {
        CURRENT.with(|current| current.set(self.0));
        set_trace(None);
    }
}
