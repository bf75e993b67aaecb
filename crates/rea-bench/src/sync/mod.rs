//! The sync service: from SQLite into the embedded index here, and between real servers in `servers`.

mod catalog;
mod changes;
mod latency;
mod load;
pub mod servers;

pub use catalog::Catalog;
pub use changes::time_changes;
pub use load::compare_loads;
