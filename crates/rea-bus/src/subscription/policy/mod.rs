//! Decisions, as small state machines that are told the time. The mailbox carries them out.

mod breaker;
mod rate;
mod retry;

pub use breaker::Breaker;
pub(super) use breaker::Circuit;
pub(super) use rate::{Bucket, Rate};
pub use retry::Retry;
