//! `rea status` and `rea wait`.

use std::fmt::Write;
use std::time::Duration;

use rea_sync::{
    Config, IndexState, IndexStatus, OtherGeneration, RebuildState, RebuildStatus, WorkerStatus,
};

use crate::arguments::Format;
use crate::client::Client;
use crate::http::WaitBody;
use crate::output::{Exit, Failure, Outcome, failed, json_line, print, printable};
use crate::progress::{self, outlook, roughly};

pub async fn status(config: &Config, format: Format) -> Outcome {
    let mut body = Client::new(config)?.status().await?;
    body.indexes.retain(|index| !config.is_partial() || config.require_index(&index.name).is_ok());
    let worker = |WorkerStatus { name, jobs }: &WorkerStatus| {
        format!("worker: {}, with {jobs} jobs\n", printable(name))
    };
    let workers = String::from_iter(body.workers.iter().flatten().map(worker));
    print(if format.json { json_line(&body) } else { describe(&body.indexes) + &workers })?;
    match body.config_error {
        Some(problem) => {
            Err(Failure::Said(Exit::Usage, format!("the last edit is not in force: {problem}")))
        }
        None => Ok(by_flaws(&body.indexes)),
    }
}

pub async fn wait(
    config: &Config,
    mut indexes: Vec<String>,
    timeout: Option<Duration>,
    format: Format,
) -> Outcome {
    indexes.iter().try_for_each(|index| config.require_index(index))?;
    if indexes.is_empty() && config.is_partial() {
        indexes.extend(config.index_names().map(String::from));
    }
    let client = Client::new(config)?;
    let status = || async { client.status().await.map(|body| body.indexes).unwrap_or_default() };
    tokio::select! {
        waited = client.wait(indexes, timeout) => report_wait(&waited?, format),
        never = progress::watch(status) => match never {},
    }
}

pub(super) fn report_wait(waited: &WaitBody, format: Format) -> Outcome {
    match print(if format.json { json_line(waited) } else { describe(&waited.indexes) }) {
        // The exit code is the answer, whether or not anyone reads the rest.
        Ok(()) | Err(Failure::ReaderLeft) => {}
        Err(failure) => return Err(failure),
    }
    require_caught_up(waited).map(|()| by_flaws(&waited.indexes))
}

pub(super) fn require_caught_up(waited: &WaitBody) -> Outcome<()> {
    if waited.caught_up {
        return Ok(());
    }
    let stuck = waited.indexes.iter().find_map(|index| Some((&index.name, obstacle(index)?)));
    Err(match stuck.filter(|_| !waited.timed_out) {
        Some((name, (exit, cause))) => {
            Failure::Said(exit, format!("index `{name}` cannot catch up: {}", printable(cause)))
        }
        None => failed("not caught up yet; wait again, with a longer --timeout"),
    })
}

/// What needs a person. A rebuild's comes first, since it may be the way out of the other.
fn obstacle(index: &IndexStatus) -> Option<(Exit, &str)> {
    if index.state == IndexState::Paused {
        return Some((Exit::Failed, "it is paused; see `rea resume`"));
    }
    let of_rebuild = index.rebuild.as_ref().and_then(|rebuild| {
        let exit = match rebuild.state {
            RebuildState::Misconfigured => Exit::Usage,
            RebuildState::Blocked => Exit::Failed,
            RebuildState::Held => Exit::Flawed,
            RebuildState::Filling | RebuildState::Receiving | RebuildState::Retrying => {
                return None;
            }
        };
        Some((exit, rebuild.problem.as_deref()?))
    });
    of_rebuild.or_else(|| match index.state {
        IndexState::Misconfigured => Some((Exit::Usage, index.last_error.as_deref()?)),
        IndexState::Blocked => Some((Exit::Failed, index.last_error.as_deref()?)),
        _ => None,
    })
}

fn by_flaws(indexes: &[IndexStatus]) -> Exit {
    if indexes.iter().any(|index| index.parked > 0 || index.alert.is_some()) {
        Exit::Flawed
    } else {
        Exit::Fine
    }
}

fn describe_rebuild(rebuild: &RebuildStatus) -> String {
    let RebuildStatus { generation, is_rollback, progress, rate_limit, problem, .. } = rebuild;
    if rebuild.state == RebuildState::Receiving {
        return format!(
            "load {generation} is open, until `rea load finish` or `rea rebuild --cancel`"
        );
    }
    let limit = rate_limit.map(|rate| format!(" (at most {rate} a second)")).unwrap_or_default();
    let doing = if *is_rollback { "rolling back to" } else { "rebuilding as" };
    let how = problem.as_deref().map_or_else(|| outlook(progress), printable);
    format!("{doing} generation {generation}{limit}: {how}")
}

pub(super) fn describe_other(other: &OtherGeneration) -> String {
    let OtherGeneration { generation, can_roll_back, seconds_left, problem, .. } = other;
    let kept =
        seconds_left.map_or("stands by".into(), |left| format!("is kept for {}", roughly(left)));
    let use_of_it = match problem {
        Some(problem) => format!(": {}", printable(problem)),
        None if *can_roll_back => "; `rea rollback` goes back to it".into(),
        None => String::new(),
    };
    format!("generation {generation} {kept}{use_of_it}")
}

/// A line for each thing that concerns its generations.
fn describe_upkeep(index: &IndexStatus) -> impl Iterator<Item = String> {
    let differs = index.differs_from_file.then(|| {
        format!(
            "generation {} differs from rea.toml; `rea rebuild` applies the file",
            index.generation
        )
    });
    let unrepaired = index.verification.as_ref().filter(|last| {
        last.generation == index.generation && last.differences() > 0 && !last.repaired
    });
    let lines = [
        index.alert.as_ref().map(|alert| format!("alert: {}", printable(alert))),
        differs,
        index.rebuild.as_ref().map(describe_rebuild),
        index.other.as_ref().map(describe_other),
        index.verifying.map(|progress| format!("verifying: {}", outlook(&progress))),
        unrepaired.map(|last| {
            format!("{} documents differed when it was last verified", last.differences())
        }),
    ];
    lines.into_iter().flatten().map(|line| format!("{}: {line}\n", index.name))
}

pub(super) fn describe(indexes: &[IndexStatus]) -> String {
    let width = indexes.iter().map(|index| index.name.len()).fold("INDEX".len(), usize::max);
    let mut text = format!(
        "{:width$}  {:13}  {:>10}  {:>10}  {:>9}  {:>6}\n",
        "INDEX", "STATE", "DOCUMENTS", "BACKLOG", "LAG", "PARKED"
    );
    for IndexStatus { name, state, documents, backlog, lag_seconds, parked, .. } in indexes {
        let state = format!("{state:?}").to_lowercase();
        let _ = writeln!(
            text,
            "{name:width$}  {state:13}  {documents:>10}  {backlog:>10}  {lag_seconds:>7.1} s  {parked:>6}"
        );
    }
    text.extend(indexes.iter().flat_map(describe_upkeep));
    for IndexStatus { name, unpublished, .. } in indexes {
        if let Some(count @ 1..) = unpublished {
            let _ = writeln!(
                text,
                "{name}: row changes of its source that wait to be published: {count}"
            );
        }
    }
    for IndexStatus { name, state, last_error, parked, parked_documents, .. } in indexes {
        let label = if state.is_working() { "last error, which has passed" } else { "last error" };
        text.extend(
            last_error.iter().map(|error| format!("{name}: {label}: {}\n", printable(error))),
        );
        let shown = parked_documents.iter();
        text.extend(shown.map(|parked| {
            format!("{name}: document {:?} is parked: {}\n", parked.id, printable(&parked.reason))
        }));
        if let more @ 1.. = parked.saturating_sub(parked_documents.len() as u64) {
            let _ = writeln!(text, "{name}: and {more} more");
        }
    }
    text
}
