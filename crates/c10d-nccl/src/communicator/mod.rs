//! A group's NCCL communicator.
//!
//! It is non-blocking, so no caller is ever stuck in NCCL while it waits for a peer. Only the
//! watchdog aborts or destroys it, and others wait for that for a bounded time.

#![allow(unsafe_code)]

mod siblings;
mod watchdog;

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread::Thread;
use std::time::{Duration, Instant};

use c10d_core::Result;
use c10d_core::backend::{Deadline, GroupState, MAX_SLEEP};
use c10d_core::call::CallId;
use c10d_core::failure::{Fault, Suspicion};
use c10d_sys::process;
use c10d_sys::wait::pause;
use parking_lot::{Condvar, Mutex, MutexGuard};

pub(crate) use self::watchdog::END_LIMIT;
use self::watchdog::WatchdogState;
use crate::gpu::{Comm, Gpu, Part, Region, Step, UniqueId};
use crate::order::Position;
use crate::resources::{RecordedEvent, StreamRef};

/// How long to wait after an error of NCCL's for the control plane to report a cause. Such an error
/// is often only the consequence of a peer's death or failure.
const PROPAGATION_DELAY: Duration = Duration::from_millis(500);
/// How long after a rank has left a call that it had finished may still be running here.
const LAST_CALL_LIMIT: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub(crate) struct Communicator {
    pub(crate) gpu: Arc<dyn Gpu>,
    pub(crate) group: Arc<GroupState>,
    /// The group's closures that are queued or running.
    pub(crate) closures: Mutex<Vec<Position>>,
    /// Held for as long as NCCL is busy with a call on the host.
    handle: Mutex<Option<Comm>>,
    /// The peers that this rank has sent to, and those that it has received from.
    connected: Mutex<[BTreeSet<usize>; 2]>,
    /// When the next rank was found to have left.
    departure: OnceLock<Instant>,
    /// Where NCCL leaves the handle that a split has made. It is 0 at other times.
    child: AtomicUsize,
    state: Mutex<WatchdogState>,
    watchdog: OnceLock<Thread>,
    /// Signals that the watchdog has ended.
    ended: Condvar,
}

/// The ranks that some work needs.
#[derive(Debug)]
pub(crate) enum Peers {
    Listed(Vec<usize>),
    /// All of them. Some may finish before others have begun, as a broadcast's root may.
    All,
    /// All of them, and none can finish before all have begun.
    AllTogether,
}

impl Communicator {
    pub(crate) fn new(gpu: Arc<dyn Gpu>, group: Arc<GroupState>) -> Arc<Self> {
        let communicator = Arc::new(Self {
            gpu,
            group,
            closures: Mutex::default(),
            handle: Mutex::new(None),
            connected: Mutex::default(),
            departure: OnceLock::new(),
            child: AtomicUsize::new(0),
            state: Mutex::default(),
            watchdog: OnceLock::new(),
            ended: Condvar::new(),
        });
        siblings::register(&communicator);
        communicator
    }

    fn check(&self, deadline: &mut Deadline, peers: &Peers) -> Result<Duration, Fault> {
        // A probe asks only the next rank, so that is the one which this rank can find to have left.
        if let (Peers::AllTogether, Some(next)) = (peers, self.group.others().next())
            && self.group.is_gone(next)
            && self.departure.get_or_init(Instant::now).elapsed()
                >= self.group.control.allow_for_delay(LAST_CALL_LIMIT)
        {
            return Err(Suspicion::Gone(next).into());
        }
        deadline.check(&self.group, || match peers {
            Peers::Listed(ranks) => ranks.clone(),
            Peers::All | Peers::AllTogether => self.group.others().collect(),
        })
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
        let mut handle = self.lock(deadline, &Peers::All)?;
        self.start_watchdog(stack_size)?;
        let comm = self.gpu.open(id, self.group.rank(), self.group.size())?;
        *handle = Some(comm);
        // SAFETY: the communicator was just opened, and the handle's lock keeps other threads out.
        let opened = self.poll(deadline, &Peers::All, || unsafe { self.gpu.is_ready(comm) });
        // NCCL and its CUDA runtime have added their exit handlers by now, and ours needs both alive.
        process::run_exits_first();
        opened
    }

    /// Opens this communicator as a part of `parent`. A failure of the split is the parent's.
    pub(crate) fn open_from(
        self: &Arc<Self>,
        parent: &Self,
        stack_size: usize,
        deadline: &mut Deadline,
    ) -> Result<(), Fault> {
        // The watchdog starts first, so that the part's handle always has an owner. It cannot end
        // before it has the lock.
        let mut handle = self.handle.lock();
        let first = parent.group.rank_of(self.group.identity.members[0]);
        let part = first.map(|color| Part { color, rank: self.group.rank() });
        let split = self.start_watchdog(stack_size).and_then(|()| parent.split(part, deadline));
        *handle = split.map_err(|fault| {
            parent.fail(deadline.call_id, fault);
            Fault::Poisoned
        })?;
        // The deadline is this group's, and so will not clear what it has told the parent.
        parent.group.set_waiting_on(Vec::new());
        let comm = handle.ok_or(Fault::Poisoned)?;
        // SAFETY: the communicator was just made, and the handle's lock keeps other threads out.
        self.poll(deadline, &Peers::All, || unsafe { self.gpu.is_ready(comm) })
    }

    /// Takes part in a split. The caller owns the handle that this returns.
    pub(crate) fn split(
        &self,
        part: Option<Part>,
        deadline: &mut Deadline,
    ) -> Result<Option<Comm>, Fault> {
        let handle = self.lock(deadline, &Peers::All)?;
        let comm = handle.ok_or(Fault::Poisoned)?;
        let has_child = || part.is_none() || self.child.load(Ordering::Acquire) != 0;
        // SAFETY: the handle's lock keeps the communicator live and to this thread. The watchdog keeps
        // `self.child` in place until it has aborted the communicator.
        unsafe {
            self.gpu.split(comm, part, &self.child)?;
            self.poll(deadline, &Peers::All, || Ok(self.gpu.is_ready(comm)? && has_child()))?;
        }
        Ok(self.take_child())
    }

    fn take_child(&self) -> Option<Comm> {
        Some(Comm(self.child.swap(0, Ordering::Acquire))).filter(|&Comm(handle)| handle != 0)
    }

    /// Whether a direction to or from this peer is not connected yet.
    pub(crate) fn is_stranger(&self, peer: usize) -> bool {
        peer != self.group.rank()
            && self.connected.lock().iter().any(|peers| !peers.contains(&peer))
    }

    /// Connects both directions to each of `strangers`.
    ///
    /// NCCL connects a direction when it is first used, and only if the call at the other end
    /// connects just the same directions. So a pair swaps a byte before its first message, however
    /// each side groups that. Pairs go in ascending order, which no cycle of ranks can block.
    ///
    /// # Safety
    ///
    /// `bytes` are two, and must stay allocated as for [`submit`](Self::submit).
    pub(crate) unsafe fn introduce(
        &self,
        strangers: &BTreeSet<usize>,
        bytes: Region,
        stream: StreamRef<'_>,
        deadline: &mut Deadline,
    ) -> Result<(), Fault> {
        for &peer in strangers {
            let peers = Peers::Listed(vec![peer]);
            let handle = self.lock(deadline, &peers)?;
            // Another thread may have done it meanwhile.
            if self.is_stranger(peer) {
                let steps = [
                    Step::Send { buffer: bytes.part(0..1), peer },
                    Step::Recv { buffer: bytes.part(1..2), peer },
                ];
                // SAFETY: the caller keeps the bytes allocated.
                unsafe { self.issue(&handle, &steps, stream, &peers, deadline) }?;
            }
        }
        Ok(())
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
        // SAFETY: the caller keeps the regions allocated.
        unsafe { self.issue(&handle, steps, stream, peers, deadline) }?;
        Ok(RecordedEvent::new(&self.gpu, stream)?)
    }

    /// Returns once the steps are on the stream. It is unsafe as [`submit`](Self::submit) is.
    unsafe fn issue(
        &self,
        handle: &MutexGuard<'_, Option<Comm>>,
        steps: &[Step],
        stream: StreamRef<'_>,
        peers: &Peers,
        deadline: &mut Deadline,
    ) -> Result<(), Fault> {
        let comm = handle.ok_or(Fault::Poisoned)?;
        for step in steps {
            match *step {
                Step::Send { peer, .. } => self.connected.lock()[0].insert(peer),
                Step::Recv { peer, .. } => self.connected.lock()[1].insert(peer),
                _ => continue,
            };
        }
        // SAFETY: the handle's lock keeps the communicator live and to this thread, a `StreamRef`
        // names a live stream, and the caller keeps the regions allocated.
        unsafe {
            self.gpu.submit(comm, steps, stream.raw())?;
            self.poll(deadline, peers, || self.gpu.is_ready(comm))
        }
    }

    pub(crate) fn wait_for(
        &self,
        event: &RecordedEvent,
        peers: &Peers,
        deadline: &mut Deadline,
    ) -> Result<(), Fault> {
        self.poll(deadline, peers, || Ok(event.is_complete()? & self.is_healthy()?))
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
}
