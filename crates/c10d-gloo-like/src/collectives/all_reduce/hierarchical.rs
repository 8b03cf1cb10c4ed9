//! Each host reduces into its leader, the leaders all-reduce, and each hands the result out.

use super::{AllReduce, Args};
use crate::collectives::Outcome;
use crate::collectives::blocks::windows;
use crate::collectives::broadcast::hierarchical::broadcast_from_leader;
use crate::collectives::buffers::{InOut, Scratch};
use crate::collectives::cost::Cost;
use crate::collectives::hierarchy::Hierarchy;
use crate::collectives::reduce::hierarchical::reduce_to_leader;
use crate::collectives::table::{Algorithm, Run, among_leaders, most_scratch};

pub(super) const ALGORITHM: Algorithm<AllReduce> = Algorithm {
    name: "hierarchical",
    ordered: false,
    scratch: most_scratch::<AllReduce>,
    cost: Cost::hierarchical,
    run: Run::<AllReduce>::Hierarchy(run),
};

fn run(mut hierarchy: Hierarchy<'_>, args: Args<'_>, mut scratch: Scratch<'_>) -> Outcome {
    let Args { mut data, reducer } = args;
    let (within, between) = reducer.in_two_stages(hierarchy.hosts.largest());
    for window in windows(data.len(), scratch.sizes.window) {
        reduce_to_leader(&mut hierarchy, data.slice(window.clone()), within)?;
        let chunk = &mut data.output()[window];
        let args = Args { data: InOut::InPlace(chunk), reducer: between };
        among_leaders::<AllReduce>(&mut hierarchy, args, scratch.rest())?;
        broadcast_from_leader(&mut hierarchy, chunk)?;
    }
    Ok(())
}
