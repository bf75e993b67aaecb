//! The routing task: takes the lane's batch, wraps it in one `Arc`, and gives each subscription
//! that it concerns a range of it.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::{Lane, Member, Routed};
use crate::context::Inside;
use crate::event::{Batch, Payload};
use crate::pool::{Task, TaskRef, Worker};
use crate::sync::{spin_for, survive};
use crate::wait::wake_all;

/// When a publisher is in full flow and the batch is still small, routing holds back this long:
/// each swap takes the publisher's cache lines away from it.
const BREATHER: Duration = spin_for(10);
const SMALL_BATCH: Range<usize> = 4..1_024;
/// About as many quick deliveries as pay for waking one more worker.
const DELIVERIES_PER_WORKER: usize = 32_768;

impl<T: Payload> Task for Lane<T> {
    fn run(self: Arc<Self>, _: &Worker) -> Option<TaskRef> {
        let (batch, mut wakers) = self.take_batch()?;
        let mut barriers = std::mem::take(&mut wakers.barriers);
        wake_all(wakers.publishers);
        let _inside = Inside::routing(self.bus_id);
        let mut ready = Vec::new();
        let mut deliveries = 0;
        // A panic here would be a fault of the bus; the lane must still run again.
        survive(|| deliveries = self.deliver(batch, &mut ready));
        wake_all(barriers.drain(..));
        // Going behind the work just made keeps routing from running ahead of quick handlers.
        ready.push(self.clone());
        self.clock.pool.push_all(ready, 0, 1 + deliveries / DELIVERIES_PER_WORKER);
        None
    }

    fn is_routing(&self) -> bool {
        true
    }
}

struct ToWake {
    publishers: Vec<std::task::Waker>,
    barriers: Vec<std::task::Waker>,
}

impl<T: Payload> Lane<T> {
    #[inline(never)]
    pub(super) fn schedule(self: &Arc<Self>) {
        self.clock.pool.push(self.clone(), 0);
    }

    /// Returns `None`, and lets the lane go idle, if there is nothing to route.
    fn take_batch(&self) -> Option<(Batch<T>, ToWake)> {
        let last = self.routes.lock().last_batch.take();
        let mut intake = self.intake.lock();
        if intake.batch.len() == 0 && intake.barriers.is_empty() {
            intake.scheduled = false;
            return None;
        }
        if let Some((last_swap, _)) = last
            && SMALL_BATCH.contains(&intake.batch.len())
            && intake.tolls.is_empty()
        {
            drop(intake);
            while last_swap.elapsed() < BREATHER && !self.clock.pool.has_ready() {
                std::hint::spin_loop();
            }
            intake = self.intake.lock();
        }
        let empty = self.recycled.lock().pop().unwrap_or_default();
        let batch = intake.swap(empty);
        let mut wakers =
            ToWake { publishers: vec![], barriers: std::mem::take(&mut intake.barriers) };
        let capacity = Self::capacity(last.map_or(0, |(_, visits)| visits));
        if batch.len() >= std::mem::replace(&mut intake.capacity, capacity) {
            intake.when_full.gate.wake_waiters(&mut wakers.publishers);
        }
        Some((batch, wakers))
    }

    /// Returns the number of deliveries made.
    fn deliver(&self, mut batch: Batch<T>, ready: &mut Vec<TaskRef>) -> usize {
        let sorted = {
            let mut routes = self.routes.lock();
            let sorted = routes.sort(&batch);
            let visits = sorted.groups.iter().map(|(members, _)| members.len()).sum();
            routes.last_batch = Some((Instant::now(), visits));
            sorted
        };
        if !sorted.unclaimed.is_empty() {
            self.unrouted.fetch_add(sorted.unrouted as u64, Relaxed);
            if let Some(core) = self.core.upgrade() {
                let topics = sorted.unclaimed.iter().map(|&index| batch.headers.topic(index));
                core.lanes.warn_of_other_types::<T>(topics);
            }
        }
        // Held to the end: a tracked publish must not resolve while subscribers are still to come.
        let receipts = std::mem::take(&mut batch.receipts);
        let routed =
            Arc::new(Routed { batch, order: sorted.order, recycled: Some(self.recycled.clone()) });
        let mut deliveries = 0;
        for (members, range) in sorted.groups {
            for member in members.values() {
                let segment = routed.segment(range.clone());
                match member {
                    Member::Typed(subscriber) => subscriber.offer(segment, &receipts, ready),
                    Member::Tap(tap) => tap.offer(&segment, &receipts, &self.clock, ready),
                }
            }
            deliveries += range.len() * members.len();
        }
        self.traffic.lock().note_routed(&routed.batch, self.clock.system_time());
        // A round with no events only serves a barrier.
        if routed.batch.len() > 0 {
            self.reporter.note_traffic();
        }
        receipts.into_iter().for_each(|(_, receipt)| receipt.routed());
        deliveries
    }
}
