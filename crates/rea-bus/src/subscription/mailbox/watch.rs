//! Noticing a call that stands still where quick ones were expected.

use std::time::{Duration, Instant};

use super::{Mailbox, Outbox, SliceControl};
use crate::event::Payload;
use crate::observe::Counts;
use crate::subscription::rules::Rules;

const WATCH_INTERVAL: Duration = Duration::from_millis(1);

pub(super) struct Watch {
    due: Instant,
    progress: (u64, usize),
}

impl<T: Payload> Mailbox<T> {
    fn progress(&self, control: &SliceControl) -> (u64, usize) {
        let Counts { handled, dead_lettered, retried, .. } = self.counts;
        (handled + dead_lettered + retried, control.started())
    }

    /// Under `LatestPerKey`, a call that blocks must not keep the room of those before it in its slice.
    #[inline]
    pub(super) fn withholds_room(&self, rules: &Rules) -> bool {
        rules.conflates() && self.slice.segment().is_some_and(|segment| segment.len() > 1)
    }

    #[inline]
    pub(in crate::subscription) fn keep_watch(
        &mut self,
        now: impl Fn() -> Instant,
        rules: &Rules,
        control: &SliceControl,
    ) -> Option<Instant> {
        let holds_up_keys = self.busy > 0 && !rules.is_serial() && self.runs_alone(rules);
        if self.watch.is_none() && (holds_up_keys || self.withholds_room(rules)) {
            self.watch =
                Some(Watch { due: now() + WATCH_INTERVAL, progress: self.progress(control) });
        }
        self.watch.as_ref().map(|watch| watch.due)
    }

    pub(in crate::subscription) fn check_watch(
        &mut self,
        now: Instant,
        rules: &Rules,
        control: &SliceControl,
        outbox: &mut Outbox<T>,
    ) {
        let Some(watch) = self.watch.take_if(|watch| watch.due <= now) else { return };
        if self.busy == 0 || watch.progress != self.progress(control) {
            return;
        }
        self.has_stalled = true;
        self.take_back(rules, control, outbox);
    }
}
