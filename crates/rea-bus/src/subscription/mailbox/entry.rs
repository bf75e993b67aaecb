//! An event that was copied out of its batch, with what the subscription knows about it.

use smallvec::SmallVec;

use crate::context::CallId;
use crate::event::{Event, EventRef, Payload, TraceContext};
use crate::publish::Receipt;
use crate::subscription::Failure;
use crate::sync::shielded;

pub(in crate::subscription) struct Entry<T> {
    pub event: Event<T>,
    pub ticket: Ticket,
}

#[derive(Default)]
pub(in crate::subscription) struct Ticket {
    pub attempts: u32,
    /// How many publishes it stands for at the gate: several after merging.
    pub credits: usize,
    /// No policy applies to it: it was found to need none, or is a replay that was asked for.
    pub has_room: bool,
    pub is_replay: bool,
    pub receipts: SmallVec<Receipt, 1>,
    /// Set when a filter panicked: the event becomes a dead letter when its turn comes.
    pub doomed: Option<Box<Failure>>,
}

impl Ticket {
    /// Takes over the room and the receipts of an event that is merged into this one. Call it under
    /// no lock: dropping a receipt may wake a task.
    pub fn absorb(&mut self, other: &mut Self) {
        self.credits += other.credits;
        if self.receipts.len() + other.receipts.len() > self.receipts.capacity() {
            // A key may wait for ever. The spare room keeps these sweeps linear in all.
            self.receipts.retain(|receipt| receipt.is_awaited());
            self.receipts.reserve(self.receipts.len());
        }
        self.receipts.append(&mut other.receipts);
    }
}

impl<T: Payload> Entry<T> {
    #[inline]
    pub fn new(event: Event<T>) -> Self {
        Self { event, ticket: Ticket { credits: 1, ..Ticket::default() } }
    }

    #[inline]
    pub fn copy(event: EventRef<'_, T>) -> Option<Self> {
        Self::copy_event(event).map(Self::new)
    }

    /// Runs the payload's `Clone`. If that panics there is no event to keep, even as a dead letter.
    #[inline(always)]
    pub fn copy_event(event: EventRef<'_, T>) -> Option<Event<T>> {
        match shielded(|| event.payload().clone()) {
            Ok(payload) => Some(Event { header: event.to_header(), payload }),
            Err(panic) => {
                report_clone_panic(event.topic(), &panic);
                None
            }
        }
    }
}

#[cold]
fn report_clone_panic(topic: &str, panic: &str) {
    tracing::error!(topic, panic, "a payload's Clone panicked, so the event is discarded");
}

/// The events of one handler call. They lie apart from their tickets, to be lent as a slice.
pub(in crate::subscription) struct Job<T> {
    pub events: Vec<Event<T>>,
    pub tickets: Vec<Ticket>,
}

impl<T> Default for Job<T> {
    fn default() -> Self {
        Self { events: Vec::new(), tickets: Vec::new() }
    }
}

impl<T> Job<T> {
    pub fn len(&self) -> usize {
        self.events.len()
    }

    /// Each runner has one job, for all its calls and slices.
    #[inline]
    pub fn call(&self) -> CallId {
        CallId::of(self)
    }

    /// The trace context that all its events have in common.
    #[inline]
    pub fn shared_trace(&self) -> Option<TraceContext> {
        let trace = self.events.first()?.trace()?;
        self.events.iter().all(|event| event.trace() == Some(trace)).then_some(trace)
    }

    #[inline]
    pub fn push(&mut self, entry: Entry<T>) {
        self.events.push(entry.event);
        self.tickets.push(entry.ticket);
    }

    pub fn drain(&mut self) -> impl Iterator<Item = Entry<T>> {
        self.events
            .drain(..)
            .zip(self.tickets.drain(..))
            .map(|(event, ticket)| Entry { event, ticket })
    }
}
