//! The sync service, from SQLite into the embedded index.

mod catalog;
mod changes;
mod load;

pub use catalog::Catalog;
pub use changes::time_changes;
pub use load::compare_loads;
