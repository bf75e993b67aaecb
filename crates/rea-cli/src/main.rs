//! The `rea` command.

mod arguments;
mod client;
mod commands;
mod http;
mod output;
mod progress;

use std::process::ExitCode;

use clap::Parser;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use arguments::Arguments;
use output::{Exit, Failure};

#[tokio::main]
async fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let levels = Targets::new()
        .with_default(LevelFilter::WARN)
        .with_target("rea", LevelFilter::INFO)
        .with_target("rea_bus", LevelFilter::WARN);
    let log = tracing_subscriber::fmt::layer().with_target(false).with_writer(std::io::stderr);
    tracing_subscriber::registry().with(log).with(levels).init();

    let exit = match commands::run(arguments).await {
        Ok(exit) => exit,
        Err(Failure::ReaderLeft) => Exit::Fine,
        Err(Failure::Said(exit, message)) => {
            eprintln!("error: {message}");
            exit
        }
    };
    ExitCode::from(exit as u8)
}
