//! `rea status` and `rea wait`.

use std::fmt::Write;
use std::time::Duration;

use rea_sync::{Config, IndexState, IndexStatus};

use crate::arguments::Format;
use crate::client::Client;
use crate::http::WaitBody;
use crate::output::{Exit, Failure, Outcome, failed, json_line, print, printable};
use crate::progress;

pub async fn status(config: &Config, format: Format) -> Outcome {
    let body = Client::new(config)?.status().await?;
    print(if format.json { json_line(&body) } else { describe(&body.indexes) })?;
    Ok(by_parked(&body.indexes))
}

pub async fn wait(
    config: &Config,
    indexes: Vec<String>,
    timeout: Option<Duration>,
    format: Format,
) -> Outcome {
    indexes.iter().try_for_each(|index| config.require_index(index))?;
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
    require_caught_up(waited).map(|()| by_parked(&waited.indexes))
}

pub(super) fn require_caught_up(waited: &WaitBody) -> Outcome<()> {
    if waited.caught_up {
        return Ok(());
    }
    let stuck = waited
        .indexes
        .iter()
        .find(|index| matches!(index.state, IndexState::Misconfigured | IndexState::Blocked));
    Err(match stuck.filter(|_| !waited.timed_out) {
        Some(index) => {
            let exit =
                if index.state == IndexState::Misconfigured { Exit::Usage } else { Exit::Failed };
            Failure::Said(
                exit,
                format!(
                    "index `{}` cannot catch up: {}",
                    index.name,
                    index.last_error.as_deref().unwrap_or_default()
                ),
            )
        }
        None => failed("not caught up yet; wait again, with a longer --timeout"),
    })
}

fn by_parked(indexes: &[IndexStatus]) -> Exit {
    if indexes.iter().any(|index| index.parked > 0) { Exit::Parked } else { Exit::Fine }
}

fn describe(indexes: &[IndexStatus]) -> String {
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
