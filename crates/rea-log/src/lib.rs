//! Durable topics for [`rea_bus`]: events are stored before a publish returns, and a named
//! subscription goes on where it left off. A [`Store`] keeps them in a SQLite file or, with the cargo
//! feature `kafka`, in Kafka. It needs a tokio runtime.
//!
//! ```
//! use rea_bus::Bus;
//! use rea_log::Store;
//!
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let folder = tempfile::tempdir()?;
//! # let path = folder.path().join("events.db");
//! let orders = Store::file(path)?.topic::<u32>("order.paid").await?;
//! orders.event(&2_500).key(42).publish().await?;
//!
//! let (tell, mut told) = tokio::sync::mpsc::unbounded_channel();
//! let mail = orders
//!     .subscribe(&Bus::new(), "mail", |mail| mail.handle(move |e| tell.send(*e.payload())))
//!     .await?;
//! assert_eq!(told.recv().await, Some(2_500));
//! mail.close().await?;
//! # Ok(()) }
//! ```
//!
//! Beneath them is a [`Log`]: topics of entries, and a little keyed state beside them. A [`Commit`]
//! appends, acknowledges and changes state all at once, which is how a position is only ever saved
//! together with the work that it stands for. [`Log::relay`] feeds a topic to a bus, and acknowledges
//! an entry only when it and all before it are handled. A [`Shared`] log is kept in Kafka, for another
//! process to take over.

mod commit;
mod durable;
mod error;
pub mod kafka;
mod log;
mod relay;
mod shared;
mod store;
mod writer;

pub use commit::{Commit, Entry, Record};
pub use durable::{Durable, DurableDraft, DurableError, DurableSubscription, Store, StoredLetter};
pub use error::LogError;
pub use log::{Amount, Backlog, Log};
pub use relay::{Destination, all_handled};
pub use shared::Shared;
pub use store::key_bytes;

/// This crate's locks guard no invariant that a panic of their holder could break half-way.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

fn encode(value: &impl serde::Serialize) -> Vec<u8> {
    postcard::to_vec(value).expect("the stored types have no way to fail")
}

#[cfg(doctest)]
#[doc = include_str!("../../../docs/durable.md")]
struct ExamplesInTheManual;
