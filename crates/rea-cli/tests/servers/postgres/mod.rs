//! PostgreSQL as a source: what is particular to it.

mod cluster;
mod reading;
mod schema;
mod setup;
mod stream;

macro_rules! on_both {
    ($test:ident) => {
        crate::support::on_each!(shared $test: postgres, postgres18);
    };
}
use on_both;
