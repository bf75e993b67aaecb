//! The counters, as a snapshot shows them.

use std::fmt;
use std::ops::AddAssign;
use std::time::Duration;

use crate::event::Key;

/// A bus at one moment. Each subscription's figures are read together, and so add up.
///
/// It displays as one line. Latencies and hot spots come from samples of about the last million events.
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
    /// The commonest topics, commonest first.
    pub hot_topics: Vec<Hot<String>>,
    /// The commonest keys. One key is handled by one call at a time, however hot it is.
    pub hot_keys: Vec<Hot<Key>>,
    /// How long publishers waited for room; zero for each that did not.
    pub enqueue_latency: Option<Latency>,
    /// From publishing until the event was in its subscriptions' buffers.
    pub route_latency: Option<Latency>,
    /// How long handlers' calls took, over all live subscriptions.
    pub handle_latency: Option<Latency>,
}

/// A topic or a key that many events have.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Hot<N> {
    /// The topic or the key.
    pub name: N,
    /// Its share of all events, from 0 to 1.
    pub share: f32,
}

/// Percentiles, each right to about an eighth.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Latency {
    /// The median.
    pub p50: Duration,
    /// What nine in ten stay within.
    pub p90: Duration,
    /// What 99 in 100 stay within.
    pub p99: Duration,
}

/// Where a subscription's [`Breaker`](crate::Breaker) stands.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum BreakerState {
    /// Events flow.
    #[default]
    Closed,
    /// Events wait for the next probe.
    Open,
    /// One event is being tried, or the next will be.
    Probing,
}

impl fmt::Display for Snapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            published,
            unrouted,
            subscriptions,
            pool: PoolStats { threads, blocked, .. },
            ..
        } = self;
        let Counts { handled, discarded, dead_lettered, queued, in_flight, .. } = self.total;
        write!(
            f,
            "published {published}, unrouted {unrouted}, handled {handled}, discarded {discarded}, \
             dead-lettered {dead_lettered}, queued {queued}, in flight {in_flight}; \
             {} subscriptions, {} paused; {threads} threads, {blocked} blocked",
            subscriptions.len(),
            subscriptions.iter().filter(|subscription| subscription.paused).count(),
        )?;
        let deepest =
            subscriptions.iter().filter(|s| s.counts.queued > 0).max_by_key(|s| s.counts.queued);
        deepest.map_or(Ok(()), |deepest| {
            write!(f, "; deepest {:?} with {}", deepest.name, deepest.counts.queued)
        })
    }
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
    /// Its buffer's capacity; `None` if that is unbounded.
    pub capacity: Option<usize>,
    /// How many publishers wait for room in its buffer.
    pub waiting_publishers: usize,
    /// Where its breaker stands.
    pub breaker: BreakerState,
    /// Whether its events are held back: its breaker is not closed, or its dead letters are full.
    pub paused: bool,
    /// Whether it has ended, or is ending, because of [`Overflow::Fail`](crate::Overflow::Fail).
    pub overflowed: bool,
    /// How long its handler's calls took. A quick handler is timed over many calls at once.
    pub handle_latency: Option<Latency>,
    /// How many calls outlasted its timeout.
    pub timeouts: u64,
    /// How often its discard hook panicked.
    pub hook_panics: u64,
    /// How often its filters or its discard hook held others up.
    pub slow_callbacks: u64,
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
    /// Events lost to the overflow policy, to their age, to unsubscribing or to shutdown.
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

impl AddAssign for PoolStats {
    fn add_assign(&mut self, other: Self) {
        self.threads += other.threads;
        self.idle += other.idle;
        self.blocked += other.blocked;
        self.ready_tasks += other.ready_tasks;
    }
}
