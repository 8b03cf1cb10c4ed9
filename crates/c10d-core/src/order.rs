//! The one order in which a group's collectives run, and the worker that runs the queued ones.
//!
//! Blocking calls and queued closures draw tickets from one counter. A blocking call runs on its
//! caller's thread when its ticket comes up, a closure on the worker.

use std::collections::VecDeque;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;
use std::{fmt, ptr};

use parking_lot::{Condvar, Mutex};

use crate::{Result, process};

/// Queued work. It is handed the turn, and gives it up by dropping it.
pub(crate) type Task = Box<dyn for<'a> FnOnce(Turn<'a>) + Send>;

#[derive(Default)]
pub(crate) struct Order {
    line: Mutex<Line>,
    callers: Condvar,
    worker: Condvar,
}

#[derive(Default)]
struct Line {
    next: u64,
    serving: u64,
    /// The thread whose turn it is.
    owner: Option<usize>,
    tasks: VecDeque<(u64, Task)>,
    worker: Option<JoinHandle<()>>,
    closed: bool,
}

/// Identifies the calling thread, even while it exits.
#[inline]
fn this_thread() -> Option<usize> {
    thread_local!(static MARK: u8 = const { 0 });
    MARK.try_with(|mark| ptr::from_ref(mark).addr()).ok()
}

/// The right to run collectives. `None` inside a turn that this thread already has.
pub(crate) struct Turn<'a>(Option<&'a Order>);

impl Order {
    /// Waits for everything submitted earlier.
    #[inline]
    pub(crate) fn turn(&self) -> Turn<'_> {
        let me = this_thread();
        let mut line = self.line.lock();
        if line.owner.is_some() && line.owner == me {
            return Turn(None);
        }
        let ticket = line.next;
        line.next += 1;
        self.callers.wait_while(&mut line, |line| line.serving != ticket);
        line.owner = me;
        Turn(Some(self))
    }

    /// Whether the calling thread has the turn, and so would wait forever for later work.
    pub(crate) fn is_inside(&self) -> bool {
        let owner = self.line.lock().owner;
        owner.is_some() && owner == this_thread()
    }

    /// Starts the worker if this is the first time. After an error, do not `submit`.
    pub(crate) fn start(self: &Arc<Self>, stack_size: usize) -> Result<()> {
        let mut line = self.line.lock();
        if line.worker.is_none() && !line.closed {
            let order = self.clone();
            line.worker = Some(process::spawn("c10d-worker", stack_size, move || order.work())?);
        }
        Ok(())
    }

    /// Queues a task for the worker.
    ///
    /// Inside a turn it runs at once: queued last, its place among the calls of other threads
    /// would depend on timing, and so differ between ranks.
    pub(crate) fn submit(&self, task: Task) {
        let mut line = self.line.lock();
        if line.closed || (line.owner.is_some() && line.owner == this_thread()) {
            drop(line);
            return task(Turn(None));
        }
        let ticket = line.next;
        line.next += 1;
        line.tasks.push_back((ticket, task));
        self.worker.notify_one();
    }

    fn work(&self) {
        loop {
            let mut line = self.line.lock();
            self.worker.wait_while(&mut line, |line| match line.tasks.front() {
                Some(&(ticket, _)) => ticket != line.serving,
                None => !line.closed,
            });
            let Some((_, task)) = line.tasks.pop_front() else { return };
            line.owner = this_thread();
            drop(line);
            task(Turn(Some(self)));
        }
    }

    /// Waits until nothing is running or queued, for at most `limit`.
    pub(crate) fn drain(&self, limit: Duration) {
        if !self.is_inside() {
            self.callers.wait_while_for(
                &mut self.line.lock(),
                |line| line.serving != line.next,
                limit,
            );
        }
    }

    /// Ends the worker once its tasks are done, and waits for that unless some are left.
    pub(crate) fn close(&self) {
        let mut line = self.line.lock();
        line.closed = true;
        let idle = line.serving == line.next;
        let worker = line.worker.take().filter(|_| idle);
        drop(line);
        self.worker.notify_one();
        worker.into_iter().for_each(process::join);
    }
}

impl Drop for Turn<'_> {
    #[inline]
    fn drop(&mut self) {
        let Some(order) = self.0 else { return };
        let mut line = order.line.lock();
        line.owner = None;
        line.serving += 1;
        order.callers.notify_all();
        if line.tasks.front().is_some_and(|&(ticket, _)| ticket == line.serving) {
            order.worker.notify_one();
        }
    }
}

impl fmt::Debug for Order {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Order").finish_non_exhaustive()
    }
}
