//! Seeing inside a bus. All of it is always on, so it samples, and costs per batch.

mod histogram;
mod hot;
mod report;
mod stats;

pub(crate) use histogram::Histogram;
pub(crate) use hot::Traffic;
pub(crate) use report::Reporter;
pub use stats::{BreakerState, Counts, Hot, Latency, PoolStats, Snapshot, SubscriptionStats};
