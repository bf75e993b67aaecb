//! Futures as pool tasks: where async handlers run when the host offers no runtime.

use std::sync::Arc;
use std::task::{Context, Wake, Waker};

use super::{Pool, Task, TaskRef, Worker};
use crate::BoxFuture;
use crate::sync::Mutex;

struct FutureTask {
    pool: Arc<Pool>,
    priority: u8,
    stage: Mutex<Stage>,
}

enum Stage {
    Queued(BoxFuture),
    Polling { woken: bool },
    Waiting(BoxFuture),
    Done,
}

impl Pool {
    pub(crate) fn spawn(self: &Arc<Self>, future: BoxFuture, priority: u8) {
        let stage = Mutex::new(Stage::Queued(future));
        self.push(Arc::new(FutureTask { pool: self.clone(), priority, stage }), priority);
    }
}

impl Task for FutureTask {
    fn run(self: Arc<Self>, _: &Worker) -> Option<TaskRef> {
        let queued = std::mem::replace(&mut *self.stage.lock(), Stage::Polling { woken: false });
        let Stage::Queued(mut future) = queued else { unreachable!("only queued futures run") };
        let waker = Waker::from(self.clone());
        let is_done = future.as_mut().poll(&mut Context::from_waker(&waker)).is_ready();
        let mut stage = self.stage.lock();
        if is_done {
            *stage = Stage::Done;
        } else if matches!(*stage, Stage::Polling { woken: true }) {
            *stage = Stage::Queued(future);
            drop(stage);
            return self.pool.requeue(self.clone(), self.priority);
        } else {
            *stage = Stage::Waiting(future);
        }
        None
    }
}

impl Wake for FutureTask {
    fn wake(self: Arc<Self>) {
        let mut stage = self.stage.lock();
        match std::mem::replace(&mut *stage, Stage::Done) {
            Stage::Waiting(future) => {
                *stage = Stage::Queued(future);
                drop(stage);
                self.pool.push(self.clone(), self.priority);
            }
            Stage::Polling { .. } => *stage = Stage::Polling { woken: true },
            unchanged => *stage = unchanged,
        }
    }
}
