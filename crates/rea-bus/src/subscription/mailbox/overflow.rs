//! Letting copied events into the backlog, under the overflow policy.

use foldhash::HashMap;

use super::backlog::Backlog;
use super::queue::SlotId;
use super::{Entry, Mailbox, Outbox, Parcel, Phase, Settled, SliceControl};
use crate::event::Payload;
use crate::lane::LANE_CAPACITY;
use crate::subscription::rules::Rules;
use crate::subscription::{Discard, Failure, Overflow};

/// A waiting event, taken out of the queue, and the newer ones with its key.
pub(in crate::subscription) struct Merge<T> {
    slot: SlotId,
    pub kept: Entry<T>,
    pub newer: Vec<Entry<T>>,
}

impl<T: Payload> Mailbox<T> {
    /// With no buffer, there is room only for what someone is waiting to take.
    fn room(&self, rules: &Rules) -> usize {
        match rules.capacity() {
            0 => self.wanted.unwrap_or(
                rules.concurrency().saturating_sub(self.busy) as usize * rules.batching.max_events,
            ),
            capacity => capacity,
        }
    }

    /// Under `DeadLetter`. Letters that were replayed past the capacity still take their room in the
    /// store, or redelivery would let the buffer grow for ever.
    pub(in crate::subscription) fn has_no_room_for_overflow(&self, rules: &Rules) -> bool {
        let policies = rules.policies();
        let replayed = (self.counts.queued as usize).saturating_sub(rules.capacity());
        let stored = if policies.evicts_dead_letters { 0 } else { self.dead_letters().len() };
        replayed + stored >= policies.max_dead_letters
    }

    /// Whether an event may become a dead letter without passing through the buffer. Redelivery
    /// empties the store into the buffer, so what is there beyond the capacity is limited too.
    fn may_bury_at_once(&self, rules: &Rules) -> bool {
        let policies = rules.policies();
        let waiting = self.backlog.as_ref().map_or(0, |backlog| backlog.queue.len());
        let is_swollen = policies.redeliver_after.is_some()
            && waiting.saturating_sub(rules.capacity()) >= policies.max_dead_letters;
        !is_swollen && !self.is_full_of_dead(rules)
    }

    /// Buries an event whose filter panicked. With no room for that, it waits like any other.
    #[inline]
    pub(super) fn unless_doomed(
        &mut self,
        mut entry: Entry<T>,
        rules: &Rules,
        outbox: &mut Outbox<T>,
    ) -> Option<Entry<T>> {
        let Some(failure) = entry.ticket.doomed.take_if(|_| self.may_bury_at_once(rules)) else {
            return Some(entry);
        };
        self.leave_buffer(&entry, rules, outbox);
        self.bury(entry, *failure, rules, outbox);
        None
    }

    /// The events are already counted as queued. Hand the merges back through `merged`.
    pub(super) fn admit(
        &mut self,
        entries: Vec<Entry<T>>,
        rules: &Rules,
        outbox: &mut Outbox<T>,
    ) -> Vec<Merge<T>> {
        self.expire(rules, outbox);
        let (room, tracks_keys) = (self.room(rules), rules.tracks_keys());
        let mut newer = HashMap::<SlotId, Vec<Entry<T>>>::default();
        let mut entries = entries.into_iter();
        while self.phase != Phase::Ended
            && let Some(entry) = entries.next()
        {
            let Some(entry) = self.unless_doomed(entry, rules, outbox) else { continue };
            if self.overflowed && !entry.ticket.is_replay {
                self.turn_away(entry, outbox);
                continue;
            }
            let backlog = self.backlog(rules);
            let fits_spare_call =
                rules.capacity() == 0 && backlog.spare_call_has_room(&entry, rules);
            let Backlog { queue, replays, .. } = backlog;
            *replays += usize::from(entry.ticket.is_replay);
            // Mending a failure must not end the subscription. The limit keeps redelivery bounded.
            let exempt = match rules.overflow {
                Overflow::Fail => rules.policies().max_dead_letters.min(*replays),
                _ => 0,
            };
            let policy = if entry.ticket.has_room { Overflow::Wait } else { rules.overflow };
            let key = entry.event.key().filter(|_| policy == Overflow::LatestPerKey);
            if let Some(waiting) = key.and_then(|key| queue.last_with(key)) {
                newer.entry(waiting).or_default().push(entry);
                self.count_discarded(1);
                continue;
            }
            match policy {
                _ if queue.len() < room + exempt || fits_spare_call => {
                    queue.push(entry, tracks_keys)
                }
                Overflow::Wait | Overflow::LatestPerKey => queue.push(entry, tracks_keys),
                Overflow::DropOldest => {
                    queue.push(entry, tracks_keys);
                    self.discard_oldest(Discard::Overflow, rules, outbox);
                }
                Overflow::DeadLetter => {
                    self.counts.queued -= 1;
                    self.bury(entry, Failure::permanent("its buffer was full"), rules, outbox);
                }
                Overflow::DropNewest => self.turn_away(entry, outbox),
                Overflow::Fail => {
                    self.turn_away(entry, outbox);
                    (self.phase, self.hurried, self.overflowed) = (Phase::Sealed, true, true);
                    outbox.settled.push(Settled::Overflowed);
                }
            }
        }
        if entries.len() > 0 {
            self.count_discarded(entries.len());
            outbox.settled.push(Settled::Abandoned(Parcel::Copied(entries.collect())));
        }
        let queue = &mut self.backlog(rules).queue;
        let merge = |(slot, newer)| Some(Merge { slot, kept: queue.check_out(slot)?, newer });
        let merges: Vec<_> = newer.into_iter().filter_map(merge).collect();
        self.frozen |= !merges.is_empty();
        merges
    }

    fn turn_away(&mut self, entry: Entry<T>, outbox: &mut Outbox<T>) {
        self.count_discarded(1);
        outbox.settled.push(Settled::Discarded(entry, Discard::Overflow));
    }

    /// Ends a merge. Events that came in meanwhile are in the inbox, for `spill_for_policy`.
    pub(in crate::subscription) fn merged(
        &mut self,
        merges: Vec<Merge<T>>,
        rules: &Rules,
        outbox: &mut Outbox<T>,
    ) {
        self.frozen = false;
        for Merge { slot, kept, .. } in merges {
            if self.has_ended() {
                // With the rest of the queue, it has been counted as discarded.
                outbox.settled.push(Settled::Discarded(kept, Discard::Unsubscribed));
            } else {
                self.backlog(rules).queue.check_in(slot, kept);
            }
        }
    }

    /// Whether publishers must wait for the thread that is merging. A waiting key needs no room, so
    /// they could otherwise feed it for ever: the inbox would grow, and no event would start.
    pub(in crate::subscription) fn merging_lags(&mut self) -> bool {
        let Some(backlog) = &mut self.backlog else { return false };
        if !self.frozen {
            backlog.arrived_while_frozen = 0;
        }
        backlog.arrived_while_frozen >= LANE_CAPACITY
    }

    /// If a policy that drops or replaces has work to do, the events to copy to the backlog for it, through
    /// `spilled`. It cannot wait for a runner, which may be stuck.
    pub(in crate::subscription) fn spill_for_policy(
        &mut self,
        rules: &Rules,
        control: &SliceControl,
        outbox: &mut Outbox<T>,
    ) -> Option<Vec<Parcel<T>>> {
        let has_work = self.inbox.has_copies() || self.counts.queued as usize > rules.capacity();
        if rules.overflow == Overflow::Wait || self.frozen || !has_work {
            return None;
        }
        self.take_back(rules, control, outbox);
        self.frozen = !self.inbox.is_empty();
        self.frozen.then(|| self.inbox.take_all())
    }

    /// After the capacity was lowered. The other policies keep what they have, and take no more.
    pub(in crate::subscription) fn trim(&mut self, rules: &Rules, outbox: &mut Outbox<T>) {
        while rules.overflow == Overflow::DropOldest
            && self.backlog(rules).queue.len() > rules.capacity()
        {
            self.discard_oldest(Discard::Overflow, rules, outbox);
        }
    }
}
