//! The shell around a mailbox: its lock, and all that must follow a change of its state.

use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Weak};
use std::task::{Wake, Waker};
use std::time::Instant;

use smallvec::SmallVec;
use smol_str::SmolStr;

use super::Overflow;
use super::blocking::BlockingHandler;
use super::future::AsyncHandler;
use super::mailbox::{Mailbox, Outbox, Phase, SliceControl};
use super::rules::Rules;
use crate::bus::{Core, Spawner};
use crate::context::Caller;
use crate::event::{EventRef, Payload};
use crate::lane::Lane;
use crate::pool::{Pool, TaskRef, Timer};
use crate::sync::{Mutex, MutexGuard};
use crate::wait::WaitList;

pub(super) type Filter<T> = Box<dyn Fn(EventRef<'_, T>) -> bool + Send + Sync>;
pub(super) type MergeFn<T> = Box<dyn Fn(&T, &T) -> T + Send + Sync>;

pub(crate) struct Subscriber<T> {
    pub(super) state: Mutex<State<T>>,
    pub(super) control: SliceControl,
    /// The lane positions between which events are its own. Written under the lane's lock.
    pub(super) window: [AtomicU64; 2],
    pub(super) rules: Rules,
    pub(super) filters: Box<[Filter<T>]>,
    pub(super) merge: Option<MergeFn<T>>,
    pub(super) launch: Launch,
    pub(super) pool: Arc<Pool>,
    pub(super) lane: Arc<Lane<T>>,
    pub(super) core: Arc<Core>,
    pub(crate) caller: Caller,
    pub(crate) pattern: SmolStr,
    pub(crate) warned_of_type: AtomicBool,
}

/// Where its runners run.
pub(super) enum Launch {
    Pool,
    Future(Spawner),
    /// It has none: a stream's reader takes the events.
    Never,
}

pub(super) enum Handler<T> {
    /// One for each runner that is not running now.
    Blocking(SmallVec<[Box<dyn BlockingHandler<T>>; 1]>),
    Async(AsyncHandler<T>),
    /// The waker of a reader that found nothing.
    Stream(Option<Waker>),
    Dropped,
}

pub(super) struct State<T> {
    pub(super) mailbox: Mailbox<T>,
    pub(super) handler: Handler<T>,
    pub(super) gate_stands: bool,
    pub(super) gate_stalled: bool,
    pub(super) departure: Departure,
    pub(super) alarm: Option<Box<Timer>>,
    /// Those who wait for it to be idle, or gone.
    pub(super) waiters: WaitList,
}

/// How far an ended subscription has got with leaving the bus.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Departure {
    Present,
    Unlinked,
    DroppingHandler,
    Gone,
}

struct Alarm<T>(Weak<Subscriber<T>>);

impl<T: Payload> Wake for Alarm<T> {
    fn wake(self: Arc<Self>) {
        let Some(subscriber) = self.0.upgrade() else { return };
        subscriber.change(|state, outbox| {
            state.alarm = None;
            state.mailbox.on_alarm(Instant::now(), &subscriber.rules, &subscriber.control, outbox);
        });
    }
}

impl<T: Payload> Subscriber<T> {
    /// Changes the state under the lock, then does all that follows from it.
    pub(super) fn change<R>(
        self: &Arc<Self>,
        change: impl FnOnce(&mut State<T>, &mut Outbox<T>) -> R,
    ) -> R {
        let mut outbox = Outbox::default();
        let mut state = self.state.lock();
        let result = change(&mut state, &mut outbox);
        self.settle(state, &mut outbox, None);
        result
    }

    /// Brings gate, alarm, waiters and runners in line with the mailbox, and unlocks. Every change
    /// of state ends here, which is why no wake-up can be lost.
    ///
    /// Routing passes `ready`, to queue the runners of many subscriptions at once.
    #[inline(always)]
    pub(super) fn settle(
        self: &Arc<Self>,
        mut state: MutexGuard<'_, State<T>>,
        outbox: &mut Outbox<T>,
        ready: Option<&mut Vec<TaskRef>>,
    ) {
        let is_plain = state.mailbox.is_plain(&self.rules)
            && state.gate_stands == self.wants_gate(&state.mailbox)
            && state.waiters.is_empty();
        let leaving = if is_plain { None } else { self.settle_the_rest(&mut state, outbox) };
        let hired =
            if matches!(self.launch, Launch::Never) { 0 } else { state.mailbox.hire(&self.rules) };
        drop(state);
        match (&self.launch, ready) {
            _ if hired == 0 => {}
            (Launch::Pool, Some(ready)) if hired == 1 => ready.push(self.clone()),
            _ => self.start_runners(hired),
        }
        outbox.flush();
        if let Some(leaving) = leaving {
            self.leave(*leaving);
        }
    }

    #[inline]
    fn wants_gate(&self, mailbox: &Mailbox<T>) -> bool {
        let is_full = mailbox.counts.queued >= self.rules.capacity as u64;
        let holds_publishers =
            self.rules.gate_counts || is_full && self.rules.overflow == Overflow::Wait;
        holds_publishers && mailbox.phase == Phase::Live
    }

    #[inline(never)]
    fn settle_the_rest(
        self: &Arc<Self>,
        state: &mut State<T>,
        outbox: &mut Outbox<T>,
    ) -> Option<Box<super::lifecycle::Leaving<T>>> {
        let (rules, mailbox) = (&self.rules, &mut state.mailbox);
        let is_paused = mailbox.is_paused(rules);
        // Nobody can empty the dead letters of a subscription that is closing: its handle is gone.
        if mailbox.phase == Phase::Sealed && (mailbox.is_empty() || is_paused) {
            mailbox.end(outbox);
        }
        if mailbox.wants_interrupt() {
            self.control.interrupt();
        }
        if std::mem::replace(&mut state.gate_stalled, is_paused) != is_paused {
            rules.gate.set_stalled(is_paused, &mut outbox.wakers);
        }
        if state.gate_stands != self.wants_gate(mailbox) {
            state.gate_stands = !state.gate_stands;
            self.lane.at_position(|_, tolls| match state.gate_stands {
                true => tolls.add(&self.pattern, &rules.gate),
                false => tolls.remove(&self.pattern, &rules.gate, &mut outbox.wakers),
            });
        }
        if let Some(due) = mailbox.next_alarm(Instant::now, rules, &self.control)
            && state.alarm.as_ref().is_none_or(|alarm| due < alarm.due())
        {
            let alarm = Waker::from(Arc::new(Alarm(Arc::downgrade(self))));
            state.alarm = Some(Box::new(self.pool.set_timer(due, alarm)));
        }
        if let Handler::Stream(reader) = &mut state.handler
            && (mailbox.startable(rules) > 0 || mailbox.phase == Phase::Ended)
        {
            outbox.wakers.extend(reader.take());
        }
        if !state.waiters.is_empty() && mailbox.is_empty() {
            state.waiters.take_all(&mut outbox.wakers);
        }
        (mailbox.phase == Phase::Ended).then(|| state.begin_leaving()).flatten()
    }

    fn start_runners(self: &Arc<Self>, count: u32) {
        match &self.launch {
            Launch::Pool => {
                self.pool.push_all((0..count).map(|_| self.clone() as TaskRef), usize::MAX)
            }
            Launch::Future(spawn) => (0..count).for_each(|_| self.spawn_runner(spawn)),
            Launch::Never => {}
        }
    }
}
