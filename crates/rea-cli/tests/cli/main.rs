//! The `rea` binary, driven as its users drive it, on real SQLite files.

#![cfg(unix)]

mod bad_input;
mod changes;
mod crashes;
mod documents;
mod first_use;
mod http;
mod model;
mod recovery;
mod support;
