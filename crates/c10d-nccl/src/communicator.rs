//! A group's NCCL communicator, and the watchdog that keeps its deadlines and ends it.
//!
//! The communicator is non-blocking, so no thread is ever stuck in NCCL while it waits for a peer.
//! Only the watchdog aborts or destroys it, and others wait for that for a bounded time.

#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use c10d_core::backend::{Deadline, GroupState, MAX_SLEEP};
use c10d_core::call::CallId;
use c10d_core::failure::{Cause, Fault};
use c10d_core::{Error, Result};
use c10d_sys::process;
use c10d_sys::wait::pause;
use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::gpu::{Comm, Gpu, Step, UniqueId};
use crate::resources::{RecordedEvent, StreamRef};

/// How often the watchdog looks at work on the device.
const TICK: Duration = Duration::from_millis(10);
/// How long to wait after an error of NCCL's for the control plane to report a cause. Such an error
/// is often only the consequence of a peer's death or failure.
const PROPAGATION_DELAY: Duration = Duration::from_millis(500);
/// How long a flush may take before the communicator is aborted instead.
const FLUSH_LIMIT: Duration = Duration::from_secs(600);
/// How long `close` waits for a flush. A flush sends what is left at once, but ends only when the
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
    state: Mutex<WatchdogState>,
    watchdog: OnceLock<Thread>,
    /// Signals that the watchdog has ended.
    ended: Condvar,
}

#[derive(Debug, Default)]
struct WatchdogState {
    /// The calls that have returned and are still on the device, oldest first.
    running: VecDeque<Running>,
    is_alive: bool,
    is_asleep: bool,
}

#[derive(Debug)]
struct Running {
    end: RecordedEvent,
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
            state: Mutex::default(),
            watchdog: OnceLock::new(),
            ended: Condvar::new(),
        })
    }

    fn check(&self, deadline: &mut Deadline, peers: &Peers) -> Result<Duration, Fault> {
        let waiting_on = || peers.clone().unwrap_or_else(|| self.group.others().collect());
        deadline.check(&self.group, waiting_on)
    }

    fn check_not_failed(&self) -> Result<(), Fault> {
        if self.group.failure().is_some() { Err(Fault::Poisoned) } else { Ok(()) }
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
        // An abort also ends the work, but leaves no valid results.
        self.check_not_failed()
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

    /// Whether NCCL reports no error. It is `false` while another thread holds the handle.
    ///
    /// A kernel also ends when NCCL gives up on it, so its end means success only if this is true.
    fn is_healthy(&self) -> Result<bool> {
        let handle = self.handle.try_lock();
        let Some(&Some(comm)) = handle.as_deref() else { return Ok(false) };
        // SAFETY: the handle's lock is held, and a communicator is live while it is in the mutex.
        unsafe { self.gpu.is_ready(comm) }
    }

    pub(crate) fn open(
        self: &Arc<Self>,
        id: &UniqueId,
        stack_size: usize,
        deadline: &mut Deadline,
    ) -> Result<(), Fault> {
        let watched = self.clone();
        let mut handle = self.lock(deadline, &None)?;
        let watchdog = process::spawn("c10d-watchdog", stack_size, move || watched.run_watchdog())
            .map_err(Error::from)?;
        let watchdog = self.watchdog.get_or_init(|| watchdog.thread().clone()).clone();
        self.state.lock().is_alive = true;
        self.group.on_failure(move || watchdog.unpark());
        let comm = self.gpu.open(id, self.group.rank(), self.group.size())?;
        *handle = Some(comm);
        // SAFETY: the communicator was just opened, and the handle's lock keeps other threads out.
        self.poll(deadline, &None, || unsafe { self.gpu.is_ready(comm) })
    }

    /// Puts steps on a stream, and records an event at their end.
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
    ) -> Result<RecordedEvent, Fault> {
        let handle = self.lock(deadline, peers)?;
        let comm = handle.ok_or(Fault::Poisoned)?;
        // SAFETY: the handle's lock keeps the communicator live and to this thread, a `StreamRef`
        // names a live stream, and the caller keeps the regions allocated.
        unsafe {
            self.gpu.submit(comm, steps, stream.raw())?;
            self.poll(deadline, peers, || self.gpu.is_ready(comm))?;
        }
        Ok(RecordedEvent::new(&self.gpu, stream)?)
    }

    pub(crate) fn wait_for(
        &self,
        event: &RecordedEvent,
        peers: &Peers,
        deadline: &mut Deadline,
    ) -> Result<(), Fault> {
        self.poll(deadline, peers, || Ok(event.is_complete()? & self.is_healthy()?))
    }

    /// Leaves a call that is on the device to the watchdog.
    pub(crate) fn track(&self, end: RecordedEvent, peers: Peers, deadline: &Deadline) {
        // The watchdog cannot retire calls while they follow each other closely, so this thread
        // does. An error can be ignored here, since the watchdog will find it again.
        let _ = self.retire();
        let mut state = self.state.lock();
        state.running.push_back(Running { end, deadline: deadline.detached(), peers });
        if let Some(watchdog) = self.watchdog.get()
            && std::mem::take(&mut state.is_asleep)
        {
            watchdog.unpark();
        }
    }

    /// Forgets the calls that have ended, and tells whether none is left.
    fn retire(&self) -> Result<bool> {
        let running = &mut self.state.lock().running;
        while let Some(oldest) = running.front()
            && oldest.end.is_complete()?
            && self.is_healthy()?
        {
            running.pop_front();
            // A call's deadline counts from when those before it have ended.
            if let Some(next) = running.front_mut() {
                next.deadline = next.deadline.detached();
            }
        }
        self.is_healthy()?;
        Ok(running.is_empty())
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
                let cause = Cause::Aborted { rank: self.group.rank(), reason: reason.into() };
                return Err(cause.into());
            }
            pause(started, MAX_SLEEP);
        }
        self.check_not_failed()
    }

    /// Fails the group on every rank. The peers must hear of the cause before NCCL's links break.
    pub(crate) fn diagnose(&self, call_id: CallId, fault: &Fault) {
        if matches!(fault, Fault::Local(_)) && self.group.size() > 1 {
            self.group.await_failure(self.group.control.allow_for_delay(PROPAGATION_DELAY));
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
        let mut state = self.state.lock();
        let is_clean = self.group.failure() == Some(&Cause::Closed) && state.running.is_empty();
        let limit = if is_clean { CLOSE_LIMIT } else { END_LIMIT };
        self.ended.wait_while_for(&mut state, |state| state.is_alive, limit);
    }

    fn run_watchdog(&self) {
        loop {
            let mut state = self.state.lock();
            while state.running.is_empty() && self.group.failure().is_none() {
                state.is_asleep = true;
                MutexGuard::unlocked(&mut state, thread::park);
            }
            drop(state);
            if self.group.await_failure(TICK).is_some() {
                break;
            }
            let retired = self.retire();
            let mut state = self.state.lock();
            let Some(Running { end, deadline, peers }) = state.running.front_mut() else {
                continue;
            };
            // A call that has ended stays here while a later one keeps NCCL busy on the host.
            let fault = match retired.and_then(|_| end.is_complete()) {
                Ok(true) => None,
                Ok(false) => self.check(deadline, peers).err(),
                Err(error) => Some(Fault::from(error)),
            };
            if let Some(fault) = fault {
                let call_id = deadline.call_id;
                drop(state);
                self.diagnose(call_id, &fault);
            }
        }
        if let Err(error) = self.end() {
            tracing::warn!(
                "cannot end the NCCL communicator of group {}: {error}",
                self.group.identity.name
            );
        }
        let running = std::mem::take(&mut self.state.lock().running);
        drop(running);
        self.state.lock().is_alive = false;
        self.ended.notify_all();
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
