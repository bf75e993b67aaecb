//! When to stop calling a handler whose every call fails.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crate::event::Key;
use crate::observe::BreakerState;

/// Pauses a subscription while all its calls fail, so that an outage does not turn its whole buffer
/// into dead letters. The events are kept in order, and now and then one is tried as a probe.
///
/// By default it opens after 20 failed calls in a row within a minute, and probes every 10 s.
/// [Permanent](crate::Failure::permanent) failures and panics do not count: they are about one event.
///
/// One bad key cannot hold it open. With a concurrency above 1, the call that would open it and each
/// probe go to another key. At 1 no event may pass another, so while only one key has failed and
/// another waits, probes follow each other without a pause until they reach that one.
///
/// ```
/// use rea_bus::{Breaker, Bus};
/// use std::time::Duration;
///
/// let wary = Breaker::after(5, Duration::from_secs(10)).probe_every(Duration::from_secs(1));
/// let _mail = Bus::new().subscribe::<u32>("order.paid").breaker(wary).handle(|_| {})?;
/// # Ok::<(), rea_bus::SubscribeError>(())
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Breaker {
    /// `None` turns it off.
    pub(in crate::subscription) failures: Option<u16>,
    within: Duration,
    probe_every: Duration,
}

impl Breaker {
    pub(in crate::subscription) const DEFAULT: Self = Self::after(20, Duration::from_secs(60));

    /// Opens after this many failed calls in a row, if they all fall within that long.
    pub const fn after(failures: u16, within: Duration) -> Self {
        Self { failures: Some(failures), within, probe_every: Duration::from_secs(10) }
    }

    /// Never opens.
    pub const fn off() -> Self {
        Self { failures: None, ..Self::after(0, Duration::ZERO) }
    }

    /// Sets the wait before each probe.
    #[must_use]
    pub const fn probe_every(self, probe_every: Duration) -> Self {
        Self { probe_every, ..self }
    }
}

impl Default for Breaker {
    fn default() -> Self {
        Self::DEFAULT
    }
}

#[derive(Default)]
pub(in crate::subscription) struct Circuit {
    state: State,
    /// When the latest failures in a row happened.
    failures: VecDeque<Instant>,
    /// How many probes there have been since it opened.
    probes: usize,
    suspect: Suspect,
}

/// What the failures since the last success have in common.
#[derive(Default)]
enum Suspect {
    #[default]
    NoFailure,
    Key(Key),
    Handler,
}

#[derive(Default, Clone, Copy, PartialEq, Eq)]
enum State {
    #[default]
    Closed,
    Open(Option<Instant>),
    MayProbe,
    Probing,
}

impl Circuit {
    #[inline]
    pub fn state(&self) -> BreakerState {
        match self.state {
            State::Closed => BreakerState::Closed,
            State::Open(_) => BreakerState::Open,
            State::MayProbe | State::Probing => BreakerState::Probing,
        }
    }

    /// How many events may start.
    #[inline]
    pub fn allowance(&self) -> usize {
        match self.state {
            State::Closed => usize::MAX,
            State::MayProbe => 1,
            State::Open(_) | State::Probing => 0,
        }
    }

    /// While the next call decides whether it is open: how many waiting keys that call passes over,
    /// so that the decision does not rest on one key.
    #[inline]
    pub fn keys_to_pass_over(&self, breaker: &Breaker) -> Option<usize> {
        let failures = self.failures.len();
        match self.state {
            State::Closed if failures == 0 => None,
            State::Closed => (failures + 1 >= breaker.failures?.into()).then_some(1),
            _ => Some(self.probes),
        }
    }

    #[inline]
    pub fn on_start(&mut self) {
        if self.state == State::MayProbe {
            (self.state, self.probes) = (State::Probing, self.probes + 1);
        }
    }

    /// Returns whether that closed it.
    #[inline]
    pub fn on_success(&mut self) -> bool {
        self.failures.clear();
        (self.probes, self.suspect) = (0, Suspect::NoFailure);
        std::mem::take(&mut self.state) != State::Closed
    }

    /// A call ended in a way that says nothing about the next.
    pub fn on_no_news(&mut self) {
        if self.state == State::Probing {
            self.state = State::MayProbe;
        }
    }

    /// Notes the key of a failed call, if it had just one. Returns whether all failures since the
    /// last success were on that key.
    pub fn blames_only(&mut self, key: Option<&Key>) -> bool {
        self.suspect = match (&self.suspect, key) {
            (Suspect::NoFailure, Some(key)) => Suspect::Key(key.clone()),
            (Suspect::Key(suspect), Some(key)) if suspect == key => return true,
            _ => Suspect::Handler,
        };
        matches!(self.suspect, Suspect::Key(_))
    }

    /// Returns whether that opened it.
    pub fn on_failure(&mut self, now: Instant, breaker: &Breaker) -> bool {
        let Some(limit) = breaker.failures else { return false };
        let was_closed = self.state == State::Closed;
        if was_closed {
            self.failures.push_back(now);
            if self.failures.len() < limit.into()
                || self.failures.pop_front().is_some_and(|first| now - first > breaker.within)
            {
                return false;
            }
        }
        if was_closed || self.state == State::Probing {
            self.state = State::Open(now.checked_add(breaker.probe_every));
        }
        was_closed
    }

    #[inline]
    pub fn next_probe(&self) -> Option<Instant> {
        if let State::Open(until) = self.state { until } else { None }
    }

    pub fn on_alarm(&mut self, now: Instant) {
        if self.next_probe().is_some_and(|due| due <= now) {
            self.state = State::MayProbe;
        }
    }
}
