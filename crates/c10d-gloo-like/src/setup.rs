//! Starting the backend: what each rank publishes, and what all make of it.

use std::collections::{BTreeSet, HashMap};
use std::net::TcpListener;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use c10d_control::node::Node;
use c10d_core::backend::{Backend, GroupState};
use c10d_core::topology::Place;
use c10d_core::{Error, Result, Topology, Transport};
use c10d_sys::process::CloseOnFork;
use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

use crate::backend::CpuBackend;
use crate::collectives::candidates;
use crate::messaging::Endpoint;
use crate::select::Choices;
use crate::{messaging, shm};

/// What a rank tells the others about its backend.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PeerInfo {
    /// Whether its transport is [`Transport::Shm`], so that TCP will not do.
    requires_shm: bool,
    /// Its [`Choices`], as they print.
    choices: String,
    /// Where it listens for neighbours, if it does.
    shm_address: Option<String>,
    /// The CPUs that it may run on, as runs from a first to a last.
    cpus: Vec<(u16, u16)>,
}

/// A rank's backend before the ranks have met.
#[derive(Debug)]
pub struct Setup {
    choices: Choices,
    peer_info: PeerInfo,
    listener: Option<shm::Listener>,
}

impl Setup {
    /// `algorithms` is a list such as `all_reduce=ring,broadcast=tree`.
    pub fn new(
        transport: Transport,
        algorithms: &str,
        reproducible: bool,
        world_size: usize,
    ) -> Result<Self> {
        let choices = Choices::parse(algorithms, reproducible, candidates)?;
        if transport == Transport::Shm && !shm::AVAILABLE {
            return Err(Error::unavailable(
                "C10D_TRANSPORT is shm, but this build has no shared memory; enable the cargo feature `shm` of c10d",
            ));
        }
        let listener = match (transport != Transport::Tcp && world_size > 1)
            .then(shm::Listener::bind)
            .transpose()
        {
            Err(error) if transport == Transport::Shm => {
                return Err(Error::io("C10D_TRANSPORT is shm, but this rank cannot listen", error));
            }
            outcome => outcome.unwrap_or(None),
        };
        let peer_info = PeerInfo {
            requires_shm: transport == Transport::Shm,
            choices: choices.to_string(),
            shm_address: listener.as_ref().map(shm::Listener::address),
            cpus: allowed_cpus(),
        };
        Ok(Self { choices, peer_info, listener })
    }

    pub fn peer_info(&self) -> PeerInfo {
        self.peer_info.clone()
    }

    /// Starts taking calls, waits for at most `limit` for the control plane's links, and gives the
    /// backend of the job's first group. A job of one has no `listener`.
    pub fn finish(
        self,
        node: &Arc<Node>,
        listener: Option<CloseOnFork<TcpListener>>,
        peers: PeerTable,
        world: Arc<GroupState>,
        limit: Duration,
    ) -> Result<Box<dyn Backend>> {
        let endpoint = Endpoint::new(node.clone(), peers)?;
        if let Some(listener) = self.listener {
            shm::serve(&endpoint, listener);
        }
        if let Some(listener) = listener {
            let callee = endpoint.clone();
            node.open(
                listener,
                move |stream, rank| messaging::answer_tcp(&callee, stream, rank),
                limit,
            )?;
        }
        Ok(CpuBackend::boxed(endpoint, world))
    }
}

fn allowed_cpus() -> Vec<(u16, u16)> {
    let Ok(set) = sched_getaffinity(Pid::from_raw(0)) else { return Vec::new() };
    let cpus: Vec<u16> = (0..CpuSet::count())
        .filter(|&cpu| set.is_set(cpu) == Ok(true))
        .map(|cpu| cpu as u16)
        .collect();
    cpus.chunk_by(|a, b| a + 1 == *b).map(|run| (run[0], run[run.len() - 1])).collect()
}

/// What a rank concludes from all ranks' cards.
#[derive(Debug)]
pub struct PeerTable {
    /// Whether it is an error for this rank to fall back to TCP.
    pub(crate) requires_shm: bool,
    pub(crate) choices: Choices,
    /// Whether the ranks on this machine outnumber the CPUs that they have between them.
    pub(crate) crowded: bool,
    pub(crate) stack_size: usize,
    /// Ranks with the same domain should be able to share memory. Each has its listener's address.
    domains: Vec<Option<(usize, String)>>,
}

impl PeerTable {
    pub fn new(
        setup: &Setup,
        rank: usize,
        places: &[Place],
        topology: &Topology,
        peer_infos: Vec<PeerInfo>,
        stack_size: usize,
    ) -> Result<Self> {
        if let Some(odd) =
            peer_infos.iter().position(|peer_info| peer_info.choices != peer_infos[0].choices)
        {
            let (theirs, usual) = (&peer_infos[odd].choices, &peer_infos[0].choices);
            return Err(Error::config(format!(
                "init: rank {odd} has {theirs} but rank 0 has {usual}; they must be the same on all ranks"
            )));
        }
        let on_machine = |other: &usize| {
            (&places[*other].boot_id, &places[*other].host_name)
                == (&places[rank].boot_id, &places[rank].host_name)
        };
        let cpus =
            |rank: usize| peer_infos[rank].cpus.iter().flat_map(|&(first, last)| first..=last);
        let shared: BTreeSet<u16> =
            (0..peer_infos.len()).filter(on_machine).flat_map(cpus).collect();
        // A container's quota shows as less parallelism than this rank's own CPUs allow.
        let quota = thread::available_parallelism()
            .map(usize::from)
            .ok()
            .filter(|&quota| quota < cpus(rank).count());
        let crowded =
            (0..peer_infos.len()).filter(on_machine).count() > quota.unwrap_or(shared.len());

        // Abstract sockets belong to a network namespace. Without a boot id nothing is assumed.
        let mut numbers = HashMap::new();
        let mut domain = |rank: usize| {
            let (address, place) = (peer_infos[rank].shm_address.clone()?, &places[rank]);
            let key = (topology.ranks()[rank].host, place.boot_id.as_ref()?, place.network?);
            Some((*numbers.entry(key).or_insert(rank), address))
        };
        let domains = (0..peer_infos.len()).map(&mut domain).collect();
        let peers = Self {
            requires_shm: peer_infos[rank].requires_shm,
            choices: setup.choices.clone(),
            crowded,
            stack_size,
            domains,
        };

        if let Some(strict) = peer_infos.iter().position(|peer_info| peer_info.requires_shm)
            && let Some(far) = (0..peer_infos.len())
                .find(|&other| other != strict && !peers.are_neighbours(strict, other))
        {
            return Err(Error::config(format!(
                "init: C10D_TRANSPORT is shm on rank {strict}, but it cannot share memory with rank {far}; use auto"
            )));
        }
        Ok(peers)
    }

    pub(crate) fn domain(&self, rank: usize) -> Option<usize> {
        self.domains[rank].as_ref().map(|&(domain, _)| domain)
    }

    pub(crate) fn are_neighbours(&self, a: usize, b: usize) -> bool {
        self.domain(a).is_some() && self.domain(a) == self.domain(b)
    }

    #[cfg(feature = "shm")]
    pub(crate) fn shm_address(&self, rank: usize) -> &str {
        self.domains[rank].as_ref().map_or("", |(_, address)| address)
    }
}
