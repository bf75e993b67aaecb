//! The bus, through its public API.

mod backpressure;
mod batches;
mod concurrency;
mod events;
mod failure;
mod futures_and_streams;
mod lifecycle;
mod ordering;
mod random;
mod support;
mod topics;
