//! The tokens: where they are kept, and whom each stands for.

use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use rea_sync::{Config, TenantConfig, Token};
use subtle::ConstantTimeEq;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::connections::Connection;
use crate::output::{Outcome, failed};

/// Each takes a socket, of which the process has only so many.
const REQUESTS_AT_ONCE: usize = 128;
const KEPT_CONNECTIONS: usize = 128;

/// Whom a token stands for.
#[derive(Clone)]
pub(super) struct Caller {
    pub tenant: Option<Arc<Tenant>>,
    pub may_write: bool,
}

/// What a tenant's requests draw on.
pub(super) struct Tenant {
    pub config: TenantConfig,
    rate: DefaultDirectRateLimiter,
    requests: Arc<Semaphore>,
    connections: Arc<Semaphore>,
}

#[derive(Default)]
pub(super) struct Tokens(Vec<(Token, Caller)>);

impl Tenant {
    fn new(config: &TenantConfig) -> Arc<Self> {
        Arc::new(Self {
            config: config.clone(),
            rate: RateLimiter::direct(Quota::per_second(config.requests_per_second)),
            requests: Arc::new(Semaphore::new(REQUESTS_AT_ONCE)),
            connections: Arc::new(Semaphore::new(KEPT_CONNECTIONS)),
        })
    }

    /// Whether this connection may stay open after its request.
    pub fn may_keep(&self, Connection(place): &Connection) -> bool {
        place.get().is_some()
            || self
                .connections
                .clone()
                .try_acquire_owned()
                .is_ok_and(|free| place.set(free).is_ok())
    }

    /// A place for one more request, or the budget that has none.
    pub fn admit(&self) -> Result<OwnedSemaphorePermit, String> {
        let TenantConfig { name, requests_per_second, .. } = &self.config;
        let over = |budget: String| format!("tenant `{name}` may {budget}; send this again later");
        self.rate
            .check()
            .map_err(|_| over(format!("make {requests_per_second} requests a second")))?;
        let place = self.requests.clone().try_acquire_owned();
        place.map_err(|_| over(format!("have {REQUESTS_AT_ONCE} requests under way")))
    }
}

impl Tokens {
    /// Writes those that the file leaves to rea, if they are not there yet. A tenant that was not
    /// edited goes on with what it has spent `before`.
    pub fn of(config: &Config, before: &Self) -> Outcome<Self> {
        let mut all = Vec::new();
        let mut add = |tenant: Option<Arc<Tenant>>, token, read_token: &Option<Token>| {
            all.push((token, Caller { tenant: tenant.clone(), may_write: true }));
            all.extend(read_token.clone().map(|it| (it, Caller { tenant, may_write: false })));
        };
        add(None, ensure_token(config)?, &config.read_token);
        for own in &config.tenants {
            let mut known = before.0.iter().filter_map(|(_, caller)| caller.tenant.clone());
            let tenant = known.find(|it| it.config == *own).unwrap_or_else(|| Tenant::new(own));
            let file = config.data_dir.join("tokens").join(&own.name);
            add(
                Some(tenant),
                own.token.clone().map_or_else(|| ensure(&file), Ok)?,
                &own.read_token,
            );
        }
        if all.iter().enumerate().any(|(nth, (own, _))| all[..nth].iter().any(|(it, _)| it == own))
        {
            return Err(failed("a token in the data_dir is also another's; give each its own"));
        }
        Ok(Self(all))
    }

    pub fn caller(&self, sent: &str) -> Option<Caller> {
        let is_sent = |token: &Token| token.reveal().as_bytes().ct_eq(sent.as_bytes()).into();
        self.0.iter().find(|(token, _)| is_sent(token)).map(|(_, caller)| caller.clone())
    }
}

fn token_file(config: &Config) -> PathBuf {
    config.data_dir.join("token")
}

/// The operator's.
pub fn read_token(config: &Config) -> std::io::Result<String> {
    match &config.token {
        Some(token) => Ok(token.reveal().into()),
        None => Ok(std::fs::read_to_string(token_file(config))?.trim().into()),
    }
}

/// The operator's token that is there, or a new one on the first start.
pub fn ensure_token(config: &Config) -> Outcome<Token> {
    config.token.clone().map_or_else(|| ensure(&token_file(config)), Ok)
}

fn ensure(path: &Path) -> Outcome<Token> {
    let unusable = |problem: String| {
        failed(format!("{} {problem}; delete it, and rea writes a new one", path.display()))
    };
    let text = match std::fs::read_to_string(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            let mut random = [0; 24];
            getrandom::fill(&mut random)
                .map_err(|error| failed(format!("no token can be drawn: {error}")))?;
            let text: String = random.iter().map(|byte| format!("{byte:02x}")).collect();
            write_private(path, &text).map(|()| text)?
        }
        read => read.map_err(|error| unusable(format!("cannot be read: {error}")))?,
    };
    Token::new(&text)
        .ok_or_else(|| unusable("must hold one token of at least 16 plain characters".into()))
}

/// The file is whole or absent, and readable by its owner only.
pub(super) fn write_private(path: &Path, line: &str) -> Outcome<()> {
    let write = || {
        let folder = path.parent().unwrap_or(path);
        std::fs::create_dir_all(folder)?;
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        writeln!(file, "{line}")?;
        file.as_file().sync_all()?;
        std::io::Result::Ok(file.persist(path)?)
    };
    write()
        .map(drop)
        .map_err(|error| failed(format!("{} cannot be written: {error}", path.display())))
}
