//! The `rea` binary between real databases and real search engines. `scripts/test` starts them.

#![cfg(unix)]

mod compliance;
mod engines;
#[cfg(feature = "kafka")]
mod kafka;
#[path = "../cli/model.rs"]
mod model;
mod mysql;
mod platform;
mod postgres;
mod rebuilds;
mod sources;
mod support;
