//! What each rank publishes about its backend, and what all make of it.

use std::collections::{BTreeSet, HashMap};

use c10d_core::topology::Place;
use c10d_core::{Error, Result, Topology};
use serde::{Deserialize, Serialize};

/// What a rank tells the others about its backend.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PeerInfo {
    /// Whether the rank must share memory with every rank, so that TCP will not do.
    pub(crate) requires_shm: bool,
    /// The rank's choices of algorithm, in their printed form.
    pub(crate) choices: String,
    /// How many threads work on its large calls.
    pub(crate) threads: u8,
    /// Where the rank listens for neighbours, if it does.
    pub(crate) shm_address: Option<String>,
    /// The CPUs that the rank may run on, as inclusive ranges.
    pub(crate) cpus: Vec<(u16, u16)>,
}

impl PeerInfo {
    fn cpus(&self) -> impl Iterator<Item = u16> {
        self.cpus.iter().flat_map(|&(first, last)| first..=last)
    }
}

/// What a rank concludes from all ranks' [`PeerInfo`].
#[derive(Debug)]
pub struct PeerTable {
    /// Whether it is an error for this rank to fall back to TCP.
    pub(crate) requires_shm: bool,
    /// Whether the threads of the ranks on this machine outnumber the CPUs that they have between
    /// them, or the cgroup's quota.
    pub(crate) oversubscribed: bool,
    /// The bytes in each direction of a link to a neighbour.
    pub(crate) ring_capacity: usize,
    /// Each rank's host in the job's topology.
    places: Vec<usize>,
    /// Each rank's listener for neighbours, or `None` if that rank cannot share memory.
    listeners: Vec<Option<LocalListener>>,
}

#[derive(Debug)]
struct LocalListener {
    /// The lowest of the ranks that can reach each other's listeners.
    host: usize,
    address: String,
}

impl PeerTable {
    pub fn new(
        rank: usize,
        places: &[Place],
        topology: &Topology,
        infos: &[PeerInfo],
    ) -> Result<Self> {
        let expected = &infos[0].choices;
        if let Some(odd) = infos.iter().position(|info| info.choices != *expected) {
            let theirs = &infos[odd].choices;
            return Err(Error::config(format!(
                "init: rank {odd} has {theirs} but rank 0 has {expected}; they must be the same on all ranks"
            )));
        }

        // Abstract sockets belong to a network namespace. Without a boot id nothing is assumed.
        let mut lowest = HashMap::new();
        let listener = |rank: usize| {
            let address = infos[rank].shm_address.clone()?;
            let place = &places[rank];
            let key = (topology.ranks()[rank].host, place.boot_id.as_ref()?, place.network?);
            Some(LocalListener { host: *lowest.entry(key).or_insert(rank), address })
        };
        let listeners: Vec<_> = (0..infos.len()).map(listener).collect();
        let host = |rank: usize| listeners[rank].as_ref().map(|listener| listener.host);
        let peers = Self {
            ring_capacity: ring_capacity(
                (0..infos.len()).filter(|&it| host(it) == host(rank)).count(),
            ),
            requires_shm: infos[rank].requires_shm,
            oversubscribed: is_oversubscribed(rank, places, infos),
            places: topology.ranks().iter().map(|rank| rank.host).collect(),
            listeners,
        };

        if let Some(strict) = infos.iter().position(|info| info.requires_shm) {
            let is_far = |&other: &usize| other != strict && !peers.are_neighbours(strict, other);
            if let Some(far) = (0..infos.len()).find(is_far) {
                return Err(Error::config(format!(
                    "init: C10D_TRANSPORT is shm on rank {strict}, but it cannot share memory with rank {far}; use auto"
                )));
            }
        }
        Ok(peers)
    }

    /// Ranks that have the same host here should be able to share memory.
    pub(crate) fn host(&self, rank: usize) -> Option<usize> {
        self.listeners[rank].as_ref().map(|listener| listener.host)
    }

    /// Whether no link between these ranks leaves their host, even if it is over TCP.
    pub(crate) fn are_on_one_host(&self, ranks: &[usize]) -> bool {
        ranks.iter().all(|&rank| self.places[rank] == self.places[ranks[0]])
    }

    pub(crate) fn are_neighbours(&self, a: usize, b: usize) -> bool {
        self.host(a).is_some() && self.host(a) == self.host(b)
    }

    /// Where a neighbour listens.
    pub(crate) fn shm_address(&self, rank: usize) -> &str {
        self.listeners[rank].as_ref().map_or("", |listener| &listener.address)
    }
}

/// The capacity of the rings on a host with this many `ranks`.
///
/// A ring that is larger than the second-level cache carries long messages three times as fast, since
/// the writer need not take each line back from the reader's core. But every pair may come to have
/// two, so they get smaller as the ranks get more.
fn ring_capacity(ranks: usize) -> usize {
    ((8 << 20) / ranks.next_power_of_two()).clamp(256 << 10, 2 << 20)
}

fn is_oversubscribed(rank: usize, places: &[Place], infos: &[PeerInfo]) -> bool {
    let machine = |rank: usize| (&places[rank].boot_id, &places[rank].host_name);
    let here: Vec<usize> =
        (0..infos.len()).filter(|&other| machine(other) == machine(rank)).collect();
    let cpus: BTreeSet<u16> = here.iter().flat_map(|&other| infos[other].cpus()).collect();
    let threads = here.len() * usize::from(infos[rank].threads);
    threads > cpus.len().min(c10d_sys::cpus::quota().unwrap_or(usize::MAX))
}
