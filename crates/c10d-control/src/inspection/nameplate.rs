//! What a rank shows to its user's other processes on the host.

use std::net::SocketAddr;

use c10d_sys::{host, nameplate};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Nameplate {
    /// That of the protocol. A visitor can only talk to a job of its own version.
    pub version: u8,
    pub job: u128,
    pub rank: usize,
    pub world_size: usize,
    pub has_secret: bool,
    pub has_tls: bool,
    pub has_trace_dir: bool,
    /// Where the addresses and the door have their meaning.
    pub network: Option<(u64, u64)>,
    /// Each rank's. A job of one listens on no port.
    pub addresses: Vec<SocketAddr>,
    pub door: String,
}

/// The first byte at a door.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Errand {
    /// A handshake follows, as it would over TCP.
    Visit,
    /// Seal this rank's flight record. The rank hangs up once that is on disk. It needs no secret, since
    /// it tells nothing, and the same user could kill the rank.
    SealOwn,
    /// The same, after telling all other ranks to seal theirs.
    SealAll,
}

impl Errand {
    pub(crate) fn parse(byte: u8) -> Option<Self> {
        [Self::Visit, Self::SealOwn, Self::SealAll].into_iter().find(|&it| it as u8 == byte)
    }
}

/// A rank on this host.
#[derive(Clone, Debug)]
pub struct Resident {
    pub pid: u32,
    pub nameplate: Nameplate,
}

impl Resident {
    /// This user's ranks among the processes that are `wanted`, by job and rank.
    pub fn find(wanted: impl Fn(u32) -> bool) -> Vec<Self> {
        let of = |pid| {
            let parse = move |text: Vec<u8>| {
                Some(Self { pid, nameplate: serde_json::from_slice(&text).ok()? })
            };
            nameplate::read(pid).into_iter().filter_map(parse)
        };
        let mut all = Vec::from_iter(host::own_processes().filter(|&pid| wanted(pid)).flat_map(of));
        all.sort_by_key(|it| (it.nameplate.job, it.nameplate.rank));
        all
    }
}
