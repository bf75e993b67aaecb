//! A worker's life: it takes its share of the partitions, does their jobs, and says that it is there.

use std::collections::{BTreeMap, HashMap};
use std::convert::Infallible;
use std::sync::Arc;

use futures::future::try_join_all;
use rea_log::kafka::{Cluster, Place};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use super::members::Members;
use super::protocol::{self, BEAT, Beat, Job, Reply, Tenure, Topics};
use super::workshop::Workshop;
use super::{News, own_name};
use crate::config::Config;
use crate::error::{Error, Result};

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
            let ended = tokio::select! {
                Some(ended) = async { Some(self.serve(share?, &workshop).await) } => ended,
                _ = shares.changed() => Ok(()),
                _ = workshops.changed() => Ok(()),
            };
            self.beat.send_modify(|beat| {
                (beat.tenure, beat.share) = (fastrand::u64(..), None);
                beat.jobs.clear();
            });
            ended?;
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

    /// One tenure. It returns when an index that it had to leave out can be taken.
    async fn serve(self: &Arc<Self>, share: (u32, u32), workshop: &Arc<Workshop>) -> Result<()> {
        let (mut places, mut left_out) = (HashMap::new(), BTreeMap::new());
        for index in workshop.indexes() {
            match self.places(index, share).await {
                Ok(own) => _ = places.insert(index.to_owned(), own),
                // Kafka is there, so it is this index's own trouble.
                Err(error) => {
                    _ = left_out.insert(
                        self.cluster.partitions(&self.topics.workers).await.map(|_| index)?,
                        error,
                    )
                }
            }
        }
        left_out.iter().for_each(|(index, error)| {
            tracing::warn!("index `{index}` is left out for now: {error}")
        });
        let reader = self
            .cluster
            .read(&self.topics.prefix, &Vec::from_iter(places.values().flatten().cloned()))?;
        let tenure: Tenure = fastrand::u64(..);
        self.beat.send_modify(|beat| {
            (beat.tenure, beat.share, beat.indexes) =
                (tenure, Some(share), places.into_keys().collect());
        });
        tracing::info!("working as number {} of {} workers", share.0 + 1, share.1);
        let mut jobs = JoinSet::new();
        let working = async {
            loop {
                let job = protocol::read::<Job>(&reader.next().await?);
                while jobs.try_join_next().is_some() {}
                // They wait their turn apart from the reader, so that no index holds up another.
                if let Some(job) =
                    job.filter(|job| job.tenure == tenure && self.hold(job.number, true))
                {
                    jobs.spawn(self.clone().answer(workshop.clone(), job));
                }
            }
        };
        let mended = async {
            for index in left_out.keys().cycle() {
                sleep(5 * BEAT).await;
                if self.places(index, share).await.is_ok() {
                    return;
                }
            }
            std::future::pending().await
        };
        tokio::select! {
            failed = working => failed,
            () = mended => Ok(()),
        }
    }

    /// Adds a job to those that its beats name, or takes one out. Returns whether that was a change.
    fn hold(&self, job: u64, holds: bool) -> bool {
        let mut is_change = false;
        self.beat.send_if_modified(|beat| {
            is_change = if holds { beat.jobs.insert(job) } else { beat.jobs.remove(&job) };
            false
        });
        is_change
    }

    async fn answer(self: Arc<Self>, workshop: Arc<Workshop>, job: Job) {
        /// However it ends: a job that is no longer named is made again.
        struct Held<'a>(&'a Station, u64);

        impl Drop for Held<'_> {
            fn drop(&mut self) {
                self.0.hold(self.1, false);
            }
        }

        let held = Held(&self, job.number);
        let reply = Reply { job: job.number, answer: workshop.carry_out(job).await };
        drop((protocol::send(&*self.cluster, &self.topics.answers, 0, &reply).await, held));
    }
}
