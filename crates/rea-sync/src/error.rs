//! Why an operation of the service could not be done.

use rea_log::LogError;
use serde::{Deserialize, Serialize};

use crate::config::ConfigError;
use crate::sink::SinkError;

/// A failure, in words for the operator: the thing, the cause and the fix.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
pub enum Error {
    /// The configuration or the request is wrong.
    #[error("{0}")]
    Invalid(String),
    /// Something must be put right by a person: a missing database, missing triggers.
    #[error("{0}")]
    Blocked(String),
    /// Something that may pass by itself: a locked database, a full disk.
    #[error("{0}")]
    Transient(String),
}

impl Error {
    pub(crate) fn needs_a_person(&self) -> bool {
        !matches!(self, Self::Transient(_))
    }

    /// A sink's refusal blocks an index only where a wait can have it looked at afresh. Elsewhere it
    /// would outlast its cause by a backoff.
    pub(crate) fn from_opening(error: SinkError) -> Self {
        match error {
            SinkError::Refused(message) => Self::Blocked(message),
            other => other.into(),
        }
    }
}

/// The result of an operation of the service.
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl From<ConfigError> for Error {
    fn from(error: ConfigError) -> Self {
        Self::Invalid(error.to_string())
    }
}

impl From<LogError> for Error {
    fn from(error: LogError) -> Self {
        match error {
            LogError::NoKafka => Self::Invalid(error.to_string()),
            LogError::Damaged { .. } | LogError::NewerFormat { .. } | LogError::Conflict(_) => {
                Self::Blocked(error.to_string())
            }
            _ => Self::Transient(error.to_string()),
        }
    }
}

impl From<SinkError> for Error {
    fn from(error: SinkError) -> Self {
        match error {
            SinkError::BadQuery(message) => Self::Invalid(message),
            other => Self::Transient(other.to_string()),
        }
    }
}

impl<T> From<rea_bus::PublishError<T>> for Error {
    fn from(error: rea_bus::PublishError<T>) -> Self {
        Self::Transient(error.to_string())
    }
}

impl From<rea_bus::SubscribeError> for Error {
    fn from(error: rea_bus::SubscribeError) -> Self {
        Self::Transient(error.to_string())
    }
}

/// Ends a message about an unknown name: with the nearest known one, or else with some of them.
pub(crate) fn suggest<'a>(unknown: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    const LISTED: usize = 20;
    let known: Vec<_> = known.into_iter().collect();
    let likeness = |name: &str| strsim::jaro_winkler(&name.to_lowercase(), &unknown.to_lowercase());
    match known.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b))) {
        None => "there are none".into(),
        Some(nearest) if likeness(nearest) > 0.8 => format!("did you mean `{nearest}`?"),
        Some(_) if known.len() > LISTED => {
            format!("choose from {}, ...", known[..LISTED].join(", "))
        }
        Some(_) => format!("choose from {}", known.join(", ")),
    }
}
