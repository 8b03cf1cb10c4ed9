//! What each rank publishes about itself, and whether those records make a job.

use std::net::{Ipv4Addr, SocketAddr};

use c10d_core::topology::Place;
use c10d_core::{Error, Result, Route};
use c10d_sys::host;
use serde::{Deserialize, Serialize};

use crate::launch::Ticket;

/// What each rank publishes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RankRecord {
    pub backend: String,
    pub checked: bool,
    pub reproducible: bool,
    pub tls: bool,
    pub is_elastic: bool,
    pub min_world_size: usize,
    pub serves_store: bool,
    pub ticket: Option<Ticket>,
    pub place: Place,
    /// Empty in a job of one. An unspecified address means "wherever you reach the store".
    pub addresses: Vec<SocketAddr>,
    /// What the rank's backend tells its peers, in that backend's encoding.
    pub peer_info: Vec<u8>,
}

impl RankRecord {
    /// What must be the same on all ranks.
    fn common(&self) -> String {
        let debug = if self.checked { "detail" } else { "off" };
        format!(
            "C10D_BACKEND={} C10D_DEBUG={debug} C10D_REPRODUCIBLE={}",
            self.backend,
            u8::from(self.reproducible)
        )
    }

    /// The same for how the job heals.
    fn policy(&self) -> String {
        let kind = if self.is_elastic { "an elastic job" } else { "a plain group" };
        format!("{kind} with min_world_size={}", self.min_world_size)
    }

    /// Whether the rank listens on more than loopback.
    pub fn is_exposed(&self) -> bool {
        self.addresses.iter().any(|address| !address.ip().is_loopback())
    }

    /// Whether the rank listens on a loopback that a rank at `place` is known not to share.
    pub fn is_out_of_reach_from(&self, place: &Place) -> bool {
        let network = |place: &Place| place.boot_id.clone().zip(place.network);
        self.addresses.iter().any(|address| address.ip().is_loopback())
            && network(&self.place).zip(network(place)).is_some_and(|(own, theirs)| own != theirs)
    }
}

/// Which host this is.
///
/// What cannot be read is left out, and the rank then shares memory with no other.
pub fn place(host_id: Option<String>) -> Place {
    Place {
        host_name: host::name(),
        boot_id: host::boot_id().ok(),
        network: host::network_namespace().ok(),
        host_id,
        devices: Vec::new(),
    }
}

/// Where a published `address` is, for a rank that has this `route` to the store.
pub fn complete(address: SocketAddr, route: Option<Route>) -> SocketAddr {
    if !address.ip().is_unspecified() {
        return address;
    }
    SocketAddr::new(route.map_or(Ipv4Addr::LOCALHOST.into(), |route| route.remote), address.port())
}

/// Where each rank listens, likewise.
pub fn addresses(records: &[RankRecord], route: Option<Route>) -> Vec<Vec<SocketAddr>> {
    let of = |record: &RankRecord| record.addresses.iter().map(|&it| complete(it, route)).collect();
    records.iter().map(of).collect()
}

/// Fails, alike on every rank, if the ranks' settings differ or they cannot all reach each other.
pub fn check(records: &[RankRecord]) -> Result<()> {
    check_agreement(records)?;
    check_loopback(records)
}

fn check_agreement(records: &[RankRecord]) -> Result<()> {
    let usual = [records[0].common(), records[0].policy()];
    for (rank, record) in records.iter().enumerate() {
        let mut pairs = [record.common(), record.policy()].into_iter().zip(&usual);
        if let Some((theirs, usual)) = pairs.find(|(theirs, usual)| theirs != *usual) {
            return Err(Error::config(format!(
                "init: rank {rank} has {theirs} but rank 0 has {usual}; they must be the same on all ranks"
            )));
        }
        if record.tls != records[0].tls {
            let (with, without) = if record.tls { (rank, 0) } else { (0, rank) };
            return Err(Error::config(format!(
                "init: rank {with} demands TLS, but rank {without} has no certificate; set C10D_TLS_CA, C10D_TLS_CERT and C10D_TLS_KEY on all ranks"
            )));
        }
        if record.addresses.is_empty() && records.len() > 1 {
            return Err(Error::config(format!("init: the record of rank {rank} is damaged")));
        }
    }
    Ok(())
}

/// A rank on loopback would otherwise look dead to those that have another loopback.
fn check_loopback(records: &[RankRecord]) -> Result<()> {
    let is_on_loopback =
        |record: &RankRecord| record.addresses.iter().any(|address| address.ip().is_loopback());
    let Some(rank) = records.iter().position(is_on_loopback) else { return Ok(()) };
    let is_remote = |record: &RankRecord| records[rank].is_out_of_reach_from(&record.place);
    if let Some(remote) = records.iter().position(is_remote) {
        return Err(Error::config(format!(
            "init: rank {rank} listens on loopback, but rank {remote} is on another host; \
             set C10D_SOCKET_IFNAME to an interface that joins them"
        )));
    }
    Ok(())
}
