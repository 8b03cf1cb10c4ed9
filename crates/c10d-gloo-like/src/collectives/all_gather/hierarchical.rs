//! A leader gathers its host's blocks, the leaders all-gather those, and each hands out the
//! whole.

use std::cell::RefCell;
use std::ops::Range;

use c10d_kernels::copy;

use super::{AllGather, Args};
use crate::collectives::Outcome;
use crate::collectives::broadcast::hierarchical::broadcast_from;
use crate::collectives::buffers::{InOut, Scratch};
use crate::collectives::cost::Cost;
use crate::collectives::gather::{self, Gather};
use crate::collectives::hierarchy::{Hierarchy, Host, Leaders, Phases};
use crate::collectives::packing::Packing;
use crate::collectives::table::{Algorithm, Run, among_leaders, most_scratch, within_host};

pub(super) const ALGORITHM: Algorithm<AllGather> = Algorithm {
    name: "hierarchical",
    ordered: true,
    scratch: |sizes| sizes.window + most_scratch::<AllGather>(sizes),
    cost: Cost::hierarchical,
    run: Run::<AllGather>::Hierarchy(run),
};

fn run(hierarchy: Hierarchy<'_>, args: Args<'_>, scratch: Scratch<'_>) -> Outcome {
    let rank = hierarchy.rank();
    let hosts = hierarchy.hosts;
    let here = hosts.host_of(rank);
    let (buffer, blocks) = args.into_output(rank);
    let buffer = RefCell::new(buffer);
    let pack = |window: &Range<usize>| Packing::new(hosts, here, blocks, window);
    let sizes = scratch.sizes;
    hierarchy.overlap(
        scratch,
        blocks.windows(sizes.piece(blocks.ranks())),
        Phases {
            staging: sizes.window,
            before: |host: &mut Host<'_>, window: &mut Range<usize>, staged: &mut [u8]| {
                let packing = pack(window);
                let input = &buffer.borrow()[blocks.piece(rank, window)];
                let output = &mut staged[packing.by_host().of(here)];
                if host.board.is_none() {
                    copy(output, input);
                    return Ok(());
                }
                let args =
                    gather::Args { input, output, blocks: packing.by_seat(), root: host.leader };
                within_host::<Gather>(host, args)
            },
            between: async |leaders: Leaders<'_>,
                            window: &mut Range<usize>,
                            staged: &mut [u8],
                            scratch: Scratch<'_>| {
                let packing = pack(window);
                let blocks = packing.by_host();
                let args = Args { data: InOut::InPlace(&mut staged[..blocks.total()]), blocks };
                among_leaders::<AllGather>(leaders, 0, args, scratch).await
            },
            after: |host: &mut Host<'_>, window: &mut Range<usize>, staged: &mut [u8]| {
                let packing = pack(window);
                broadcast_from(host, host.leader, &mut staged[..packing.by_rank().total()])?;
                for (&rank, (_, piece)) in hosts.ranks().iter().zip(packing.by_rank().split(staged))
                {
                    copy(&mut buffer.borrow_mut()[blocks.piece(rank, window)], piece);
                }
                Ok(())
            },
        },
    )
}
