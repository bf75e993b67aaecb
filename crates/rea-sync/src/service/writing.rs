//! An index's own task. It alone waits for the sink, so an engine that is down holds up nothing else.

use std::sync::Arc;
use std::time::Duration;

use rea_bus::Bus;
use tokio::sync::watch;

use super::followed;
use crate::build::Building;
use crate::error::{Error, Result};
use crate::index::Stage;
use crate::sink::{Expectation, Field, Session, SinkError};

/// How soon a sink that has failed is opened again.
const OPEN_AGAIN: Duration = Duration::from_secs(1);
/// How soon an index that is deleted while nothing is written is noticed.
const PROBE_EVERY: Duration = Duration::from_secs(2);
/// How long an engine may take over its last commit. What is left is still in the log.
const LAST_COMMIT: Duration = Duration::from_secs(1);

pub(super) struct Writing {
    pub building: Arc<Building>,
    pub fields: Vec<Field>,
    pub force: bool,
}

async fn ended(ending: &watch::Sender<bool>) {
    let _ = ending.subscribe().wait_for(|ending| *ending).await;
}

impl Writing {
    /// Feeds the index's ids to the sink until `ending`, and keeps what is done by then.
    pub async fn run(&self, bus: &Bus, ending: &watch::Sender<bool>) {
        let _running = self.building.running.subscribe();
        let is_remote = self.building.index.config.placement.is_some();
        let overdue = async {
            ended(ending).await;
            tokio::time::sleep(LAST_COMMIT).await;
        };
        tokio::select! {
            () = self.run_sessions(bus, ending) => {}
            () = overdue, if is_remote => {}
        }
        self.building.index.set_open(false);
    }

    /// What the sink had accepted may be lost with its session, and is all still in the log.
    async fn run_sessions(&self, bus: &Bus, ending: &watch::Sender<bool>) {
        let index = &self.building.index;
        loop {
            let request = index.probes.latest_request();
            let opened = tokio::select! {
                opened = self.open() => opened,
                () = ended(ending) => return,
            };
            let is_refused = self.note(opened.as_ref().err().cloned(), request);
            if let Ok(session) = opened {
                index.set_open(true);
                tokio::select! {
                    relayed = self.building.relay(bus, &session, || ended(ending)) => {
                        if index.report(Stage::Commit, relayed).is_ok() {
                            return;
                        }
                    }
                    () = self.probe_until_lost(&*session) => {}
                }
                index.set_open(false);
                if self.has_ended(&*session).await {
                    continue;
                }
            }
            tokio::select! {
                () = tokio::time::sleep(OPEN_AGAIN) => {}
                () = index.probes.request_after(request), if is_refused => {}
                () = ended(ending) => return,
            }
        }
    }

    /// A session, once any load that the index needs is in the log.
    async fn open(&self) -> Result<Arc<dyn Session>> {
        let Building { index, journal, .. } = &*self.building;
        let known = followed::known_copy(journal, index).await?;
        index.sink.expect(Expectation { fields: self.fields.clone(), known, force: self.force });
        let session = index.sink.session().await.map_err(Error::from_opening)?;
        followed::begin_owed_load(journal, index).await?;
        Ok(session)
    }

    /// Whether the session has failed for good, and all that follows from that is in the log.
    async fn has_ended(&self, session: &dyn Session) -> bool {
        let Building { index, journal, .. } = &*self.building;
        let Some(cause) = session.probe().await.err().filter(SinkError::ends_session) else {
            return false;
        };
        let is_disturbed = matches!(cause, SinkError::Disturbed(_));
        let _ = index.report::<()>(Stage::Sink, Err(cause.into()));
        while is_disturbed && let Err(error) = followed::note_disturbed(journal, index).await {
            let _ = index.report::<()>(Stage::Sink, Err(error));
            tokio::time::sleep(OPEN_AGAIN).await;
        }
        true
    }

    async fn probe_until_lost(&self, session: &dyn Session) {
        let probes = &self.building.index.probes;
        loop {
            let request = probes.latest_request();
            match session.probe().await {
                Err(error) if error.ends_session() => return,
                Err(error) => drop(self.note(Some(Error::from_opening(error)), request)),
                Ok(()) => {
                    self.note(None, request);
                    probes.pass(request);
                }
            }
            let _ = tokio::time::timeout(PROBE_EVERY, probes.request_after(request)).await;
        }
    }

    /// Returns whether it needs a person. Those who wait are then told so, rather than kept waiting.
    fn note(&self, problem: Option<Error>, request: u64) -> bool {
        let index = &self.building.index;
        let is_refused = problem.as_ref().is_some_and(Error::needs_a_person);
        let _ = index.report(Stage::Sink, problem.map_or(Ok(()), Err));
        if is_refused {
            index.probes.pass(request);
        }
        is_refused
    }
}
