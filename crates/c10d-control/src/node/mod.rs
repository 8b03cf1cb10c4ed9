//! One rank's control thread, and what it knows.

mod gossip;
mod inquiry;
mod net;

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;
use std::sync::{Arc, Weak, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;
use std::{fmt, io};

use c10d_core::backend::{Control, GroupState};
use c10d_core::call::CallId;
use c10d_core::failure::{Cause, Departure, Suspicion};
use c10d_core::{Error, Result};
use c10d_sys::process;
use c10d_sys::process::CloseOnFork;
use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::{self, Handle};
use tokio::sync::oneshot;

use self::gossip::Links;
pub use self::net::persist;
use crate::handshake::{Credentials, Purpose};
use crate::wire::Notice;

/// How many failed groups a rank remembers, for members that join or ask late.
const FAILURES_KEPT: usize = 1024;
/// The longest that `audit` blocks, should the control thread be unable to finish it.
const AUDIT_LIMIT: Duration = Duration::from_secs(2);

pub struct Node {
    pub credentials: Credentials,
    pub(crate) addresses: Vec<SocketAddr>,
    pub(crate) links: Links,
    pub(crate) knowledge: Mutex<Knowledge>,
    runtime: Handle,
    this: Weak<Node>,
    running: Mutex<Option<Running>>,
}

struct Running {
    stop: oneshot::Sender<Arc<Node>>,
    thread: JoinHandle<()>,
}

#[derive(Default)]
pub(crate) struct Knowledge {
    pub(crate) groups: HashMap<u64, Weak<GroupState>>,
    /// In the order they were learned, so that the first cause stays first.
    pub(crate) notices: Vec<Notice>,
    /// Ranks that said goodbye to us.
    pub(crate) left: HashSet<usize>,
    /// Ranks that left, died, or are no longer at their address.
    pub(crate) gone: HashSet<usize>,
    /// The groups and ranks with a probe under way, which a thousand posted receives can share.
    pub(crate) probing: HashSet<(u64, usize)>,
}

/// What a notice means for a group, if anything.
fn cause_for(group: &GroupState, notice: &Notice) -> Option<Cause> {
    match notice {
        Notice::Died(rank) => {
            group.rank_of(*rank).map(|rank| Cause::Lost { rank, how: Departure::Died })
        }
        Notice::Failed { group: id, cause } => (*id == group.identity.id).then(|| cause.clone()),
    }
}

impl Node {
    /// Starts the thread. `addresses` holds each rank's listener, and is empty for a job of one.
    pub fn start(
        credentials: Credentials,
        addresses: Vec<SocketAddr>,
        stack_size: usize,
    ) -> Result<Arc<Self>> {
        let (stop, stopped) = oneshot::channel::<Arc<Node>>();
        let (runtime, thread) = process::spawn_prepared("c10d-control", stack_size, || {
            let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
            let run = async {
                if let Ok(node) = stopped.await {
                    node.links.say_goodbye().await;
                }
            };
            Ok((runtime.handle().clone(), move || runtime.block_on(run)))
        })?;
        Ok(Arc::new_cyclic(|this| Self {
            credentials,
            addresses,
            links: Links::default(),
            knowledge: Mutex::default(),
            runtime,
            this: this.clone(),
            running: Mutex::new(Some(Running { stop, thread })),
        }))
    }

    /// Starts taking calls, and waits for at most `limit` until the neighbours are linked.
    ///
    /// Data connections go to `on_data` with the caller's rank, on the control thread.
    pub fn open(
        self: &Arc<Self>,
        listener: CloseOnFork<std::net::TcpListener>,
        on_data: impl Fn(CloseOnFork<TcpStream>, usize) + Send + Sync + 'static,
        limit: Duration,
    ) -> Result<()> {
        let node = self.clone();
        let on_data = Arc::new(on_data);
        let serve = move |stream, rank, purpose| {
            let node = node.clone();
            let on_data = on_data.clone();
            async move {
                match purpose {
                    Purpose::Gossip => node.answer_link(stream, rank).await,
                    Purpose::Query => {
                        let _ = node.answer_question(stream).await;
                    }
                    Purpose::Data => on_data(stream, rank),
                    Purpose::Segment(_) => {}
                }
            }
        };
        let node = self.clone();
        let opening = async move {
            let listener = listener.try_map(TcpListener::from_std)?;
            // A link works without the tuning, only less well.
            let tune = |stream: &TcpStream| net::tune(stream).or(Ok(()));
            tokio::spawn(node.clone().accept(listener, tune, serve));
            node.link_neighbours().await
        };
        // A neighbour that does not answer is named when the group fails to form.
        self.block_on(opening, limit)
            .unwrap_or(io::Result::Ok(()))
            .map_err(|error| Error::io("init: cannot connect to the other ranks", error))
    }

    /// Runs a task on the control thread. The task must never block.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.runtime.spawn(task);
    }

    fn block_on<T: Send + 'static>(
        &self,
        task: impl Future<Output = T> + Send + 'static,
        limit: Duration,
    ) -> Option<T> {
        let (done, outcome) = mpsc::channel();
        self.spawn(async move {
            let _ = done.send(task.await);
        });
        outcome.recv_timeout(limit).ok()
    }

    fn spawn_with<F: Future<Output = ()> + Send + 'static>(
        &self,
        task: impl FnOnce(Arc<Self>) -> F,
    ) {
        if let Some(node) = self.this.upgrade() {
            self.spawn(task(node));
        }
    }

    pub(crate) fn groups(&self) -> Vec<Arc<GroupState>> {
        self.knowledge.lock().groups.values().filter_map(Weak::upgrade).collect()
    }

    /// Takes note of a failure: passes it on if it is news, then poisons the groups it concerns.
    pub(crate) async fn learn(&self, notice: Notice) {
        {
            let mut knowledge = self.knowledge.lock();
            let Knowledge { notices, gone, .. } = &mut *knowledge;
            let is_known = match &notice {
                Notice::Died(rank) => {
                    *rank >= self.credentials.world_size || notices.contains(&notice)
                }
                Notice::Failed { group, cause } => {
                    let is_same_group = |known: &Notice| match known {
                        Notice::Failed { group: id, .. } => id == group,
                        Notice::Died(_) => false,
                    };
                    *cause == Cause::Closed || notices.iter().any(is_same_group)
                }
            };
            if is_known {
                return;
            }
            let is_failure = |known: &Notice| matches!(known, Notice::Failed { .. });
            if let Notice::Died(rank) = notice {
                gone.insert(rank);
            } else if notices.iter().filter(|known| is_failure(known)).count() >= FAILURES_KEPT
                && let Some(oldest) = notices.iter().position(is_failure)
            {
                notices.remove(oldest);
            }
            notices.push(notice.clone());
        }
        self.links.broadcast(&notice);
        // Let the links write first. The caller may exit as soon as it has its error, and the other
        // ranks must then blame the cause and not this rank.
        tokio::task::yield_now().await;
        for group in &self.groups() {
            if cause_for(group, &notice).is_some() {
                self.apply_first_cause(group);
            }
        }
    }

    fn apply_first_cause(&self, group: &GroupState) {
        let cause =
            self.knowledge.lock().notices.iter().find_map(|notice| cause_for(group, notice));
        if let Some(cause) = cause {
            group.poison(cause);
        }
    }

    /// Fails a group on every rank, unless it has failed or closed here already.
    pub(crate) async fn declare(&self, group: &GroupState, cause: Cause) {
        if group.failure().is_none() {
            self.learn(Notice::Failed { group: group.identity.id, cause }).await;
        }
    }

    /// Fails all of this rank's groups because it cannot serve its peers.
    pub async fn give_up(&self, error: &io::Error) {
        let reason = format!("it cannot accept a connection: {}", process::explain(error));
        for group in self.groups() {
            let cause = Cause::Aborted { rank: group.rank(), reason: reason.clone() };
            self.declare(&group, cause).await;
        }
    }
}

impl Control for Node {
    fn register(&self, group: &Arc<GroupState>) {
        self.knowledge.lock().groups.insert(group.identity.id, Arc::downgrade(group));
        self.apply_first_cause(group);
    }

    fn unregister(&self, group: &GroupState) {
        self.knowledge.lock().groups.remove(&group.identity.id);
    }

    fn investigate(&self, group: Arc<GroupState>, call_id: CallId, suspicion: Suspicion) {
        self.spawn_with(|node| async move {
            if let Some(cause) = node.find_cause(&group, call_id, suspicion).await {
                node.declare(&group, cause).await;
            }
        });
    }

    fn audit(&self, group: Arc<GroupState>) {
        let Some(node) = self.this.upgrade() else { return };
        let audit = async move {
            if let Some(cause) = node.compare_with_witnesses(&group).await {
                node.declare(&group, cause).await;
            }
            // Another task may be between noting a failure and applying it.
            node.apply_first_cause(&group);
        };
        self.block_on(audit, AUDIT_LIMIT);
    }

    fn report_death(&self, job_rank: usize) {
        self.spawn_with(|node| async move { node.learn(Notice::Died(job_rank)).await });
    }

    fn is_gone(&self, job_rank: usize) -> bool {
        self.knowledge.lock().gone.contains(&job_rank)
    }

    fn ping(&self, job_rank: usize) {
        self.spawn_with(|node| async move {
            let _ = node.check_presence(job_rank).await;
        });
    }

    fn shutdown(&self) {
        let running = self.running.lock().take();
        if let (Some(Running { stop, thread }), Some(node)) = (running, self.this.upgrade()) {
            let _ = stop.send(node);
            process::join(thread);
        }
    }
}

impl fmt::Debug for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Node").field("rank", &self.credentials.rank).finish_non_exhaustive()
    }
}
