//! `rea push` and `rea load`.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rea_sync::{Action, Config, Error, read_records};
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout_at};

use super::rebuild;
use crate::arguments::{Format, Load, Push};
use crate::client::Client;
use crate::http::{Accepted, BegunLoad, FinishRequest, PushRequest};
use crate::output::{Exit, Failure, Outcome, json_line, print};
use crate::progress::Tally;

const REQUEST_BYTES: usize = 2 << 20;
/// Records that trickle in from a pipe wait this long for others.
const GATHER: Duration = Duration::from_millis(200);
const READ_BYTES: usize = 256 << 10;

type Records = mpsc::Receiver<Result<Vec<String>, Error>>;

pub async fn push(config: &Config, Push { index, file, dump, force, format }: Push) -> Outcome {
    config.require_index(&index)?;
    let (client, action) = (Client::new(config)?, if dump { Action::Dump } else { Action::Update });
    let file = file.filter(|file| file != Path::new("-"));
    // Nothing is sent of a file that has a bad record. A pipe cannot be read twice.
    let mut total = None;
    if let Some(file) = file.as_deref().filter(|file| file.is_file()) {
        let total = total.insert(0);
        read(Some(file), action, |records| {
            *total += records.len() as u64;
            Ok(())
        })?;
    }
    let mut request = PushRequest { action, load: None };
    if dump {
        request.load = Some(begin(&client, &index).await?.load);
    }
    let mut tally = Tally::new(total);
    if let Err(failure) = send(&client, &index, request, records(file, action), &mut tally).await {
        let Failure::Said(exit, cause) = failure else { return Err(failure) };
        let left = match tally.done {
            _ if dump => format!(
                "Readers stay where they are; run this again, or `rea rebuild {index} --cancel`"
            ),
            0 => "No record was acknowledged".into(),
            count => format!("The first {count} records were acknowledged"),
        };
        return Err(Failure::Said(exit, format!("{cause}. {left}")));
    }
    if dump {
        return finish(config, &index, FinishRequest { load: request.load, force }, format).await;
    }
    let accepted = tally.done as usize;
    let text = format!("Index `{index}` has accepted {accepted} records.\n");
    print(if format.json { json_line(&Accepted { accepted }) } else { text })?;
    Ok(Exit::Fine)
}

pub async fn load(config: &Config, command: Load) -> Outcome {
    match command {
        Load::Begin { index, format } => {
            config.require_index(&index)?;
            let begun = begin(&Client::new(config)?, &index).await?;
            let text = format!(
                "Load {} is open. Push records with \"action\": \"DUMP\", then run `rea load finish {index}`.\n",
                begun.load
            );
            print(if format.json { json_line(&begun) } else { text }).map(|()| Exit::Fine)
        }
        Load::Finish { index, force, format } => {
            finish(config, &index, FinishRequest { load: None, force }, format).await
        }
    }
}

async fn begin(client: &Client<'_>, index: &str) -> Outcome<BegunLoad> {
    client.job(index, "load", &()).await
}

async fn finish(config: &Config, index: &str, request: FinishRequest, format: Format) -> Outcome {
    rebuild::report(&rebuild::ask(config, index, "load/finish", request).await?, format)
}

/// Without a file, from standard input.
fn read(
    file: Option<&Path>,
    action: Action,
    each: impl FnMut(&[&str]) -> Result<(), Error>,
) -> Result<(), Error> {
    let open = |file: &Path| {
        File::open(file).map_err(|error| Error::Invalid(format!("cannot be read: {error}")))
    };
    let input: Result<Box<dyn Read>, Error> = match file {
        Some(file) => open(file).map(|file| Box::new(file) as _),
        None => Ok(Box::new(io::stdin().lock())),
    };
    let input = input.map(|input| BufReader::with_capacity(READ_BYTES, input));
    input.and_then(|input| read_records(input, action, each)).map_err(|error| match file {
        Some(file) => Error::Invalid(format!("{}: {error}", file.display())),
        None => error,
    })
}

/// The thread ends with the process, even while it waits for a terminal.
fn records(file: Option<PathBuf>, action: Action) -> Records {
    let (sender, receiver) = mpsc::channel(1);
    std::thread::spawn(move || {
        let each = |records: &[&str]| match records {
            [] => Ok(()),
            _ => sender
                .blocking_send(Ok(Vec::from_iter(records.iter().copied().map(String::from))))
                .map_err(|_| Error::Blocked("nobody sends them".into())),
        };
        if let Err(error) = read(file.as_deref(), action, each) {
            let _ = sender.blocking_send(Err(error));
        }
    });
    receiver
}

/// One request at a time, which keeps each id's records in their order.
async fn send(
    client: &Client<'_>,
    index: &str,
    request: PushRequest,
    mut records: Records,
    tally: &mut Tally,
) -> Outcome<()> {
    let (mut batch, mut most) = (gather(&mut records).await?, usize::MAX);
    while !batch.is_empty() {
        let sending = async {
            let mut rest = &batch[..];
            while !rest.is_empty() {
                let part = &rest[..most.min(rest.len())];
                match client.push(index, request, part).await? {
                    Ok(()) => {
                        rest = &rest[part.len()..];
                        tally.add(index, part.len() as u64);
                    }
                    Err(too_large) if part.len() == 1 => return Err(too_large),
                    Err(_) => most = part.len() / 2,
                }
            }
            Ok(())
        };
        let next = async { Ok(gather(&mut records).await) };
        batch = tokio::try_join!(sending, next)?.1?;
    }
    Ok(())
}

/// None at the end of the input.
async fn gather(records: &mut Records) -> Result<Vec<String>, Error> {
    let (mut batch, mut bytes, mut next) = (Vec::new(), 0, records.recv().await);
    let due = Instant::now() + GATHER;
    while let Some(more) = next.transpose()? {
        bytes += more.iter().map(String::len).sum::<usize>();
        batch.extend(more);
        if bytes >= REQUEST_BYTES {
            break;
        }
        next = timeout_at(due, records.recv()).await.unwrap_or_default();
    }
    Ok(batch)
}
