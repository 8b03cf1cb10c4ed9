//! A group's NCCL communicator, and the watchdog that keeps its deadlines and ends it.
//!
//! The communicator is non-blocking, so no thread is ever stuck in NCCL while it waits for a peer.
//! Only the watchdog aborts or destroys it, and others wait for that for a bounded time.

#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use c10d_core::backend::{Deadline, GroupState, MAX_SLEEP};
use c10d_core::call::CallId;
use c10d_core::failure::{Cause, Fault};
use c10d_core::{Error, Result};
use c10d_sys::process;
use c10d_sys::wait::pause;
use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::gpu::{Comm, Gpu, Step, UniqueId};
use crate::resources::{Mark, StreamRef};

/// How often the watchdog looks at work on the device.
const TICK: Duration = Duration::from_millis(10);
/// NCCL's error is often the echo of a peer's death or failure, so that news gets a moment to come.
const NEWS_DELAY: Duration = Duration::from_millis(500);
/// How long a flush may take before the communicator is aborted instead.
const FLUSH_LIMIT: Duration = Duration::from_secs(600);
/// How long `close` waits for a flush. That sends what is left at once, but ends only when the
/// host's other ranks have closed too.
const CLOSE_LIMIT: Duration = Duration::from_secs(1);
/// How long anybody waits for an abort.
pub(crate) const END_LIMIT: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub(crate) struct Communicator {
    pub(crate) gpu: Arc<dyn Gpu>,
    pub(crate) group: Arc<GroupState>,
    /// Held for as long as NCCL is busy with a call on the host.
    handle: Mutex<Option<Comm>>,
    ledger: Mutex<Ledger>,
    changed: Condvar,
}

#[derive(Debug, Default)]
struct Ledger {
    /// The calls that have returned and are still on the device, oldest first.
    running: VecDeque<Running>,
    has_watchdog: bool,
    is_dozing: bool,
}

#[derive(Debug)]
struct Running {
    end: Mark,
    deadline: Deadline,
    peers: Peers,
}

/// The ranks that some work needs; `None` is all.
pub(crate) type Peers = Option<Vec<usize>>;

impl Communicator {
    pub(crate) fn new(gpu: Arc<dyn Gpu>, group: Arc<GroupState>) -> Arc<Self> {
        Arc::new(Self {
            gpu,
            group,
            handle: Mutex::new(None),
            ledger: Mutex::default(),
            changed: Condvar::new(),
        })
    }

    fn check(&self, deadline: &mut Deadline, peers: &Peers) -> Result<Duration, Fault> {
        deadline
            .check(&self.group, || peers.clone().unwrap_or_else(|| self.group.others().collect()))
    }

    fn poll(
        &self,
        deadline: &mut Deadline,
        peers: &Peers,
        mut is_over: impl FnMut() -> Result<bool>,
    ) -> Result<(), Fault> {
        let started = Instant::now();
        while !is_over()? {
            pause(started, self.check(deadline, peers)?);
        }
        // An abort ends the work too, but not with its results.
        self.group.failure().map_or(Ok(()), |_| Err(Fault::Poisoned))
    }

    fn lock(
        &self,
        deadline: &mut Deadline,
        peers: &Peers,
    ) -> Result<MutexGuard<'_, Option<Comm>>, Fault> {
        loop {
            match self.handle.try_lock_for(MAX_SLEEP) {
                Some(handle) if self.group.failure().is_none() => return Ok(handle),
                _ => self.check(deadline, peers)?,
            };
        }
    }

    /// Whether NCCL says that all is well, which it cannot while another thread has it. A kernel
    /// that NCCL has given up on ends too, so an end counts only with this.
    fn is_healthy(&self) -> Result<bool> {
        let handle = self.handle.try_lock();
        // SAFETY: the lock is held, and the handle is live while it is there.
        handle
            .as_deref()
            .copied()
            .flatten()
            .map_or(Ok(false), |comm| unsafe { self.gpu.is_ready(comm) })
    }

    pub(crate) fn open(
        self: &Arc<Self>,
        id: &UniqueId,
        stack_size: usize,
        deadline: &mut Deadline,
    ) -> Result<(), Fault> {
        let (watched, weak) = (self.clone(), Arc::downgrade(self));
        let mut handle = self.lock(deadline, &None)?;
        process::spawn("c10d-watchdog", stack_size, move || watched.watch_over())
            .map_err(Error::from)?;
        self.ledger.lock().has_watchdog = true;
        self.group.on_failure(move || {
            if let Some(communicator) = weak.upgrade() {
                drop(communicator.ledger.lock());
                communicator.changed.notify_all();
            }
        });
        let comm = *handle.insert(self.gpu.open(id, self.group.rank(), self.group.size())?);
        // SAFETY: the lock is held.
        self.poll(deadline, &None, || unsafe { self.gpu.is_ready(comm) })
    }

    /// Puts steps on a stream, and marks their end.
    ///
    /// # Safety
    ///
    /// The steps' regions must stay allocated until the stream has passed them, or after an error
    /// until [`fail`](Self::fail) has returned.
    pub(crate) unsafe fn submit(
        &self,
        steps: &[Step],
        stream: StreamRef<'_>,
        peers: &Peers,
        deadline: &mut Deadline,
    ) -> Result<Mark, Fault> {
        let handle = self.lock(deadline, peers)?;
        let comm = handle.ok_or(Fault::Poisoned)?;
        // SAFETY: the lock is held, a `StreamRef` is live, and the caller vouches for the regions.
        unsafe {
            self.gpu.submit(comm, steps, stream.raw())?;
            self.poll(deadline, peers, || self.gpu.is_ready(comm))?;
        }
        Ok(Mark::new(&self.gpu, stream)?)
    }

    pub(crate) fn wait_for(
        &self,
        mark: &Mark,
        peers: &Peers,
        deadline: &mut Deadline,
    ) -> Result<(), Fault> {
        self.poll(deadline, peers, || Ok(mark.is_reached()? & self.is_healthy()?))
    }

    /// Leaves a call that is on the device to the watchdog.
    pub(crate) fn entrust(&self, end: Mark, peers: Peers, deadline: &Deadline) {
        // The watchdog cannot while calls follow each other closely. It finds any error again.
        let _ = self.retire();
        let mut ledger = self.ledger.lock();
        ledger.running.push_back(Running { end, deadline: deadline.detached(), peers });
        if std::mem::take(&mut ledger.is_dozing) {
            self.changed.notify_all();
        }
    }

    /// Forgets the calls that have ended, and tells whether that was all.
    fn retire(&self) -> Result<bool> {
        let running = &mut self.ledger.lock().running;
        while running.front().map_or(Ok(false), |oldest| oldest.end.is_reached())?
            && self.is_healthy()?
        {
            running.pop_front();
            // A call's deadline counts from when those before it have ended.
            running
                .front_mut()
                .into_iter()
                .for_each(|next| next.deadline = next.deadline.detached());
        }
        self.is_healthy().map(|_| running.is_empty())
    }

    /// Waits for the calls that are on the device. Each has its own deadline.
    ///
    /// Calls that outlast `limit` are a fault. They will be aborted, and a peer that was not told
    /// could take the end of its own kernels for their success.
    pub(crate) fn drain(&self, limit: Duration) -> Result<(), Fault> {
        let started = Instant::now();
        while !self.retire()? && self.group.failure().is_none() {
            if started.elapsed() >= limit {
                let reason =
                    "it was dropped with calls still on the device; `close` waits for them";
                return Err(
                    Cause::Aborted { rank: self.group.rank(), reason: reason.into() }.into()
                );
            }
            pause(started, MAX_SLEEP);
        }
        self.group.failure().map_or(Ok(()), |_| Err(Fault::Poisoned))
    }

    /// Fails the group on every rank. The peers must hear of the cause before NCCL's links break.
    pub(crate) fn diagnose(&self, call_id: CallId, fault: &Fault) {
        if matches!(fault, Fault::Local(_)) && self.group.size() > 1 {
            self.group.await_failure(NEWS_DELAY);
        }
        self.group.diagnose(call_id, fault);
    }

    /// Fails the group, and waits until NCCL has let go of all buffers.
    pub(crate) fn fail(&self, call_id: CallId, fault: Fault) -> Fault {
        self.diagnose(call_id, &fault);
        self.await_end();
        fault
    }

    pub(crate) fn await_end(&self) {
        let mut ledger = self.ledger.lock();
        let is_clean = self.group.failure() == Some(&Cause::Closed) && ledger.running.is_empty();
        self.changed.wait_while_for(
            &mut ledger,
            |ledger| ledger.has_watchdog,
            if is_clean { CLOSE_LIMIT } else { END_LIMIT },
        );
    }

    fn watch_over(&self) {
        loop {
            let mut ledger = self.ledger.lock();
            self.changed.wait_while(&mut ledger, |ledger| {
                ledger.is_dozing = ledger.running.is_empty() && self.group.failure().is_none();
                ledger.is_dozing
            });
            drop(ledger);
            if self.group.await_failure(TICK).is_some() {
                break;
            }
            let retired = self.retire();
            let mut ledger = self.ledger.lock();
            let Some(Running { end, deadline, peers }) = ledger.running.front_mut() else {
                continue;
            };
            // A call that has ended stays here while a later one keeps NCCL busy on the host.
            let has_ended = retired.and_then(|_| end.is_reached()).map_err(Fault::from);
            let verdict = has_ended.and_then(|has_ended| {
                if has_ended { Ok(MAX_SLEEP) } else { self.check(deadline, peers) }
            });
            if let Err(fault) = verdict {
                let call_id = deadline.call_id;
                drop(ledger);
                self.diagnose(call_id, &fault);
            }
        }
        if let Err(error) = self.end() {
            tracing::warn!(
                "cannot end the NCCL communicator of group {}: {error}",
                self.group.identity.name
            );
        }
        let running = std::mem::take(&mut self.ledger.lock().running);
        drop(running);
        self.ledger.lock().has_watchdog = false;
        self.changed.notify_all();
    }

    fn end(&self) -> Result<()> {
        let cause = self.group.failure();
        let is_clean = cause == Some(&Cause::Closed) && self.retire().unwrap_or(false);
        let Some(comm) = self.handle.lock().take() else { return Ok(()) };
        // SAFETY: no other thread can find the handle any more, and it is freed once.
        unsafe {
            let started = Instant::now();
            let mut is_flushed =
                if is_clean { self.gpu.finalize(comm).map(|()| false).ok() } else { None };
            while is_flushed == Some(false) && started.elapsed() < FLUSH_LIMIT {
                pause(started, MAX_SLEEP);
                is_flushed = self.gpu.is_ready(comm).ok();
            }
            if is_flushed == Some(true) {
                return self.gpu.destroy(comm);
            }
            let Self { group, .. } = self;
            let site = format!("group {}", group.identity.name);
            let reason = cause.unwrap_or(&Cause::Closed).to_error(&site, &group.identity.members);
            if !is_clean {
                tracing::warn!("aborting the NCCL communicator: {reason}");
            }
            self.gpu.abort(comm)
        }
    }
}
