//! Bruck's reduce-scatter and all-gather: 2⌈log₂ P⌉ steps.

use super::{AllReduce, Args, scatter_then_gather};
use crate::collectives::buffers::Scratch;
use crate::collectives::cost::Cost;
use crate::collectives::table::{Algorithm, Run};
use crate::collectives::{Network, Outcome, all_gather, reduce_scatter, widened};

pub(super) const ALGORITHM: Algorithm<AllReduce> = Algorithm {
    name: "bruck",
    ordered: false,
    scratch: |sizes| widened::scratch(sizes) + 2 * sizes.window,
    cost: |shape| Cost { steps: 2 * shape.log(), bytes: 2 * shape.share() },
    run: Run::<AllReduce>::Messages(run),
};

fn run(network: &mut dyn Network, args: Args<'_>, scratch: Scratch<'_>) -> Outcome {
    let block_len = scratch.sizes.piece(network.size());
    widened::whole(network, args.data, args.reducer, scratch, |network, data, reducer, scratch| {
        scatter_then_gather(
            network,
            Args { data, reducer },
            scratch,
            block_len,
            reduce_scatter::bruck::run,
            all_gather::bruck::run,
        )
    })
}
