//! Each host reduces into a leader, the leaders reduce-scatter by host, and each scatters its
//! share.

use std::ops::Range;

use c10d_kernels::copy;

use super::{Args, ReduceScatter};
use crate::collectives::Outcome;
use crate::collectives::buffers::{InOut, Scratch};
use crate::collectives::cost::Cost;
use crate::collectives::hierarchy::{Hierarchy, Host, Leaders, Phases};
use crate::collectives::packing::Packing;
use crate::collectives::reduce::hierarchical::reduce_to_leader;
use crate::collectives::scatter::{self, Scatter};
use crate::collectives::table::{Algorithm, Run, among_leaders, most_scratch, within_host};

pub(super) const ALGORITHM: Algorithm<ReduceScatter> = Algorithm {
    name: "hierarchical",
    ordered: false,
    scratch: |sizes| sizes.window + most_scratch::<ReduceScatter>(sizes),
    cost: Cost::hierarchical,
    run: Run::<ReduceScatter>::Hierarchy(run),
};

/// A window of the blocks, and this rank's piece in it.
type Piece<'a> = (Range<usize>, InOut<'a>);

fn run(hierarchy: Hierarchy<'_>, args: Args<'_>, scratch: Scratch<'_>) -> Outcome {
    let Args { others, own, reducer } = args;
    let hosts = hierarchy.hosts;
    let (within, reducer) = reducer.in_two_stages(hosts.largest());
    let here = hosts.host_of(hierarchy.rank());
    let pack = |window: &Range<usize>| Packing::new(hosts, here, others.blocks, window);
    let sizes = scratch.sizes;
    let pieces = own.pieces(others.blocks, sizes.piece(others.blocks.ranks()));
    hierarchy.overlap(
        scratch,
        pieces,
        Phases {
            staging: sizes.window,
            before: |host: &mut Host<'_>, (window, own): &mut Piece<'_>, staged: &mut [u8]| {
                let packing = pack(window);
                for (&rank, (_, slot)) in hosts.ranks().iter().zip(packing.by_rank().split(staged))
                {
                    copy(slot, others.piece_or(own, rank, window));
                }
                reduce_to_leader(
                    host,
                    InOut::InPlace(&mut staged[..packing.by_rank().total()]),
                    within,
                )
            },
            between: async |leaders: Leaders<'_>,
                            (window, _): &mut Piece<'_>,
                            staged: &mut [u8],
                            scratch: Scratch<'_>| {
                let packing = pack(window);
                let staged = InOut::InPlace(&mut staged[..packing.by_host().total()]);
                let (others, own) = staged.split(packing.by_host(), here);
                among_leaders::<ReduceScatter>(leaders, 0, Args { others, own, reducer }, scratch)
                    .await
            },
            after: |host: &mut Host<'_>, (window, own): &mut Piece<'_>, staged: &mut [u8]| {
                let packing = pack(window);
                let (input, output) = (&staged[packing.by_host().of(here)], own.output());
                if host.board.is_none() {
                    copy(output, input);
                    return Ok(());
                }
                let args =
                    scatter::Args { input, output, blocks: packing.by_seat(), root: host.leader };
                within_host::<Scatter>(host, args)
            },
        },
    )
}
