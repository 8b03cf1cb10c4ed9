//! The part of a group that its calls, its backend and the control plane share.

mod control;
mod waits;

use std::collections::BTreeSet;
use std::fmt;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use c10d_sys::clock::RunningTime;
use parking_lot::{Condvar, Mutex};

pub use self::control::{Control, LINKS_AT_ONCE};
pub use self::waits::{Wait, Waits};
use crate::call::{CallId, Signature};
use crate::failure::{Cause, Fault};
use crate::log::{CallLog, RankStatus, Stats, Summary};
use crate::ranks::Identity;

/// How long a failed call waits for the control plane to name the cause.
const DIAGNOSIS_LIMIT: Duration = Duration::from_secs(10);

type Waker = Box<dyn FnOnce() + Send>;

pub struct GroupState {
    pub identity: Arc<Identity>,
    pub control: Arc<dyn Control>,
    failure: OnceLock<Cause>,
    wakers: Mutex<Vec<Waker>>,
    poisoned: Condvar,
    pub(crate) log: Arc<CallLog>,
    /// The ranks that a blocking call has been waiting a while for.
    waiting_on: Mutex<Vec<usize>>,
    pub waits: Waits,
    /// Members that a probe has found to have closed the group.
    left: Mutex<BTreeSet<usize>>,
    /// Whether the flight record has the failure.
    pub(crate) is_recorded: AtomicBool,
}

impl GroupState {
    /// Creates the state and registers it with the control plane.
    pub fn new(identity: Identity, control: Arc<dyn Control>) -> Arc<Self> {
        let state = Arc::new(Self {
            identity: Arc::new(identity),
            control,
            failure: OnceLock::new(),
            wakers: Mutex::default(),
            poisoned: Condvar::new(),
            log: Arc::new(CallLog::new()),
            waiting_on: Mutex::default(),
            waits: Waits::default(),
            left: Mutex::default(),
            is_recorded: AtomicBool::new(false),
        });
        state.control.register(&state);
        state
    }

    #[inline]
    pub fn rank(&self) -> usize {
        self.identity.rank
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.identity.members.len()
    }

    /// Translates a rank of the job into a rank of this group, if it is a member.
    pub fn rank_of(&self, job_rank: usize) -> Option<usize> {
        let members = &self.identity.members;
        if members.get(job_rank) == Some(&job_rank) {
            Some(job_rank)
        } else {
            members.iter().position(|&member| member == job_rank)
        }
    }

    #[inline]
    pub fn failure(&self) -> Option<&Cause> {
        self.failure.get()
    }

    /// Fails the group on this rank only, and wakes whoever waits. The first cause stays.
    pub fn poison(&self, cause: Cause) {
        if self.set_failure(cause) {
            self.wake();
        }
    }

    /// The first half of [`poison`](Self::poison). If it returns `true`, call [`wake`](Self::wake).
    pub fn set_failure(&self, cause: Cause) -> bool {
        self.failure.set(cause).is_ok()
    }

    pub fn wake(&self) {
        let wakers = std::mem::take(&mut *self.wakers.lock());
        self.poisoned.notify_all();
        for wake in wakers {
            wake();
        }
    }

    /// Calls `wake` once the group is poisoned or closed, which may be now. It runs on the control
    /// thread, so it must neither block nor run any of the user's code.
    pub fn on_failure(&self, wake: impl FnOnce() + Send + 'static) {
        let mut wakers = self.wakers.lock();
        if self.failure().is_none() {
            wakers.push(Box::new(wake));
            return;
        }
        drop(wakers);
        wake();
    }

    /// Has the control plane find the cause behind a fault, and returns once the group has failed.
    pub fn diagnose(self: &Arc<Self>, call_id: CallId, fault: &Fault) {
        if let Some(suspicion) = fault.suspicion(self.rank())
            && self.failure().is_none()
        {
            self.control.investigate(self.clone(), call_id, suspicion);
        }
        if self.await_verdict().is_none() {
            let reason = format!("its control plane gave no verdict on {fault:?}");
            self.poison(Cause::Aborted { rank: self.rank(), reason });
        }
    }

    /// The other ranks, starting with the next.
    pub fn others(&self) -> impl Iterator<Item = usize> + use<> {
        let rank = self.rank();
        let size = self.size();
        (1..size).map(move |distance| (rank + distance) % size)
    }

    /// Waits for the failure that the control plane is looking into.
    pub(crate) fn await_verdict(&self) -> Option<&Cause> {
        self.await_failure(self.control.allow_for_delay(DIAGNOSIS_LIMIT))
    }

    pub fn await_failure(&self, limit: Duration) -> Option<&Cause> {
        let mut wakers = self.wakers.lock();
        for step in RunningTime::steps(limit).take_while(|_| self.failure().is_none()) {
            self.poisoned.wait_for(&mut wakers, step);
        }
        self.failure()
    }

    /// Logs the start of the next collective, for a simulated rank that has no `ProcessGroup`.
    pub fn enter(&self, signature: Signature) {
        let (seq, stamp) = self.log.stamp(&signature);
        self.log.begin(Some(seq), &Summary::collective(stamp, &signature));
    }

    pub fn note_left(&self, rank: usize) {
        self.left.lock().insert(rank);
    }

    /// Whether a probe has found that `rank` closed the group. This is for a backend that cannot
    /// see that on its own links.
    pub fn has_left(&self, rank: usize) -> bool {
        self.left.lock().contains(&rank)
    }

    /// Whether `rank` [has left](Self::has_left), or is known to have died or exited.
    pub fn is_gone(&self, rank: usize) -> bool {
        self.has_left(rank) || self.control.is_gone(self.identity.members[rank])
    }

    pub fn set_waiting_on(&self, ranks: Vec<usize>) {
        *self.waiting_on.lock() = ranks;
    }

    /// The ranks of the job that a blocking call on this group has been waiting a while for.
    pub fn blocked_on(&self) -> Vec<usize> {
        self.waiting_on.lock().iter().map(|&rank| self.identity.members[rank]).collect()
    }

    pub fn stats(&self) -> Stats {
        self.log.stats()
    }

    /// This rank's status, with its logged calls up to number `upto`.
    pub fn status(&self, upto: u64) -> RankStatus {
        let (entered, calls) = self.log.collectives(upto);
        RankStatus { entered, waiting_on: self.waiting_on.lock().clone(), calls }
    }
}

impl fmt::Debug for GroupState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GroupState")
            .field("name", &self.identity.name)
            .field("failure", &self.failure())
            .finish_non_exhaustive()
    }
}
