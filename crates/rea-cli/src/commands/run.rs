//! `rea run`.

use std::cell::Cell;
use std::io::IsTerminal;
use std::sync::Arc;

use rea_sync::{Config, DataDir, Service, StartOptions};

use super::status::report_wait;
use crate::arguments::{ConfigFile, Format};
use crate::client::Client;
use crate::http::{self, Server, WaitBody};
use crate::output::{Exit, Outcome, failed};
use crate::progress;

pub async fn run(file: ConfigFile, options: StartOptions) -> Outcome {
    let config = &file.load()?;
    let mut stop = std::pin::pin!(stop_signal()?);
    let (service, server) = tokio::select! {
        started = start(config, options) => started?,
        () = &mut stop => return Ok(Exit::Fine),
    };
    // A terminal is a person's own; anything else may be a log, where the token must not go.
    if std::io::stderr().is_terminal() {
        eprintln!("Search at {}", server.page_with_token());
    }
    tracing::info!("listening on http://{}; the token is in the data_dir", server.address);
    serve(&service, server, file, stop).await
}

pub async fn once(config: &Config, options: StartOptions, format: Format) -> Outcome {
    let (stop, data_dir) = (stop_signal()?, DataDir::lock(config)?);
    http::ensure_token(config)?;
    let service = Service::start(config, data_dir, options).await?;
    let finished = async {
        let caught_up = service.finish().await?;
        Ok(WaitBody { caught_up, timed_out: false, indexes: service.status(&[]).await? })
    };
    let waited = tokio::select! {
        waited = finished => waited,
        never = show_progress(&service) => match never {},
        () = stop => Err(failed("stopped before catching up; the next run goes on from here")),
    };
    service.stop().await;
    report_wait(&waited?, format)
}

/// Has the running service do `job`, or else runs one for as long as that takes, and shows the
/// index's progress meanwhile. `if_stopped` tells what Ctrl-C has left.
pub(super) async fn through_a_service<T>(
    config: &Config,
    index: &str,
    if_stopped: &str,
    job: impl AsyncFnOnce(&Client<'_>) -> Outcome<T>,
) -> Outcome<T> {
    config.require_index(index)?;
    let client = Client::new(config)?;
    let data_dir = client.stand_in().await?;
    let stop = stop_signal()?;
    let own_status = || async {
        let all = client.status().await.map(|body| body.indexes).unwrap_or_default();
        all.into_iter().filter(|status| status.name == index).collect()
    };
    let watched = async {
        tokio::select! {
            done = job(&client) => done,
            never = progress::watch(own_status) => match never {},
            () = stop => Err(failed(if_stopped)),
        }
    };
    let Some(data_dir) = data_dir else { return watched.await };
    tracing::info!("the service is not running, so this command runs it until it is done");
    let (service, server) = start_in(data_dir, config, StartOptions::default()).await?;
    let done = tokio::select! {
        done = watched => done,
        never = server.serve(service.clone(), None) => match never {},
    };
    service.stop().await;
    done
}

pub(super) async fn start(
    config: &Config,
    options: StartOptions,
) -> Outcome<(Arc<Service>, Server)> {
    start_in(DataDir::lock(config)?, config, options).await
}

async fn start_in(
    data_dir: DataDir,
    config: &Config,
    options: StartOptions,
) -> Outcome<(Arc<Service>, Server)> {
    let server = Server::bind(config).await?;
    Ok((Arc::new(Service::start(config, data_dir, options).await?), server))
}

pub(super) async fn serve(
    service: &Arc<Service>,
    server: Server,
    file: ConfigFile,
    stop: impl Future<Output = ()>,
) -> Outcome {
    tokio::select! {
        never = server.serve(service.clone(), Some(file)) => match never {},
        never = show_progress(service) => match never {},
        () = stop => {}
    }
    service.stop().await;
    Ok(Exit::Fine)
}

/// Only indexes that have work, or had some at the last look, are asked how they are doing.
async fn show_progress(service: &Service) -> std::convert::Infallible {
    let were_busy = &Cell::new(Vec::new());
    let status = || async {
        let busy = service.busy();
        match &[were_busy.replace(busy.clone()), busy].concat()[..] {
            [] => Vec::new(),
            indexes => service.status(indexes).await.unwrap_or_default(),
        }
    };
    progress::watch(status).await
}

/// Ends at Ctrl-C or SIGTERM. Both are caught from this call on.
pub(super) fn stop_signal() -> Outcome<impl Future<Output = ()>> {
    #[cfg(unix)]
    {
        use tokio::signal::unix::{SignalKind, signal};
        let catch = |kind| {
            signal(kind).map_err(|error| failed(format!("signals cannot be caught: {error}")))
        };
        let (mut interrupt, mut terminate) =
            (catch(SignalKind::interrupt())?, catch(SignalKind::terminate())?);
        Ok(async move {
            tokio::select! {
                _ = interrupt.recv() => {}
                _ = terminate.recv() => {}
            }
        })
    }
    #[cfg(not(unix))]
    Ok(async { drop(tokio::signal::ctrl_c().await) })
}
