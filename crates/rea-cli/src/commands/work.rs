//! `rea run --role index`.

use std::future::ready;

use rea_sync::Worker;

use super::run::stop_signal;
use crate::arguments::ConfigFile;
use crate::edits::{Followed, LOOK_EVERY};
use crate::output::{Exit, Outcome};

pub async fn work(file: ConfigFile) -> Outcome {
    let (stop, worker) = (stop_signal()?, Worker::start(&file.load()?)?);
    let mut followed = Followed::new(file);
    let following = async {
        loop {
            tokio::time::sleep(LOOK_EVERY).await;
            followed
                .look(&worker.config(), |config| {
                    ready(worker.reconfigure(&config).map_err(Into::into))
                })
                .await;
        }
    };
    tokio::select! {
        () = following => {}
        () = stop => {}
    }
    worker.stop().await;
    Ok(Exit::Fine)
}
