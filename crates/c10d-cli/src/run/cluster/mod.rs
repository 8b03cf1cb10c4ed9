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

pub(super) use self::verdict::{Failure, Line, News, Verdict};
use super::args::{Args, Rendezvous};

/// The launchers' keys start with this. A restart removes all others.
const KEYS: &str = "c10d-run";
/// The queue of numbers that were drawn and given up.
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
    /// The store, unless it is one that stands alone and may have other jobs too.
    owned: Option<Arc<TcpStore>>,
    /// That store's server, if it is here. A launcher serves it, so that it outlives any rank.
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

/// What all nodes have agreed on for one attempt.
pub(super) struct Roll {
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

/// The store's address, and whether it falls to node 0 to serve it.
fn locate(args: &Args) -> anyhow::Result<(Master, bool)> {
    let (nnodes, node_rank) = (args.nnodes, args.node_rank.unwrap_or(0));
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
    let is_static = endpoint.is_none()
        || args
            .rdzv_backend
            .map_or(args.node_rank.is_some(), |backend| backend == Rendezvous::Static);
    let usual_port = if is_static { Master::USUAL_PORT } else { ENDPOINT_PORT };
    let master = endpoint
        .and_then(|endpoint| Master::parse(endpoint, Some(usual_port)))
        .unwrap_or_else(|| Master {
            host: args.master_addr.clone().unwrap_or("127.0.0.1".into()),
            port: args.master_port.filter(|_| !args.standalone).unwrap_or(if nnodes == 1 {
                0
            } else {
                usual_port
            }),
        });
    ensure!(
        master.port != 0 || nnodes == 1,
        "the other nodes cannot find a store on port 0; name a port"
    );
    Ok((master, is_static))
}

/// A number for a node that was given none. If the store `is_owned`, node 0 serves it.
fn draw_number(store: &dyn Store, nodes: usize, is_owned: bool) -> anyhow::Result<usize> {
    if is_owned && let Some(number) = store.queue_pop(VACANT, Duration::ZERO)? {
        return Ok(serde_json::from_slice(&number)?);
    }
    // The count may be left from an earlier job, but any so many arrivals in a row differ.
    let taken = usize::from(is_owned);
    Ok(taken + (store.add("arrivals", 1)? - 1) as usize % (nodes - taken))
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
            .secret(launch::text("C10D_SECRET")?.unwrap_or_default());

        let mut server = None;
        if if is_static { args.node_rank.unwrap_or(0) == 0 } else { master.is_here() } {
            let own = if args.nnodes == 1 { master.on_loopback() } else { master.clone() };
            match own.serve(&run_id, &options) {
                Ok((started, address)) => (server, master) = (Some(started), address),
                Err(error) if !is_static && Master::is_taken(&error) => {}
                Err(error) => return Err(Master::explain_taken(
                    error,
                    "another job has it, or a second launcher claims node 0; choose another port",
                )
                .into()),
            }
        }
        let client = Arc::new(master.connect(
            Some(&run_id),
            if is_static { "node 0" } else { "its host" },
            &options,
        )?);
        let store: Arc<dyn Store> = match args.nnodes {
            1 => Arc::new(MemoryStore::new()),
            _ => Arc::new(PrefixStore::new(format!("{KEYS}/{run_id}"), client.clone())),
        };
        let owned = client.check(&[Master::OWNER])?.then_some(client);
        let server = server.filter(|_| owned.is_some());
        let node = match args.node_rank {
            Some(node) => node,
            None if server.is_some() || args.nnodes == 1 => 0,
            None => draw_number(&*store, args.nnodes, owned.is_some())?,
        };
        Ok(Self { args, node, run_id, master, owned, server, store })
    }

    pub(super) fn run_id(&self) -> &str {
        &self.run_id
    }

    /// This node's place in the next roll call.
    pub(super) fn seat(&self) -> std::io::Result<Participant> {
        Ok(Participant {
            words: NODES,
            rank: self.node,
            world_size: self.args.nnodes,
            nonce: secret::nonce()?,
        })
    }

    /// Leaves a roll call. Another launcher may take the seat in the first, but a later one is off.
    pub(super) fn leave(&self, seat: Participant, last: Option<&Roll>) -> c10d::Result<()> {
        last.map_or(Ok(()), |last| last.store.set(verdict::BROKEN, b""))?;
        rendezvous::withdraw(&*self.store, seat)?;
        // In a store that outlives the job, a later job would draw the number twice.
        if self.owned.is_some() && self.node != 0 && self.args.node_rank.is_none() {
            self.store.queue_push(VACANT, self.node.to_string().as_bytes())?;
        }
        Ok(())
    }

    /// Waits until no node has a rank of the `last` attempt left, and all are ready to start.
    pub(super) fn call_roll(&self, seat: Participant, last: Option<&Roll>) -> anyhow::Result<Roll> {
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
        let roster = rendezvous::meet(&*self.store, seat, &record, node_timeout, is_still_on)?;
        let (records, generation) = (roster.records, roster.generation);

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
        // PyTorch's ranks would take the last attempt's addresses for this one's.
        if restarts > 0 && records.iter().any(|node| node.serves) {
            if let Some(client) = self.owned.as_ref().filter(|_| record.serves) {
                let is_stale = |key: &&String| !key.starts_with(KEYS) && *key != Master::OWNER;
                client
                    .keys()?
                    .iter()
                    .filter(is_stale)
                    .try_for_each(|key| client.delete(key).map(drop))?;
                store.set("swept", b"")?;
            }
            ensure!(
                store.wait(&["swept"], node_timeout)?,
                "the node that serves the store has fallen silent"
            );
        }
        Ok(Roll {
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
