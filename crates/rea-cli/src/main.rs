//! The `rea` command.

mod arguments;
mod client;
mod commands;
mod edits;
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
    let arguments = Arguments::try_parse().unwrap_or_else(|error| without_passwords(error).exit());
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
            // A URL in the place of a name is quoted as that name.
            let hide =
                |message: String, given: String| message.replace(&given, &hide_password(&given));
            eprintln!("error: {}", given_arguments().fold(message, hide));
            exit
        }
    };
    ExitCode::from(exit as u8)
}

fn given_arguments() -> impl Iterator<Item = String> {
    std::env::args_os().map(|argument| argument.to_string_lossy().into())
}

/// Clap quotes arguments, whole or in part, so it is given harmless ones to refuse in their place.
fn without_passwords(error: clap::Error) -> clap::Error {
    let harmless = given_arguments().map(|argument| hide_password(&argument));
    Arguments::try_parse_from(harmless).err().unwrap_or_else(|| clap::Error::new(error.kind()))
}

/// The argument need not be a sound URL, and its password may hold any letter, so this errs towards
/// hiding more.
fn hide_password(argument: &str) -> String {
    const PARAMETER: &str = "password=";
    let in_user_part = argument.rfind('@').and_then(|at| {
        let user = argument[..at].find("://").map_or(0, |scheme_end| scheme_end + "://".len());
        Some(user + argument[user..at].find(':')? + 1..at)
    });
    let in_parameter = argument.to_ascii_lowercase().find(PARAMETER).map(|at| at + PARAMETER.len());
    let hidden = match (in_user_part, in_parameter) {
        (Some(range), None) => range,
        (Some(range), Some(start)) => range.start.min(start)..argument.len(),
        (None, Some(start)) => start..argument.len(),
        (None, None) => return argument.into(),
    };
    format!("{}***{}", &argument[..hidden.start], &argument[hidden.end..])
}
