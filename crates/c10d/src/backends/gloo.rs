//! Starting the CPU backend.

use c10d_core::backend::Backend;
use c10d_core::topology::Place;
use c10d_core::{Result, Topology};
use c10d_gloo_like::setup::{PeerTable, Setup};

use crate::driver::{Driver, StartContext, decode, encode};
use crate::settings::Settings;

pub(super) fn setup(settings: &Settings) -> Result<Setup> {
    Setup::new(
        settings.transport,
        &settings.algorithm,
        settings.reproducible,
        settings.sockets,
        settings.threads,
        settings.launch.world_size,
    )
}

impl Driver for Setup {
    fn peer_info(&self) -> Vec<u8> {
        encode(&Setup::peer_info(self))
    }

    fn check(&self, peer_infos: &[Vec<u8>], places: &[Place]) -> Result<()> {
        PeerTable::new(0, places, &Topology::new(places), &decode(peer_infos)?).map(drop)
    }

    fn start(self: Box<Self>, context: StartContext<'_>) -> Result<Box<dyn Backend>> {
        let StartContext { settings, node, listeners, world, places, topology, .. } = context;
        let infos = decode(&context.peer_infos)?;
        let peers = PeerTable::new(settings.launch.rank, places, topology, &infos)?;
        self.finish(node, listeners, peers, world, settings.stack_size, context.time_left)
    }
}
