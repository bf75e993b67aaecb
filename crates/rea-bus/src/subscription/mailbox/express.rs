//! Keeping urgent events apart from the others, with one call to spare for them.

use super::backlog::Backlog;
use super::{Entry, Job, Mailbox};
use crate::event::Payload;
use crate::subscription::rules::Rules;

/// After this many events in a row went ahead of one that waits, that one goes next.
pub(super) const MAX_PASSED_OVER: u32 = 32;

/// A call holds events of one class. Without `express`, all are ordinary.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Class {
    Ordinary,
    Express,
}

impl Class {
    #[inline]
    pub(super) fn of(priority: u8, express_from: Option<u8>) -> Self {
        if express_from.is_some_and(|least| priority >= least) {
            Self::Express
        } else {
            Self::Ordinary
        }
    }
}

#[derive(Default)]
pub(super) struct ByClass<V>([V; 2]);

impl<V> std::ops::Index<Class> for ByClass<V> {
    type Output = V;

    #[inline]
    fn index(&self, class: Class) -> &V {
        &self.0[class as usize]
    }
}

impl<V> std::ops::IndexMut<Class> for ByClass<V> {
    #[inline]
    fn index_mut(&mut self, class: Class) -> &mut V {
        &mut self.0[class as usize]
    }
}

#[derive(Default)]
pub(super) struct Express {
    running_calls: u32,
    /// Express events that have started in a row while an ordinary one was ready.
    passed_over: u32,
}

impl<T> Backlog<T> {
    /// How many events of this class could start, given a call.
    pub(super) fn candidates(&self, class: Class, takes_new: bool) -> usize {
        self.due[class].len() + if takes_new { self.queue.ready_in(class) } else { 0 }
    }

    /// Whether the spare call is free and has an event to take, now or after a retry's wait.
    pub(super) fn spare_call_has_work(&self) -> bool {
        let is_express = |entry| self.queue.class_of(entry) == Class::Express;
        self.express.running_calls == 0
            && (self.candidates(Class::Express, true) > 0 || self.retrying.values().any(is_express))
    }

    /// With no buffer, whether the spare call would take this event at once.
    pub(super) fn spare_call_has_room(&self, entry: &Entry<T>, rules: &Rules) -> bool {
        self.queue.class_of(entry) == Class::Express
            && self.express.running_calls == 0
            && self.queue.ready_in(Class::Express) < rules.batching.max_events
    }

    #[inline]
    pub(super) fn note_start(&mut self, class: Class, events: usize) {
        let passes_one = class == Class::Express && self.candidates(Class::Ordinary, true) > 0;
        let Express { running_calls, passed_over } = &mut self.express;
        *running_calls += u32::from(class == Class::Express);
        *passed_over = if passes_one { passed_over.saturating_add(events as u32) } else { 0 };
    }
}

impl<T: Payload> Mailbox<T> {
    /// How many more calls may start, under `express`. It must be 0 when `take` would get nothing,
    /// or runners would be hired and stop for ever.
    pub(super) fn free_calls(&self, backlog: &Backlog<T>, rules: &Rules) -> usize {
        match rules.concurrency().saturating_sub(self.busy) {
            0 => usize::from(
                backlog.express.running_calls == 0
                    && backlog.candidates(Class::Express, backlog.takes_new(rules)) > 0,
            ),
            free => free as usize,
        }
    }

    /// The class of the next call, given that one can start.
    #[inline]
    pub(super) fn next_class(&self, rules: &Rules) -> Class {
        let Some(backlog) = self.backlog.as_ref().filter(|_| rules.has_express()) else {
            return Class::Ordinary;
        };
        let [express, ordinary] = [Class::Express, Class::Ordinary]
            .map(|class| backlog.candidates(class, backlog.takes_new(rules)));
        if ordinary == 0 || self.busy >= rules.concurrency() {
            return Class::Express;
        }
        let goes_to_express = match backlog.circuit.keys_to_pass_over(&rules.policies().breaker) {
            // Otherwise a bad express key would get every probe, and hold the breaker open.
            Some(keys) => keys % (express + ordinary) < express,
            None => express > 0 && backlog.express.passed_over < MAX_PASSED_OVER,
        };
        if goes_to_express { Class::Express } else { Class::Ordinary }
    }

    #[inline]
    pub(super) fn note_end(&mut self, job: &Job<T>, rules: &Rules) {
        if Class::of(job.events[0].priority(), rules.policies().express_from) == Class::Express {
            self.backlog(rules).express.running_calls -= 1;
        }
    }
}
