//! Asks an owner within its limits, and tells an id that always fails from an outage.
//!
//! A call that fails is halved until the ids at fault are alone. They are parked, and tried again
//! apart from all others. If no part of a call succeeds, it is an outage, and the bus retries it.

use std::collections::HashMap;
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
/// This many ids that fail alone, before any call has succeeded, make an outage.
const STRIKES: usize = 3;
/// While a timeout is being narrowed down, calls for several ids get this part of the time.
const HASTE: u32 = 8;
const MAX_SUSPECTS: usize = 10_000;

pub(crate) struct Puller {
    owner: Box<dyn Owner>,
    index: String,
    pub config: Pull,
    calls: Semaphore,
    rate: Option<DefaultDirectRateLimiter>,
    /// As the owner has asked, with what it said.
    resting: Mutex<Option<(Instant, String)>>,
    suspects: Mutex<HashMap<String, Suspect>>,
}

/// An id that has failed alone.
#[derive(Clone)]
struct Suspect {
    reason: String,
    /// It would hold up its batch for a whole timeout, so only the retries ask for it.
    hangs: bool,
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
            suspects: Mutex::default(),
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

    async fn build_batch(&self, ids: &[String], position: &Option<String>) -> Result<Built> {
        let _turn = self.calls.acquire().await;
        let (mut built, mut strikes, mut is_alive, mut has_hung) =
            (Built::default(), 0, false, false);
        let (doubted, trusted): (Vec<_>, Vec<_>) = {
            let suspects = lock(&self.suspects);
            ids.iter().partition(|id| suspects.contains_key(*id))
        };
        let mut waiting =
            Vec::from_iter(doubted.chunks(1).chain([&trusted[..]]).filter(|ids| !ids.is_empty()));
        while let Some(ids) = waiting.pop() {
            let suspect = lock(&self.suspects).get(ids[0]).filter(|_| ids.len() == 1).cloned();
            if let Some(Suspect { reason, hangs }) = suspect {
                if !hangs {
                    lock(&self.suspects).remove(ids[0]);
                }
                if hangs || !is_alive {
                    built.failed.push(unanswered(ids[0], &reason));
                    continue;
                }
            }
            let timeout = self.config.timeout / if has_hung && ids.len() > 1 { HASTE } else { 1 };
            let trouble = match self.ask(ids, position, timeout).await {
                Ok(documents) => {
                    is_alive = true;
                    self.take(ids, documents, &mut built);
                    continue;
                }
                Err(trouble) => trouble,
            };
            let (reason, hangs) = (self.describe(&trouble), matches!(trouble, Trouble::Timeout));
            has_hung |= hangs;
            match (trouble, ids) {
                (Trouble::Outage(..), _) => return Err(Error::Transient(reason)),
                (_, [id]) => {
                    built.failed.push(unanswered(id, &reason));
                    strikes += usize::from(!is_alive);
                    let mut suspects = lock(&self.suspects);
                    if (hangs || !is_alive) && suspects.len() < MAX_SUSPECTS {
                        suspects
                            .insert(String::clone(id), Suspect { reason: reason.clone(), hangs });
                    }
                    if !is_alive && strikes >= STRIKES && !waiting.is_empty() {
                        return Err(Error::Transient(reason));
                    }
                }
                _ => waiting.extend(ids.chunks(ids.len().div_ceil(2)).rev()),
            }
        }
        // They are parked now, and their next change is worth another call.
        let mut suspects = lock(&self.suspects);
        for Rejected { id, .. } in &built.failed {
            if suspects.get(id).is_some_and(|suspect| !suspect.hangs) {
                suspects.remove(id);
            }
        }
        Ok(built)
    }

    fn take(&self, ids: &[&String], mut documents: Documents, built: &mut Built) {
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
        let (ids, mut built) = (Vec::from_iter(ids), Built::default());
        let mut waiting = vec![&ids[..]];
        while let Some(ids) = waiting.pop() {
            match self.ask(ids, &position, self.config.timeout).await {
                Ok(documents) => self.take(ids, documents, &mut built),
                Err(Trouble::Outage(..)) => break,
                Err(_) if ids.len() > 1 => waiting.extend(ids.chunks(1)),
                Err(_) => {}
            }
        }
        let mut suspects = lock(&self.suspects);
        built
            .writes
            .into_iter()
            .map(|write| write.id)
            .inspect(|id| drop(suspects.remove(id)))
            .collect()
    }
}

fn unanswered(id: &str, cause: &str) -> Rejected {
    Rejected { id: id.into(), reason: format!("{UNANSWERED}{cause}") }
}
