//! The shell around a mailbox: its lock, and all that must follow a change of its state.

use std::any::TypeId;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Weak};
use std::task::{Wake, Waker};
use std::time::Instant;

use smallvec::SmallVec;
use smol_str::SmolStr;

use super::blocking::BlockingHandler;
use super::future::AsyncHandler;
use super::lifecycle::{Departure, Home, Leaving};
use super::mailbox::{Mailbox, Outbox, Phase, SliceControl};
use super::rules::Rules;
use super::{AnySubscriber, Discard, Overflow};
use crate::bus::{Core, Spawner};
use crate::clock::{Clock, Timer};
use crate::context::{Caller, Inside};
use crate::event::{EventRef, Payload};
use crate::lane::{Gate, Window};
use crate::pool::{Pool, TaskRef};
use crate::sync::{Mutex, MutexGuard};
use crate::wait::WaitList;

type Filter<T> = Box<dyn Fn(EventRef<'_, T>) -> bool + Send + Sync>;
type MergeFn<T> = Box<dyn Fn(&T, &T) -> T + Send + Sync>;
type Hook<T> = Box<dyn Fn(EventRef<'_, T>, Discard) + Send + Sync>;

/// The user's code, other than the handler.
pub(super) struct Callbacks<T> {
    pub(super) filters: Vec<Filter<T>>,
    pub(super) merge: Option<MergeFn<T>>,
    pub(super) on_discard: Option<Hook<T>>,
}

#[derive(Default)]
pub(super) struct Incidents {
    pub(super) timeouts: AtomicU32,
    pub(super) hook_panics: AtomicU32,
    pub(super) slow_callbacks: AtomicU32,
}

pub(crate) struct Subscriber<T> {
    pub(super) state: Mutex<State<T>>,
    pub(super) control: SliceControl,
    pub(super) window: Window,
    pub(super) rules: Rules,
    pub(super) callbacks: Option<Box<Callbacks<T>>>,
    pub(super) launch: Launch,
    /// Set if it has threads of its own.
    pub(super) own_pool: Option<Arc<Pool>>,
    pub(super) priority: u8,
    pub(super) home: Home<T>,
    pub(super) core: Arc<Core>,
    pub(super) handler_type: Option<TypeId>,
    pub(super) incidents: Incidents,
    /// How many outboxes are being emptied. While none is, each open receipt is in the mailbox or a call.
    pub(super) flushing: AtomicU32,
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
    Blocking(SmallVec<Box<dyn BlockingHandler<T>>, 1>),
    Async(Arc<dyn AsyncHandler<T>>),
    /// The waker of a reader that found nothing.
    Stream(Option<Waker>),
    Dropped,
}

pub(super) struct State<T> {
    pub(super) mailbox: Mailbox<T>,
    pub(super) handler: Handler<T>,
    /// Events from before this position of the lane passed no counting gate.
    pub(super) paid_from: u64,
    pub(super) gate_stands: bool,
    pub(super) gate_stalled: bool,
    pub(super) gate_barred: bool,
    pub(super) departure: Departure,
    /// By `Alarm`.
    pub(super) timers: [Option<Box<Timer>>; 2],
    /// Those who wait for it to be idle, or gone.
    pub(super) waiters: WaitList,
}

#[derive(Clone, Copy)]
enum Alarm {
    /// For the backlog, by the bus's clock.
    Policy,
    /// For a call that stands still, by the real one.
    Watch,
}

impl<T> State<T> {
    /// Whether the backlog has something to do without the clock moving, as after a wait of zero.
    pub(super) fn alarm_is_due(&self, clock: &Clock) -> bool {
        self.timers[Alarm::Policy as usize].as_ref().is_some_and(|timer| timer.due <= clock.now())
    }
}

struct Ringer<T>(Weak<Subscriber<T>>, Alarm);

impl<T: Payload> Wake for Ringer<T> {
    fn wake(self: Arc<Self>) {
        let Some(subscriber) = self.0.upgrade() else { return };
        let Subscriber { rules, control, .. } = &*subscriber;
        // The discard hook may run here, and every other alarm waits for it.
        let _inside = Inside::routing(subscriber.caller.bus);
        let due = subscriber.change(|state, outbox| {
            state.timers[self.1 as usize] = None;
            match self.1 {
                Alarm::Policy => return state.mailbox.on_alarm(rules, outbox),
                Alarm::Watch => state.mailbox.check_watch(Instant::now(), rules, control, outbox),
            }
            Vec::new()
        });
        if !due.is_empty() {
            subscriber.remove_dead_letters(&due, true);
        }
    }
}

impl<T: Payload> Subscriber<T> {
    pub(crate) fn gate(&self) -> &Arc<Gate> {
        &self.rules.gate
    }

    #[inline]
    pub(super) fn callbacks(&self) -> Option<&Callbacks<T>> {
        self.callbacks.as_deref()
    }

    /// The pool that runs its handler.
    #[inline]
    pub(super) fn pool(&self) -> &Arc<Pool> {
        self.own_pool.as_ref().unwrap_or(&self.rules.clock.pool)
    }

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

    /// Brings gate, alarms, waiters and runners in line with the mailbox, and unlocks. Every change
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
        let State { mailbox, handler, .. } = &mut *state;
        let mut hired = 0;
        match handler {
            Handler::Stream(reader) => {
                outbox.wakers.extend(reader.take_if(|_| mailbox.startable(&self.rules) > 0))
            }
            _ => hired = mailbox.hire(&self.rules),
        }
        // Ahead of new calls, so that a hook hears of an event before the handler gets a later one.
        if outbox.is_empty() {
            drop(state);
        } else {
            self.unlock_and_flush(state, outbox);
        }
        match (&self.launch, ready) {
            _ if hired == 0 => {}
            (Launch::Pool, Some(ready))
                if hired == 1 && self.priority == 0 && self.own_pool.is_none() =>
            {
                ready.push(self.clone())
            }
            _ => self.start_runners(hired),
        }
        if let Some(leaving) = leaving {
            self.leave(*leaving);
        }
    }

    #[inline]
    fn wants_gate(&self, mailbox: &Mailbox<T>) -> bool {
        let holds_when_full = match self.rules.overflow {
            Overflow::Wait => true,
            Overflow::DeadLetter => mailbox.has_no_room_for_overflow(&self.rules),
            _ => false,
        };
        (self.rules.gate_counts() || holds_when_full && mailbox.is_full(&self.rules))
            && mailbox.phase == Phase::Live
    }

    #[inline(never)]
    fn settle_the_rest(
        self: &Arc<Self>,
        state: &mut State<T>,
        outbox: &mut Outbox<T>,
    ) -> Option<Box<Leaving<T>>> {
        let (rules, mailbox) = (&self.rules, &mut state.mailbox);
        mailbox.recall(rules, &self.control, outbox);
        // Nobody can empty the dead letters of a subscription that is closing: its handle is gone.
        // Nor can redelivery be waited for, which may fail for ever.
        if mailbox.phase == Phase::Sealed && (mailbox.is_empty() || mailbox.is_full_of_dead(rules))
        {
            mailbox.end(outbox);
        }
        if mailbox.wants_interrupt() {
            self.control.interrupt();
        }
        if state.gate_stalled != mailbox.is_paused(rules) {
            state.gate_stalled = !state.gate_stalled;
            rules.gate.set_stalled(state.gate_stalled, &mut outbox.wakers);
        }
        if state.gate_barred != mailbox.merging_lags() {
            state.gate_barred = !state.gate_barred;
            rules.gate.set_barred(state.gate_barred, &mut outbox.wakers);
            // This takes back what the lane had in advance.
            self.place_gate(state.gate_stands, |_| {});
        }
        if state.gate_stands != self.wants_gate(mailbox) {
            state.gate_stands = !state.gate_stands;
            self.place_gate(state.gate_stands, |_| {});
            rules.gate.wake_waiters(&mut outbox.wakers);
        }
        if !state.waiters.is_empty()
            && (mailbox.is_at_rest() || matches!(self.launch, Launch::Never))
        {
            state.waiters.take_all(&mut outbox.wakers);
        }
        if mailbox.has_ended() {
            return state.begin_leaving(outbox);
        }
        if let Some(due) = mailbox.next_alarm(rules) {
            self.set_alarm(Alarm::Policy, due, &mut state.timers, Clock::clone);
        }
        if let Some(due) = mailbox.keep_watch(Instant::now, rules, &self.control) {
            self.set_alarm(Alarm::Watch, due, &mut state.timers, Clock::real);
        }
        None
    }

    /// An alarm that rings early does no harm, so one that is set is only ever moved forward.
    #[inline]
    fn set_alarm(
        self: &Arc<Self>,
        alarm: Alarm,
        due: Instant,
        timers: &mut [Option<Box<Timer>>; 2],
        clock: fn(&Clock) -> Clock,
    ) {
        let timer = &mut timers[alarm as usize];
        if timer.as_ref().is_none_or(|timer| due < timer.due) {
            let ringer = Waker::from(Arc::new(Ringer(Arc::downgrade(self), alarm)));
            *timer = Some(Box::new(clock(&self.rules.clock).set_timer(due, ringer)));
        }
    }

    fn start_runners(self: &Arc<Self>, count: u32) {
        match &self.launch {
            Launch::Pool => self.pool().push_all(
                (0..count).map(|_| self.clone() as TaskRef),
                self.priority,
                usize::MAX,
            ),
            Launch::Future(spawn) => (0..count).for_each(|_| self.spawn_runner(spawn)),
            Launch::Never => {}
        }
    }
}
