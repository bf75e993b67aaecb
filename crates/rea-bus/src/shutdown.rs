//! Knowing that a bus is idle, and ending it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::bus::Core;
use crate::lane::Door;
use crate::observe::{Counts, SubscriptionStats};
use crate::pool::Pool;
use crate::subscription::{Until, wait_until};
use crate::wait::{Latch, on_another_thread};

/// How long shutdown waits for threads that are still inside a handler.
const JOIN_GRACE: Duration = Duration::from_millis(100);

/// What shutdown left undone.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct ShutdownReport {
    /// Whether every event was dealt with before the deadline.
    pub drained: bool,
    /// Deliveries that were still queued or waiting for a retry, and events not yet routed.
    pub discarded: u64,
    /// Events inside handler calls that had not returned. Their threads end when they do.
    pub still_running: u64,
    /// The subscriptions that had work left, or dead letters, as they stood at the deadline.
    pub unfinished: Vec<SubscriptionStats>,
    /// The counts over the bus's whole life.
    pub total: Counts,
}

impl Core {
    /// Counts events, not threads: a pass that finds every lane routed and every subscription
    /// empty, while nothing was published, proves that nothing is left.
    pub(crate) async fn wait_for_all(&self, until: Until) {
        let published = || self.lanes.all().iter().map(|lane| lane.published()).sum::<u64>();
        loop {
            let before = published();
            for lane in self.lanes.all() {
                let routed = Arc::new(Latch::default());
                lane.after_routing(routed.clone().into());
                std::future::poll_fn(|cx| routed.poll_open(cx)).await;
            }
            for subscriber in self.subscribers() {
                wait_until(&*subscriber, until).await;
            }
            if published() == before {
                return;
            }
        }
    }

    pub(crate) async fn shut_down(&self, timeout: Duration) -> ShutdownReport {
        self.registry.lock().refuse_new();
        self.lanes.set_door(Door::HandlersOnly);
        self.subscribers().into_iter().for_each(|subscriber| subscriber.hurry());
        self.clock.real().within(timeout, self.wait_for_all(Until::Drained)).await;

        let unrouted = self.lanes.set_door(Door::Shut) as u64;
        let before = self.snapshot();
        self.subscribers().into_iter().for_each(|subscriber| subscriber.end());
        let pools = [self.own_pools(), vec![self.clock.pool.clone()]].concat();
        pools.iter().for_each(|pool| pool.stop());
        join_all(pools).await;

        let total = self.snapshot().total;
        // A blocked call still holds the events behind it, and discards them when it returns.
        let discarded = unrouted + total.discarded - before.total.discarded + total.queued;
        let mut unfinished = before.subscriptions;
        unfinished
            .retain(|left| left.counts.queued + left.counts.in_flight > 0 || left.dead_letters > 0);
        let still_running = total.in_flight;
        let drained = discarded + still_running == 0;
        ShutdownReport { drained, discarded, still_running, unfinished, total }
    }
}

/// Waits for the threads of stopped pools to end. Their timers have stopped too, so only a thread
/// can wait with a deadline, and that must not be one of the host's executor.
async fn join_all(pools: Vec<Arc<Pool>>) {
    let runs_on_one = pools.iter().any(|pool| pool.owns_this_thread());
    let grace_ends = Instant::now() + JOIN_GRACE;
    let join = move || pools.iter().for_each(|pool| pool.join(grace_ends));
    // A stopped pool would never poll this future again, and has nothing else to run.
    if runs_on_one || on_another_thread("rea-shutdown", join.clone()).await.is_err() {
        join();
    }
}
