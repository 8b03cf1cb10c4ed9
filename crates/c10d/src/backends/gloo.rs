//! Starting the CPU backend.

use c10d_core::Result;
use c10d_core::backend::Backend;
use c10d_gloo_like::setup::{Choices, Directory, Setup};

use crate::driver::{Driver, Met, decode, encode};
use crate::settings::Settings;

pub(super) fn setup(settings: &Settings) -> Result<Setup> {
    Setup::new(
        settings.transport,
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
