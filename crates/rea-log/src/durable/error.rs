//! What can go wrong with a durable topic.

use rea_bus::SubscribeError;

use crate::LogError;
use crate::kafka::MAX_RECORD_BYTES;

/// A call on a durable topic that failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum DurableError {
    /// The file or the cluster has failed. A publish to Kafka may have been stored all the same.
    #[error(transparent)]
    Store(#[from] LogError),
    /// The name is not one that both a file and Kafka take.
    #[error(
        "{0:?} cannot be a name; use up to 100 ASCII letters, digits, `_` and `-`, and in a topic's, dots between them"
    )]
    InvalidName(String),
    /// The payload's `Serialize` has failed, or it has no form in JSON.
    #[error("a payload cannot be written as JSON: {0}")]
    Unwritable(#[source] serde_json::Error),
    /// An event has this many bytes.
    #[error(
        "an event of {0} bytes is over the limit of {MAX_RECORD_BYTES}; store it elsewhere, and publish where"
    )]
    TooLarge(usize),
    /// The topic has reached its limit.
    #[error("topic `{topic}` is full, as {cause}")]
    Full {
        /// The topic.
        topic: String,
        /// What keeps it so, and the fix.
        cause: String,
    },
    /// The bus has refused the subscription, or its name is in use.
    #[error(transparent)]
    Subscribe(#[from] SubscribeError),
    /// The subscription is no longer live. What it had not handled is still stored.
    #[error(
        "subscription `{0}` has ended, by a shutdown of the bus or an overflow; subscribe again to go on"
    )]
    Ended(String),
}
