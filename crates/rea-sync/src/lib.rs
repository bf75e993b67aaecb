//! Keeps search indexes equal to a database.
//!
//! A change passes through five stages, a folder each: `source` reads it, `select` finds the
//! indexes that care, `resolve` turns it into documents' ids, `build` reads those documents afresh,
//! and [`sink`] writes them. A [`Service`] runs them on a bus, with a durable log in between.
//!
//! ```no_run
//! use rea_sync::{Config, DataDir, Service};
//!
//! # async fn example() -> Result<(), rea_sync::Error> {
//! let config = Config::load("rea.toml".as_ref())?;
//! let service = Service::start(&config, DataDir::lock(&config)?, Default::default()).await?;
//! service.wait(&[]).await?;
//! service.stop().await;
//! # Ok(()) }
//! ```

mod access;
mod build;
mod changes;
mod check;
mod config;
mod data_dir;
mod error;
mod fleet;
mod index;
mod journal;
mod plan;
mod reconcile;
mod resolve;
mod select;
mod service;
mod setup;
pub mod sink;
mod source;
mod supply;
mod tenant;
mod tls;
mod value;
mod web;

pub use changes::{Changes, Difference, RowChange};
pub use check::{CheckReport, IndexCheck, Problem, check};
pub use config::{Config, ConfigError, TenantConfig, Token, starter};
pub use data_dir::DataDir;
pub use error::Error;
pub use fleet::{Worker, WorkerStatus};
pub use index::{
    Content, Findings, Progress, PushError, RebuildEnd, RebuildOptions, Room, Verification,
    VerifyOptions,
};
pub use service::{
    IndexState, IndexStatus, Lead, OtherGeneration, Parked, ParkedDocuments, RebuildState,
    RebuildStatus, Service, StartOptions, Switch,
};
pub use setup::Script;
pub use supply::{Action, FunctionError, Functions, Record, Wanted, parse_ids, read_records};

/// This crate's locks guard no invariant that a panic of their holder could break half-way.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
