//! The thread that keeps the deadlines of calls on the device, and that ends the communicator.

use std::collections::VecDeque;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use c10d_core::backend::{Deadline, MAX_SLEEP};
use c10d_core::failure::{Cause, Fault};
use c10d_core::{Error, Result};
use c10d_sys::process;
use c10d_sys::wait::pause;
use parking_lot::MutexGuard;

use super::{Communicator, Peers};
use crate::gpu::Comm;
use crate::order::Position;
use crate::resources::RecordedEvent;

/// How often the watchdog looks at work on the device.
const TICK: Duration = Duration::from_millis(10);
/// How long a close waits before it leaves the rest to the background. A clean end needs the host's
/// other ranks, which may close their groups in another order.
const CLOSE_LIMIT: Duration = Duration::from_secs(1);
/// How long anybody waits for an abort.
pub(crate) const END_LIMIT: Duration = Duration::from_secs(5);

#[derive(Debug, Default)]
pub(super) struct WatchdogState {
    /// The calls that have returned and are still on the device, oldest first.
    pub(super) running: VecDeque<Running>,
    pub(super) is_alive: bool,
    is_asleep: bool,
    /// Whether the wait for a clean end is over, so that an abort should take its place.
    pub(super) is_overdue: bool,
    /// Why a clean end has failed.
    pub(super) error: Option<Error>,
}

#[derive(Debug)]
pub(super) struct Running {
    pub(super) end: RecordedEvent,
    pub(super) position: Position,
    deadline: Deadline,
    peers: Peers,
}

impl Communicator {
    pub(super) fn start_watchdog(self: &Arc<Self>, stack_size: usize) -> Result<(), Fault> {
        let watched = self.clone();
        let watchdog = process::spawn("c10d-watchdog", stack_size, move || watched.run_watchdog())
            .map_err(Error::from)?;
        let watchdog = self.watchdog.get_or_init(|| watchdog.thread().clone()).clone();
        self.state.lock().is_alive = true;
        self.group.on_failure(move || watchdog.unpark());
        Ok(())
    }

    /// Leaves a call that is on the device to the watchdog.
    pub(crate) fn track(
        &self,
        end: RecordedEvent,
        position: Position,
        peers: Peers,
        deadline: &Deadline,
    ) {
        // The watchdog cannot retire calls while they follow each other closely, so this thread
        // does. An error can be ignored here, since the watchdog will find it again.
        let _ = self.retire();
        let mut state = self.state.lock();
        state.running.push_back(Running { end, position, deadline: deadline.detached(), peers });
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

    pub(super) fn is_closed(&self) -> bool {
        self.group.failure() == Some(&Cause::Closed)
    }

    pub(crate) fn await_end(&self) {
        let mut state = self.state.lock();
        let is_clean = self.is_closed() && state.running.is_empty();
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
            let Some(Running { end, deadline, peers, .. }) = state.running.front_mut() else {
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
        let error = self.end().err();
        if let Some(error) = &error {
            let name = &self.group.identity.name;
            tracing::warn!("cannot end the NCCL communicator of group {name}: {error}");
        }
        let running = std::mem::take(&mut self.state.lock().running);
        drop(running);
        let mut state = self.state.lock();
        (state.is_alive, state.error) = (false, error);
        self.ended.notify_all();
    }

    fn end(&self) -> Result<()> {
        let is_clean = self.is_closed() && self.retire().unwrap_or(false);
        let Some(comm) = self.handle.lock().take() else { return Ok(()) };
        if !is_clean {
            let identity = &self.group.identity;
            let cause = self.group.failure().unwrap_or(&Cause::Closed);
            let reason = cause.to_error(&format!("group {}", identity.name), &identity.members);
            tracing::warn!("aborting the NCCL communicator: {reason}");
        }
        // SAFETY: no other thread can find the handles any more, and each is freed once.
        unsafe {
            let flushed = if is_clean { self.flush(comm) } else { Ok(false) };
            if matches!(flushed, Ok(true)) {
                return self.gpu.destroy(comm);
            }
            let aborted = self.gpu.abort(comm);
            // A split that was cut short may have made its part all the same.
            let orphan = self.take_child().map_or(Ok(()), |child| self.gpu.abort(child));
            flushed.and(aborted).and(orphan)
        }
    }

    /// Whether the flush has ended before it was overdue. The caller must own the handle.
    unsafe fn flush(&self, comm: Comm) -> Result<bool> {
        let started = Instant::now();
        // SAFETY: the caller owns the handle.
        unsafe {
            self.gpu.finalize(comm)?;
            while !self.gpu.is_ready(comm)? {
                if self.state.lock().is_overdue {
                    return Ok(false);
                }
                pause(started, MAX_SLEEP);
            }
        }
        Ok(true)
    }
}
