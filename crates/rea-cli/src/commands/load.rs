//! `rea load`.

use std::ffi::OsString;
use std::process::{Command, Stdio};

use rea_sync::Config;

use super::push::{Input, send};
use super::rebuild;
use crate::arguments::Load;
use crate::client::Client;
use crate::http::{BegunLoad, FinishRequest, PushRequest};
use crate::output::{Exit, Outcome, failed, json_line, print};
use crate::progress::Tally;

pub async fn load(config: &Config, command: Load) -> Outcome {
    let client = Client::new(config)?;
    let begin = async |index: &str| {
        config.require_index(index)?;
        client.job::<BegunLoad>(index, "load", &()).await
    };
    let (index, load, force, format) = match command {
        Load::Begin { index, format } => {
            let begun @ BegunLoad { load } = begin(&index).await?;
            let text = format!(
                "Load {load} is open. Export the documents now, send them with `rea push {index} FILE --load {load}`, \
                 then run `rea load finish {index} {load}`.\n"
            );
            return print(if format.json { json_line(&begun) } else { text }).map(|()| Exit::Fine);
        }
        Load::Run { index, force, format, command } => {
            let BegunLoad { load } = begin(&index).await?;
            let left = format!(
                "Readers stay where they are; run this again, or `rea rebuild {index} --cancel`"
            );
            dump(&client, &index, load, &command).await.map_err(|failure| failure.and(&left))?;
            (index, load, force, format)
        }
        Load::Finish { index, load, force, format } => (index, load, force, format),
    };
    let request = FinishRequest { load: Some(load), force };
    rebuild::report(&rebuild::ask(config, &index, "load/finish", request).await?, format)
}

/// The command starts only now: what it read before the load began could undo an update.
async fn dump(client: &Client<'_>, index: &str, load: u32, command: &[OsString]) -> Outcome<()> {
    let child = Command::new(&command[0]).args(&command[1..]).stdout(Stdio::piped()).spawn();
    let child = child
        .map_err(|error| failed(format!("{} cannot be started: {error}", command[0].display())))?;
    send(client, index, PushRequest::of(Some(load)), Input::Command(child), &mut Tally::new(None))
        .await
}
