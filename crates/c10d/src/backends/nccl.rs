//! Starting the NCCL backend, and the CPU backend that it keeps beside it.

use std::sync::Arc;

use c10d_bootstrap::launch;
use c10d_core::backend::Backend;
use c10d_core::topology::Place;
use c10d_core::{Error, Result, Topology};
use c10d_nccl::gpu::Gpu;
use c10d_nccl::setup::{self, PeerInfo};

use super::gloo;
use crate::driver::{Driver, StartContext, decode, encode};
use crate::settings::{self, Settings};

/// The library, if it loads, and the problem, if there is one.
pub(super) fn probe() -> (Option<String>, Option<String>) {
    let (library, gpu) = setup::load(launch::path(settings::NCCL_LIBRARY).as_deref());
    (library, gpu.err().map(|error| error.to_string()))
}

pub(super) struct Setup {
    gpu: Arc<dyn Gpu>,
    peer_info: PeerInfo,
    host: Box<dyn Driver>,
}

/// What a rank publishes: this backend's `PeerInfo`, and the CPU backend's in encoded form.
type PeerInfos = (PeerInfo, Vec<u8>);

impl Setup {
    pub(super) fn new(settings: &Settings) -> Result<Self> {
        if settings.reproducible {
            return Err(Error::unsupported(
                "init: NCCL chooses its own order of reduction; unset C10D_REPRODUCIBLE, or use gloo",
            ));
        }
        if launch::text("NCCL_COMM_BLOCKING")?.is_some_and(|blocking| blocking != "0") {
            return Err(Error::config(
                "init: with NCCL_COMM_BLOCKING set, NCCL could outlast any deadline; unset it",
            ));
        }
        if let Some(names) = &settings.nccl_ifname {
            setup::use_interfaces(names)?;
        }
        let gpu = match &settings.gpu {
            Some(gpu) => gpu.clone(),
            None => {
                let (_, gpu) = setup::load(settings.nccl_library.as_deref());
                gpu?
            }
        };
        let local_rank = launch::number("LOCAL_RANK", "a rank, counted from 0")?;
        let peer_info = PeerInfo::new(&*gpu, settings.launch.rank, settings.device, local_rank)?;
        Ok(Self { gpu, peer_info, host: Box::new(gloo::setup(settings)?) })
    }
}

impl Driver for Setup {
    fn peer_info(&self) -> Vec<u8> {
        encode(&(&self.peer_info, self.host.peer_info()))
    }

    fn assign_devices(&self, peer_infos: &[Vec<u8>], places: &mut [Place]) -> Result<()> {
        let hosts = Topology::new(places);
        let peer_infos = decode::<PeerInfos>(peer_infos)?;
        let peer_infos: Vec<_> = peer_infos.into_iter().map(|(nccl, _)| nccl).collect();
        for (rank, peer_info) in peer_infos.iter().enumerate() {
            let local_rank = hosts.ranks()[rank].local_rank;
            places[rank].devices = vec![peer_info.device(rank, local_rank)?];
        }
        setup::check_unshared(&peer_infos, places)
    }

    fn check(&self, peer_infos: &[Vec<u8>], places: &[Place]) -> Result<()> {
        let host_infos = decode::<PeerInfos>(peer_infos)?.into_iter().map(|(_, host)| host);
        self.host.check(&Vec::from_iter(host_infos), places)
    }

    fn start(self: Box<Self>, context: StartContext<'_>) -> Result<Box<dyn Backend>> {
        let (nccl_infos, host_infos): (Vec<_>, _) =
            decode::<PeerInfos>(&context.peer_infos)?.into_iter().unzip();
        let world = context.world.clone();
        let stack_size = context.settings.stack_size;
        let ordinal = context.places[world.rank()].devices[0].ordinal;
        self.gpu.select(ordinal)?;
        let host = self.host.start(StartContext { peer_infos: host_infos, ..context })?;
        setup::backend(self.gpu, ordinal, &nccl_infos, world, host, stack_size)
    }
}
