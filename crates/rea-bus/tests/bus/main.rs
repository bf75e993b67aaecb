//! The bus, through its public API.

mod backpressure;
mod batches;
mod concurrency;
mod control;
mod deadlocks;
mod events;
mod express;
mod failure;
mod futures_and_streams;
mod lifecycle;
mod naive_model;
mod observing;
mod ordering;
mod overflow_cases;
mod pulling;
mod random;
mod recovery;
mod support;
mod topics;
mod tracked_waits;
mod witness;
