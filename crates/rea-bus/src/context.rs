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

/// Tells a subscription's concurrent calls apart.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct CallId(usize);

impl CallId {
    pub(crate) const NONE: Self = Self(0);

    /// `own` is anything that no concurrent call shares, and that stays where it is meanwhile.
    #[inline]
    pub(crate) fn of<T>(own: &T) -> Self {
        Self(std::ptr::from_ref(own).addr())
    }
}

thread_local! {
    static CURRENT: Cell<Option<(Caller, CallId)>> = const { Cell::new(None) };
    static TRACE: Cell<Option<TraceContext>> = const { Cell::new(None) };
}

pub(crate) fn current() -> Option<Caller> {
    current_call().map(|(caller, _)| caller)
}

pub(crate) fn current_call() -> Option<(Caller, CallId)> {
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
pub(crate) struct Inside(Option<(Caller, CallId)>);

impl Inside {
    #[inline]
    pub(crate) fn enter(caller: Caller, call: CallId) -> Self {
        Self(CURRENT.with(|current| current.replace(Some((caller, call)))))
    }

    /// For user code that others wait for, and that therefore may not wait itself.
    #[inline]
    pub(crate) fn routing(bus: u64) -> Self {
        Self::enter(Caller { bus, subscription: Caller::ROUTING }, CallId::NONE)
    }
}

impl Drop for Inside {
    #[inline]
    fn drop(&mut self) {
        CURRENT.with(|current| current.set(self.0));
        set_trace(None);
    }
}
