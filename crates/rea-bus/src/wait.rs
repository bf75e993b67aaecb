//! Waiting, written once as futures; the blocking calls drive the same futures.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::time::Instant;

use crate::sync::thread::{self, Thread};
use crate::sync::{Mutex, survive};

/// Wakers in the order in which they first waited.
///
/// Nothing here wakes or drops a waker: they are handed out, to be dealt with outside the lock.
#[derive(Default)]
pub(crate) struct WaitList {
    waiting: BTreeMap<Place, Waker>,
    next_place: u64,
}

/// A waiter's place in a [`WaitList`]. It keeps it when it is woken and has to wait again.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Place(u64);

impl WaitList {
    /// Returns the waker that this one replaces.
    #[must_use]
    pub(crate) fn enter(&mut self, place: &mut Option<Place>, waker: Waker) -> Option<Waker> {
        let place = *place.get_or_insert_with(|| {
            self.next_place += 1;
            Place(self.next_place)
        });
        self.waiting.insert(place, waker)
    }

    /// Returns `None` if this waiter was woken since it last entered.
    #[must_use]
    pub(crate) fn leave(&mut self, place: Place) -> Option<Waker> {
        self.waiting.remove(&place)
    }

    pub(crate) fn take(&mut self, count: usize, into: &mut Vec<Waker>) {
        let first = std::iter::from_fn(|| self.waiting.pop_first());
        into.extend(first.take(count).map(|(_, waker)| waker));
    }

    pub(crate) fn take_all(&mut self, into: &mut Vec<Waker>) {
        self.take(usize::MAX, into);
    }

    pub(crate) fn len(&self) -> usize {
        self.waiting.len()
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }
}

pub(crate) fn wake_all(wakers: impl IntoIterator<Item = Waker>) {
    for waker in wakers {
        survive(|| waker.wake());
    }
}

/// Opens once, for one waiter. As a waker, it opens when woken.
#[derive(Default)]
pub(crate) struct Latch(Mutex<LatchState>);

#[derive(Default)]
struct LatchState {
    open: bool,
    waiter: Option<Waker>,
}

impl Latch {
    pub(crate) fn poll_open(&self, cx: &mut Context<'_>) -> Poll<()> {
        let mut waker = Some(cx.waker().clone());
        let mut state = self.0.lock();
        if state.open {
            return Poll::Ready(());
        }
        std::mem::swap(&mut state.waiter, &mut waker);
        Poll::Pending
    }
}

impl Wake for Latch {
    fn wake(self: Arc<Self>) {
        let waiter = {
            let mut state = self.0.lock();
            state.open = true;
            state.waiter.take()
        };
        wake_all(waiter);
    }
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// Drives `future` on this thread. Past the deadline it is dropped, and the answer is `None`.
pub(crate) fn block_until<F: Future>(deadline: Option<Instant>, future: F) -> Option<F::Output> {
    let waker = Waker::from(Arc::new(Unpark(thread::current())));
    let mut future = pin!(future);
    loop {
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return Some(output);
        }
        match deadline {
            None => thread::park(),
            Some(deadline) => {
                thread::park_timeout(deadline.checked_duration_since(Instant::now())?)
            }
        }
    }
}

pub(crate) fn block_on<F: Future>(future: F) -> F::Output {
    block_until(None, future).expect("only a deadline ends the wait early")
}

/// Runs `work` on a new thread, which has ended when this resolves. Cancelling leaves it running.
pub(crate) async fn on_another_thread(
    name: &str,
    work: impl FnOnce() + Send + 'static,
) -> std::io::Result<()> {
    let done = Arc::new(Latch::default());
    let signal = Waker::from(done.clone());
    let thread = thread::Builder::new().name(name.into()).spawn(move || {
        survive(work);
        signal.wake();
    })?;
    // The thread may need this core, and the executor's other tasks need not wait for it.
    yield_now().await;
    std::future::poll_fn(|cx| done.poll_open(cx)).await;
    // An executor may poll a future on the thread that wakes it.
    if thread.thread().id() != thread::current().id() {
        let _ = thread.join();
    }
    Ok(())
}

/// Lets the executor run its other tasks once.
pub(crate) async fn yield_now() {
    let mut yielded = false;
    std::future::poll_fn(|cx| {
        if std::mem::replace(&mut yielded, true) {
            return Poll::Ready(());
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}
