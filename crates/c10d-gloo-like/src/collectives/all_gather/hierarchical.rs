//! Each leader gathers its host's blocks, the leaders all-gather those, and each hands out the
//! whole.

use c10d_kernels::copy;

use super::{AllGather, Args};
use crate::collectives::Outcome;
use crate::collectives::broadcast::hierarchical::broadcast_from_leader;
use crate::collectives::buffers::{InOut, Scratch};
use crate::collectives::cost::Cost;
use crate::collectives::gather::{self, Gather};
use crate::collectives::hierarchy::Hierarchy;
use crate::collectives::table::{Algorithm, Run, among_leaders, most_scratch, within_host};

pub(super) const ALGORITHM: Algorithm<AllGather> = Algorithm {
    name: "hierarchical",
    ordered: true,
    scratch: |sizes| sizes.window + most_scratch::<AllGather>(sizes),
    cost: Cost::hierarchical,
    run: Run::<AllGather>::Hierarchy(run),
};

fn run(mut hierarchy: Hierarchy<'_>, args: Args<'_>, mut scratch: Scratch<'_>) -> Outcome {
    let rank = hierarchy.rank();
    let (buffer, blocks) = args.into_output(rank);
    let staged = scratch.take(scratch.sizes.window);
    for window in blocks.windows(scratch.sizes.piece(blocks.ranks())) {
        let packing = hierarchy.pack(blocks, &window);
        let staged = &mut staged[..packing.by_rank().total()];

        let input = &buffer[blocks.piece(rank, &window)];
        let output = &mut staged[packing.by_host().of(hierarchy.host())];
        if hierarchy.is_alone() {
            copy(output, input);
        } else {
            let root = hierarchy.leader_seat();
            let args = gather::Args { input, output, blocks: packing.by_seat(), root };
            within_host::<Gather>(&mut hierarchy, args)?;
        }

        let args = Args { data: InOut::InPlace(staged), blocks: packing.by_host() };
        among_leaders::<AllGather>(&mut hierarchy, args, scratch.rest())?;
        broadcast_from_leader(&mut hierarchy, staged)?;
        let pieces = packing.by_rank().split(staged);
        for (&rank, (_, piece)) in hierarchy.hosts.ranks().iter().zip(pieces) {
            copy(&mut buffer[blocks.piece(rank, &window)], piece);
        }
    }
    Ok(())
}
