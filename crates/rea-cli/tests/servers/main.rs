//! The `rea` binary between real databases and real search engines. `scripts/test` starts them.

#![cfg(unix)]

mod engines;
mod mysql;
mod postgres;
mod support;
