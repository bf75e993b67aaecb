//! Reading only what the feed has told of. The binlog shows a commit before readers can see it: for a
//! moment on any server, and for as long as it takes under semi-synchronous replication or on a replica.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::connection::{Flavor, Lease, Pool, Session};
use super::gtid::Gtids;
use crate::error::{Error, Result};

/// Below the time that a statement may take.
const WAIT: Duration = Duration::from_secs(10);
const BEGIN: &str = "START TRANSACTION WITH CONSISTENT SNAPSHOT, READ ONLY";

/// A binlog file's number, and an offset in it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Coordinates(pub u64, pub u64);

impl Coordinates {
    pub fn new(file: &str, offset: u64) -> Self {
        Self(file.rsplit('.').next().and_then(|number| number.parse().ok()).unwrap_or(0), offset)
    }
}

#[derive(Default)]
pub(super) struct Told(Mutex<Mark>);

#[derive(Clone, Default)]
struct Mark {
    /// Rises with each telling.
    version: u64,
    gtids: Gtids,
    /// Within the last of them, or after it.
    coordinates: Coordinates,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Primary,
    Replica,
}

impl Told {
    pub fn add(&self, gtids: &Gtids, coordinates: Coordinates) {
        let mut mark = self.mark();
        mark.version += 1;
        mark.gtids.add_all(gtids);
        mark.coordinates = mark.coordinates.max(coordinates);
    }

    fn mark(&self) -> MutexGuard<'_, Mark> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A session in a transaction that sees all that was told. It mostly takes one round trip.
    pub async fn snapshot(&self, pool: &Pool, role: Role) -> Result<Lease> {
        let (mark, began) = (self.mark().clone(), Instant::now());
        let (mut lease, mut answer) = pool.lease(|session| mark.begin(session, role)).await?;
        while lease.session.sees < mark.version && !mark.is_seen(&answer) {
            if began.elapsed() >= WAIT {
                let fix = match role {
                    Role::Primary => "a semi-synchronous replica may be holding them up",
                    Role::Replica => "check that it replicates from the source's `url`",
                };
                return Err(Error::Transient(format!(
                    "{} does not yet show commits that the binlog has; {fix}",
                    pool.address
                )));
            }
            tokio::time::sleep((began.elapsed() / 4).min(WAIT / 100)).await;
            answer = lease.session.rows(&mark.begin(&lease.session, role)).await?;
        }
        lease.session.sees = lease.session.sees.max(mark.version);
        Ok(lease)
    }
}

impl Mark {
    /// Statements whose rows are names and values.
    fn begin(&self, session: &Session, role: Role) -> String {
        let (gtids, seconds) = (&self.gtids, WAIT.as_secs());
        let function = match (session.flavor, role) {
            _ if session.sees >= self.version => return BEGIN.into(),
            (Flavor::Mysql, _) => "WAIT_FOR_EXECUTED_GTID_SET",
            (Flavor::Mariadb, Role::Replica) => "MASTER_GTID_WAIT",
            // It cannot wait for its own GTIDs, but it says where in the binlog a snapshot is.
            (Flavor::Mariadb, Role::Primary) => {
                return format!("{BEGIN}; SHOW SESSION STATUS LIKE 'Binlog\\_snapshot\\_%'");
            }
        };
        format!("SELECT 'late', {function}('{gtids}', {seconds}); {BEGIN}")
    }

    fn is_seen(&self, answer: &[(String, String)]) -> bool {
        match answer {
            [(_, late)] => late == "0",
            [(_, file), (_, offset)] => offset
                .parse()
                .is_ok_and(|offset| Coordinates::new(file, offset) >= self.coordinates),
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
