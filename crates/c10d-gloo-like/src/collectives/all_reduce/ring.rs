//! The ring's reduce-scatter and all-gather: 2(P − 1) steps between neighbours.

use super::{AllReduce, Args, scatter_then_gather};
use crate::collectives::buffers::Scratch;
use crate::collectives::cost::Cost;
use crate::collectives::table::{Algorithm, Run};
use crate::collectives::{Network, Outcome, all_gather, reduce_scatter, widened};

pub(super) const ALGORITHM: Algorithm<AllReduce> = Algorithm {
    name: "ring",
    ordered: false,
    scratch: |sizes| widened::scratch(sizes) + 2 * sizes.segment,
    cost: |shape| Cost { steps: 2 * (shape.ranks - 1), bytes: 2 * shape.share() },
    run: Run::<AllReduce>::Messages(run),
};

fn run(network: &mut dyn Network, args: Args<'_>, scratch: Scratch<'_>) -> Outcome {
    let sizes = scratch.sizes;
    widened::whole(network, args.data, args.reducer, scratch, |network, data, reducer, scratch| {
        scatter_then_gather(
            network,
            Args { data, reducer },
            scratch,
            sizes.segment,
            reduce_scatter::ring::run,
            |network, buffer, blocks| all_gather::ring::run(network, buffer, blocks, sizes),
        )
    })
}
