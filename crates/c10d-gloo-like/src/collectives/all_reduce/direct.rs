//! The direct reduce-scatter and all-gather: two steps with a connection to every rank, and one fold.

use super::{AllReduce, Args, scatter_then_gather};
use crate::collectives::buffers::Scratch;
use crate::collectives::cost::Cost;
use crate::collectives::table::{Algorithm, Run};
use crate::collectives::{Network, Outcome, all_gather, reduce_scatter};

pub(super) const ALGORITHM: Algorithm<AllReduce> = Algorithm {
    name: "direct",
    ordered: true,
    scratch: |sizes| sizes.window,
    cost: |shape| Cost { steps: 2, bytes: 2 * shape.share() },
    run: Run::<AllReduce>::Messages(run),
};

fn run(network: &mut dyn Network, args: Args<'_>, scratch: Scratch<'_>) -> Outcome {
    let block_len = scratch.sizes.piece(network.size());
    scatter_then_gather(
        network,
        args,
        scratch,
        block_len,
        reduce_scatter::direct::run,
        all_gather::direct::run,
    )
}
