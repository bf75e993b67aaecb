//! Servers, databases on them, and what goes wrong between them and rea.

mod certificates;
mod database;
mod proxy;
mod rig;
mod server;
#[expect(dead_code, reason = "its SQLite helpers serve the other test binary")]
#[path = "../../cli/support.rs"]
mod site;

pub use certificates::Certificates;
pub use database::{Database, numbers};
pub use proxy::Proxy;
pub use rig::Rig;
pub(crate) use rig::in_every_sink;
pub use server::{Server, unique_name};
pub(crate) use server::{on_each, on_each_database};
pub use site::*;
