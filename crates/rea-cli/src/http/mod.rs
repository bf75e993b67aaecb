//! The HTTP API: where it listens, and how commands find it.

mod access;
mod connections;
mod generations;
mod metrics;
mod parked;
mod push;
mod read;
mod refusal;
mod reload;
mod routes;
mod status;
mod tokens;

use std::convert::Infallible;
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use axum::Router;
use axum::http::StatusCode;
use rea_sync::{Config, Service, Token};
use tokio::net::TcpListener;
use tokio::sync::{Mutex, watch};

use crate::arguments::ConfigFile;
use crate::edits::Followed;
use crate::output::{Outcome, failed};
pub use generations::{RebuildRequest, RollbackRequest, SwitchBody};
pub use parked::{Affected, MAX_PARKED_PAGE, ParkedPage, Selection, parked_page};
pub use push::{Accepted, BegunLoad, FinishRequest, PushRequest};
pub use read::DEFAULT_HITS;
pub use refusal::ErrorBody;
pub use status::{StatusBody, WaitBody, WaitRequest};
use tokens::{Tokens, write_private};
pub use tokens::{ensure_token, read_token};

/// Bound, and so holding callers in line, while the service starts.
pub struct Server {
    listener: TcpListener,
    pub address: SocketAddr,
    /// The operator's.
    token: Token,
    tokens: Tokens,
}

/// What the routes share.
struct Api {
    service: Arc<Service>,
    tokens: watch::Sender<Tokens>,
    followed: Option<Mutex<Followed>>,
}

/// Says which port was taken, where `listen` leaves that to the system.
fn address_file(config: &Config) -> PathBuf {
    config.data_dir.join("address")
}

pub fn find_address(config: &Config) -> Option<SocketAddr> {
    if config.listen.port() != 0 {
        return Some(config.listen);
    }
    std::fs::read_to_string(address_file(config)).ok()?.trim().parse().ok()
}

impl Server {
    /// The caller holds the `data_dir`.
    pub async fn bind(config: &Config) -> Outcome<Self> {
        let (token, tokens) = (ensure_token(config)?, Tokens::of(config, &Tokens::default())?);
        let unusable = |error: std::io::Error| {
            let listen = config.listen;
            failed(match error.kind() {
                ErrorKind::AddrInUse => format!(
                    "the port of {listen} is in use; stop what listens there, or set another `listen` at the top of rea.toml"
                ),
                _ => format!(
                    "cannot listen on {listen}: {error}; set another `listen` at the top of rea.toml"
                ),
            })
        };
        let listener = TcpListener::bind(config.listen).await.map_err(unusable)?;
        let address = listener.local_addr().map_err(unusable)?;
        write_private(&address_file(config), &address.to_string())?;
        Ok(Self { listener, address, token, tokens })
    }

    /// The search page's address. The token is in the fragment, which browsers do not send.
    pub fn page_with_token(&self) -> String {
        format!("http://{}/#token={}", self.address, self.token.reveal())
    }

    /// Tells callers, and so a load balancer, that the service is another process's.
    pub async fn stand_by(&mut self) -> Infallible {
        let error =
            "this process stands by, or waits for Kafka; its log names the one that captures";
        let refuse = async || refusal::Refusal(StatusCode::SERVICE_UNAVAILABLE, error.into());
        connections::serve(&mut self.listener, Router::new().fallback(refuse)).await
    }

    /// With a `file`, it also has the service follow the edits of that.
    pub async fn serve(mut self, service: Arc<Service>, file: Option<ConfigFile>) -> Infallible {
        // The file may have been edited since it was bound.
        let tokens = Tokens::of(&service.config(), &self.tokens).unwrap_or(self.tokens);
        let followed = file.map(Followed::new).map(Mutex::new);
        let api = Arc::new(Api { service, tokens: watch::Sender::new(tokens), followed });
        let serving = connections::serve(&mut self.listener, routes::router(api.clone()));
        tokio::join!(serving, api.keep_following_file()).0
    }
}
