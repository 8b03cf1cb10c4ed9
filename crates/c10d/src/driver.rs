//! What `init` needs of a backend.

use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;

use c10d_control::node::Node;
use c10d_core::backend::{Backend, GroupState};
use c10d_core::topology::Place;
use c10d_core::{Error, Result, Topology};
use c10d_sys::process::CloseOnFork;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::settings::Settings;

/// A backend before the ranks have met.
pub(crate) trait Driver {
    /// What the backend must tell the other ranks.
    fn peer_info(&self) -> Vec<u8>;

    /// Notes in each rank's place the devices that it drives.
    fn assign_devices(&self, _peer_infos: &[Vec<u8>], _places: &mut [Place]) -> Result<()> {
        Ok(())
    }

    /// Fails if [`start`](Self::start) would, for what the ranks have published.
    fn check(&self, _peer_infos: &[Vec<u8>], _places: &[Place]) -> Result<()> {
        Ok(())
    }

    fn start(self: Box<Self>, context: StartContext<'_>) -> Result<Box<dyn Backend>>;
}

/// What a backend is given once the ranks have met.
pub(crate) struct StartContext<'a> {
    pub(crate) settings: &'a Settings,
    pub(crate) node: &'a Arc<Node>,
    pub(crate) listeners: Vec<CloseOnFork<TcpListener>>,
    pub(crate) world: Arc<GroupState>,
    pub(crate) places: &'a [Place],
    pub(crate) topology: &'a Topology,
    pub(crate) peer_infos: Vec<Vec<u8>>,
    pub(crate) time_left: Duration,
}

pub(crate) fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("what ranks publish has no unsized sequences")
}

/// Reads what each rank has published.
pub(crate) fn decode<T: DeserializeOwned>(all: &[Vec<u8>]) -> Result<Vec<T>> {
    let decode = |(rank, bytes): (usize, &Vec<u8>)| {
        postcard::from_bytes(bytes)
            .map_err(|_| Error::config(format!("init: the record of rank {rank} is damaged")))
    };
    all.iter().enumerate().map(decode).collect()
}
