//! `rea changes`.

use rea_sync::{Changes, Config};

use super::run::stop_signal;
use crate::output::{Exit, Outcome, json_line, print};

pub async fn changes(config: &Config, source: &str) -> Outcome {
    let stop = stop_signal()?;
    let show = async {
        let mut changes = Changes::open(config, source).await?;
        eprintln!("Following the tables of `{source}`; Ctrl-C stops.");
        loop {
            print(changes.next().await?.iter().map(json_line).collect::<String>())?;
        }
    };
    tokio::select! {
        failed = show => failed,
        () = stop => Ok(Exit::Fine),
    }
}
