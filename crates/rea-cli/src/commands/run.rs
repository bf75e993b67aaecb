//! `rea run`.

use std::cell::Cell;
use std::io::IsTerminal;
use std::sync::Arc;
use std::time::Duration;

use rea_sync::{Config, DataDir, Functions, Lead, Service, StartOptions};
use tokio::sync::Notify;

use super::status::report_wait;
use crate::arguments::{ConfigFile, Format};
use crate::client::Client;
use crate::http::{self, Server, WaitBody};
use crate::output::{Exit, Outcome, failed};
use crate::progress;

pub async fn run(file: ConfigFile, mut options: StartOptions) -> Outcome {
    let mut stop = std::pin::pin!(stop_signal()?);
    loop {
        let (service, server) = tokio::select! {
            started = start_in_turn(&file, options) => started?,
            () = &mut stop => return Ok(Exit::Fine),
        };
        // A terminal is a person's own; anything else may be a log, where the token must not go.
        if std::io::stderr().is_terminal() {
            eprintln!("Search at {}", server.page_with_token());
        }
        let kept = if service.config().token.is_some() { "the file" } else { "the data_dir" };
        tracing::info!("listening on http://{}; the token is in {kept}", server.address);
        let mut lost = None;
        let ended = async {
            tokio::select! {
                () = &mut stop => {}
                cause = service.lost() => lost = Some(cause),
            }
        };
        serve(&service, server, file.clone(), ended).await?;
        let Some(cause) = lost else { return Ok(Exit::Fine) };
        tracing::warn!("{cause}; this process stops capturing");
        options.force = false;
        // Requests that were under way hold the service, and so the `data_dir`.
        while Arc::strong_count(&service) > 1 {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }
}

/// As `start`, once no other process has the log.
async fn start_in_turn(
    file: &ConfigFile,
    options: StartOptions,
) -> Outcome<(Arc<Service>, Server)> {
    let config = file.load()?;
    if !config.shares_its_log() {
        return start(&config, options).await;
    }
    let (data_dir, mut server) = (DataDir::lock(&config)?, Server::bind(&config).await?);
    let waiting = Notify::new();
    // Until then it may be about to start, and callers wait in line.
    let refusing = async {
        waiting.notified().await;
        server.stand_by().await
    };
    let lead = tokio::select! {
        lead = Lead::stand_by(&config, data_dir, &waiting) => lead?,
        never = refusing => match never {},
    };
    // An index that was added meanwhile must not be taken for one that was removed.
    let edited = file.load().ok().filter(|edited| config.require_compatible(edited).is_ok());
    let config = edited.unwrap_or(config);
    Ok((Arc::new(Service::start_with(&config, lead, options, Functions::default()).await?), server))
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
        cause = service.lost() => Err(cause.into()),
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
        cause = service.lost() => Err(cause.into()),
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
