//! What each rank publishes about itself, and whether those records make a job.

use std::net::{Ipv4Addr, SocketAddr};

use c10d_core::topology::Place;
use c10d_core::{Error, Result, Route};
use c10d_sys::host;
use serde::{Deserialize, Serialize};

/// What each rank publishes.
#[derive(Debug, Serialize, Deserialize)]
pub struct RankRecord {
    pub backend: String,
    pub checked: bool,
    pub reproducible: bool,
    pub tls: bool,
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
    let usual = records[0].common();
    for (rank, record) in records.iter().enumerate() {
        let theirs = record.common();
        if theirs != usual {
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
    let network = |record: &RankRecord| record.place.boot_id.clone().zip(record.place.network);
    let Some(own) = network(&records[rank]) else { return Ok(()) };
    let is_remote = |record| network(record).is_some_and(|theirs| theirs != own);
    if let Some(remote) = records.iter().position(is_remote) {
        return Err(Error::config(format!(
            "init: rank {rank} listens on loopback, but rank {remote} is on another host; \
             set C10D_SOCKET_IFNAME to an interface that joins them"
        )));
    }
    Ok(())
}
