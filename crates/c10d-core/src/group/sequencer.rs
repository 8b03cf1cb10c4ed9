//! The one order in which a group's collectives run, and the worker that runs the queued ones.
//!
//! Blocking calls and queued closures draw tickets from one counter. A blocking call runs on its
//! caller's thread when its ticket comes up, a closure on the worker. If no other ticket is
//! outstanding, a call takes no lock.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{fmt, ptr};

use c10d_sys::process;
use parking_lot::{Condvar, Mutex};

use crate::Result;

/// Queued work. It is handed the turn, and gives it up by dropping it.
pub(crate) type Task = Box<dyn for<'a> FnOnce(Turn<'a>) + Send>;

#[derive(Default)]
pub(crate) struct Sequencer {
    // A thread that draws a ticket adds to `next` and then reads `serving`. A thread that ends its
    // turn adds to `serving` and then reads `next`. All four operations are `SeqCst`, so at least
    // one of the two threads sees the other's write, and no wake-up is lost.
    next: AtomicU64,
    serving: AtomicU64,
    /// The thread whose turn it is, or 0. Only that thread stores its own id here, so a relaxed
    /// load tells a thread whether it has the turn.
    owner: AtomicUsize,
    queue: Mutex<Queue>,
    callers: Condvar,
    worker: Condvar,
}

#[derive(Default)]
struct Queue {
    tasks: VecDeque<(u64, Task)>,
    worker: Option<JoinHandle<()>>,
    /// The tickets of callers that have given up waiting. They are skipped.
    abandoned: BTreeSet<u64>,
    closed: bool,
}

/// Identifies the calling thread by the address of a thread-local. That variable has no destructor,
/// so this also works while the thread's other thread-locals are being destroyed.
#[inline]
fn this_thread() -> usize {
    thread_local!(static MARK: u8 = const { 0 });
    MARK.try_with(|mark| ptr::from_ref(mark).addr()).unwrap_or(usize::MAX)
}

/// The right to run collectives. `None` inside a turn that this thread already has.
pub(crate) struct Turn<'a>(Option<&'a Sequencer>);

impl Sequencer {
    /// Waits for everything submitted earlier.
    pub(crate) fn turn(&self) -> Turn<'_> {
        self.turn_unless(|| false).expect("nothing makes it give up")
    }

    /// Waits for everything submitted earlier, or returns `None` once `gives_up` is true. Whoever
    /// makes `gives_up` true must then call [`interrupt`](Self::interrupt).
    #[inline(always)]
    pub(crate) fn turn_unless(&self, gives_up: impl Fn() -> bool) -> Option<Turn<'_>> {
        if self.is_inside() {
            return Some(Turn(None));
        }
        let ticket = self.next.fetch_add(1, SeqCst);
        let has_come = self.serving.load(SeqCst) == ticket || self.await_ticket(ticket, &gives_up);
        has_come.then(|| self.take_turn())
    }

    /// Tells whether the ticket came up. If not, it has been abandoned.
    #[cold]
    fn await_ticket(&self, ticket: u64, gives_up: &dyn Fn() -> bool) -> bool {
        let must_wait = || self.serving.load(SeqCst) != ticket;
        let mut queue = self.queue.lock();
        self.callers.wait_while(&mut queue, |_| must_wait() && !gives_up());
        let is_abandoned = must_wait();
        if is_abandoned {
            queue.abandoned.insert(ticket);
        }
        !is_abandoned
    }

    pub(crate) fn interrupt(&self) {
        drop(self.queue.lock());
        self.callers.notify_all();
    }

    #[inline]
    fn take_turn(&self) -> Turn<'_> {
        self.owner.store(this_thread(), Relaxed);
        Turn(Some(self))
    }

    /// Whether the calling thread has the turn, and so would wait forever for later work.
    #[inline]
    pub(crate) fn is_inside(&self) -> bool {
        self.owner.load(Relaxed) == this_thread()
    }

    fn is_idle(&self) -> bool {
        self.serving.load(SeqCst) == self.next.load(SeqCst)
    }

    /// Starts the worker unless it is running. After an error, do not `submit`.
    pub(crate) fn start(self: &Arc<Self>, stack_size: usize) -> Result<()> {
        let mut queue = self.queue.lock();
        if queue.worker.is_none() && !queue.closed {
            let sequencer = self.clone();
            queue.worker =
                Some(process::spawn("c10d-worker", stack_size, move || sequencer.work())?);
        }
        Ok(())
    }

    /// Queues a task for the worker.
    ///
    /// If the calling thread has the turn, the task runs at once. Were it queued, its place among
    /// the calls of other threads would depend on timing, and so differ between ranks.
    pub(crate) fn submit(&self, task: Task) {
        let mut queue = self.queue.lock();
        if queue.closed || self.is_inside() {
            drop(queue);
            return task(Turn(None));
        }
        queue.tasks.push_back((self.next.fetch_add(1, SeqCst), task));
        self.worker.notify_one();
    }

    fn work(&self) {
        loop {
            let mut queue = self.queue.lock();
            self.worker.wait_while(&mut queue, |queue| match queue.tasks.front() {
                Some(&(ticket, _)) => ticket != self.serving.load(SeqCst),
                None => !queue.closed,
            });
            let Some((_, task)) = queue.tasks.pop_front() else { return };
            drop(queue);
            task(self.take_turn());
        }
    }

    /// Wakes the holder of `ticket`, or of the first later ticket that was not abandoned.
    #[cold]
    fn wake_next(&self, mut ticket: u64) {
        let mut queue = self.queue.lock();
        while queue.abandoned.remove(&ticket) {
            ticket = self.serving.fetch_add(1, SeqCst) + 1;
        }
        if queue.tasks.front().is_some_and(|&(first, _)| first == ticket) {
            self.worker.notify_one();
        } else {
            self.callers.notify_all();
        }
    }

    /// Waits until nothing is running or queued, for at most `limit`.
    pub(crate) fn drain(&self, limit: Duration) {
        let started = Instant::now();
        while !self.is_inside() && !self.is_idle() && started.elapsed() < limit {
            thread::sleep(Duration::from_millis(1));
        }
    }

    /// Tells the worker to exit once its tasks are done. Joins it only if nothing is running or
    /// queued.
    pub(crate) fn close(&self) {
        let mut queue = self.queue.lock();
        queue.closed = true;
        let worker = queue.worker.take().filter(|_| self.is_idle());
        drop(queue);
        self.worker.notify_one();
        if let Some(worker) = worker {
            process::join(worker);
        }
    }
}

impl Drop for Turn<'_> {
    #[inline]
    fn drop(&mut self) {
        let Some(sequencer) = self.0 else { return };
        sequencer.owner.store(0, Relaxed);
        let ticket = sequencer.serving.fetch_add(1, SeqCst) + 1;
        if sequencer.next.load(SeqCst) != ticket {
            sequencer.wake_next(ticket);
        }
    }
}

impl fmt::Debug for Sequencer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sequencer").finish_non_exhaustive()
    }
}
