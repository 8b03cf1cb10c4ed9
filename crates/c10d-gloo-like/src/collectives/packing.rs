//! How the hierarchical algorithms stage one window of all ranks' blocks.

use std::ops::Range;

use super::blocks::{Blocks, Offsets};
use super::hosts::Hosts;

/// One window's pieces of all ranks' blocks, packed host by host.
pub(super) struct Packing {
    by_rank: Offsets,
    by_host: Offsets,
    by_seat: Offsets,
}

impl Packing {
    /// Lays out the pieces of `blocks` that fall into `window`, for a rank on `host`.
    pub(super) fn new(
        hosts: &Hosts,
        host: usize,
        blocks: Blocks<'_>,
        window: &Range<usize>,
    ) -> Self {
        let by_rank = blocks.packed(hosts.ranks().iter().copied(), window);
        let by_host = hosts.starts().iter().map(|&index| by_rank[index]).collect();
        let by_seat = blocks.packed(hosts.ranks_on(host).iter().copied(), window);
        Self { by_rank, by_host, by_seat }
    }

    /// A block for each rank, in the order of [`Hosts::ranks`].
    pub(super) fn by_rank(&self) -> Blocks<'_> {
        Blocks::Uneven(&self.by_rank)
    }

    pub(super) fn by_host(&self) -> Blocks<'_> {
        Blocks::Uneven(&self.by_host)
    }

    /// The pieces of this host, counted from its first.
    pub(super) fn by_seat(&self) -> Blocks<'_> {
        Blocks::Uneven(&self.by_seat)
    }
}
