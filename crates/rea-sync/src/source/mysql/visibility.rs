//! Reading only what the feed has told of. The binlog shows a commit before readers can see it: for a
//! moment on any server, and for as long as it takes under semi-synchronous replication or on a replica.

use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::connection::{Flavor, Lease, Pool, Session};
use super::gtid::Gtids;
use crate::error::{Error, Result};

/// Below the time that a statement may take.
const WAIT: Duration = Duration::from_secs(10);
const BEGIN: &str = "START TRANSACTION WITH CONSISTENT SNAPSHOT, READ ONLY";

/// A binlog file's number, and an offset in it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Coordinates(pub u64, pub u64);

impl Coordinates {
    pub fn new(file: &str, offset: u64) -> Option<Self> {
        Some(Self(file.rsplit_once('.')?.1.parse().ok()?, offset))
    }
}

pub(super) struct Told {
    /// As `Session::server` names it. A `read_url` may lead there too.
    primary: String,
    mark: Mutex<Mark>,
}

#[derive(Clone, Default)]
struct Mark {
    /// Rises with each telling.
    version: u64,
    gtids: Gtids,
    /// Within the last of them, or after it.
    coordinates: Coordinates,
}

impl Told {
    pub fn new(primary: &Session) -> Self {
        Self { primary: primary.server.clone(), mark: Mutex::default() }
    }

    pub fn add(&self, gtids: &Gtids, coordinates: Coordinates) {
        let mut mark = self.mark();
        mark.version += 1;
        mark.gtids.add_all(gtids);
        mark.coordinates = mark.coordinates.max(coordinates);
    }

    /// What `add` has been given, if anything.
    pub fn all(&self) -> Option<(Gtids, Coordinates)> {
        let mark = self.mark();
        (mark.version > 0).then(|| (mark.gtids.clone(), mark.coordinates))
    }

    pub fn gtids(&self) -> String {
        self.mark().gtids.to_string()
    }

    fn mark(&self) -> MutexGuard<'_, Mark> {
        crate::lock(&self.mark)
    }

    /// A session in a transaction that sees all that was told. It mostly takes one round trip.
    pub async fn snapshot(&self, pool: &Pool) -> Result<Lease> {
        let (mark, began) = (self.mark().clone(), Instant::now());
        let begin = |session: &Session| mark.begin(session, session.server == self.primary);
        let (mut lease, mut answer) = pool.lease(begin).await?;
        while lease.session.sees < mark.version && !mark.is_seen(&answer) {
            if began.elapsed() >= WAIT {
                let fix = match lease.session.server == self.primary {
                    true => "a semi-synchronous replica may be holding them up",
                    false => "check that it replicates from the source's `url`",
                };
                return Err(Error::Transient(format!(
                    "{} does not yet show commits that the binlog has; {fix}",
                    pool.address
                )));
            }
            tokio::time::sleep((began.elapsed() / 4).min(WAIT / 100)).await;
            answer = lease.session.rows(&begin(&lease.session)).await?;
        }
        lease.session.sees = lease.session.sees.max(mark.version);
        Ok(lease)
    }
}

impl Mark {
    /// Statements whose rows are names and values.
    fn begin(&self, session: &Session, is_primary: bool) -> String {
        let (gtids, seconds) = (&self.gtids, WAIT.as_secs());
        let function = match session.flavor {
            _ if session.sees >= self.version => return BEGIN.into(),
            Flavor::Mysql => "WAIT_FOR_EXECUTED_GTID_SET",
            Flavor::Mariadb if !is_primary => "MASTER_GTID_WAIT",
            // It cannot wait for its own GTIDs, but it says where in the binlog a snapshot is.
            Flavor::Mariadb => {
                return format!("{BEGIN}; SHOW SESSION STATUS LIKE 'Binlog\\_snapshot\\_%'");
            }
        };
        format!("SELECT 'late', {function}('{gtids}', {seconds}); {BEGIN}")
    }

    fn is_seen(&self, answer: &[(String, String)]) -> bool {
        match answer {
            [(_, late)] => late == "0",
            [(_, file), (_, offset)] => {
                let seen = offset.parse().ok().and_then(|offset| Coordinates::new(file, offset));
                seen.is_some_and(|seen| seen >= self.coordinates)
            }
            _ => false,
        }
    }
}

/// Ends a snapshot, and keeps its session if that goes well.
pub(super) async fn release(pool: &Pool, mut lease: Lease) {
    if lease.session.run("COMMIT").await.is_ok() {
        pool.give_back(lease);
    }
}
