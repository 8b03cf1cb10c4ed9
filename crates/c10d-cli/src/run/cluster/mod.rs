//! How the launchers of a job's nodes find each other, before each attempt.

mod verdict;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use c10d::store::{MemoryStore, PrefixStore, Store, TcpStore, TcpStoreOptions, TcpStoreServer};
use c10d_bootstrap::launch::Master;
use c10d_bootstrap::rendezvous::{NODES, Participant};
use c10d_bootstrap::{launch, rendezvous};
use c10d_core::ranks::MAX_WORLD_SIZE;
use c10d_sys::secret;
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

pub(super) use self::verdict::Reporter;
use super::args::{Args, Rendezvous};

/// The launchers' keys start with this. A restart removes all others.
const KEYS: &str = "c10d-run";
/// The queue of node ranks that were drawn by launchers which have since left.
const VACANT: &str = "vacant";
/// `torchrun`'s default for `--rdzv-endpoint`.
const ENDPOINT_PORT: u16 = 29_400;

/// This node's part in the job.
pub(super) struct Cluster {
    args: Arc<Args>,
    node: usize,
    run_id: String,
    /// Where this node's ranks reach the store.
    master: Master,
    /// The store, if it was started for this job. One that stands alone may have other jobs too.
    owned: Option<Arc<TcpStore>>,
    /// The owned store's server, if this node runs it. It is in a launcher to outlive every rank.
    server: Option<Arc<TcpStoreServer>>,
    /// The launchers' own keys.
    store: Arc<dyn Store>,
}

/// What a node tells the others before an attempt.
#[derive(Serialize, Deserialize)]
struct NodeRecord {
    ranks: usize,
    restarts: usize,
    serves: bool,
    /// The flags that must be the same on all nodes.
    policy: String,
}

/// What all nodes have agreed on in one round of the rendezvous, for one attempt.
pub(super) struct Round {
    pub(super) node: usize,
    pub(super) first_rank: usize,
    pub(super) world_size: usize,
    pub(super) restarts: usize,
    pub(super) run_id: String,
    pub(super) master: Master,
    /// The keys of this attempt.
    store: Arc<dyn Store>,
    owned: Option<Arc<TcpStore>>,
    serves: bool,
}

/// The store's address, and whether the rendezvous is static, which means that node 0 serves it.
fn locate(args: &Args) -> anyhow::Result<(Master, bool)> {
    let nnodes = args.nnodes;
    let node_rank = args.node_rank.unwrap_or(0);
    ensure!(
        node_rank < nnodes,
        "--node-rank is {node_rank}, but must be less than --nnodes, which is {nnodes}"
    );
    ensure!(
        !args.standalone || nnodes == 1,
        "--standalone is for one node, and --nnodes is {nnodes}"
    );
    let endpoint =
        args.rdzv_endpoint.as_deref().filter(|endpoint| !endpoint.is_empty() && !args.standalone);
    let is_static = match (endpoint, args.rdzv_backend) {
        (None, _) => true,
        (Some(_), Some(backend)) => backend == Rendezvous::Static,
        (Some(_), None) => args.node_rank.is_some(),
    };
    let usual_port = if is_static { Master::USUAL_PORT } else { ENDPOINT_PORT };
    let endpoint = endpoint.and_then(|endpoint| Master::parse(endpoint, Some(usual_port)));
    let master = endpoint.unwrap_or_else(|| {
        let host = args.master_addr.clone().unwrap_or("127.0.0.1".into());
        let port = match args.master_port {
            Some(port) if !args.standalone => port,
            _ if nnodes == 1 => 0,
            _ => usual_port,
        };
        Master { host, port }
    });
    ensure!(
        master.port != 0 || nnodes == 1,
        "the other nodes cannot find a store on port 0; name a port"
    );
    Ok((master, is_static))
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
        let (mut master, is_static) = locate(&args)?;
        let given_id =
            args.rdzv_id.as_deref().map(str::trim).filter(|id| !id.is_empty()).map(str::to_owned);
        let run_id = match given_id.or(launch::text("C10D_JOB_ID")?) {
            Some(id) => id,
            None if args.nnodes == 1 => format!("{:016x}", secret::nonce()? as u64),
            None => Master::NO_ID.into(),
        };
        let options = TcpStoreOptions::default()
            .timeout(args.node_timeout)
            .secret(launch::text("C10D_SECRET")?.unwrap_or_default())
            .tls_files(launch::tls_files(launch::TLS_VARIABLES)?);

        let mut server = None;
        let may_serve = if is_static { args.node_rank.unwrap_or(0) == 0 } else { master.is_here() };
        if may_serve {
            let own = if args.nnodes == 1 { master.on_loopback() } else { master.clone() };
            match own.serve(&run_id, &options) {
                Ok((started, address)) => {
                    server = Some(started);
                    master = address;
                }
                Err(error) if !is_static && Master::is_taken(&error) => {}
                Err(error) => {
                    let advice = "another job has it, or a second launcher claims node 0; choose another port";
                    return Err(Master::explain_taken(error, advice).into());
                }
            }
        }
        let served_by = if is_static { "node 0" } else { "its host" };
        let client = Arc::new(master.connect(Some(&run_id), served_by, &options)?);
        client.warn_if_exposed();
        let store: Arc<dyn Store> = match args.nnodes {
            1 => Arc::new(MemoryStore::new()),
            _ => Arc::new(PrefixStore::new(format!("{KEYS}/{run_id}"), client.clone())),
        };
        let owned = client.check(&[Master::OWNER])?.then_some(client);
        let server = server.filter(|_| owned.is_some());
        let node = match args.node_rank {
            Some(node) => node,
            None if server.is_some() || args.nnodes == 1 => 0,
            None => draw_node_rank(&*store, args.nnodes, owned.is_some())?,
        };
        Ok(Self { args, node, run_id, master, owned, server, store })
    }

    pub(super) fn run_id(&self) -> &str {
        &self.run_id
    }

    /// This node's identity in the next round of the rendezvous.
    pub(super) fn participant(&self) -> std::io::Result<Participant> {
        Ok(Participant {
            words: NODES,
            rank: self.node,
            world_size: self.args.nnodes,
            nonce: secret::nonce()?,
        })
    }

    /// Leaves a round of the rendezvous. In the first round, another launcher may take this node's
    /// place. After a `last` attempt, leaving calls off the restart.
    pub(super) fn leave(&self, participant: Participant, last: Option<&Round>) -> c10d::Result<()> {
        if let Some(last) = last {
            last.store.set(verdict::BROKEN, b"")?;
        }
        rendezvous::withdraw(&*self.store, participant)?;
        // Only an owned store takes the rank back. In one that outlives the job, a later job would
        // draw the rank twice.
        if self.owned.is_some() && self.node != 0 && self.args.node_rank.is_none() {
            self.store.queue_push(VACANT, self.node.to_string().as_bytes())?;
        }
        Ok(())
    }

    /// Waits until no node has a rank of the `last` attempt left, and all are ready to start.
    pub(super) fn rendezvous(
        &self,
        participant: Participant,
        last: Option<&Round>,
    ) -> anyhow::Result<Round> {
        let restarts = last.map_or(0, |last| last.restarts + 1);
        let Args { nnodes, nproc_per_node, max_restarts, on_failure, node_timeout, .. } =
            *self.args;
        let on_failure = on_failure.to_possible_value().context("every policy has a name")?;
        let record = NodeRecord {
            ranks: nproc_per_node,
            restarts,
            serves: self.server.is_some(),
            policy: format!("--max-restarts {max_restarts} --on-failure {}", on_failure.get_name()),
        };
        let is_still_on = || match last {
            Some(last) if last.store.check(&[verdict::BROKEN])? => {
                Err(c10d::Error::unavailable("a node has been stopped"))
            }
            _ => Ok(()),
        };
        let roster =
            rendezvous::meet(&*self.store, participant, &record, None, node_timeout, is_still_on)?;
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
            rendezvous::linger(&*self.store, generation, nnodes);
            anyhow::bail!("{problem}");
        }

        let store =
            Arc::new(PrefixStore::new(format!("attempt/{generation:032x}"), self.store.clone()));
        let restarts = records.iter().map(|node| node.restarts).max().unwrap_or(restarts);
        // Old keys must go, or PyTorch's ranks would use the addresses of the last attempt.
        if restarts > 0 && records.iter().any(|node| node.serves) {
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
                store.wait(&["swept"], node_timeout)?,
                "the node that serves the store has fallen silent"
            );
        }
        Ok(Round {
            node: self.node,
            first_rank: ranks(&records[..self.node]),
            world_size: ranks(&records),
            restarts,
            run_id: self.run_id.clone(),
            master: self.master.clone(),
            store,
            owned: self.owned.clone(),
            serves: record.serves,
        })
    }
}
