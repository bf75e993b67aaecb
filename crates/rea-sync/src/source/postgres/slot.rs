//! The replication slot, which keeps the log from the position that rea last confirmed.

use std::hash::Hasher;
use std::time::{Duration, Instant};

use tokio_postgres::types::PgLsn;

use super::connection::{Connection, explain};
use crate::error::{Error, Result};

/// How long the session of a reader that has just ended may take to let go.
const RELEASE: Duration = Duration::from_secs(3);

const STATE: &str = "
    SELECT active_pid, confirmed_flush_lsn,
        wal_status = 'lost' OR to_jsonb(s) ->> 'invalidation_reason' IS NOT NULL AS is_lost,
        (pg_current_wal_lsn() - restart_lsn)::int8
    FROM pg_replication_slots s WHERE slot_name = $1";

pub(super) struct Slot {
    /// The server's process that is reading it.
    pub reader: Option<i32>,
    confirmed: Option<PgLsn>,
    /// Whether the server has removed log that it needs.
    pub is_lost: bool,
    pub retained_bytes: Option<u64>,
}

impl Slot {
    /// Slots' names are shared by all of a server's databases, and have few letters to choose from.
    pub fn name(deployment: &str, database: &str) -> String {
        let (deployment, mut hasher) = (deployment.to_lowercase(), fnv::FnvHasher::default());
        hasher.write(format!("{deployment} {database}").as_bytes());
        let plain =
            |name: &str| name.to_lowercase().replace(|l: char| !l.is_ascii_alphanumeric(), "_");
        format!(
            "rea_{:.24}_{:.24}_{:08x}",
            plain(&deployment),
            plain(database),
            hasher.finish() as u32
        )
    }

    pub fn create(name: &str) -> String {
        format!("SELECT pg_create_logical_replication_slot('{name}', 'pgoutput')")
    }

    pub fn drop(name: &str) -> String {
        format!("SELECT pg_drop_replication_slot('{name}')")
    }

    pub async fn read(admin: &Connection, name: &str) -> Result<Option<Self>> {
        Ok(admin.rows(STATE, &[&name]).await?.first().map(|row| Self {
            reader: row.get(0),
            confirmed: row.get(1),
            is_lost: row.get::<_, Option<bool>>(2) == Some(true),
            retained_bytes: row.get::<_, Option<i64>>(3).and_then(|bytes| bytes.try_into().ok()),
        }))
    }

    /// Waits until nobody reads it.
    async fn idle(admin: &Connection, name: &str) -> Result<Option<Self>> {
        let began = Instant::now();
        loop {
            let slot = Self::read(admin, name).await?;
            let Some(reader) = slot.as_ref().and_then(|slot| slot.reader) else { return Ok(slot) };
            if began.elapsed() > RELEASE {
                return Err(Error::Blocked(format!(
                    "another rea of this name is following {} (slot {name}, server process {reader}); stop \
                     it, or give this one its own `name` at the top of rea.toml and run `rea setup`",
                    admin.address
                )));
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }

    pub async fn discard(admin: &Connection, name: &str) -> Result<()> {
        if Self::idle(admin, name).await?.is_some() {
            admin.texts(&Self::drop(name)).await?;
        }
        Ok(())
    }

    /// Makes it anew if it is gone or lost, and returns the position from which it has the log.
    pub async fn ready(admin: &Connection, name: &str) -> Result<u64> {
        loop {
            match Self::idle(admin, name).await? {
                Some(Self { confirmed: Some(lsn), is_lost: false, .. }) => return Ok(lsn.into()),
                Some(_) => Self::discard(admin, name).await?,
                None => {
                    tracing::warn!(
                        "the replication slot {name} is missing or has lost its log; making a new one, \
                         which waits for the transactions that are open"
                    );
                    let maker = Connection::open(&admin.address).await?;
                    maker.texts("SET lock_timeout = 0").await?;
                    let made = maker.client.batch_execute(&Self::create(name)).await;
                    made.map_err(|error| explain(&admin.address, &error))?;
                }
            }
        }
    }
}
