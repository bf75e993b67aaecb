//! The counters, as a snapshot shows them.

use std::ops::AddAssign;

/// A bus at one moment. Each subscription's figures are read together, and so add up.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Snapshot {
    /// Events that publishing accepted.
    pub published: u64,
    /// Events that matched no subscription of their type.
    pub unrouted: u64,
    /// The live subscriptions, oldest first.
    pub subscriptions: Vec<SubscriptionStats>,
    /// The sum over all subscriptions, those that have ended included.
    pub total: Counts,
    /// The worker threads.
    pub pool: PoolStats,
}

impl Snapshot {
    /// The live subscription of that name.
    pub fn subscription(&self, name: &str) -> Option<&SubscriptionStats> {
        self.subscriptions.iter().find(|subscription| subscription.name == name)
    }
}

/// One subscription at one moment.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct SubscriptionStats {
    /// Its name.
    pub name: String,
    /// The pattern that it subscribed to.
    pub pattern: String,
    /// The Rust type of its payloads.
    pub payload_type: &'static str,
    /// What became of its events.
    pub counts: Counts,
    /// How many dead letters it holds now.
    pub dead_letters: usize,
    /// Whether it takes no more events, because its store of dead letters is full.
    pub paused: bool,
}

/// What became of the events that reached a subscription.
///
/// Always, `accepted = handled + discarded + dead_lettered + queued + in_flight`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counts {
    /// Events that matched and passed the filters. A replayed dead letter counts again.
    pub accepted: u64,
    /// Events that the handler dealt with, or that a stream gave out.
    pub handled: u64,
    /// Events lost to the overflow policy, to unsubscribing or to shutdown.
    pub discarded: u64,
    /// Events given up on.
    pub dead_lettered: u64,
    /// Events waiting in the buffer.
    pub queued: u64,
    /// Events inside the handler, or waiting for their next attempt.
    pub in_flight: u64,
    /// Events that a filter refused; these were never accepted.
    pub filtered: u64,
    /// Failed attempts that were followed by a wait for another.
    pub retried: u64,
}

impl AddAssign for Counts {
    fn add_assign(&mut self, other: Self) {
        self.accepted += other.accepted;
        self.handled += other.handled;
        self.discarded += other.discarded;
        self.dead_lettered += other.dead_lettered;
        self.queued += other.queued;
        self.in_flight += other.in_flight;
        self.filtered += other.filtered;
        self.retried += other.retried;
    }
}

/// The worker threads at one moment.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolStats {
    /// How many there are.
    pub threads: usize,
    /// How many are parked.
    pub idle: usize,
    /// How many are in a long call, and so were replaced.
    pub blocked: usize,
    /// Tasks waiting for a thread.
    pub ready_tasks: usize,
}
