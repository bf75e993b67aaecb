//! A bus's lanes, found by payload type without a lock.

use std::any::{Any, TypeId, type_name};
use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::task::Waker;

use foldhash::HashSet;
use foldhash::fast::FixedState;

use super::tap::Tap;
use super::{Door, Lane, Member, Tolls, Window};
use crate::bus::Core;
use crate::event::{AnyPayload, Payload};
use crate::observe::Traffic;
use crate::subscription::{AnySubscriber, Subscriber};
use crate::sync::Mutex;

const BUCKETS: usize = 64;

/// Lanes are only ever added, so a chain of `OnceLock`s is all that lookups need.
pub(crate) struct LaneTable {
    buckets: [OnceLock<Box<Link>>; BUCKETS],
    all: Mutex<All>,
}

struct Link {
    /// An `Arc<Lane<T>>`.
    lane: Box<dyn Any + Send + Sync>,
    next: OnceLock<Box<Link>>,
}

#[derive(Default)]
struct All {
    lanes: Vec<Arc<dyn AnyLane>>,
    /// Those of inlets, by name and type. Nothing taps them.
    private: BTreeMap<(String, TypeId), Arc<dyn AnyLane>>,
    door: Door,
    /// The subscriptions to every type, by id. New lanes get them too.
    tapping: BTreeMap<u64, Tapping>,
}

struct Tapping {
    subscriber: Arc<Subscriber<AnyPayload>>,
    gate_stands: bool,
    is_closed: bool,
    /// One for each lane, in their order.
    taps: Vec<Arc<Tap>>,
}

impl Tapping {
    fn attach(&mut self, lane: &dyn AnyLane) {
        let tap = Arc::new(Tap { subscriber: self.subscriber.clone(), window: Window::unopened() });
        let Subscriber { pattern, caller, .. } = &*self.subscriber;
        if !self.is_closed {
            lane.set_tap(pattern, caller.subscription, Some(tap.clone()));
            lane.at_position(&mut |position, tolls| {
                tap.window.open_at(position);
                tolls.place(pattern, self.subscriber.gate(), self.gate_stands);
            });
        }
        self.taps.push(tap);
    }
}

/// What the bus asks of a lane without knowing its type.
pub(crate) trait AnyLane: Any + Send + Sync {
    fn payload_type(&self) -> TypeId;
    fn published(&self) -> u64;
    fn unrouted(&self) -> u64;
    fn after_routing(self: Arc<Self>, barrier: Waker);
    fn set_door(&self, door: Door) -> usize;
    fn traffic(&self) -> Traffic;
    fn set_tap(&self, pattern: &str, id: u64, tap: Option<Arc<Tap>>);
    fn at_position(&self, change: &mut dyn FnMut(u64, &mut Tolls<'_>));
    fn warn_of_other_type(&self, topic: &str, published_type: &str);
}

impl Default for LaneTable {
    fn default() -> Self {
        Self { buckets: [const { OnceLock::new() }; BUCKETS], all: Mutex::default() }
    }
}

impl LaneTable {
    #[inline]
    pub(crate) fn lane<T: Payload>(&self, core: &Arc<Core>) -> &Arc<Lane<T>> {
        let hash = FixedState::default().hash_one(TypeId::of::<T>());
        let mut slot = &self.buckets[hash as usize % BUCKETS];
        loop {
            let link = slot.get_or_init(|| self.add::<T>(core));
            match link.lane.downcast_ref() {
                Some(lane) => return lane,
                None => slot = &link.next,
            }
        }
    }

    #[cold]
    fn add<T: Payload>(&self, core: &Arc<Core>) -> Box<Link> {
        let mut all = self.all.lock();
        let lane = Arc::new(Lane::<T>::new(core, all.door));
        all.tapping.values_mut().for_each(|tapping| tapping.attach(&*lane));
        all.lanes.push(lane.clone());
        Box::new(Link { lane: Box::new(lane), next: OnceLock::new() })
    }

    pub(crate) fn private_lane<T: Payload>(&self, core: &Arc<Core>, name: &str) -> Arc<Lane<T>> {
        let All { private, door, .. } = &mut *self.all.lock();
        let lane = private.entry((name.into(), TypeId::of::<T>()));
        let lane = lane.or_insert_with(|| Arc::new(Lane::<T>::new(core, *door))).clone();
        (lane as Arc<dyn Any + Send + Sync>).downcast().expect("it is listed by its type")
    }

    pub(crate) fn all(&self) -> Vec<Arc<dyn AnyLane>> {
        let all = self.all.lock();
        all.lanes.iter().chain(all.private.values()).cloned().collect()
    }

    /// Returns how many unrouted events that abandoned.
    pub(crate) fn set_door(&self, door: Door) -> usize {
        let mut all = self.all.lock();
        all.door = all.door.max(door);
        drop(all);
        self.all().iter().map(|lane| lane.set_door(door)).sum()
    }

    pub(crate) fn add_tapping(&self, subscriber: Arc<Subscriber<AnyPayload>>, gate_stands: bool) {
        let mut all = self.all.lock();
        let mut tapping = Tapping { subscriber, gate_stands, is_closed: false, taps: Vec::new() };
        all.lanes.iter().for_each(|lane| tapping.attach(&**lane));
        all.tapping.insert(tapping.subscriber.caller.subscription, tapping);
    }

    pub(crate) fn set_tapping_gate(&self, id: u64, stands: bool) {
        let All { lanes, tapping, .. } = &mut *self.all.lock();
        let Some(Tapping { subscriber, gate_stands, .. }) = tapping.get_mut(&id) else { return };
        *gate_stands = stands;
        for lane in lanes {
            lane.at_position(&mut |_, tolls| {
                tolls.place(&subscriber.pattern, subscriber.gate(), stands)
            });
        }
    }

    pub(crate) fn close_tapping(&self, id: u64) {
        let All { lanes, tapping, .. } = &mut *self.all.lock();
        let Some(tapping) = tapping.get_mut(&id) else { return };
        tapping.is_closed = true;
        for (lane, tap) in lanes.iter().zip(&tapping.taps) {
            lane.at_position(&mut |position, _| tap.window.close_at(position));
        }
    }

    /// The caller still holds the subscriber, so nothing of the user's is dropped here.
    pub(crate) fn remove_tapping(&self, id: u64) {
        let All { lanes, tapping, .. } = &mut *self.all.lock();
        let Some(tapping) = tapping.remove(&id) else { return };
        lanes.iter().for_each(|lane| lane.set_tap(&tapping.subscriber.pattern, id, None));
    }

    /// `topics` are those of events of type `T` that no subscription to `T` matched.
    pub(super) fn warn_of_other_types<'a, T: Payload>(
        &self,
        topics: impl Iterator<Item = &'a str>,
    ) {
        let mut others = self.all();
        others.retain(|lane| lane.payload_type() != TypeId::of::<T>());
        if others.is_empty() {
            return;
        }
        for topic in topics.collect::<HashSet<_>>() {
            others.iter().for_each(|lane| lane.warn_of_other_type(topic, type_name::<T>()));
        }
    }
}

impl<T: Payload> AnyLane for Lane<T> {
    fn payload_type(&self) -> TypeId {
        TypeId::of::<T>()
    }

    fn published(&self) -> u64 {
        self.intake.lock().position()
    }

    fn unrouted(&self) -> u64 {
        self.unrouted.load(Relaxed)
    }

    fn after_routing(self: Arc<Self>, barrier: Waker) {
        Lane::after_routing(&self, barrier);
    }

    fn set_door(&self, door: Door) -> usize {
        Lane::set_door(self, door)
    }

    fn traffic(&self) -> Traffic {
        self.traffic.lock().clone()
    }

    fn set_tap(&self, pattern: &str, id: u64, tap: Option<Arc<Tap>>) {
        match tap {
            Some(tap) => self.routes.lock().add(pattern, id, Member::Tap(tap)),
            None => self.routes.lock().remove(pattern, id),
        }
    }

    fn at_position(&self, change: &mut dyn FnMut(u64, &mut Tolls<'_>)) {
        Lane::at_position(self, change);
    }

    fn warn_of_other_type(&self, topic: &str, published_type: &str) {
        let groups = self.routes.lock().matching(topic);
        for member in groups.iter().flat_map(|members| members.values()) {
            if let Member::Typed(subscriber) = member
                && !subscriber.warned_of_type.swap(true, Relaxed)
            {
                tracing::warn!(
                    subscription = subscriber.name(),
                    topic,
                    published_type,
                    subscribed_type = type_name::<T>(),
                    "an event reached no subscription of its type, though this one matches its \
                     topic: publish and subscribe with the same payload type",
                );
            }
        }
    }
}
