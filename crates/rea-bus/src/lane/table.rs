//! A bus's lanes, found by payload type without a lock.

use std::any::{Any, TypeId, type_name};
use std::hash::BuildHasher;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::task::Waker;

use foldhash::fast::FixedState;

use super::{Door, Lane};
use crate::bus::Core;
use crate::event::Payload;
use crate::subscription::AnySubscriber;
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
    door: Door,
}

/// What the bus asks of a lane without knowing its type.
pub(crate) trait AnyLane: Send + Sync {
    fn published(&self) -> u64;
    fn unrouted(&self) -> u64;
    fn after_routing(self: Arc<Self>, barrier: Waker);
    fn set_door(&self, door: Door) -> usize;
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
        all.lanes.push(lane.clone());
        Box::new(Link { lane: Box::new(lane), next: OnceLock::new() })
    }

    pub(crate) fn all(&self) -> Vec<Arc<dyn AnyLane>> {
        self.all.lock().lanes.clone()
    }

    /// Returns how many unrouted events that abandoned.
    pub(crate) fn set_door(&self, door: Door) -> usize {
        let mut all = self.all.lock();
        all.door = all.door.max(door);
        drop(all);
        self.all().iter().map(|lane| lane.set_door(door)).sum()
    }

    pub(super) fn warn_of_other_types(&self, topic: &str, published_type: &str) {
        self.all().iter().for_each(|lane| lane.warn_of_other_type(topic, published_type));
    }
}

impl<T: Payload> AnyLane for Lane<T> {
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

    fn warn_of_other_type(&self, topic: &str, published_type: &str) {
        let subscribed_type = type_name::<T>();
        if subscribed_type == published_type {
            return;
        }
        let groups = self.routes.lock().matching(topic);
        for subscriber in groups.iter().flat_map(|members| members.values()) {
            if !subscriber.warned_of_type.swap(true, Relaxed) {
                tracing::warn!(
                    subscription = subscriber.name(),
                    topic,
                    published_type,
                    subscribed_type,
                    "an event reached nobody, though this subscription matches its topic: \
                     publish and subscribe with the same payload type",
                );
            }
        }
    }
}
