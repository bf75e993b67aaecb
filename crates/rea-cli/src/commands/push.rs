//! `rea push`.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::{Path, PathBuf};
use std::process::Child;
use std::time::Duration;

use rea_sync::{Action, Config, Error, read_records};
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout_at};

use crate::arguments::Push;
use crate::client::Client;
use crate::http::{Accepted, PushRequest};
use crate::output::{Exit, Outcome, json_line, print};
use crate::progress::Tally;

const REQUEST_BYTES: usize = 2 << 20;
/// Records that trickle in from a pipe wait this long for others.
const GATHER: Duration = Duration::from_millis(200);
const READ_BYTES: usize = 256 << 10;

type Records = mpsc::Receiver<Result<Vec<String>, Error>>;

pub async fn push(config: &Config, Push { index, file, load, format }: Push) -> Outcome {
    config.require_index(&index)?;
    let request = PushRequest::of(load);
    let file = file.filter(|file| file != Path::new("-"));
    // Nothing is sent of a file that has a bad record. A pipe cannot be read twice.
    let mut total = None;
    if let Some(file) = file.as_deref().filter(|file| file.is_file()) {
        let total = total.insert(0);
        Input::File(file.into()).read(request.action, |records| {
            *total += records.len() as u64;
            Ok(())
        })?;
    }
    let (input, mut tally) = (file.map_or(Input::Standard, Input::File), Tally::new(total));
    if let Err(failure) = send(&Client::new(config)?, &index, request, input, &mut tally).await {
        return Err(failure.and(&match tally.done {
            0 => "No record was acknowledged".into(),
            count => format!("The first {count} records were acknowledged"),
        }));
    }
    let accepted = tally.done as usize;
    let text = format!("Index `{index}` has accepted {accepted} records.\n");
    print(if format.json { json_line(&Accepted { accepted }) } else { text })?;
    Ok(Exit::Fine)
}

pub(super) enum Input {
    Standard,
    File(PathBuf),
    /// What it prints. It must end well.
    Command(Child),
}

impl Input {
    fn read(
        self,
        action: Action,
        mut each: impl FnMut(&[&str]) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let mut read = |input: &mut dyn Read| {
            read_records(BufReader::with_capacity(READ_BYTES, input), action, &mut each)
        };
        match self {
            Self::Standard => read(&mut io::stdin().lock()),
            Self::File(path) => File::open(&path)
                .map_err(|error| Error::Invalid(format!("cannot be read: {error}")))
                .and_then(|mut file| read(&mut file))
                .map_err(|error| Error::Invalid(format!("{}: {error}", path.display()))),
            Self::Command(mut child) => {
                read(child.stdout.as_mut().expect("it is piped"))?;
                let failure = child.wait().map_or_else(
                    |error| Some(error.to_string()),
                    |status| (!status.success()).then(|| status.to_string()),
                );
                failure.map_or(Ok(()), |how| {
                    Err(Error::Blocked(format!("the command failed ({how})")))
                })
            }
        }
    }

    /// The thread ends with the process, even while it waits for a terminal.
    fn records(self, action: Action) -> Records {
        let (sender, receiver) = mpsc::channel(1);
        std::thread::spawn(move || {
            let each = |records: &[&str]| match records {
                [] => Ok(()),
                _ => sender
                    .blocking_send(Ok(Vec::from_iter(records.iter().copied().map(String::from))))
                    .map_err(|_| Error::Blocked("nobody sends them".into())),
            };
            if let Err(error) = self.read(action, each) {
                let _ = sender.blocking_send(Err(error));
            }
        });
        receiver
    }
}

/// One request at a time, which keeps each id's records in their order.
pub(super) async fn send(
    client: &Client<'_>,
    index: &str,
    request: PushRequest,
    input: Input,
    tally: &mut Tally,
) -> Outcome<()> {
    let mut records = input.records(request.action);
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
