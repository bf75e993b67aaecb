//! From the log to the bus: live ids ahead of the others, which a rebuild may ration.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rea_bus::Bus;
use rea_log::{Amount, Destination, Record, all_handled};
use tokio::time::{Instant, timeout_at};

use super::{Building, Dirty, LIVE};
use crate::error::{Error, Result};
use crate::index::{Origin, Stage};
use crate::journal::{Work, age};
use crate::lock;
use crate::sink::Session;

/// A commit of the sink has a large fixed cost, which a load spreads over this long.
const BULK_LINGER: Duration = Duration::from_secs(3);
/// Pushed documents that come this far ahead of the sink are as good as a load.
const FLOOD_BYTES: u64 = 8 << 20;
const RATIONS_PER_SECOND: u32 = 10;
/// A generation that nobody reads takes its live changes together, this often.
const UNREAD_TICK: Duration = Duration::from_millis(250);
/// Beside a rebuild or a verification, so does the one that is read: one by one they would take most of the machine.
const BUSY_TICK: Duration = Duration::from_millis(30);
/// After a crash, this many documents may come again.
const MAX_UNACKNOWLEDGED: u64 = 262_144;

struct Relay<'a> {
    building: &'a Building,
    bus: &'a Bus,
    session: &'a Arc<dyn Session>,
    is_live: bool,
    /// By id, how many of its next records are followed by one that may have been written already.
    superseded: Mutex<HashMap<String, u32>>,
    settled: Mutex<Instant>,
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
        let run = async |topic: &str, is_live| {
            let (superseded, settled) =
                (self.superseded(topic, is_live).await?.into(), Instant::now().into());
            log.relay(
                topic,
                &Relay { building: self, bus, session, is_live, superseded, settled },
                ended(),
            )
            .await
        };
        tokio::try_join!(run(&topics.live_ids, true), run(&topics.bulk_ids, false)).map(drop)
    }

    fn max_unacknowledged(&self) -> Option<u64> {
        (self.generation.origin() != Origin::Tables).then_some(MAX_UNACKNOWLEDGED)
    }

    /// Writing a pushed document again would take it back, if a later one was written before a crash.
    async fn superseded(&self, topic: &str, is_live: bool) -> Result<HashMap<String, u32>> {
        const PAGE: Amount = Amount { items: u64::MAX, bytes: 1 << 20 };
        let (mut later, mut after, mut items) = (HashMap::<String, u32>::new(), 0, 0);
        while self.max_unacknowledged().is_some_and(|most| items < most) {
            let entries = self.journal.log.read(topic, after, PAGE).await?;
            let Some(last) = entries.last() else { break };
            after = last.number;
            for entry in entries {
                items += entry.record.items;
                let events = self.events(&entry.record, is_live)?.into_iter();
                for (id, _) in events.filter(|(_, dirty)| self.supersedes(dirty)) {
                    later.entry(id.into()).and_modify(|count| *count += 1).or_insert(0);
                }
            }
        }
        Ok(later.into_iter().filter(|(_, count)| *count > 0).collect())
    }

    fn supersedes(&self, dirty: &Dirty) -> bool {
        !matches!(dirty, Dirty::Build) || !self.is_pushed()
    }

    fn events<'a>(&self, record: &'a Record, is_live: bool) -> Result<Vec<(&'a str, Dirty)>> {
        let given = if is_live { Dirty::Given } else { Dirty::Dumped };
        Ok(match self.journal.decode(&record.body)? {
            Work::Ids(ids) => ids.into_iter().map(|id| (id, Dirty::Build)).collect(),
            Work::Documents(all) => {
                all.into_iter().map(|(id, json)| (id, given(json.map(Arc::from)))).collect()
            }
        })
    }
}

impl Relay<'_> {
    fn is_unread(&self) -> bool {
        self.is_live && !self.building.generation.duty.borrow().is_serving
    }

    fn tick(&self) -> Option<Duration> {
        let is_busy = self.is_live && !self.building.generation.busy.is_closed();
        self.is_unread().then_some(UNREAD_TICK).or(is_busy.then_some(BUSY_TICK))
    }

    fn drop_superseded(&self, events: &mut Vec<(&str, Dirty)>) {
        let mut superseded = lock(&self.superseded);
        events.retain(|(id, dirty)| {
            let Some(count) = superseded.get_mut(*id).filter(|_| self.building.supersedes(dirty))
            else {
                return true;
            };
            *count -= 1;
            if *count == 0 {
                superseded.remove(*id);
            }
            false
        });
    }
}

impl Destination for Relay<'_> {
    type Error = Error;

    fn max_unhandled(&self) -> Amount {
        let bytes = self.building.generation.config.share.memory / 16;
        Amount { items: self.building.ids_in_flight() as u64, bytes }
    }

    fn max_unacknowledged(&self) -> Option<u64> {
        self.building.max_unacknowledged()
    }

    fn linger(&self) -> Duration {
        let (log, topics) = (&self.building.journal.log, &self.building.generation.topics);
        let is_flood = self.max_unacknowledged().is_some()
            && log.total(&[&topics.live_ids]).bytes > FLOOD_BYTES;
        if self.is_live && !is_flood { Duration::ZERO } else { BULK_LINGER }
    }

    async fn publish(&self, record: Record) -> Result<impl Future<Output = bool> + Send> {
        let generation = &self.building.generation;
        if let Some(tick) = self.tick() {
            let micros = tick.as_micros() as u64;
            let wait = tick.saturating_sub(age(record.origin / micros * micros));
            // Origins are ahead of a clock that was set back.
            if !wait.is_zero() && !age(record.origin).is_zero() {
                let _ = tokio::time::timeout(wait, generation.until_hurried()).await;
            }
        }
        let mut events = self.building.events(&record, self.is_live)?;
        self.drop_superseded(&mut events);
        let (mut tracked, priority) =
            (Vec::with_capacity(events.len()), LIVE * u8::from(self.is_live));
        let mut events = events.into_iter();
        while events.len() > 0 {
            let rate = generation.duty.borrow().rate.filter(|_| !self.is_live);
            let ration = rate.map_or(usize::MAX, |rate| rate.div_ceil(RATIONS_PER_SECOND) as usize);
            let (began, count) = (Instant::now(), ration.min(events.len()));
            for (id, dirty) in events.by_ref().take(count) {
                let event =
                    self.bus.event(self.building.topic_of(id), dirty).key(id).priority(priority);
                tracked.push(event.publish_tracked().await?);
            }
            if let Some(rate) = rate {
                let next = began + Duration::from_secs(count as u64) / rate;
                let _ = timeout_at(next, generation.until(|duty| duty.rate != Some(rate))).await;
            }
        }
        Ok(all_handled(tracked))
    }

    async fn settle(&self) -> Result<()> {
        let generation = &self.building.generation;
        let is_unread = self.is_unread() && generation.origin() == Origin::Tables;
        let unread_rest = is_unread.then(|| *lock(&self.settled) + BULK_LINGER);
        let rested = self.session.rests_until().map(Instant::from_std).max(unread_rest);
        if let Some(rested) = rested.filter(|at| *at > Instant::now()) {
            let _ = timeout_at(rested, generation.until_hurried()).await;
        }
        self.session.clone().commit().await?;
        *lock(&self.settled) = Instant::now();
        generation.report(Stage::Commit, Ok(()))
    }
}
