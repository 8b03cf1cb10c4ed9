//! How the launchers of a job's nodes find each other, before each attempt.

mod endpoint;
mod muster;
mod verdict;

use std::cell::Cell;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::ensure;
use c10d::store::{MemoryStore, PrefixStore, Store, TcpStore, TcpStoreServer};
use c10d_bootstrap::launch::{Desk, Master};
use c10d_bootstrap::rendezvous::{NODES, Participant};
use c10d_bootstrap::{interface, launch, rendezvous};
use c10d_core::ranks::MAX_WORLD_SIZE;
use c10d_sys::{net, secret};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use self::endpoint::{locate, open_store};
pub(super) use self::muster::Muster;
use self::muster::Mustered;
pub(super) use self::verdict::Reporter;
use super::args::{Args, OnFailure};
use super::healing::{Entrance, Node, Office, Site};
use super::outcome::Placement;

/// The launchers' keys start with this. A restart removes all others.
const KEYS: &str = "c10d-run";
/// The queue of node ranks that were drawn by launchers which have since left.
const VACANT: &str = "vacant";
/// How long the nodes that a muster has just found may take to meet, or to hear that the job is over.
const MEETING_LIMIT: Duration = Duration::from_secs(20);

/// This node's part in the job.
pub(super) struct Cluster {
    args: Arc<Args>,
    numbering: Numbering,
    /// This node in the meeting that is under way.
    participant: Mutex<Option<Participant>>,
    run_id: String,
    /// Where this node's ranks reach the store.
    master: Master,
    /// The store, if it was started for this job. One that stands alone may have other jobs too.
    owned: Option<Arc<TcpStore>>,
    /// The owned store's server, if this node runs it. It is in a launcher to outlive every rank.
    server: Option<Arc<TcpStoreServer>>,
    /// The launchers' own keys.
    store: Arc<dyn Store>,
    /// Where other nodes reach this one, if there can be any.
    ip: Option<IpAddr>,
}

enum Numbering {
    Fixed(usize),
    /// Anew for each attempt.
    Mustered(Arc<Muster>),
    /// By the running job that has this hub.
    Late(Node),
}

/// What comes of a rendezvous.
pub(super) enum Sequel {
    Attempt(Box<Round>),
    /// The same nodes have come again after a failure, and no restart is left.
    Exhausted,
    /// The job that this node was waiting to get into has ended.
    Unneeded,
}

/// The attempt before a rendezvous.
#[derive(Clone)]
pub(super) struct Previous {
    pub(super) round: Arc<Round>,
    pub(super) has_failed: bool,
}

/// What a node tells the others before an attempt.
#[derive(Serialize, Deserialize)]
struct NodeRecord {
    ranks: usize,
    restarts: usize,
    attempt: usize,
    serves: bool,
    office: Option<Node>,
    /// The flags that must be the same on all nodes.
    policy: String,
}

/// What all nodes have agreed on in one round of the rendezvous, for one attempt.
pub(super) struct Round {
    pub(super) node: usize,
    pub(super) nodes: usize,
    /// This node's processes. Empty for a node that joins a running job.
    pub(super) placements: Vec<Placement>,
    /// How many attempts have come before, and how many of those count against `--max-restarts`.
    attempt: usize,
    pub(super) restarts: usize,
    /// How many nodes have come since the last attempt, and how many have gone.
    pub(super) change: (usize, usize),
    /// Set if the job is to go on without failed ranks.
    pub(super) entrance: Option<Entrance>,
    /// Set if a node that comes brings a restart.
    pub(super) muster: Option<Arc<Muster>>,
    pub(super) run_id: String,
    pub(super) master: Master,
    /// The keys of this attempt.
    store: Arc<dyn Store>,
    owned: Option<Arc<TcpStore>>,
    serves: bool,
}

/// A node rank for a launcher that was given none. If the store `is_owned`, its server has rank 0.
fn draw_node_rank(store: &dyn Store, nodes: usize, is_owned: bool) -> anyhow::Result<usize> {
    if is_owned && let Some(number) = store.queue_pop(VACANT, Duration::ZERO)? {
        return Ok(serde_json::from_slice(&number)?);
    }
    // The counter may be left from an earlier job, but consecutive arrivals still differ.
    let reserved = usize::from(is_owned);
    let arrival = (store.add("arrivals", 1)? - 1) as usize;
    Ok(reserved + arrival % (nodes - reserved))
}

impl Cluster {
    /// Starts or reaches the store, and finds out which node this is.
    pub(super) fn join(args: Arc<Args>) -> anyhow::Result<Self> {
        let (master, is_static) = locate(&args)?;
        let given_id =
            args.rdzv_id.as_deref().map(str::trim).filter(|id| !id.is_empty()).map(str::to_owned);
        let run_id = match given_id.or(launch::text("C10D_JOB_ID")?) {
            Some(id) => id,
            None if args.nnodes.most == 1 => format!("{:016x}", secret::nonce()? as u64),
            None => Master::NO_ID.into(),
        };
        let (master, client, server) = open_store(&args, master, is_static, &run_id)?;
        let client = Arc::new(client);
        client.warn_if_exposed();
        let store: Arc<dyn Store> = match args.nnodes.most {
            1 => Arc::new(MemoryStore::new()),
            _ => Arc::new(PrefixStore::new(format!("{KEYS}/{run_id}"), client.clone())),
        };
        let local = client.route().map(|route| interface::reachable(route.local, &master.host));
        let ip = local.map(|ip| if ip.is_unspecified() { net::outward_address() } else { ip });
        let ip = ip.filter(|_| args.nnodes.most > 1);
        let owned = client.check(&[Master::OWNER])?.then_some(client);
        let server = server.filter(|_| owned.is_some());
        let (numbering, participant) = (Numbering::Fixed(0), Mutex::default());
        let mut cluster =
            Self { args, numbering, participant, run_id, master, owned, server, store, ip };
        cluster.numbering = cluster.number()?;
        Ok(cluster)
    }

    fn number(&self) -> anyhow::Result<Numbering> {
        let (Args { nnodes, node_rank, .. }, serves) = (&*self.args, self.server.is_some());
        Ok(match (self.find_hub(None)?, node_rank) {
            (Some(hub), _) => Numbering::Late(hub),
            _ if nnodes.is_range() => {
                Numbering::Mustered(Muster::open(self.store.clone(), &self.args, serves)?)
            }
            (_, Some(node)) => Numbering::Fixed(*node),
            _ if serves || nnodes.most == 1 => Numbering::Fixed(0),
            _ => Numbering::Fixed(draw_node_rank(&*self.store, nnodes.most, self.owned.is_some())?),
        })
    }

    /// `None` unless other nodes may join the job while it runs.
    fn site(&self) -> Option<Site> {
        (self.ip.is_some() && self.args.on_failure == OnFailure::Replace).then(|| Site {
            master: self.master.clone(),
            run_id: self.run_id.clone(),
            store: self.store.clone(),
            prefix: format!("{KEYS}/{}", self.run_id),
            policy: self.args.policy(),
        })
    }

    fn find_hub(&self, own: Option<u64>) -> anyhow::Result<Option<Node>> {
        self.site().map_or(Ok(None), |site| site.find_hub(own, &Desk::options()?))
    }

    pub(super) fn run_id(&self) -> &str {
        &self.run_id
    }

    /// Leaves the rendezvous that is under way. In the first, another launcher may take this node's
    /// place. After a `last` attempt, leaving calls off the restart, unless the nodes are a range.
    pub(super) fn leave(&self, last: Option<&Round>) -> anyhow::Result<()> {
        let Numbering::Fixed(node) = self.numbering else { return self.retire(false) };
        if let Some(last) = last {
            last.store.set(verdict::BROKEN, b"")?;
        }
        let participant = *self.participant.lock();
        participant
            .map_or(Ok(()), |participant| rendezvous::withdraw(&*self.store, participant))?;
        // Only an owned store takes the rank back. In one that outlives the job, a later job would
        // draw the rank twice.
        if self.owned.is_some() && node != 0 && self.args.node_rank.is_none() {
            self.store.queue_push(VACANT, node.to_string().as_bytes())?;
        }
        Ok(())
    }

    /// Tells a range of nodes that this one takes part in no further attempt.
    pub(super) fn retire(&self, is_job_over: bool) -> anyhow::Result<()> {
        match &self.numbering {
            Numbering::Mustered(muster) => muster.leave(is_job_over),
            Numbering::Fixed(_) | Numbering::Late(_) => Ok(()),
        }
    }

    /// Waits until no node has a rank of the `last` attempt left, and all are ready to start.
    pub(super) fn rendezvous(&self, last: Option<&Previous>) -> anyhow::Result<Sequel> {
        let Args { nnodes, max_restarts, .. } = *self.args;
        let node_timeout = self.args.node_timeout();
        let muster = match &self.numbering {
            &Numbering::Fixed(node) => {
                return self.meet(node, nnodes.most, node_timeout, last, (0, 0));
            }
            Numbering::Late(hub) => return self.enter_late(hub.clone()),
            Numbering::Mustered(muster) => muster,
        };
        let mut change = (0, 0);
        loop {
            let (node, nodes) = match muster.gather(|| self.find_hub(None))? {
                Mustered::Interrupted(hub) => return self.enter_late(hub),
                Mustered::Unneeded => return Ok(Sequel::Unneeded),
                Mustered::Chosen { node, nodes, came, went } => {
                    change = (change.0 + came, change.1 + went);
                    (node, nodes)
                }
            };
            if let Some(Previous { round, has_failed: true }) = last
                && change == (0, 0)
                && round.restarts >= max_restarts
            {
                // The store's server may stop as soon as all have come here.
                self.owned.iter().for_each(|store| drop(store.set(Master::ENDING, b"")));
                let _ = muster.leave(true);
                let linger = if self.server.is_some() { MEETING_LIMIT } else { Duration::ZERO };
                let _ = round.store.barrier("exhausted", nodes, linger);
                return Ok(Sequel::Exhausted);
            }
            match self.meet(node, nodes, node_timeout.min(MEETING_LIMIT), last, change) {
                // A node has vanished since it was chosen.
                Err(error) if matches!(error.downcast_ref(), Some(c10d::Error::Timeout { .. })) => {
                }
                outcome => return outcome,
            }
        }
    }

    fn enter_late(&self, hub: Node) -> anyhow::Result<Sequel> {
        let office = Office::open(&self.args, self.ip, false, false)?;
        Ok(Sequel::Attempt(Box::new(Round {
            node: 0,
            nodes: 0,
            placements: Vec::new(),
            attempt: 0,
            restarts: 0,
            change: (0, 0),
            entrance: Some(Entrance { office, hub, founders: Vec::new(), site: self.site() }),
            muster: None,
            run_id: self.run_id.clone(),
            master: self.master.clone(),
            store: self.store.clone(),
            owned: self.owned.clone(),
            serves: false,
        })))
    }

    fn meet(
        &self,
        node: usize,
        nodes: usize,
        limit: Duration,
        last: Option<&Previous>,
        change: (usize, usize),
    ) -> anyhow::Result<Sequel> {
        let Args { nnodes, nproc_per_node, on_failure, .. } = *self.args;
        let serves = self.server.is_some();
        let office = on_failure
            .heals()
            .then(|| Office::open(&self.args, self.ip, serves, true))
            .transpose()?;
        let record = NodeRecord {
            ranks: nproc_per_node,
            restarts: last.map_or(0, |last| {
                last.round.restarts + usize::from(last.has_failed && change == (0, 0))
            }),
            attempt: last.map_or(0, |last| last.round.attempt + 1),
            serves,
            office: office.as_ref().map(|office| office.node.clone()),
            policy: self.args.policy(),
        };
        let running = Cell::new(None);
        let is_still_on = || match last {
            Some(last) if !nnodes.is_range() && last.round.store.check(&[verdict::BROKEN])? => {
                Err(c10d::Error::unavailable("a node has been stopped"))
            }
            _ => match self.find_hub(office.as_ref().map(|office| office.node.id)) {
                Ok(None) => Ok(()),
                found => {
                    running.set(Some(found));
                    Err(c10d::Error::unavailable("the job is running already"))
                }
            },
        };
        let participant =
            Participant { words: NODES, rank: node, world_size: nodes, nonce: secret::nonce()? };
        *self.participant.lock() = Some(participant);
        let roster = rendezvous::meet(&*self.store, participant, &record, None, limit, is_still_on);
        if let Some(hub) = running.take().transpose()?.flatten() {
            return self.enter_late(hub);
        }
        let roster = roster?;
        let records = roster.records;
        let generation = roster.generation;

        let ranks = |nodes: &[NodeRecord]| nodes.iter().map(|node| node.ranks).sum::<usize>();
        let problem = match records.iter().position(|other| other.policy != records[0].policy) {
            Some(odd) => Some(format!(
                "node {odd} has {} but node 0 has {}",
                records[odd].policy, records[0].policy
            )),
            None => (ranks(&records) > MAX_WORLD_SIZE)
                .then(|| format!("the job has more than {MAX_WORLD_SIZE} ranks")),
        };
        if let Some(problem) = problem {
            rendezvous::linger(&*self.store, generation, nodes);
            anyhow::bail!("{problem}");
        }

        let store =
            Arc::new(PrefixStore::new(format!("attempt/{generation:032x}"), self.store.clone()));
        let highest =
            |count: fn(&NodeRecord) -> usize| records.iter().map(count).max().unwrap_or(0);
        let (restarts, attempt) = (highest(|node| node.restarts), highest(|node| node.attempt));
        // Old keys must go, or PyTorch's ranks would use the addresses of the last attempt.
        if attempt > 0 && records.iter().any(|node| node.serves) {
            if record.serves
                && let Some(client) = &self.owned
            {
                for key in client.keys()? {
                    if !key.starts_with(KEYS) && key != Master::OWNER {
                        client.delete(&key)?;
                    }
                }
                store.set("swept", b"")?;
            }
            ensure!(
                store.wait(&["swept"], self.args.node_timeout())?,
                "the node that serves the store has fallen silent"
            );
        }
        let (first_rank, world_size) = (ranks(&records[..node]), ranks(&records));
        let place = |local_rank: usize| Placement {
            serial: local_rank as u32,
            rank: first_rank + local_rank,
            world_size,
            local_rank,
            node,
            nodes,
            restarts: attempt,
            is_newcomer: false,
        };
        let founders = Vec::from_iter(records.into_iter().filter_map(|node| node.office));
        let entrance = office.map(|office| Entrance {
            office,
            hub: founders[0].clone(),
            founders,
            site: self.site(),
        });
        let muster = match &self.numbering {
            Numbering::Mustered(muster) if on_failure != OnFailure::Replace => Some(muster.clone()),
            _ => None,
        };
        Ok(Sequel::Attempt(Box::new(Round {
            node,
            nodes,
            placements: (0..nproc_per_node).map(place).collect(),
            attempt,
            restarts,
            change,
            entrance,
            muster,
            run_id: self.run_id.clone(),
            master: self.master.clone(),
            store,
            owned: self.owned.clone(),
            serves,
        })))
    }
}

impl Round {
    /// Keeps a launcher that comes now from taking this job's store for that of its own.
    pub(super) fn mark_ending(&self) {
        self.owned
            .iter()
            .filter(|_| self.serves)
            .for_each(|store| drop(store.set(Master::ENDING, b"")));
    }
}
