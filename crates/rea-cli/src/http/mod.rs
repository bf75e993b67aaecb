//! The HTTP API: where it listens, and how commands find it.

mod access;
mod generations;
mod metrics;
mod parked;
mod routes;

use std::io::{ErrorKind, Write};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rea_sync::{Config, Service};
use tokio::net::TcpListener;

use crate::output::{Outcome, failed};
use access::Access;
pub use generations::{RebuildRequest, RollbackRequest, SwitchBody};
pub use parked::{Affected, MAX_PARKED_PAGE, ParkedPage, Selection, parked_page};
pub use routes::{DEFAULT_HITS, ErrorBody, StatusBody, WaitBody, WaitRequest};

/// Bound, and so holding callers in line, while the service starts.
pub struct Server {
    listener: TcpListener,
    pub address: SocketAddr,
    pub token: String,
    checks_host: bool,
}

fn token_file(config: &Config) -> PathBuf {
    config.data_dir.join("token")
}

/// Says which port was taken, where `listen` leaves that to the system.
fn address_file(config: &Config) -> PathBuf {
    config.data_dir.join("address")
}

pub fn read_token(config: &Config) -> std::io::Result<String> {
    Ok(std::fs::read_to_string(token_file(config))?.trim().into())
}

pub fn find_address(config: &Config) -> Option<SocketAddr> {
    if config.listen.port() != 0 {
        return Some(config.listen);
    }
    std::fs::read_to_string(address_file(config)).ok()?.trim().parse().ok()
}

/// The file is whole or absent, and readable by its owner only.
fn write_private(path: &Path, line: &str) -> Outcome<()> {
    let write = || {
        let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
        writeln!(file, "{line}")?;
        file.as_file().sync_all()?;
        std::io::Result::Ok(file.persist(path)?)
    };
    write()
        .map(drop)
        .map_err(|error| failed(format!("{} cannot be written: {error}", path.display())))
}

/// The token that is there, or a new one on the first start.
pub fn ensure_token(config: &Config) -> Outcome<String> {
    let path = token_file(config);
    let fix = "delete it, and rea writes a new one";
    match read_token(config) {
        Ok(token) if token.len() >= 16 && token.bytes().all(|byte| byte.is_ascii_graphic()) => {
            Ok(token)
        }
        Ok(_) => Err(failed(format!(
            "{} must hold one token of at least 16 plain characters; {fix}",
            path.display()
        ))),
        Err(error) if error.kind() == ErrorKind::NotFound => {
            let mut random = [0; 24];
            getrandom::fill(&mut random)
                .map_err(|error| failed(format!("no token can be drawn: {error}")))?;
            let token: String = random.iter().map(|byte| format!("{byte:02x}")).collect();
            write_private(&path, &token).map(|()| token)
        }
        Err(error) => Err(failed(format!("{} cannot be read: {error}; {fix}", path.display()))),
    }
}

impl Server {
    /// The caller holds the `data_dir`.
    pub async fn bind(config: &Config, token: String) -> Outcome<Self> {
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
        Ok(Self { listener, address, token, checks_host: !config.behind_tls_proxy })
    }

    /// The search page's address. The token is in the fragment, which browsers do not send.
    pub fn page_with_token(&self) -> String {
        format!("http://{}/#token={}", self.address, self.token)
    }

    pub async fn serve(self, service: Arc<Service>) -> Outcome<()> {
        let router = routes::router(
            service,
            Access { token: self.token.into(), checks_host: self.checks_host },
        );
        axum::serve(self.listener, router)
            .await
            .map_err(|error| failed(format!("the HTTP API failed: {error}")))
    }
}
