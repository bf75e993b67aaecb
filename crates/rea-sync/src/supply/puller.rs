//! Asks an owner within its limits, and tells an id that always fails from an outage.
//!
//! When a call fails, the owner is asked for a *canary*, an id that it has given before. If that fails
//! too, it is an outage, and the bus retries the call. Otherwise the call is halved until the ids at
//! fault are alone. They are parked, and tried again apart from all others.

use std::collections::{HashMap, VecDeque};
use std::sync::Mutex;
use std::time::Duration;

use futures::future::try_join_all;
use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use tokio::sync::Semaphore;
use tokio::time::Instant;

use super::api::HttpOwner;
use super::{Documents, Functions, Owner, Trouble, Wanted, document, require_id};
use crate::build::Built;
use crate::config::{IndexConfig, Pull};
use crate::error::{Error, Result};
use crate::lock;
use crate::sink::{Ids, Rejected, Write};

/// Begins the reason of a document that is parked until its owner gives it.
pub(crate) const UNANSWERED: &str = "it is being asked for again, as ";
/// After this many ids in a row have failed alone, the rest of their call is left to the retries.
const STRIKES: usize = 3;
const CANARIES: usize = 16;
/// Canaries can go bad too. So after this many have failed, the owner is asked for no ids at all.
const CANARIES_IN_A_ROW: u32 = 7;
/// While a timeout is being narrowed down, a call gets this many times what the canary took.
const HASTE: u32 = 20;
const SHORTEST_HASTE: Duration = Duration::from_millis(250);
const MAX_HANGING: usize = 10_000;
/// The retries renew that for an id that is parked; a comparison parks none.
const TAKEN_TO_HANG_FOR: Duration = Duration::from_secs(120);

pub(crate) struct Puller {
    owner: Box<dyn Owner>,
    index: String,
    pub config: Pull,
    calls: Semaphore,
    rate: Option<DefaultDirectRateLimiter>,
    /// As the owner has asked, with what it said.
    resting: Mutex<Option<(Instant, String)>>,
    canaries: Mutex<Canaries>,
    /// Each would hold up its batch for a whole timeout, so only the retries ask for it. With its last timeout.
    hanging: Mutex<HashMap<String, Instant>>,
}

#[derive(Default)]
struct Canaries {
    /// The latest first.
    ids: VecDeque<String>,
    /// Since a call last succeeded.
    tried: u32,
}

impl Canaries {
    fn add(&mut self, id: &str) {
        self.ids.retain(|known| known != id);
        self.ids.push_front(id.into());
        self.ids.truncate(CANARIES);
        self.tried = 0;
    }

    fn next(&mut self, suspects: &[&String]) -> Option<String> {
        self.tried = (self.tried + 1) % (CANARIES_IN_A_ROW + 1);
        let at = self.ids.iter().position(|id| self.tried > 0 && !suspects.contains(&id))?;
        self.ids.rotate_left(at + 1);
        self.ids.back().cloned()
    }
}

impl Puller {
    /// `None` if it has no `pull`, or lacks the function which that asks for.
    pub fn new(index: &IndexConfig, functions: &Functions) -> Result<Option<Self>> {
        let Some(config) = index.pull.clone() else { return Ok(None) };
        let owner: Box<dyn Owner> = match (&config.api, functions.owner(&index.name)) {
            (Some(api), _) => Box::new(HttpOwner::new(
                api,
                (index.share.memory / 4) as usize / config.concurrency,
            )?),
            (None, Some(function)) => Box::new(function),
            (None, None) => return Ok(None),
        };
        let evenly = |rate| Quota::per_second(rate).allow_burst(std::num::NonZeroU32::MIN);
        Ok(Some(Self {
            owner,
            index: index.name.clone(),
            calls: Semaphore::new(config.concurrency),
            rate: config.rate.map(|rate| RateLimiter::direct(evenly(rate))),
            config,
            resting: Mutex::default(),
            canaries: Mutex::default(),
            hanging: Mutex::default(),
        }))
    }

    pub fn lists(&self) -> bool {
        self.owner.lists()
    }

    pub fn ids_at_once(&self) -> usize {
        self.config.batch * self.config.concurrency
    }

    fn describe(&self, trouble: &Trouble) -> String {
        match trouble {
            Trouble::Outage(what, _) | Trouble::Fault(what) => format!("{} {what}", self.owner),
            Trouble::Timeout => format!(
                "{} did not answer in time; if it is only slow, raise `timeout` or lower `batch`",
                self.owner
            ),
        }
    }

    /// One call, within the rate and the rest that the owner has asked for.
    async fn call<T>(
        &self,
        timeout: Duration,
        call: impl Future<Output = Result<T, Trouble>>,
    ) -> Result<T, Trouble> {
        if let Some(rate) = &self.rate {
            rate.until_ready().await;
        }
        if let Some((_, said)) =
            lock(&self.resting).as_ref().filter(|(until, _)| *until > Instant::now())
        {
            return Err(Trouble::Outage(said.clone(), None));
        }
        let outcome = tokio::time::timeout(timeout, call).await.unwrap_or(Err(Trouble::Timeout));
        if let Err(Trouble::Outage(said, Some(rest))) = &outcome {
            *lock(&self.resting) = Some((Instant::now() + *rest, said.clone()));
        }
        outcome
    }

    async fn ask(
        &self,
        ids: &[&String],
        position: &Option<String>,
        timeout: Duration,
    ) -> Result<Documents, Trouble> {
        let ids = ids.iter().copied().cloned().collect();
        let wanted = Wanted { index: self.index.clone(), ids, position: position.clone() };
        self.call(timeout, self.owner.documents(wanted)).await
    }

    pub async fn ids(&self, from: Option<&str>) -> Result<Ids> {
        let failed = |cause: String| Error::Transient(format!("its ids cannot be listed: {cause}"));
        let _turn = self.calls.acquire().await;
        let page = self.call(self.config.timeout, self.owner.ids(from)).await;
        let page = page.map_err(|trouble| failed(self.describe(&trouble)))?;
        if from.is_some() && page.next.as_deref() == from {
            return Err(failed(
                "the next page is always the same one; see that `after` is heeded".into(),
            ));
        }
        page.ids.iter().try_for_each(|id| require_id(id)).map_err(failed).map(|()| page)
    }

    /// Asks for no documents.
    pub async fn try_out(&self) -> Result<()> {
        let answer = self.ask(&[], &None, self.config.timeout).await;
        answer.map(drop).map_err(|trouble| Error::Transient(self.describe(&trouble)))
    }

    /// As [`Builder::build`](crate::build::Builder::build).
    pub async fn build(&self, ids: &[String], position: Option<String>) -> Result<Built> {
        let batches = ids.chunks(self.config.batch).take(self.config.concurrency);
        let mut all = Built::default();
        for built in try_join_all(batches.map(|ids| self.build_batch(ids, &position))).await? {
            all.writes.extend(built.writes);
            all.failed.extend(built.failed);
        }
        Ok(all)
    }

    /// After a call for `suspects` has failed: how long the owner takes for another, if it answers at all.
    async fn require_alive(
        &self,
        suspects: &[&String],
        position: &Option<String>,
    ) -> Result<Duration> {
        let canary = lock(&self.canaries).next(suspects);
        let (ids, began) = (Vec::from_iter(&canary), Instant::now());
        let documents = self.ask(&ids, position, self.config.timeout).await;
        documents.map_err(|trouble| Error::Transient(self.describe(&trouble)))?;
        Ok(began.elapsed())
    }

    async fn build_batch(&self, ids: &[String], position: &Option<String>) -> Result<Built> {
        let _turn = self.calls.acquire().await;
        let (mut built, mut asked) = (Built::default(), Vec::new());
        lock(&self.hanging).retain(|_, since| since.elapsed() < TAKEN_TO_HANG_FOR);
        for id in ids {
            match lock(&self.hanging).contains_key(id) {
                true => built.failed.push(unanswered(id, &self.describe(&Trouble::Timeout))),
                false => asked.push(id),
            }
        }
        let mut waiting = Vec::from_iter(asked.chunks(ids.len()));
        let (mut timeout, mut quick, mut strikes) = (self.config.timeout, None, 0);
        while let Some(ids) = waiting.pop() {
            let trouble = match self.ask(ids, position, timeout).await {
                Ok(documents) => {
                    strikes = 0;
                    self.take(ids, documents, &mut built);
                    continue;
                }
                Err(trouble) => trouble,
            };
            let (reason, hangs) = (self.describe(&trouble), matches!(trouble, Trouble::Timeout));
            if matches!(trouble, Trouble::Outage(..)) {
                return Err(Error::Transient(reason));
            }
            let quick = match quick {
                Some(quick) => quick,
                None => *quick.insert(self.require_alive(ids, position).await?),
            };
            if hangs {
                timeout = timeout.min(SHORTEST_HASTE.max(quick * HASTE));
            }
            let [id] = ids else {
                waiting.extend(ids.chunks(ids.len().div_ceil(2)).rev());
                continue;
            };
            built.failed.push(unanswered(id, &reason));
            strikes += 1;
            if strikes == STRIKES {
                let reason = format!("{reason} for several ids of its batch");
                built.failed.extend(waiting.drain(..).flatten().map(|id| unanswered(id, &reason)));
            }
            if hangs {
                self.note_hanging(id);
            }
        }
        Ok(built)
    }

    fn note_hanging(&self, id: &str) {
        let mut hanging = lock(&self.hanging);
        if hanging.len() < MAX_HANGING {
            hanging.insert(id.into(), Instant::now());
        }
    }

    fn take(&self, ids: &[&String], mut documents: Documents, built: &mut Built) {
        ids.first().into_iter().for_each(|id| lock(&self.canaries).add(id));
        for &id in ids {
            let json = match documents.remove(id) {
                None => Err(format!("{} left it out of its answer", self.owner)),
                Some(None) => Ok(None),
                Some(Some(raw)) => match document::accept(&raw) {
                    Ok(std::borrow::Cow::Borrowed(_)) => Ok(Some(Box::<str>::from(raw).into())),
                    Ok(one_line) => Ok(Some(one_line.into_owned())),
                    Err(problem) => Err(format!("what {} gave for it {problem}", self.owner)),
                },
            };
            match json {
                Ok(json) => built.writes.push(Write { id: id.clone(), json }),
                Err(reason) => built.failed.push(unanswered(id, &reason)),
            }
        }
    }

    /// Those of these parked ids that the owner now gives. It makes one call at a time, beyond
    /// `concurrency`, so that ids which hang keep no other waiting.
    pub async fn recovered(&self, ids: &[String], position: Option<String>) -> Vec<String> {
        let mut built = Built::default();
        let (hanging, others): (Vec<_>, Vec<_>) =
            ids.iter().partition(|id| lock(&self.hanging).contains_key(*id));
        let mut waiting = Vec::from_iter(hanging.chunks(1).chain(others.chunks(ids.len())));
        while let Some(ids) = waiting.pop() {
            match self.ask(ids, &position, self.config.timeout).await {
                Ok(documents) => self.take(ids, documents, &mut built),
                Err(Trouble::Outage(..)) => break,
                Err(_) if ids.len() > 1 => match self.require_alive(ids, &position).await {
                    Ok(_) => waiting.extend(ids.chunks(1)),
                    Err(_) => break,
                },
                Err(Trouble::Timeout) => self.note_hanging(ids[0]),
                Err(Trouble::Fault(_)) => {}
            }
        }
        let ids = Vec::from_iter(built.writes.into_iter().map(|write| write.id));
        lock(&self.hanging).retain(|id, _| !ids.contains(id));
        ids
    }
}

fn unanswered(id: &str, cause: &str) -> Rejected {
    Rejected { id: id.into(), reason: format!("{UNANSWERED}{cause}") }
}
