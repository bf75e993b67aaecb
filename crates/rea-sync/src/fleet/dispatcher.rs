//! The capturing process's side: jobs go out, and each ends in an answer or is given up.

use std::collections::HashMap;
use std::convert::Infallible;
use std::hash::Hasher;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rea_log::kafka::{Cluster, Kafka};
use tokio::sync::{oneshot, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout};

use super::News;
use super::members::{Members, WorkerStatus};
use super::protocol::{self, Answer, BEAT, Beat, Job, Order, Reply, SILENCE, Tenure, Topics};
use crate::config::Config;
use crate::error::{Error, Result};
use crate::lock;

/// For this long a lane avoids a worker that could do nothing of its job.
const DETOUR: Duration = Duration::from_secs(30);

/// Dropping it ends its tasks.
pub(crate) struct Dispatcher {
    desk: Arc<Desk>,
    _listening: JoinSet<Infallible>,
}

struct Desk {
    cluster: Arc<dyn Cluster>,
    topics: Topics,
    new_partitions: u32,
    members: watch::Sender<Members>,
    /// By job.
    open: Mutex<HashMap<u64, Open>>,
}

struct Open {
    tenure: Tenure,
    /// When it was sent, or its worker last said that it has it.
    heard: Instant,
    answer: oneshot::Sender<Answer>,
}

/// The way to one index's workers.
pub(crate) struct Route {
    desk: Arc<Desk>,
    index: String,
    /// How many partitions both of its topics have; 0 until that is known.
    partitions: AtomicU32,
    /// By lane: how many partitions further its jobs go, and until when.
    detours: Mutex<HashMap<u32, (u32, Instant)>>,
}

impl Dispatcher {
    pub fn start(config: &Config, kafka: &Kafka) -> Result<Self> {
        let (cluster, topics, (members, open)) =
            (kafka.connect()?, Topics::of(config), Default::default());
        let desk = Arc::new(Desk {
            cluster,
            topics,
            new_partitions: kafka.new_partitions(),
            members,
            open,
        });
        let (listener, sweeper) = (desk.clone(), desk.clone());
        let mut tasks = JoinSet::new();
        tasks.spawn(async move {
            let news = News::default();
            loop {
                let Err(error) = listener.listen().await;
                news.warn_and_wait(error).await;
            }
        });
        tasks.spawn(async move {
            loop {
                tokio::time::sleep(BEAT / 2).await;
                sweeper.note(None);
            }
        });
        Ok(Self { desk, _listening: tasks })
    }

    pub fn route(&self, index: &str) -> Arc<Route> {
        Arc::new(Route {
            desk: self.desk.clone(),
            index: index.into(),
            partitions: AtomicU32::new(0),
            detours: Mutex::default(),
        })
    }

    pub fn workers(&self) -> Vec<WorkerStatus> {
        self.desk.members.borrow().status()
    }
}

impl Desk {
    async fn listen(&self) -> Result<Infallible> {
        let (Topics { prefix, workers, answers }, mut from) = (&self.topics, Vec::new());
        for topic in [workers, answers] {
            protocol::ensure(&*self.cluster, topic, 1).await?;
            from.push(protocol::end_of(&*self.cluster, topic, 0).await?);
        }
        let reader = self.cluster.read(prefix, &from)?;
        loop {
            let message = reader.next().await?;
            if message.place.topic == *workers {
                self.note(protocol::read(&message));
            } else if let Some(Reply { job, answer }) = protocol::read(&message) {
                drop(lock(&self.open).remove(&job).map(|open| open.answer.send(answer)));
            }
        }
    }

    /// Gives up the jobs that no worker will answer.
    fn note(&self, beat: Option<Beat>) {
        let (now, mut open) = (Instant::now(), lock(&self.open));
        for job in beat.iter().flat_map(|beat| &beat.jobs) {
            open.entry(*job).and_modify(|open| open.heard = now);
        }
        self.members.send_modify(|members| {
            beat.into_iter().for_each(|beat| members.hear(beat, now));
            members.forget_silent(now);
            open.retain(|_, open| {
                now < open.heard + SILENCE && members.in_tenure(open.tenure).is_some()
            });
        });
    }
}

impl Route {
    /// Each has one partition at a time.
    pub fn lanes(&self) -> u32 {
        self.desk.new_partitions
    }

    pub fn lane_of(&self, id: &str) -> u32 {
        let mut hasher = fnv::FnvHasher::default();
        hasher.write(id.as_bytes());
        // Its low bits alone would follow those of the id's last digit.
        ((hasher.finish() >> 16) % u64::from(self.lanes())) as u32
    }

    async fn partition(&self, lane: u32) -> Result<u32> {
        let Desk { cluster, topics, new_partitions, .. } = &*self.desk;
        if self.partitions.load(Relaxed) == 0 {
            let ensure = async |is_live| {
                protocol::ensure(&**cluster, &topics.jobs(&self.index, is_live), *new_partitions)
                    .await
            };
            self.partitions.store(ensure(true).await?.min(ensure(false).await?), Relaxed);
        }
        Ok(lane % self.partitions.load(Relaxed).max(1))
    }

    fn detour(&self, lane: u32) -> u32 {
        lock(&self.detours)
            .get(&lane)
            .filter(|(_, until)| Instant::now() < *until)
            .map_or(0, |(steps, _)| *steps)
    }

    /// Waits a little for a lane to have a worker.
    pub async fn worker(&self, lane: u32) -> Result<Addressee> {
        let (detour, mut members) = (self.detour(lane), self.desk.members.subscribe());
        let partition = self.partition(lane + detour).await?;
        let reader = |members: &Members| members.reader_of(&self.index, partition);
        let _ = timeout(3 * BEAT, members.wait_for(|members| reader(members).is_some())).await;
        let members = members.borrow();
        let tenure = reader(&members)
            .ok_or_else(|| Error::Transient(members.explain_vacancy(&self.index)))?;
        Ok(Addressee { lane, detour, partition, tenure })
    }

    /// For one that could do nothing of a job. It may be cut off from the database or the engine, and another not.
    pub fn avoid(&self, Addressee { lane, detour, .. }: Addressee) {
        lock(&self.detours).insert(lane, ((detour + 1) % self.lanes(), Instant::now() + DETOUR));
    }

    /// After an error, or if this is cancelled, the job may yet be done.
    pub async fn ask(
        &self,
        Addressee { partition, tenure, .. }: Addressee,
        is_live: bool,
        order: Order,
    ) -> Result<Answer> {
        let (desk, number, (answer, answered)) =
            (&self.desk, fastrand::u64(..), oneshot::channel());
        lock(&desk.open).insert(number, Open { tenure, heard: Instant::now(), answer });
        let (job, topic) = (
            Job { number, tenure, index: self.index.clone(), is_live, order },
            desk.topics.jobs(&self.index, is_live),
        );
        let outcome = tokio::select! {
            Err(unsent) = protocol::send(&*desk.cluster, &topic, partition, &job) => Err(unsent),
            answer = answered => answer.map_err(|_| {
                Error::Transient("a worker has left some documents unanswered, so they are written again".into())
            }),
        };
        // The topic may have been deleted.
        outcome.inspect_err(|_| self.partitions.store(0, Relaxed))
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Addressee {
    lane: u32,
    detour: u32,
    partition: u32,
    tenure: Tenure,
}
