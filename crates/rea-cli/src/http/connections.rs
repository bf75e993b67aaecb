//! Accepting connections, and closing those that only take up a socket.

use std::convert::Infallible;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use axum::Router;
use axum::extract::Request;
use axum::serve::Listener;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tokio::sync::OwnedSemaphorePermit;
use tokio::task::JoinSet;

/// Longer than clients keep an idle connection, or their next request could meet its closing.
const IDLE_FOR: Duration = Duration::from_secs(120);

/// A request's connection, with its place among those that a tenant may keep open.
#[derive(Clone, Default)]
pub(super) struct Connection(pub Arc<OnceLock<OwnedSemaphorePermit>>);

/// Dropping it closes its connections, so that none is left with routes that are no longer served.
pub(super) async fn serve(listener: &mut TcpListener, routes: Router) -> Infallible {
    // The usual 1,024 are too few for many tenants' sockets and indexes.
    let _ = rlimit::increase_nofile_limit(u64::MAX);
    let mut open = JoinSet::new();
    loop {
        let (socket, _) = Listener::accept(listener).await;
        let _ = socket.set_nodelay(true);
        let (routes, connection) =
            (TowerToHyperService::new(routes.clone()), Connection::default());
        let answer = service_fn(move |mut request: Request<_>| {
            request.extensions_mut().insert(connection.clone());
            routes.call(request)
        });
        while open.try_join_next().is_some() {}
        open.spawn(
            http1::Builder::new()
                .timer(TokioTimer::new())
                .header_read_timeout(IDLE_FOR)
                .serve_connection(TokioIo::new(socket), answer),
        );
    }
}
