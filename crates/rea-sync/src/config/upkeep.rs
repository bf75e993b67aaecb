//! How an index is rebuilt and verified. Editing these settings calls for no rebuild.

use std::time::Duration;

use super::section::Section;
use super::{ConfigError, Text};
use crate::error::suggest;

type Result<T> = std::result::Result<T, ConfigError>;

pub(super) const SETTINGS: [&str; 5] =
    ["rebuild", "cleanup", "grace_period", "verify_every", "verify_repair"];

const DEFAULT_GRACE_PERIOD: Duration = Duration::from_secs(3_600);
const SHORTEST_SCHEDULE: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Upkeep {
    /// `None` unless a standby is kept.
    pub standby: Option<Cleanup>,
    /// How long a generation stays current after readers have left it.
    pub grace_period: Duration,
    pub schedule: Option<Schedule>,
}

/// Which of a standby's documents go, of those that a refill has not touched.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Cleanup {
    All,
    None,
    Where(Text),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Schedule {
    pub every: Duration,
    pub repairs: bool,
}

pub(super) fn upkeep(index: &Section<'_>) -> Result<Upkeep> {
    Ok(Upkeep {
        standby: standby(index)?,
        grace_period: index
            .duration("grace_period", Duration::ZERO)?
            .unwrap_or(DEFAULT_GRACE_PERIOD),
        schedule: schedule(index)?,
    })
}

fn is(text: &Text, word: &str) -> bool {
    text.text.trim().eq_ignore_ascii_case(word)
}

fn standby(index: &Section<'_>) -> Result<Option<Cleanup>> {
    let has_standby = match index.text("rebuild")? {
        Some(way) if is(&way, "standby") => true,
        Some(way) if !is(&way, "fresh") => {
            let fix = suggest(&way.text, ["fresh", "standby"]);
            return Err(way.error(format!("there is no way to rebuild `{}`; {fix}", way.text)));
        }
        _ => false,
    };
    match index.text("cleanup")? {
        Some(cleanup) if !has_standby => Err(cleanup.error(
            "a fresh generation has nothing to clean up; remove `cleanup`, or set rebuild = \"standby\"",
        )),
        Some(cleanup) if is(&cleanup, "none") => Ok(Some(Cleanup::None)),
        Some(cleanup) if !is(&cleanup, "stale") => Ok(Some(Cleanup::Where(cleanup))),
        _ => Ok(has_standby.then_some(Cleanup::All)),
    }
}

fn schedule(index: &Section<'_>) -> Result<Option<Schedule>> {
    let every = index.duration("verify_every", SHORTEST_SCHEDULE)?;
    let repairs = index.flag("verify_repair")?;
    if repairs && every.is_none() {
        return Err(index
            .name
            .error("`verify_repair` needs a schedule; add verify_every = \"24h\""));
    }
    Ok(every.map(|every| Schedule { every, repairs }))
}
