//! Subscriptions.
//!
//! The [`mailbox`] is the state machine: what is queued, what may run next, what becomes of a
//! failure. A [`Subscriber`] is the shell around it that locks, wakes and sets timers. Events come
//! in through [`offer`], and go out through [`blocking`], [`future`] or [`stream`].

mod blocking;
mod buffer;
mod builder;
mod conclude;
mod conflate;
mod dead_letter;
mod erased;
mod future;
mod handle;
mod launch;
mod lifecycle;
mod mailbox;
mod offer;
mod policy;
mod rules;
mod step;
mod stream;
mod subscriber;
mod verdict;

pub use buffer::{Buffer, Receiver, SendError, Sender};
pub use builder::SubscriptionBuilder;
pub use dead_letter::DeadLetter;
pub(crate) use erased::{AnySubscriber, Until, wait_until};
pub use handle::Subscription;
pub use launch::SubscribeError;
pub use policy::{Breaker, Retry};
pub use rules::{Discard, Overflow};
pub use stream::{EventStream, RecvError};
pub(crate) use subscriber::Subscriber;
pub use verdict::{BatchVerdict, Failure, Verdict};
