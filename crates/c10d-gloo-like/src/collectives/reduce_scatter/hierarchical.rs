//! Each host reduces into its leader, the leaders reduce-scatter by host, and each scatters its
//! share.

use c10d_kernels::copy;

use super::{Args, ReduceScatter};
use crate::collectives::Outcome;
use crate::collectives::blocks::clip;
use crate::collectives::buffers::{InOut, Scratch};
use crate::collectives::cost::Cost;
use crate::collectives::hierarchy::Hierarchy;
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

fn run(mut hierarchy: Hierarchy<'_>, args: Args<'_>, mut scratch: Scratch<'_>) -> Outcome {
    let Args { others, mut own, reducer } = args;
    let (within, between) = reducer.in_two_stages(hierarchy.hosts.largest());
    let host = hierarchy.host();
    let staged = scratch.take(scratch.sizes.window);
    for window in others.blocks.windows(scratch.sizes.piece(others.blocks.ranks())) {
        let packing = hierarchy.pack(others.blocks, &window);
        let staged = &mut staged[..packing.by_rank().total()];
        let mut own = own.slice(clip(&window, own.len()));
        let slots = packing.by_rank().split(staged);
        for (&rank, (_, slot)) in hierarchy.hosts.ranks().iter().zip(slots) {
            copy(slot, others.piece_or(&own, rank, &window));
        }
        reduce_to_leader(&mut hierarchy, InOut::InPlace(staged), within)?;

        let (other_hosts, own_host) = InOut::InPlace(staged).split(packing.by_host(), host);
        let args = Args { others: other_hosts, own: own_host, reducer: between };
        among_leaders::<ReduceScatter>(&mut hierarchy, args, scratch.rest())?;

        let input = &staged[packing.by_host().of(host)];
        let output = own.output();
        if hierarchy.is_alone() {
            copy(output, input);
        } else {
            let root = hierarchy.leader_seat();
            let args = scatter::Args { input, output, blocks: packing.by_seat(), root };
            within_host::<Scatter>(&mut hierarchy, args)?;
        }
    }
    Ok(())
}
