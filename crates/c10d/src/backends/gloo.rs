//! Starting the CPU backend.

use c10d_core::Result;
use c10d_core::backend::Backend;
use c10d_gloo_like::setup::{self, Choices, Directory, Setup};

use super::{Driver, Met, decode, encode};
use crate::Transport;
use crate::settings::Settings;

pub(super) fn setup(settings: &Settings) -> Result<Setup> {
    let transport = match settings.transport {
        Transport::Auto => setup::Transport::Auto,
        Transport::Shm => setup::Transport::Shm,
        Transport::Tcp => setup::Transport::Tcp,
    };
    Setup::new(
        transport,
        Choices::new(&settings.algorithm, settings.reproducible)?,
        settings.launch.world_size,
    )
}

impl Driver for Setup {
    fn card(&self) -> Vec<u8> {
        encode(&Setup::card(self))
    }

    fn start(self: Box<Self>, met: Met<'_>) -> Result<Box<dyn Backend>> {
        let Settings { launch, stack_size, .. } = met.settings;
        let directory = Directory::new(
            launch.rank,
            met.places,
            met.topology,
            decode(&met.cards)?,
            *stack_size,
        )?;
        self.finish(met.node, met.listener, directory, met.world, met.time_left)
    }
}
