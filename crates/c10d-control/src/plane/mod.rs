//! One rank's control plane, apart from its sockets and its thread.
//!
//! | Module | Job |
//! |---|---|
//! | `inquiry` | From what a call has noticed to a cause |
//! | `liveness` | Whether a rank that refuses calls is gone |
//! | `arbitration` | Standing in for the store |
//! | `warning` | Which rank warns of a hang |
//! | `questions` | Requests and responses |
//! | `news` | Failures, and the groups that they poison |
//! | `links`, `peers` | Which ranks are dialled, and what is known of each |
//!
//! All tasks run on one thread. The locks are for other threads' short looks; none is held across
//! an `await`, and no two at once. Nothing here depends on chance or on a hash's order, so a
//! simulation repeats exactly.

mod arbitration;
mod host;
mod inquiry;
mod links;
mod liveness;
mod news;
mod peers;
mod questions;
mod time;
mod warning;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::{Arc, OnceLock, Weak, mpsc};
use std::time::Duration;

use c10d_core::agreement::{Arbiter, Request, Table};
use c10d_core::backend::{Control, GroupState, MAX_SLEEP};
use c10d_core::call::CallId;
use c10d_core::failure::{Cause, Suspicion};
use c10d_sys::countdown::Countdown;
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};
use tokio::time::Instant;

pub use self::host::{Break, Connection, Host, Sign, Task};
use self::news::{Knowledge, Shrink};
use self::peers::{Fate, Peers};
use self::warning::Claims;
use crate::wire::{Notice, Response};

/// The longest that `audit` blocks, should the control thread be unable to finish it.
const AUDIT_LIMIT: Duration = Duration::from_secs(2);

pub struct Plane {
    rank: usize,
    size: usize,
    host: Arc<dyn Host>,
    peers: Mutex<Peers>,
    knowledge: Mutex<Knowledge>,
    /// Where the response to each request goes.
    pending: Mutex<BTreeMap<u64, oneshot::Sender<Response>>>,
    /// The groups and ranks with a probe under way, which a thousand posted receives can share.
    probing: Mutex<BTreeSet<(u64, usize)>>,
    table: Mutex<Table>,
    /// Signals a proposal in the table.
    proposed: Notify,
    claims: Mutex<Claims>,
    on_cancellation: OnceLock<Box<dyn Fn() + Send + Sync>>,
    this: Weak<Self>,
}

impl Plane {
    pub fn new(rank: usize, size: usize, host: Arc<dyn Host>) -> Arc<Self> {
        Arc::new_cyclic(|this| Self {
            rank,
            size,
            host,
            peers: Mutex::new(Peers::new(rank, size)),
            knowledge: Mutex::default(),
            pending: Mutex::default(),
            probing: Mutex::default(),
            table: Mutex::default(),
            proposed: Notify::new(),
            claims: Mutex::default(),
            on_cancellation: OnceLock::new(),
            this: this.clone(),
        })
    }

    fn spawn<F: Future<Output = ()> + Send + 'static>(&self, task: impl FnOnce(Arc<Self>) -> F) {
        if let Some(plane) = self.this.upgrade() {
            self.host.spawn(Box::pin(task(plane)));
        }
    }

    /// Runs a task on the control thread, and blocks this thread for at most `limit`.
    pub(crate) fn block_on<F: Future<Output: Send> + Send + 'static>(
        &self,
        limit: Duration,
        task: impl FnOnce(Arc<Self>) -> F,
    ) -> Option<F::Output> {
        let (done, outcome) = mpsc::channel();
        self.spawn(|plane| {
            let task = task(plane);
            async move {
                let _ = done.send(task.await);
            }
        });
        let countdown = Countdown::start(limit);
        loop {
            match outcome.recv_timeout(countdown.left().min(MAX_SLEEP)) {
                Err(mpsc::RecvTimeoutError::Timeout) if !countdown.is_over() => {}
                outcome => return outcome.ok(),
            }
        }
    }

    /// Fails all of this rank's groups, on every rank.
    pub(crate) async fn abort_all(self: &Arc<Self>, reason: &str) {
        for group in self.groups() {
            self.declare(&group, Cause::Aborted { rank: group.rank(), reason: reason.into() })
                .await;
        }
    }
}

impl Control for Plane {
    fn register(&self, group: &Arc<GroupState>) {
        self.knowledge.lock().groups.insert(group.identity.id, Arc::downgrade(group));
        self.apply_first_cause(group);
    }

    fn unregister(&self, group: &GroupState) {
        let mut knowledge = self.knowledge.lock();
        knowledge.groups.remove(&group.identity.id);
        knowledge.shrinks.remove(&group.identity.id);
    }

    fn groups(&self) -> Vec<Arc<GroupState>> {
        self.knowledge.lock().groups()
    }

    fn investigate(&self, group: Arc<GroupState>, call_id: CallId, suspicion: Suspicion) {
        self.spawn(|plane| async move {
            if let Some(cause) = plane.find_cause(&group, call_id, suspicion).await {
                plane.declare(&group, cause).await;
            }
        });
    }

    fn audit(&self, group: Arc<GroupState>) {
        self.block_on(self.limit(AUDIT_LIMIT), |plane| async move {
            if let Some(cause) = plane.compare_with_witnesses(&group).await {
                plane.declare(&group, cause).await;
            }
            // Another task may be between noting a failure and applying it.
            plane.apply_first_cause(&group);
        });
    }

    fn report_death(&self, job_rank: usize) {
        self.spawn(|plane| async move { plane.learn(Notice::Died(job_rank)).await });
    }

    fn is_gone(&self, job_rank: usize) -> bool {
        self.peers.lock().fate(job_rank).is_some()
    }

    fn is_barred(&self, job_rank: usize) -> bool {
        self.peers.lock().fate(job_rank) == Some(Fate::Barred)
    }

    fn ping(&self, job_rank: usize) {
        self.spawn(|plane| async move { plane.suspect(job_rank) });
    }

    fn check_links(
        &self,
        job_ranks: Vec<usize>,
        limit: Duration,
        report: Box<dyn FnOnce(Vec<usize>) + Send>,
    ) {
        self.spawn(|plane| async move { report(plane.find_unreached(&job_ranks, limit).await) });
    }

    fn set_shrinking(&self, group: &GroupState, arbiter: Arbiter, is_choosing: bool) {
        let shrink = Shrink { arbiter, since: is_choosing.then(Instant::now) };
        self.knowledge.lock().shrinks.insert(group.identity.id, shrink);
    }

    fn consult(
        &self,
        job_rank: usize,
        key: &str,
        request: Request,
        limit: Duration,
        reply: Box<dyn FnOnce(Option<Vec<u8>>) + Send>,
    ) {
        let key = key.to_owned();
        self.spawn(|plane| async move {
            reply(plane.ask_arbiter(job_rank, key, request, limit).await);
        });
    }

    fn announce_successor(&self, group: u64, token: u64) {
        self.spread(&Notice::Replaced { group, by: token });
    }

    fn successors(&self, id: u64) -> Vec<u64> {
        let token = |notice: &Notice| match *notice {
            Notice::Replaced { group, by } if group == id => Some(by),
            _ => None,
        };
        self.knowledge.lock().notices.iter().filter_map(token).collect()
    }

    fn allow_for_delay(&self, limit: Duration) -> Duration {
        self.limit(limit)
    }

    fn shutdown(&self) {
        if let Some(plane) = self.this.upgrade() {
            self.host.stop(Box::pin(plane.say_goodbye()));
        }
    }
}

impl fmt::Debug for Plane {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Plane").field("rank", &self.rank).finish_non_exhaustive()
    }
}
