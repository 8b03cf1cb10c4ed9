//! ⌈log₂ P⌉ steps, each of which doubles the run of blocks that a rank holds.

use c10d_core::ranks::distances;

use super::AllGather;
use crate::collectives::blocks::{Blocks, disjoint};
use crate::collectives::cost::Cost;
use crate::collectives::table::{Algorithm, Run};
use crate::collectives::{Network, Outcome};

pub(super) const ALGORITHM: Algorithm<AllGather> = Algorithm {
    name: "bruck",
    ordered: true,
    scratch: |_| 0,
    cost: |shape| Cost { steps: shape.log(), bytes: shape.share() },
    run: Run::<AllGather>::Messages(|network, args, _| {
        let (buffer, blocks) = args.into_output(network.rank());
        run(network, buffer, blocks)
    }),
};

/// This rank's block must be in its place in `buffer`.
pub(crate) fn run(network: &mut dyn Network, buffer: &mut [u8], blocks: Blocks<'_>) -> Outcome {
    let size = network.size();
    // A run of blocks that wraps round the buffer's end travels as two messages. This gives the
    // two ranges of bytes, and how many of them are in use.
    let messages = |first: usize, count: usize| {
        let wrapped = (first + count).saturating_sub(size);
        let ranges = [blocks.span(first..first + count - wrapped), blocks.span(0..wrapped)];
        (ranges, if wrapped > 0 { 2 } else { 1 })
    };
    for distance in distances(size) {
        let to = network.behind(distance);
        let from = network.ahead(distance);
        let count = distance.min(size - distance);
        let ([out_a, out_b], sends) = messages(network.rank(), count);
        let ([in_a, in_b], recvs) = messages(from, count);
        let [out_a, out_b, in_a, in_b] = disjoint(buffer, [out_a, out_b, in_a, in_b]);
        network.exchange(
            &[(to, &*out_a), (to, out_b)][..sends],
            &mut [(from, in_a), (from, in_b)][..recvs],
        )?;
    }
    Ok(())
}
