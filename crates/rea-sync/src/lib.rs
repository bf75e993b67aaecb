//! Keeps search indexes equal to their sources.

pub mod sink;
