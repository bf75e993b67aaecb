//! A generation's own task. It alone waits for the sink, so an engine that is down holds up nothing else.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use rea_bus::Bus;
use tokio::sync::watch;
use tokio::time::Instant;

use crate::build::Building;
use crate::error::{Error, Result};
use crate::index::{Index, Stage, followed};
use crate::sink::{Bookmark, Expectation, Field, Session, SinkError};

/// How soon a sink that has failed is opened again.
const OPEN_AGAIN: Duration = Duration::from_secs(1);
/// How long an engine may take over its last commit. What is left is still in the log.
const LAST_COMMIT: Duration = Duration::from_secs(1);
/// Disturbances are in a row unless the index was left alone for this long between them.
const CALM: Duration = Duration::from_secs(60);
/// This many in a row block the index: two writers would answer each other's loads for ever.
const DISTURBANCES_TO_BLOCK: u32 = 4;
/// How long it then stays blocked before another load is tried.
const BLOCKED_FOR: Duration = Duration::from_secs(600);

/// The times in a row that something else has changed the index.
struct Disturbances {
    count: u32,
    resumed: Instant,
}

pub(super) struct Writing {
    pub index: Arc<Index>,
    pub building: Arc<Building>,
    pub fields: Vec<Field>,
    pub force: bool,
}

async fn ended(ending: &watch::Sender<bool>) {
    let _ = ending.subscribe().wait_for(|ending| *ending).await;
}

impl Writing {
    /// Feeds the generation's ids to the sink until `ending`, and keeps what is done by then.
    pub async fn run(&self, bus: &Bus, ending: &watch::Sender<bool>) {
        let _running = self.building.running.subscribe();
        let is_remote = self.building.generation.config.placement.is_some();
        let overdue = async {
            ended(ending).await;
            tokio::time::sleep(LAST_COMMIT).await;
        };
        tokio::select! {
            () = self.run_sessions(bus, ending) => {}
            () = overdue, if is_remote => {}
        }
        self.building.generation.set_open(false);
    }

    /// What the sink had accepted may be lost with its session, and is all still in the log.
    async fn run_sessions(&self, bus: &Bus, ending: &watch::Sender<bool>) {
        let generation = &self.building.generation;
        let mut disturbances = Disturbances { count: 0, resumed: Instant::now() };
        loop {
            let request = generation.probes.latest_request();
            let opened = tokio::select! {
                opened = self.open() => opened,
                () = ended(ending) => return,
            };
            let mut is_refused = false;
            let end = match opened {
                Ok(Ok(session)) => {
                    self.note(None, request);
                    generation.set_open(true);
                    tokio::select! {
                        relayed = self.building.relay(bus, &session, || ended(ending)) => {
                            if generation.report(Stage::Commit, relayed).is_ok() {
                                return;
                            }
                        }
                        () = self.probe_until_lost(&*session) => {}
                    }
                    generation.set_open(false);
                    session.probe().await.err().filter(SinkError::ends_session)
                }
                Ok(Err(disturbed)) => Some(disturbed),
                Err(error) => {
                    is_refused = self.note(Some(error), request);
                    None
                }
            };
            if let Some(cause) = end {
                tokio::select! {
                    () = self.recover(cause, &mut disturbances) => continue,
                    () = ended(ending) => return,
                }
            }
            tokio::select! {
                () = tokio::time::sleep(OPEN_AGAIN) => {}
                () = generation.probes.request_after(request), if is_refused => {}
                () = ended(ending) => return,
            }
        }
    }

    /// A session, once any load that the index needs is in the log; or how its copy was disturbed.
    async fn open(&self) -> Result<Result<Arc<dyn Session>, SinkError>> {
        let (index, generation) = (&self.index, &self.building.generation);
        generation.journal.log.require_lead().await?;
        let survey = index.survey(self.force).await?;
        index.admit(generation, &survey)?;
        generation.sink.expect(Expectation {
            fields: self.fields.clone(),
            bookmark: Bookmark::new(&generation.journal, &generation.key),
            vouch: index.vouch(self.force).await?,
        });
        let session = match generation.sink.session().await {
            Err(disturbed @ SinkError::Disturbed(_)) => return Ok(Err(disturbed)),
            opened => opened.map_err(Error::from_opening)?,
        };
        if !followed::begin_owed_load(generation).await? {
            index.discard(generation).await?;
            return Err(Error::Transient("it is no longer needed".into()));
        }
        generation.is_outdated.store(session.is_outdated(), SeqCst);
        index.opened(generation, &survey, self.force).await?;
        Ok(Ok(session))
    }

    /// Returns when it is time for a new session. If it is cancelled, the bookmark has the next one
    /// find the same disturbance.
    async fn recover(&self, cause: SinkError, disturbances: &mut Disturbances) {
        let generation = &self.building.generation;
        let _ = generation.report::<()>(Stage::Sink, Err(cause.clone().into()));
        if !matches!(cause, SinkError::Disturbed(_)) {
            return;
        }
        while let Err(error) = followed::note_disturbed(generation).await {
            let _ = generation.report::<()>(Stage::Sink, Err(error));
            tokio::time::sleep(OPEN_AGAIN).await;
        }
        let earlier = if disturbances.resumed.elapsed() < CALM { disturbances.count } else { 0 };
        let count = earlier + 1;
        if count < DISTURBANCES_TO_BLOCK {
            tokio::time::sleep(OPEN_AGAIN * earlier).await;
        } else {
            let problem = Error::Blocked(format!(
                "{cause}. It was disturbed {count} times in a row, most likely by another rea of the \
                 same `name`; stop that or any other writer, then restart this rea, which otherwise \
                 tries again in {} minutes",
                BLOCKED_FOR.as_secs() / 60
            ));
            let _ = tokio::time::timeout(BLOCKED_FOR, self.stay_blocked(problem)).await;
        }
        *disturbances = Disturbances { count, resumed: Instant::now() };
    }

    async fn stay_blocked(&self, problem: Error) {
        let probes = &self.building.generation.probes;
        loop {
            let request = probes.latest_request();
            self.note(Some(problem.clone()), request);
            probes.request_after(request).await;
        }
    }

    async fn probe_until_lost(&self, session: &dyn Session) {
        let generation = &self.building.generation;
        let probes = &generation.probes;
        loop {
            let request = probes.latest_request();
            let probed = match session.probe().await {
                Err(error) if error.ends_session() => return,
                Err(error) => Err(Error::from_opening(error)),
                Ok(is_served) => self.index.follow_name(generation, is_served, self.force).await,
            };
            let is_fine = probed.is_ok();
            self.note(probed.err(), request);
            if is_fine {
                probes.pass(request);
            }
            let _ = tokio::time::timeout(
                self.index.context.probe_every(),
                probes.request_after(request),
            )
            .await;
        }
    }

    /// Returns whether it needs a person. Those who wait are then told so, rather than kept waiting.
    fn note(&self, problem: Option<Error>, request: u64) -> bool {
        let generation = &self.building.generation;
        let is_refused = problem.as_ref().is_some_and(Error::needs_a_person);
        let _ = generation.report(Stage::Sink, problem.map_or(Ok(()), Err));
        if is_refused {
            generation.probes.pass(request);
        }
        is_refused
    }
}
