//! Servers, databases on them, and what goes wrong between them and rea.

// Each suite needs only some of it.
#![allow(dead_code, unused_imports)]

mod certificates;
mod database;
mod proxy;
mod server;
#[path = "../../cli/support.rs"]
mod site;

pub use certificates::Certificates;
pub use database::Database;
pub use proxy::Proxy;
pub use server::{Server, unique_name};
pub(crate) use server::{on_each, on_each_database};
pub use site::*;
