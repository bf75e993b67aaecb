//! What all of rea's calls over HTTP have in common.

use std::path::PathBuf;
use std::time::Duration;

use reqwest::header::HeaderMap;

use crate::error::{Error, Result};
use crate::tls::{Tls, TlsMode};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) fn client(
    has_tls: bool,
    ca_file: Option<PathBuf>,
    headers: HeaderMap,
) -> Result<reqwest::Client> {
    let mode = if has_tls { TlsMode::VerifyFull } else { TlsMode::Disable };
    // Neither a redirect nor a proxy from the environment may take the credentials elsewhere.
    let client = reqwest::Client::builder()
        .redirect(reqwest::redirect::Policy::none())
        .no_proxy()
        .tls_backend_preconfigured(Tls { mode, ca_file }.client_config()?)
        .default_headers(headers)
        .connect_timeout(CONNECT_TIMEOUT)
        .build();
    client.map_err(|error| Error::Invalid(format!("no HTTP client can be made: {error}")))
}

/// The innermost one, which unlike the error itself does not quote the URL.
pub(crate) fn cause(error: &reqwest::Error) -> String {
    let causes = std::iter::successors(Some(error as &dyn std::error::Error), |e| e.source());
    causes.skip(1).last().map_or("the request failed".into(), ToString::to_string)
}
