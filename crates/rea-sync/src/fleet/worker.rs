//! A worker's life: it takes its share of the partitions, does their jobs, and says that it is there.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures::future::{OptionFuture, join_all, try_join_all};
use futures::{StreamExt, stream};
use rea_log::kafka::{Cluster, Place};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout};

use super::members::Members;
use super::protocol::{self, BEAT, Beat, Job, Reply, Topics};
use super::workshop::Workshop;
use super::{News, own_name};
use crate::config::Config;
use crate::error::{Error, Result};

/// An index whose topics take longer to be found is not waited for.
const PROMPTLY: Duration = Duration::from_secs(3);
const LOOKS_AT_ONCE: usize = 8;

/// Reads and writes documents for a [`Service`](crate::Service) that [uses workers](crate::StartOptions).
/// Any number can run, and each can be killed or frozen at any time. It keeps nothing on disk.
pub struct Worker {
    station: Arc<Station>,
    tasks: JoinSet<Infallible>,
}

struct Station {
    cluster: Arc<dyn Cluster>,
    topics: Topics,
    new_partitions: u32,
    workshop: watch::Sender<Arc<Workshop>>,
    /// What it says next. A change that is announced is said at once.
    beat: watch::Sender<Beat>,
    /// Its place among the workers that it has heard, once it has listened for long enough.
    share: watch::Sender<Option<(u32, u32)>>,
}

impl Worker {
    /// It needs a tokio runtime, and waits out any server's absence.
    pub fn start(config: &Config) -> Result<Self> {
        let kafka = config.kafka.as_ref().ok_or_else(no_kafka)?;
        let workshop = Workshop::new(config)?;
        workshop.require_work()?;
        let station = Arc::new(Station {
            cluster: kafka.connect()?,
            topics: Topics::of(config),
            new_partitions: kafka.new_partitions(),
            workshop: watch::Sender::new(workshop.into()),
            beat: watch::Sender::new(Beat {
                worker: fastrand::u64(..),
                tenure: fastrand::u64(..),
                name: own_name(),
                ..Beat::default()
            }),
            share: watch::Sender::new(None),
        });
        let mut tasks = JoinSet::new();
        tasks.spawn(keep(station.clone(), Station::listen));
        tasks.spawn(keep(station.clone(), Station::beat));
        tasks.spawn(keep(station.clone(), Station::work));
        Ok(Self { station, tasks })
    }

    /// The configuration that is in force.
    pub fn config(&self) -> Arc<Config> {
        self.station.workshop.borrow().config.clone()
    }

    /// Goes on under an edited configuration. After an error nothing has changed.
    pub fn reconfigure(&self, config: &Config) -> Result<()> {
        self.config().require_compatible(config)?;
        self.station.workshop.send_replace(Workshop::new(config)?.into());
        Ok(())
    }

    /// Leaves its partitions to the others at once. Its unfinished jobs are made again.
    pub async fn stop(mut self) {
        self.tasks.shutdown().await;
        let Station { cluster, topics, beat, .. } = &*self.station;
        let last = Beat { is_leaving: true, ..beat.borrow().clone() };
        // If this is lost, they notice its silence.
        let _ = timeout(BEAT, protocol::send(&**cluster, &topics.workers, 0, &last)).await;
    }
}

pub(crate) fn no_kafka() -> Error {
    Error::Invalid("roles need a log that processes can share; add [log] with a line such as kafka = \"localhost:9092\"".into())
}

async fn keep<F: Future<Output = Result<Infallible>>>(
    station: Arc<Station>,
    task: impl Fn(Arc<Station>) -> F,
) -> Infallible {
    let news = News::default();
    loop {
        let Err(error) = task(station.clone()).await;
        news.warn_and_wait(error).await;
    }
}

impl Station {
    /// For the next beat that is due.
    fn note_quietly(&self, change: impl FnOnce(&mut Beat)) {
        self.beat.send_if_modified(|beat| {
            change(beat);
            false
        });
    }

    async fn listen(self: Arc<Self>) -> Result<Infallible> {
        let (Topics { prefix, workers, answers }, cluster) = (&self.topics, &*self.cluster);
        protocol::ensure(cluster, answers, 1).await?;
        protocol::ensure(cluster, workers, 1).await?;
        let reader = cluster.read(prefix, &[protocol::end_of(cluster, workers, 0).await?])?;
        let (own, mut members, mut own_beats) = (self.beat.borrow().worker, Members::default(), 0);
        loop {
            let Some(beat) = protocol::read::<Beat>(&reader.next().await?) else { continue };
            let (is_own, is_known) = (beat.worker == own, members.has(beat.worker));
            members.hear(beat, Instant::now());
            own_beats += u32::from(is_own);
            if is_own {
                // Only now, since while Kafka is away nobody is heard.
                members.forget_silent(Instant::now());
            } else if !is_known {
                self.beat.send_modify(|_| {});
            }
            // By its second beat, it has heard those who answered its first.
            let share = (own_beats >= 2).then(|| members.share_of(own));
            self.share.send_if_modified(|known| {
                share.is_some() && std::mem::replace(known, share) != share
            });
        }
    }

    async fn beat(self: Arc<Self>) -> Result<Infallible> {
        let mut beats = self.beat.subscribe();
        protocol::ensure(&*self.cluster, &self.topics.workers, 1).await?;
        loop {
            let beat = beats.borrow_and_update().clone();
            protocol::send(&*self.cluster, &self.topics.workers, 0, &beat).await?;
            let _ =
                timeout(if beat.share.is_some() { BEAT } else { BEAT / 4 }, beats.changed()).await;
        }
    }

    async fn work(self: Arc<Self>) -> Result<Infallible> {
        let (mut shares, mut workshops) = (self.share.subscribe(), self.workshop.subscribe());
        loop {
            let (share, workshop) =
                (*shares.borrow_and_update(), workshops.borrow_and_update().clone());
            tokio::select! {
                Some(never) = OptionFuture::from(share.map(|share| self.serve(share, &workshop))) => match never {},
                _ = shares.changed() => {}
                _ = workshops.changed() => {}
            }
            self.beat.send_modify(|beat| {
                (beat.tenure, beat.share) = (fastrand::u64(..), None);
                beat.indexes.clear();
                beat.jobs.clear();
            });
        }
    }

    /// The ends of its partitions of an index's topics.
    async fn places(&self, index: &str, (nth, of): (u32, u32)) -> Result<Vec<Place>> {
        let (cluster, mut places) = (&*self.cluster, Vec::new());
        for topic in [true, false].map(|is_live| self.topics.jobs(index, is_live)) {
            let own = (nth..protocol::ensure(cluster, &topic, self.new_partitions).await?)
                .step_by(of as usize);
            places.extend(
                try_join_all(own.map(|partition| protocol::end_of(cluster, &topic, partition)))
                    .await?,
            );
        }
        Ok(places)
    }

    /// One tenure. Its indexes share a reader, but for those that have had trouble: an error of a reader
    /// does not say whose it is, and must not stop the others again and again.
    async fn serve(self: &Arc<Self>, share: (u32, u32), workshop: &Arc<Workshop>) -> Infallible {
        let look = |index| async move {
            (index, timeout(PROMPTLY, self.places(index, share)).await.ok().and_then(Result::ok))
        };
        let looks = Vec::from_iter(workshop.indexes().map(look));
        let found: BTreeMap<_, _> =
            stream::iter(looks).buffer_unordered(LOOKS_AT_ONCE).collect().await;
        let (prompt, late): (Vec<_>, Vec<_>) =
            found.keys().copied().partition(|index| found[index].is_some());
        let places = Vec::from_iter(found.into_values().flatten().flatten());
        self.note_quietly(|beat| beat.share = Some(share));
        tracing::info!("working as number {} of {} workers", share.0 + 1, share.1);
        let apart = |indexes: &[&str]| {
            join_all(
                indexes.iter().map(|index| self.serve_apart(index.to_string(), share, workshop)),
            )
        };
        let together = async {
            let Err(error) = self.read(&prompt, &places, workshop).await;
            tracing::warn!("{error}; each index is read apart from now on");
            apart(&prompt).await
        };
        tokio::join!(together, apart(&late));
        std::future::pending().await
    }

    async fn serve_apart(
        self: &Arc<Self>,
        index: String,
        share: (u32, u32),
        workshop: &Arc<Workshop>,
    ) -> Infallible {
        let news = News::default();
        loop {
            let Err(error) =
                async { self.read(&[&index], &self.places(&index, share).await?, workshop).await }
                    .await;
            news.warn_and_wait(format!("index `{index}` is left out: {error}")).await;
        }
    }

    /// Does the jobs that come from these places on.
    async fn read(
        self: &Arc<Self>,
        indexes: &[&str],
        from: &[Place],
        workshop: &Arc<Workshop>,
    ) -> Result<Infallible> {
        let (reader, tenure) =
            (self.cluster.read(&self.topics.prefix, from)?, self.beat.borrow().tenure);
        self.beat
            .send_modify(|beat| beat.indexes.extend(indexes.iter().map(|index| index.to_string())));
        let mut jobs = JoinSet::new();
        let error = loop {
            let job = match reader.next().await {
                Ok(message) => protocol::read::<Job>(&message),
                Err(error) => break error,
            };
            while jobs.try_join_next().is_some() {}
            // They wait their turn apart from the reader, so that no index holds up another.
            if let Some(job) = job.filter(|job| job.tenure == tenure) {
                jobs.spawn(answer(Held::new(self, job.number), workshop.clone(), job));
            }
        };
        self.beat
            .send_modify(|beat| beat.indexes.retain(|index| !indexes.contains(&index.as_str())));
        Err(error.into())
    }
}

/// Has the beats name a job. However that ends, one that is no longer named is made again.
struct Held(Arc<Station>, u64);

impl Held {
    fn new(station: &Arc<Station>, job: u64) -> Self {
        station.note_quietly(|beat| _ = beat.jobs.insert(job));
        Self(station.clone(), job)
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.0.note_quietly(|beat| _ = beat.jobs.remove(&self.1));
    }
}

async fn answer(held: Held, workshop: Arc<Workshop>, job: Job) {
    let (Held(station, _), reply) =
        (&held, Reply { job: job.number, answer: workshop.carry_out(job).await });
    let _ = protocol::send(&*station.cluster, &station.topics.answers, 0, &reply).await;
}
