//! Starting the backend.

use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;

use c10d_control::node::Node;
use c10d_core::backend::{Backend, GroupState};
use c10d_core::{Error, Result, Transport};
use c10d_sys::cpus;
use c10d_sys::process::CloseOnFork;

use crate::backend::CpuBackend;
use crate::collectives::{candidates, runnable};
use crate::links::{local, tcp};
use crate::messaging::Endpoint;
pub use crate::peers::{PeerInfo, PeerTable};
use crate::rank::RankContext;
use crate::select::{Choices, Kind, Reach};

/// A rank's backend before the ranks have met.
#[derive(Debug)]
pub struct Setup {
    choices: Choices,
    sockets: u8,
    info: PeerInfo,
    listener: Option<local::Listener>,
}

impl Setup {
    /// `algorithms` is a list such as `all_reduce=ring,broadcast=tree`.
    pub fn new(
        transport: Transport,
        algorithms: &str,
        reproducible: bool,
        sockets: u8,
        threads: u8,
        world_size: usize,
    ) -> Result<Self> {
        let choices = Choices::parse(algorithms, reproducible, threads.into(), candidates)?;
        let requires_shm = transport == Transport::Shm;
        if requires_shm && !cfg!(feature = "shm") {
            return Err(Error::unavailable(
                "C10D_TRANSPORT is shm, but this build has no shared memory; enable the cargo feature `shm` of c10d",
            ));
        }
        let may_have_neighbours = transport != Transport::Tcp && world_size > 1;
        let listener = match may_have_neighbours.then(local::Listener::bind) {
            Some(Ok(listener)) => Some(listener),
            Some(Err(error)) if requires_shm => {
                return Err(Error::io("C10D_TRANSPORT is shm, but this rank cannot listen", error));
            }
            Some(Err(_)) | None => None,
        };
        let info = PeerInfo {
            requires_shm,
            choices: choices.to_string(),
            threads,
            shm_address: listener.as_ref().map(local::Listener::address),
            cpus: runs(&cpus::allowed().unwrap_or_default()),
        };
        Ok(Self { choices, sockets, info, listener })
    }

    pub fn peer_info(&self) -> PeerInfo {
        self.info.clone()
    }

    /// Starts accepting connections, waits for at most `limit` for the control plane's links, and
    /// gives the backend of the job's first group. A job of one has no `listeners`.
    pub fn finish(
        self,
        node: &Arc<Node>,
        listeners: Vec<CloseOnFork<TcpListener>>,
        peers: PeerTable,
        world: Arc<GroupState>,
        stack_size: usize,
        limit: Duration,
    ) -> Result<Box<dyn Backend>> {
        let rank = RankContext::new(node.clone(), peers, self.choices, self.sockets, stack_size)?;
        let endpoint = Endpoint::new(rank)?;
        if let Some(listener) = self.listener {
            let RankContext { offers, peers, .. } = &*endpoint.rank;
            listener.serve(node, offers.clone(), peers.ring_capacity, endpoint.mailbox.clone());
        }
        if !listeners.is_empty() {
            let assembly = tcp::Assembly::new(endpoint.mailbox.clone());
            node.open(
                listeners,
                move |stream, rank, stripe| assembly.add(stream, rank, stripe),
                limit,
            )?;
        }
        Ok(CpuBackend::boxed(endpoint, world))
    }
}

/// The algorithms of a `collective` that `C10D_ALGORITHM` can force on `ranks` which fall into
/// `hosts` sets that share memory.
pub fn algorithms(
    collective: &str,
    hosts: usize,
    ranks: usize,
    reproducible: bool,
) -> Vec<&'static str> {
    let kinds = Kind::ALL.into_iter().filter(|kind| kind.name() == collective);
    kinds.flat_map(|kind| runnable(kind, Reach::of(hosts, ranks), reproducible)).collect()
}

/// The first and the last of each run of consecutive CPUs.
fn runs(cpus: &[usize]) -> Vec<(u16, u16)> {
    let runs = cpus.chunk_by(|a, b| a + 1 == *b);
    runs.map(|run| (run[0] as u16, run[run.len() - 1] as u16)).collect()
}
