//! A lane takes in the events of one payload type. Publishing only appends to its batch; routing
//! swaps the whole batch out, on the pool.

mod gate;
mod listing;
mod router;
mod routes;
mod segment;
mod table;
mod tap;
mod toll;

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::task::Waker;

use crate::bus::Core;
use crate::clock::Clock;
use crate::context;
use crate::event::{Batch, EventId, Key, Options, Payload};
use crate::observe::{Reporter, Traffic};
use crate::publish::Refusal;
use crate::sync::{BriefGuard, BriefLock, Mutex, Padded, survive};
use crate::topic::{Matcher, explain_topic, is_valid_topic};
use crate::wait::wake_all;
pub(crate) use gate::{Counting, Gate, Waiter};
pub(crate) use routes::Member;
use routes::Routes;
pub(crate) use segment::{Routed, Segment, Window};
pub(crate) use table::LaneTable;
pub(crate) use toll::{Shut, Toll};

/// How many events of one type may await routing; fewer if they would take over 4 MiB.
///
/// While each batch reaches more than a thousand subscriptions, it is up to four times this.
pub const LANE_CAPACITY: usize = 16_384;
pub(crate) const MAX_LANE_CAPACITY: usize = 4 * LANE_CAPACITY;
const LANE_BYTES: usize = 4 << 20;
/// A batch costs each subscription that it reaches about as much as this many events do.
const EVENTS_PER_VISIT: usize = 16;

pub(crate) struct Lane<T> {
    intake: Padded<BriefLock<Intake<T>>>,
    pub(crate) routes: Padded<Mutex<Routes<T>>>,
    recycled: Arc<Mutex<Vec<Batch<T>>>>,
    unrouted: AtomicU64,
    /// Whether `admit_quickly` stands a chance. Only a hint, to spare a futile locking.
    is_ungated: AtomicBool,
    pub(crate) traffic: Padded<Mutex<Traffic>>,
    reporter: Arc<Reporter>,
    clock: Clock,
    pub(crate) core: Weak<Core>,
    bus_id: u64,
}

struct Intake<T> {
    batch: Batch<T>,
    capacity: usize,
    /// The routing task is queued or running, and will see what is appended.
    scheduled: bool,
    door: Door,
    /// The gates that publishers must pass, by their subscriptions' patterns.
    tolls: Matcher<Vec<Toll>>,
    when_full: Toll,
    /// Woken once the batch is routed.
    barriers: Vec<Waker>,
}

/// Who may publish.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Door {
    #[default]
    Open,
    HandlersOnly,
    Shut,
}

/// The right to append one event. It holds the lane's lock.
pub(crate) struct Admitted<'a, T> {
    lane: &'a Arc<Lane<T>>,
    intake: BriefGuard<'a, Intake<T>>,
    new_topic: Option<&'a str>,
}

impl<T: Payload> Lane<T> {
    /// The lane's capacity, given how many subscriptions the last batch reached.
    fn capacity(visits: usize) -> usize {
        let fitting = (LANE_BYTES / size_of::<T>().max(1)).max(1);
        (visits * EVENTS_PER_VISIT).clamp(LANE_CAPACITY, MAX_LANE_CAPACITY).min(fitting)
    }

    fn new(core: &Arc<Core>, door: Door) -> Self {
        let mut batch = Batch::default();
        batch.headers.id_prefix = EventId::random_prefix();
        let intake = Intake {
            batch,
            capacity: Self::capacity(0),
            scheduled: false,
            door,
            tolls: Matcher::default(),
            when_full: Toll::new(Gate::new(None, Counting::default())),
            barriers: Vec::new(),
        };
        Self {
            intake: Padded(BriefLock::new(intake)),
            routes: Padded(Mutex::new(Routes::default())),
            recycled: Arc::default(),
            unrouted: AtomicU64::new(0),
            is_ungated: AtomicBool::new(true),
            traffic: Padded::default(),
            reporter: core.reporter.clone(),
            clock: core.clock.clone(),
            core: Arc::downgrade(core),
            bus_id: core.id,
        }
    }

    /// Admits an event if nothing at all stands in the way. If not, `admit` finds out what does.
    #[inline(always)]
    pub(crate) fn admit_quickly<'a>(
        self: &'a Arc<Self>,
        topic: &'a str,
    ) -> Option<Admitted<'a, T>> {
        let intake = self.is_ungated.load(Relaxed).then(|| self.intake.lock())?;
        let is_open = intake.door == Door::Open && intake.tolls.is_empty();
        if !is_open || intake.batch.len() >= intake.capacity {
            return None;
        }
        let new_topic = (!intake.batch.headers.last_topic_is(topic)).then_some(topic);
        new_topic.is_none_or(is_valid_topic).then_some(Admitted { lane: self, intake, new_topic })
    }

    /// Decides whether an event may enter now. If it must wait, `waiter` is woken when to try again.
    #[inline]
    pub(crate) fn admit<'a>(
        self: &'a Arc<Self>,
        topic: &'a str,
        key: Option<&Key>,
        waiter: Option<&mut Waiter>,
    ) -> Result<Admitted<'a, T>, Box<Refusal>> {
        let mut intake = self.intake.lock();
        let new_topic = (!intake.batch.headers.last_topic_is(topic)).then_some(topic);
        if !new_topic.is_none_or(is_valid_topic) {
            return Err(Box::new(Refusal::InvalidTopic(explain_topic(topic))));
        }
        self.pass_gates(&mut intake, topic, key, waiter)?;
        Ok(Admitted { lane: self, intake, new_topic })
    }

    fn pass_gates(
        &self,
        intake: &mut Intake<T>,
        topic: &str,
        key: Option<&Key>,
        mut waiter: Option<&mut Waiter>,
    ) -> Result<(), Box<Refusal>> {
        let may_publish = match intake.door {
            Door::Open => true,
            Door::HandlersOnly => {
                context::current().is_some_and(|caller| caller.bus == self.bus_id)
            }
            Door::Shut => false,
        };
        if !may_publish {
            return Err(Box::new(Refusal::ShutDown));
        }
        let mut check = |toll: &mut Toll| {
            toll.check(key, waiter.as_deref_mut()).map_err(|shut| Refusal::at(&toll.gate, shut))
        };
        let position = intake.position();
        let (matching, tolls) = intake.tolls.find(topic);
        for &pattern in matching {
            tolls[pattern as usize].iter_mut().try_for_each(&mut check)?;
        }
        if intake.batch.len() >= intake.capacity {
            check(&mut intake.when_full)?;
        }
        // Nothing is paid until all have room, so a refused or cancelled publish holds nothing.
        for &pattern in matching {
            tolls[pattern as usize].iter_mut().for_each(|toll| toll.pay(key, position));
        }
        Ok(())
    }

    /// Runs `change` at one point in the order of events, whose position it is told.
    pub(crate) fn at_position(&self, change: impl FnOnce(u64, &mut Tolls<'_>)) {
        let mut intake = self.intake.lock();
        change(intake.position(), &mut Tolls(&mut intake.tolls));
        self.is_ungated.store(intake.tolls.is_empty(), Relaxed);
    }

    /// Wakes `barrier` once all that was published so far is routed.
    pub(crate) fn after_routing(self: &Arc<Self>, barrier: Waker) {
        let mut intake = self.intake.lock();
        if intake.scheduled && intake.door != Door::Shut {
            intake.barriers.push(barrier);
        } else {
            drop(intake);
            wake_all([barrier]);
        }
    }

    /// Narrows who may publish. Shutting it abandons the unrouted events, and returns their number.
    fn set_door(&self, door: Door) -> usize {
        let mut wakers = Vec::new();
        let mut intake = self.intake.lock();
        intake.door = intake.door.max(door);
        intake.when_full.gate.wake_waiters(&mut wakers);
        for toll in intake.tolls.values().iter().flatten() {
            toll.gate.wake_waiters(&mut wakers);
        }
        let abandoned = (door == Door::Shut).then(|| {
            wakers.append(&mut intake.barriers);
            intake.swap(Batch::default())
        });
        drop(intake);
        wake_all(wakers);
        let unrouted = abandoned.as_ref().map_or(0, Batch::len);
        survive(|| drop(abandoned));
        unrouted
    }
}

impl<T> Intake<T> {
    fn position(&self) -> u64 {
        self.batch.headers.position + self.batch.len() as u64
    }

    fn swap(&mut self, mut empty: Batch<T>) -> Batch<T> {
        empty.headers.position = self.position();
        empty.headers.id_prefix = self.batch.headers.id_prefix;
        std::mem::replace(&mut self.batch, empty)
    }
}

impl<T: Payload> Admitted<'_, T> {
    #[inline(always)]
    pub(crate) fn append(mut self, payload: T, options: Options) {
        self.intake.batch.push(self.new_topic, payload, options, &self.lane.clock);
        if !self.intake.scheduled {
            self.intake.scheduled = true;
            drop(self.intake);
            self.lane.schedule();
        }
    }
}

/// A lane's gates, while it is locked.
pub(crate) struct Tolls<'a>(&'a mut Matcher<Vec<Toll>>);

impl Tolls<'_> {
    /// Puts a gate in publishers' way, or takes it out. Credits taken in advance go back to it.
    pub(crate) fn place(&mut self, pattern: &str, gate: &Arc<Gate>, stands: bool) {
        let tolls = self.0.entry(pattern);
        if let Some(at) = tolls.iter().position(|toll| Arc::ptr_eq(&toll.gate, gate)) {
            tolls.swap_remove(at).refund();
        }
        tolls.extend(stands.then(|| Toll::new(gate.clone())));
        if tolls.is_empty() {
            self.0.remove(pattern);
        }
    }
}
