//! A durable log in one SQLite file: topics of entries, and a little keyed state beside them.
//!
//! A [`Commit`] appends, acknowledges and changes state all at once, which is how a position is
//! only ever saved together with the work that it stands for. [`Log::relay`] feeds a topic to a
//! bus, and acknowledges an entry only when it and all before it are handled.
//!
//! ```
//! use rea_log::{Commit, Log, Record};
//!
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let folder = tempfile::tempdir()?;
//! let log = Log::open(&folder.path().join("log.db"))?;
//!
//! let mut commit = Commit::default();
//! commit.append("orders", Record { origin: 1, items: 1, body: b"42".to_vec() });
//! commit.put("positions", "shop", b"row 7".to_vec());
//! log.commit(commit).await?;
//!
//! assert_eq!(log.read("orders", 0, rea_log::Amount::items(100)).await?[0].record.body, b"42");
//! # Ok(()) }
//! ```

mod commit;
mod error;
mod log;
mod relay;
mod store;
mod writer;

pub use commit::{Commit, Entry, Record};
pub use error::LogError;
pub use log::{Amount, Backlog, Log};
pub use relay::Destination;
pub use store::key_bytes;
