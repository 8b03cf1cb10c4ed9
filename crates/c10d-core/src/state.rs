//! The part of a group that its calls, its backend and the control plane share.

use std::collections::{BTreeSet, VecDeque};
use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use serde::{Deserialize, Serialize};

use crate::backend::Fault;
use crate::cause::{Cause, Subject};
use crate::control::Control;
use crate::signature::{Signature, Stamp};

/// How long a failed call waits for the control plane to name the cause.
pub(crate) const VERDICT_LIMIT: Duration = Duration::from_secs(10);
/// How many calls a group remembers in order to explain a mismatch.
const HISTORY: usize = 256;
/// For how many of them it keeps the per-rank counts, which grow with the group.
const COUNTS_HISTORY: usize = 8;

/// Which group this is.
#[derive(Debug, PartialEq, Eq)]
pub struct Identity {
    /// The same on all members, and unique in the job.
    pub id: u64,
    pub name: String,
    /// This process's rank in the group.
    pub rank: usize,
    /// The job's rank for each of the group's.
    pub members: Vec<usize>,
}

/// A collective that a rank has entered.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Past {
    pub seq: u64,
    pub signature: Signature,
    pub stamp: Stamp,
    pub counts: Option<Vec<usize>>,
}

/// A rank's answer to "which call are you in?".
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Standing {
    /// The last collective it entered, or 0.
    pub entered: u64,
    /// The ranks that a blocking call has been waiting a while for.
    pub waiting_on: Vec<usize>,
    /// Its latest collectives up to the one asked about, oldest first.
    pub calls: Vec<Past>,
}

#[derive(Debug, Default)]
struct History {
    entered: u64,
    calls: VecDeque<(Signature, Stamp)>,
    counts: VecDeque<(u64, Vec<usize>)>,
    waiting_on: Vec<usize>,
    /// Members that a probe has found to have closed the group.
    left: BTreeSet<usize>,
}

type Waker = Box<dyn FnOnce() + Send>;

pub struct GroupState {
    pub identity: Arc<Identity>,
    pub control: Arc<dyn Control>,
    failure: OnceLock<Cause>,
    wakers: Mutex<Vec<Waker>>,
    poisoned: Condvar,
    history: Mutex<History>,
    completed: AtomicU64,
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
            history: Mutex::new(History {
                calls: VecDeque::with_capacity(HISTORY),
                ..History::default()
            }),
            completed: AtomicU64::new(0),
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

    /// The group's rank for one of the job's.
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
        if self.failure.set(cause).is_ok() {
            let wakers = std::mem::take(&mut *self.wakers.lock());
            self.poisoned.notify_all();
            wakers.into_iter().for_each(|wake| wake());
        }
    }

    /// Calls `wake` once the group is poisoned or closed, which may be now.
    pub fn on_failure(&self, wake: impl FnOnce() + Send + 'static) {
        let mut wakers = self.wakers.lock();
        if self.failure().is_none() {
            return wakers.push(Box::new(wake));
        }
        drop(wakers);
        wake();
    }

    /// Has the control plane find the cause behind a fault, and returns once the group has failed.
    pub fn settle(self: &Arc<Self>, subject: Subject, fault: &Fault) {
        if let Some(suspicion) = fault.suspicion(self.rank()).filter(|_| self.failure().is_none()) {
            self.control.investigate(self.clone(), subject, suspicion);
        }
        if self.await_failure(VERDICT_LIMIT).is_none() {
            let reason = format!("its control plane gave no verdict on {fault:?}");
            self.poison(Cause::Aborted { rank: self.rank(), reason });
        }
    }

    /// The other ranks, starting with the next.
    pub fn others(&self) -> impl Iterator<Item = usize> + use<> {
        let (rank, size) = (self.rank(), self.size());
        (1..size).map(move |distance| (rank + distance) % size)
    }

    pub fn await_failure(&self, limit: Duration) -> Option<&Cause> {
        self.poisoned.wait_while_for(&mut self.wakers.lock(), |_| self.failure().is_none(), limit);
        self.failure()
    }

    /// Numbers and stamps the next collective.
    #[inline]
    pub fn enter(&self, signature: Signature, counts: Option<&[usize]>) -> (u64, Stamp) {
        let mut history = self.history.lock();
        history.entered += 1;
        let seq = history.entered;
        let stamp =
            history.calls.back().map(|&(_, stamp)| stamp).unwrap_or_default().next(&signature, seq);
        if history.calls.len() == HISTORY {
            history.calls.pop_front();
        }
        history.calls.push_back((signature, stamp));
        if let Some(counts) = counts {
            let oldest = (history.counts.len() == COUNTS_HISTORY)
                .then(|| history.counts.pop_front())
                .flatten();
            let mut kept = oldest.unwrap_or_default().1;
            counts.clone_into(&mut kept);
            history.counts.push_back((seq, kept));
        }
        (seq, stamp)
    }

    #[inline]
    pub(crate) fn complete(&self, seq: u64) {
        self.completed.store(seq, Ordering::Relaxed);
    }

    pub(crate) fn completed(&self) -> u64 {
        self.completed.load(Ordering::Relaxed)
    }

    pub fn note_left(&self, rank: usize) {
        self.history.lock().left.insert(rank);
    }

    /// For a backend whose own links do not tell.
    pub fn has_left(&self, rank: usize) -> bool {
        self.history.lock().left.contains(&rank)
    }

    pub(crate) fn set_waiting_on(&self, ranks: Vec<usize>) {
        self.history.lock().waiting_on = ranks;
    }

    /// The ranks of the job that a blocking call on this group has been waiting a while for.
    pub fn blocked_on(&self) -> Vec<usize> {
        self.history.lock().waiting_on.iter().map(|&rank| self.identity.members[rank]).collect()
    }

    /// Where this rank stands, with the calls it remembers up to number `upto`.
    pub fn standing(&self, upto: u64) -> Standing {
        let history = self.history.lock();
        let first = history.entered + 1 - history.calls.len() as u64;
        let past = |(seq, &(signature, stamp))| {
            let counts = history
                .counts
                .iter()
                .find(|(kept, _)| *kept == seq)
                .map(|(_, counts)| counts.clone());
            Past { seq, signature, stamp, counts }
        };
        let calls = (first..=upto).zip(&history.calls).map(past).collect();
        Standing { entered: history.entered, waiting_on: history.waiting_on.clone(), calls }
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
