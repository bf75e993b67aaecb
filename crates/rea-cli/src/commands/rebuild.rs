//! `rea rebuild` and `rea rollback`.

use rea_sync::{Config, RebuildEnd};

use super::run::through_a_service;
use super::status::describe_other;
use crate::arguments::{Format, Rebuild};
use crate::http::{RebuildRequest, RollbackRequest, SwitchBody};
use crate::output::{Exit, Failure, Outcome, failed, json_line, print, printable};

pub(super) async fn ask(
    config: &Config,
    index: &str,
    job: &str,
    body: impl serde::Serialize,
) -> Outcome<SwitchBody> {
    let if_stopped = format!(
        "no longer waiting; it goes on whenever the service runs, unless you run \
         `rea rebuild {index} --cancel`"
    );
    through_a_service(config, index, &if_stopped, async |client| {
        client.job(index, job, &body).await
    })
    .await
}

pub async fn rebuild(config: &Config, arguments: Rebuild) -> Outcome {
    let Rebuild { index, rate, force, adopt, detach, cancel, format } = arguments;
    if !cancel {
        let request = RebuildRequest { force, adopt, rate, detach };
        return report(&ask(config, &index, "rebuild", request).await?, format);
    }
    let body = ask(config, &index, "rebuild/cancel", ()).await?;
    let text =
        format!("Cancelled; readers of `{index}` stay on generation {}.\n", body.index.generation);
    print(if format.json { json_line(&body) } else { text })?;
    Ok(Exit::Fine)
}

pub async fn rollback(config: &Config, index: &str, force: bool, format: Format) -> Outcome {
    report(&ask(config, index, "rollback", RollbackRequest { force }).await?, format)
}

pub(super) fn report(body: &SwitchBody, format: Format) -> Outcome {
    let SwitchBody { end, index } = body;
    let name = &index.name;
    if format.json {
        print(json_line(body))?;
    }
    let (text, exit) = match end {
        Some(RebuildEnd::Held { reason }) => {
            return Err(Failure::Said(Exit::Flawed, printable(reason)));
        }
        Some(RebuildEnd::Cancelled) => return Err(failed("it was cancelled before the switch")),
        None => {
            let text = "is being rebuilt whenever the service runs; `rea status` shows how it goes";
            (format!("Index `{name}` {text}.\n"), Exit::Fine)
        }
        Some(RebuildEnd::Switched { generation }) => {
            let mut text = format!(
                "Readers of `{name}` now use generation {generation}, with {} documents.\n",
                index.documents
            );
            text.extend(
                index.other.iter().map(|other| format!("Meanwhile {}.\n", describe_other(other))),
            );
            if index.differs_from_file {
                text +=
                    "It differs from rea.toml, and stays until the next edit or `rea rebuild`.\n";
            }
            if index.parked > 0 {
                text += &format!("{} documents are parked; see `rea dead list`.\n", index.parked);
            }
            (text, if index.parked > 0 { Exit::Flawed } else { Exit::Fine })
        }
    };
    if !format.json {
        print(text)?;
    }
    Ok(exit)
}
