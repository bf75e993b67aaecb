//! An embedded event bus: the modules of one process talk by topic, with backpressure, retries and
//! key order, and no broker.
//!
//! ```
//! use rea_bus::Bus;
//! use std::time::Duration;
//!
//! #[derive(Clone)]
//! struct Order { id: u64, total: u32 }
//!
//! let bus = Bus::new();
//! let _mail = bus
//!     .subscribe::<Order>("order.*")
//!     .filter(|e| e.payload().total > 1_000)
//!     .concurrency(8)
//!     .handle(|e| println!("{}: order {}", e.topic(), e.payload().id))?;
//!
//! bus.event("order.paid", Order { id: 42, total: 2_500 }).key(42_u64).publish_blocking()?;
//!
//! let report = bus.shutdown_blocking(Duration::from_secs(5));
//! assert_eq!(report.total.handled, 1);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! # Promises
//!
//! - **Every delivery is accounted for** ([`Counts`]). With default settings a live subscription
//!   discards nothing: publishers wait, failures are retried, and what still fails is kept as a
//!   [`DeadLetter`].
//! - **Order.** A subscription gets one publisher's events of one priority in order; with
//!   [`concurrency`](SubscriptionBuilder::concurrency) above 1, per [`Key`]. Retries keep that
//!   order. It sees all that is published after it went live, and nothing from before.
//! - **Isolation.** Publishing never runs a handler. A slow, blocked, failing or panicking
//!   subscriber delays no other, and when its buffer is full only publishers of its topics wait.
//! - **Bounded memory.** Buffers, dead letters, route caches and samples all have limits. An
//!   [`Overflow`] policy says what gives way, and a [`Buffer`] has the same without a bus.
//! - **No deadlock.** Handlers may publish, subscribe and unsubscribe. A wait that could never end
//!   fails with [`Refusal::WouldDeadlock`] or [`Delivery::would_deadlock`], and no user code runs
//!   under a lock.
//! - **A good guest.** No runtime is needed, an idle bus never wakes up, no thread outlives
//!   shutdown, and there is no `unsafe`.
//!
//! [`SubscriptionBuilder`] has every setting, [`Bus::snapshot`] shows what goes on, and a
//! [`ManualClock`] lets you test handlers without sleeping.
//!
//! # Cargo features
//!
//! `tokio` runs async handlers on the tokio runtime from which they were subscribed. Handlers that
//! use tokio's timers or I/O need it, or a [`spawner`](BusBuilder::spawner).

mod bus;
mod clock;
mod context;
mod deadlock;
mod event;
mod inlet;
mod lane;
#[cfg(test)]
mod models;
mod observe;
mod pool;
mod publish;
mod registry;
mod shutdown;
mod subscription;
mod sync;
mod topic;
mod wait;

pub use bus::{Bus, BusBuilder};
pub use clock::ManualClock;
pub use event::{AnyPayload, Event, EventId, EventRef, Key, Payload, TraceContext};
pub use inlet::Inlet;
pub use lane::LANE_CAPACITY;
pub use observe::{BreakerState, Counts, Hot, Latency, PoolStats, Snapshot, SubscriptionStats};
pub use publish::{Delivery, Draft, PublishError, Refusal, Tracked};
pub use shutdown::ShutdownReport;
pub use subscription::{
    BatchVerdict, Breaker, Buffer, DeadLetter, Discard, EventStream, Failure, Overflow, Receiver,
    RecvError, Retry, SendError, Sender, SubscribeError, Subscription, SubscriptionBuilder,
    Verdict,
};
pub use topic::{MAX_TOPIC_BYTES, Matcher, TopicError};

/// The future that a [`spawner`](BusBuilder::spawner) is given to run.
pub type BoxFuture = std::pin::Pin<Box<dyn Future<Output = ()> + Send>>;

#[cfg(doctest)]
#[doc = include_str!("../../../README.md")]
#[doc = include_str!("../../../docs/bus.md")]
#[doc = include_str!("../../../docs/buffers.md")]
struct ExamplesInTheManual;
