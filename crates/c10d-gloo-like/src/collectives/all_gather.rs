//! All-gather. This rank's block is in place at the start. All three move N(P − 1)/P bytes.

use smallvec::SmallVec;

use super::blocks::{Blocks, disjoint};
use super::buffers::Sizes;
use super::{Network, Outcome, distances};

/// ⌈log₂ P⌉ steps, each of which doubles the run of blocks that a rank holds.
pub(crate) fn bruck(network: &mut dyn Network, buffer: &mut [u8], blocks: Blocks<'_>) -> Outcome {
    let size = network.size();
    // A run that wraps round the buffer's end travels as two messages.
    let run = |first: usize, count: usize| {
        let wrapped = (first + count).saturating_sub(size);
        (
            blocks.span(first..first + count - wrapped),
            blocks.span(0..wrapped),
            if wrapped > 0 { 2 } else { 1 },
        )
    };
    for distance in distances(size) {
        let (to, from, count) =
            (network.behind(distance), network.ahead(distance), distance.min(size - distance));
        let ((out_a, out_b, sends), (in_a, in_b, recvs)) =
            (run(network.rank(), count), run(from, count));
        let [out_a, out_b, in_a, in_b] = disjoint(buffer, [out_a, out_b, in_a, in_b]);
        network.exchange(
            &[(to, &*out_a), (to, out_b)][..sends],
            &mut [(from, in_a), (from, in_b)][..recvs],
        )?;
    }
    Ok(())
}

/// P − 1 steps between neighbours.
pub(super) fn ring(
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

/// One step, with a connection to every rank.
pub(super) fn direct(network: &mut dyn Network, buffer: &mut [u8], blocks: Blocks<'_>) -> Outcome {
    let mut recvs: SmallVec<[_; 32]> = blocks.split(buffer).collect();
    let (_, own) = recvs.remove(network.rank());
    let sends: SmallVec<[_; 32]> =
        (1..network.size()).map(|distance| (network.ahead(distance), &*own)).collect();
    network.exchange(&sends, &mut recvs)
}
