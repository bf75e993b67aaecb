//! From the log to the bus: live ids ahead of the others, which a rebuild may ration.

use std::sync::Arc;
use std::time::Duration;

use rea_bus::{Bus, Tracked};
use rea_log::{Destination, Record};
use tokio::time::{Instant, timeout_at};

use super::{Building, Dirty, LIVE};
use crate::error::{Error, Result};
use crate::index::Stage;
use crate::sink::Session;

/// A commit of the sink has a large fixed cost, which a load spreads over this long.
const BULK_LINGER: Duration = Duration::from_secs(3);
const RATIONS_PER_SECOND: u32 = 10;

struct Relay<'a> {
    building: &'a Building,
    bus: &'a Bus,
    session: &'a Arc<dyn Session>,
    is_live: bool,
}

impl Building {
    /// Feeds the generation's ids from the log to the bus until `ended`, and keeps what is done by then.
    pub async fn relay<F: Future<Output = ()>>(
        &self,
        bus: &Bus,
        session: &Arc<dyn Session>,
        ended: impl Fn() -> F,
    ) -> Result<()> {
        let (log, topics) = (&self.journal.log, &self.generation.topics);
        let live = Relay { building: self, bus, session, is_live: true };
        let bulk = Relay { is_live: false, ..live };
        tokio::try_join!(
            log.relay(&topics.live_ids, &live, ended()),
            log.relay(&topics.bulk_ids, &bulk, ended())
        )
        .map(drop)
    }
}

impl Destination for Relay<'_> {
    type Error = Error;

    fn max_items(&self) -> u32 {
        self.building.ids_in_flight() as u32
    }

    fn linger(&self) -> Duration {
        if self.is_live { Duration::ZERO } else { BULK_LINGER }
    }

    async fn publish(&self, record: Record) -> Result<Vec<Tracked>> {
        let (generation, topic) = (&self.building.generation, self.building.topic());
        let mut ids = self.building.journal.decode::<Vec<String>>(&record.body)?.into_iter();
        let (mut events, priority) = (Vec::with_capacity(ids.len()), LIVE * u8::from(self.is_live));
        while ids.len() > 0 {
            let rate = generation.duty.borrow().rate.filter(|_| !self.is_live);
            let ration = rate.map_or(usize::MAX, |rate| rate.div_ceil(RATIONS_PER_SECOND) as usize);
            let (began, count) = (Instant::now(), ration.min(ids.len()));
            for id in ids.by_ref().take(count) {
                let dirty = self.bus.event(&topic, Dirty).key(id).priority(priority);
                events.push(dirty.publish_tracked().await?);
            }
            if let Some(rate) = rate {
                let next = began + Duration::from_secs(count as u64) / rate;
                let _ = timeout_at(next, generation.until(|duty| duty.rate != Some(rate))).await;
            }
        }
        Ok(events)
    }

    async fn settle(&self) -> Result<()> {
        let generation = &self.building.generation;
        if let Some(rested) =
            self.session.rests_until().filter(|at| *at > Instant::now().into_std())
        {
            let _ = timeout_at(rested.into(), generation.until_hurried()).await;
        }
        self.session.clone().commit().await?;
        generation.report(Stage::Commit, Ok(()))
    }
}
