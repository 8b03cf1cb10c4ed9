//! Each host reduces into its leader, and the leaders into the root.

use c10d_kernels::Reducer;

use super::{Args, Reduce};
use crate::collectives::Outcome;
use crate::collectives::blocks::windows;
use crate::collectives::buffers::{InOut, Scratch};
use crate::collectives::cost::Cost;
use crate::collectives::hierarchy::Hierarchy;
use crate::collectives::table::{Algorithm, Run, among_leaders, most_scratch, within_host};

pub(super) const ALGORITHM: Algorithm<Reduce> = Algorithm {
    name: "hierarchical",
    ordered: false,
    scratch: |sizes| sizes.window + most_scratch::<Reduce>(sizes),
    cost: Cost::hierarchical,
    run: Run::<Reduce>::Hierarchy(run),
};

fn run(hierarchy: Hierarchy<'_>, args: Args<'_>, mut scratch: Scratch<'_>) -> Outcome {
    let Args { mut data, reducer, root, ordered } = args;
    let mut hierarchy = hierarchy.rooted_at(root);
    let root = hierarchy.hosts.host_of(root);
    let (within, between) = reducer.in_two_stages(hierarchy.hosts.largest());
    let staged = scratch.take(scratch.sizes.window);
    for window in windows(data.len(), staged.len()) {
        let staged = &mut staged[..window.len()];
        let mut data = data.slice(window);
        let partial = if data.has_output() {
            reduce_to_leader(&mut hierarchy, data.slice(0..staged.len()), within)?;
            InOut::InPlace(data.output())
        } else {
            reduce_to_leader(&mut hierarchy, InOut::Apart(data.input(), staged), within)?;
            InOut::Input(staged)
        };
        let args = Args { data: partial, reducer: between, root, ordered };
        among_leaders::<Reduce>(&mut hierarchy, args, scratch.rest())?;
    }
    Ok(())
}

/// Reduces the inputs of a host's ranks, in their order, into its leader's output.
pub(in crate::collectives) fn reduce_to_leader(
    hierarchy: &mut Hierarchy<'_>,
    mut data: InOut<'_>,
    reducer: Reducer,
) -> Outcome {
    if hierarchy.is_alone() {
        let (output, input) = data.parts();
        reducer.fold(output, [input]);
        return Ok(());
    }
    let root = hierarchy.leader_seat();
    within_host::<Reduce>(hierarchy, Args { data, reducer, root, ordered: true })
}
