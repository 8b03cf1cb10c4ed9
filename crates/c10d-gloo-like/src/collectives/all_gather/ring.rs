//! P − 1 steps between neighbours.

use super::AllGather;
use crate::collectives::blocks::{Blocks, disjoint};
use crate::collectives::buffers::Sizes;
use crate::collectives::cost::Cost;
use crate::collectives::table::{Algorithm, Run};
use crate::collectives::{Network, Outcome};

pub(super) const ALGORITHM: Algorithm<AllGather> = Algorithm {
    name: "ring",
    ordered: true,
    scratch: |_| 0,
    cost: |shape| Cost { steps: shape.ranks - 1, bytes: shape.share() },
    run: Run::<AllGather>::Messages(|network, args, scratch| {
        let (buffer, blocks) = args.into_output(network.rank());
        run(network, buffer, blocks, scratch.sizes)
    }),
};

/// This rank's block must be in its place in `buffer`.
pub(in crate::collectives) fn run(
    network: &mut dyn Network,
    buffer: &mut [u8],
    blocks: Blocks<'_>,
    sizes: Sizes,
) -> Outcome {
    let (next, previous) = (network.ahead(1), network.behind(1));
    for window in blocks.windows(sizes.segment) {
        for step in 0..network.size() - 1 {
            let pieces =
                [step, step + 1].map(|distance| blocks.piece(network.behind(distance), &window));
            let [outgoing, incoming] = disjoint(buffer, pieces);
            network.exchange(&[(next, outgoing)], &mut [(previous, incoming)])?;
        }
    }
    Ok(())
}
