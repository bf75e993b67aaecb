//! A session beside the binlog's. It holds the deployment's lock, and notices a reset of the binlog.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::hash::Hasher;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Mutex;

use super::connection::Session;
use super::gtid::Gtids;
use crate::config::Address;
use crate::error::{Error, Result};

const ROUND: Duration = Duration::from_secs(3);
/// The server ends a session that is silent for this long, which frees the lock of a process that was cut off.
const SILENCE_SECONDS: u32 = 30;
/// Enough for the server to see that the last holder has gone.
const LOCK_WAIT_SECONDS: u32 = 2;

/// By server and lock, the session with which this process last held it.
static OWN_SESSIONS: std::sync::Mutex<BTreeMap<(String, String), u32>> =
    std::sync::Mutex::new(BTreeMap::new());

pub(super) struct Watchman(Mutex<(Session, Gtids)>);

impl Watchman {
    /// With a deployment's name, it keeps other processes of that name from following `database`.
    pub async fn post(
        address: &Arc<Address>,
        database: &str,
        deployment: Option<&str>,
    ) -> Result<Self> {
        let mut session = Session::open(address).await?;
        session.run(&format!("SET wait_timeout = {SILENCE_SECONDS}")).await?;
        if let Some(deployment) = deployment {
            claim(&mut session, database, deployment).await?;
        }
        Ok(Self(Mutex::new((session, Gtids::default()))))
    }

    /// All that the server has committed.
    pub async fn committed(&self) -> Result<Gtids> {
        let (session, last) = &mut *self.0.lock().await;
        let now = Gtids::committed(session).await?;
        if !now.covers(last) {
            return Err(Error::Transient(format!("the binlog of {} was reset", session.address)));
        }
        last.clone_from(&now);
        Ok(now)
    }

    pub async fn patrol(&self) -> Result<Infallible> {
        loop {
            tokio::time::sleep(ROUND).await;
            self.committed().await?;
        }
    }
}

/// A lock's name is server-wide, and 64 letters at most.
fn lock_name(database: &str, deployment: &str) -> String {
    let mut hash = fnv::FnvHasher::default();
    hash.write([database, deployment].join("\0").as_bytes());
    format!("rea_{:016x}", hash.finish())
}

pub(super) async fn evict(address: &Arc<Address>, database: &str, deployment: &str) -> Result<()> {
    let mut session = Session::open(address).await?;
    let query = format!("SELECT IS_USED_LOCK('{}')", lock_name(database, deployment));
    match session.value::<Option<u32>>(&query).await? {
        Some(holder) => session.run(&format!("KILL {holder}")).await,
        None => Ok(()),
    }
}

async fn claim(session: &mut Session, database: &str, deployment: &str) -> Result<()> {
    let lock = lock_name(database, deployment);
    let query = format!("SELECT GET_LOCK('{lock}', {LOCK_WAIT_SECONDS}), IS_USED_LOCK('{lock}')");
    let (is_taken, holder): (Option<bool>, Option<u32>) = session.value(&query).await?;
    let (address, mut own) = (&session.address, crate::lock(&OWN_SESSIONS));
    let key = (address.to_string(), lock);
    match holder {
        _ if is_taken == Some(true) => {
            own.insert(key, session.connection.id());
            Ok(())
        }
        Some(holder) if own.get(&key) != Some(&holder) => Err(Error::Blocked(format!(
            "another rea named `{deployment}` is already following {address}, as connection {holder}; stop it, \
             or give this one another `name`"
        ))),
        _ => Err(Error::Transient(format!(
            "{address} has yet to notice that rea's last connection is gone"
        ))),
    }
}
