//! A subscription to every type, as one lane sees it: its events are made into a batch of their own.

use std::sync::Arc;

use super::{Routed, Segment, Window};
use crate::clock::Clock;
use crate::context::Caller;
use crate::event::{AnyPayload, Batch, Options, Overrides, Payload, find_by_index};
use crate::pool::TaskRef;
use crate::publish::Receipt;
use crate::subscription::Subscriber;
use crate::sync::shielded;

pub(crate) struct Tap {
    pub(super) subscriber: Arc<Subscriber<AnyPayload>>,
    pub(super) window: Window,
}

impl Tap {
    #[inline(never)]
    pub(super) fn offer<T: Payload>(
        &self,
        segment: &Segment<T>,
        receipts: &[(u32, Receipt)],
        clock: &Clock,
        ready: &mut Vec<TaskRef>,
    ) {
        let (from, mut batch) = (&segment.routed.batch, Batch::default());
        for &index in segment.indexes().iter().filter(|index| self.window.holds(from, **index)) {
            let event = from.get(index);
            let options = Options {
                key: event.key(),
                priority: event.priority(),
                overrides: Some(Box::new(Overrides {
                    id: Some(event.id()),
                    time: Some(event.time()),
                    trace: event.trace(),
                })),
                receipt: find_by_index(receipts, index).map(|all| all.split(Caller::ROUTING)),
            };
            let payload = AnyPayload::new(shielded(|| event.payload().clone()).ok());
            batch.push(Some(event.topic()), payload, options, clock);
        }
        if batch.len() > 0 {
            let receipts = std::mem::take(&mut batch.receipts);
            self.subscriber.offer(Routed::whole(batch), &receipts, ready);
            receipts.into_iter().for_each(|(_, receipt)| receipt.routed());
        }
    }
}
