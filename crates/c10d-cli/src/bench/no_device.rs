//! `--device` in a build without the `nccl` feature.

use c10d::ProcessGroup;

use super::Args;
use super::measure::Timing;
use super::workload::Workload;

pub(super) trait OnDevice {}

impl<T> OnDevice for T {}

pub(super) enum Device {}

impl Device {
    pub(super) fn open(_: &ProcessGroup, _: &Args) -> anyhow::Result<Self> {
        anyhow::bail!("--device needs a `c10d` that was built with the feature `nccl`")
    }

    pub(super) fn timing<T>(
        &mut self,
        _: &ProcessGroup,
        _: &mut Workload<'_, T>,
        _: bool,
        _: &Args,
    ) -> anyhow::Result<Timing> {
        match *self {}
    }

    pub(super) fn close(self) -> c10d::Result<()> {
        match self {}
    }
}
