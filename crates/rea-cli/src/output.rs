//! How a command ends, and how it prints.

use std::io::{self, Write};

use rea_sync::sink::SinkError;
use rea_sync::{ConfigError, Error};
use serde::Serialize;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Exit {
    Fine = 0,
    Failed = 1,
    Usage = 2,
    /// It went well, but for documents that are parked or differ, or a switch that is held back.
    Flawed = 3,
}

#[derive(Debug)]
pub enum Failure {
    Said(Exit, String),
    /// The output's reader has had enough, as `head` does.
    ReaderLeft,
}

pub type Outcome<T = Exit> = Result<T, Failure>;

impl Failure {
    /// With another sentence.
    pub fn and(self, more: &str) -> Self {
        match self {
            Self::Said(exit, cause) => Self::Said(exit, format!("{cause}. {more}")),
            Self::ReaderLeft => self,
        }
    }
}

pub fn failed(message: impl Into<String>) -> Failure {
    Failure::Said(Exit::Failed, message.into())
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Said(
            if matches!(error, Error::Invalid(_)) { Exit::Usage } else { Exit::Failed },
            error.to_string(),
        )
    }
}

impl From<ConfigError> for Failure {
    fn from(error: ConfigError) -> Self {
        Error::from(error).into()
    }
}

impl From<SinkError> for Failure {
    fn from(error: SinkError) -> Self {
        Error::from(error).into()
    }
}

/// Prints to standard output. Unlike `print!`, it does not panic when that is closed or full.
pub fn print(text: impl AsRef<[u8]>) -> Outcome<()> {
    let mut stdout = io::stdout().lock();
    stdout.write_all(text.as_ref()).and_then(|()| stdout.flush()).map_err(|error| {
        match error.kind() {
            io::ErrorKind::BrokenPipe => Failure::ReaderLeft,
            _ => failed(format!("the output cannot be written: {error}")),
        }
    })
}

pub fn json_line(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("reports have text keys only") + "\n"
}

/// Text from a database, made safe for a terminal.
pub fn printable(text: &str) -> String {
    text.chars()
        .map(|letter| {
            if letter.is_control() {
                letter.escape_default().collect()
            } else {
                String::from(letter)
            }
        })
        .collect()
}
