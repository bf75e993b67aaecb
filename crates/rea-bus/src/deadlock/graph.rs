//! Who waits for whom.
//!
//! A wait is stuck when one of its needs is behind calls that are stuck, and a call is stuck when
//! all its waits are. Only a wait that is behind its own call is told: any other may yet end.

use foldhash::{HashMap, HashSet};

use super::{Need, Obstacle};
use crate::context::CallId;

/// By subscription, then by the wait's own id: which of its calls waits, and for what.
#[derive(Default)]
pub(crate) struct Waits(HashMap<u64, HashMap<u64, (CallId, Vec<Need>)>>);

/// One call of a subscription, or all of them.
type Calls = (u64, Option<CallId>);

struct Node {
    wait: u64,
    /// Its own call, and all calls of its subscription.
    part_of: [Calls; 2],
    behind: Vec<Calls>,
}

impl Node {
    fn is_among(&self, calls: &HashSet<Calls>) -> bool {
        self.part_of.iter().any(|own| calls.contains(own))
    }
}

impl Waits {
    pub(super) fn list(&mut self, subscription: u64, id: u64, call: CallId, needs: Vec<Need>) {
        self.0.entry(subscription).or_default().insert(id, (call, needs));
    }

    pub(super) fn unlist(&mut self, subscription: u64, id: u64) {
        let Some(own) = self.0.get_mut(&subscription) else { return };
        own.remove(&id);
        if own.is_empty() {
            self.0.remove(&subscription);
        }
    }

    fn of(&self, subscription: u64) -> impl Iterator<Item = (&u64, &(CallId, Vec<Need>))> {
        self.0.get(&subscription).into_iter().flatten()
    }

    /// The subscriptions that this one waits for, directly or through others.
    pub(super) fn awaited_from(&self, subscription: u64) -> HashSet<u64> {
        let (mut awaited, mut unvisited) = (HashSet::default(), vec![subscription]);
        while let Some(next) = unvisited.pop() {
            let providers = self.of(next).flat_map(|(_, (_, needs))| needs).map(Need::provider);
            unvisited.extend(providers.filter(|provider| awaited.insert(*provider)));
        }
        awaited
    }

    pub(super) fn is_deadlocked(
        &self,
        subscription: u64,
        id: u64,
        obstacle_to: impl FnMut(&Need) -> Option<Obstacle>,
    ) -> bool {
        let mut nodes = self.nodes(self.awaited_from(subscription), obstacle_to);
        grow(HashSet::default(), |moving| {
            for node in &mut nodes {
                node.behind.retain(|calls| !moving.contains(calls));
                if node.behind.is_empty() {
                    moving.extend(node.part_of);
                }
            }
        });
        let Some(own) = nodes.iter().find(|node| node.wait == id) else { return false };
        own.is_among(&grow(own.behind.iter().copied().collect(), |ahead| {
            for node in &nodes {
                if node.is_among(ahead) {
                    ahead.extend(&node.behind);
                }
            }
        }))
    }

    /// The waits of these subscriptions, each with the waiting calls that are in its way.
    fn nodes(
        &self,
        subscriptions: HashSet<u64>,
        mut obstacle_to: impl FnMut(&Need) -> Option<Obstacle>,
    ) -> Vec<Node> {
        let waiting: HashMap<u64, HashSet<CallId>> = subscriptions
            .into_iter()
            .map(|id| (id, self.of(id).map(|(_, (call, _))| *call).collect()))
            .collect();
        let mut in_the_way = |need: &Need| {
            let (provider, waiting) = (need.provider(), waiting.get(&need.provider())?);
            match obstacle_to(need)? {
                Obstacle::Call(call) => waiting.contains(&call).then_some((provider, Some(call))),
                Obstacle::AllCalls(running) => {
                    (running <= waiting.len()).then_some((provider, None))
                }
            }
        };
        let mut nodes = Vec::new();
        for &subscription in waiting.keys() {
            nodes.extend(self.of(subscription).map(|(&wait, (call, needs))| Node {
                wait,
                part_of: [(subscription, Some(*call)), (subscription, None)],
                behind: needs.iter().filter_map(&mut in_the_way).collect(),
            }));
        }
        nodes
    }
}

/// Repeats `add` until it adds nothing.
fn grow(mut calls: HashSet<Calls>, mut add: impl FnMut(&mut HashSet<Calls>)) -> HashSet<Calls> {
    loop {
        let before = calls.len();
        add(&mut calls);
        if calls.len() == before {
            return calls;
        }
    }
}
