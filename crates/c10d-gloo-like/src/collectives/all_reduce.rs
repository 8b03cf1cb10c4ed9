//! All-reduce.

use c10d_kernels::Reducer;
use c10d_kernels::Source::{Bytes, Output};

use super::blocks::{Blocks, windows};
use super::buffers::{InOut, Scratch};
use super::{Network, Outcome, distances, reduce_scatter};

/// Recursive doubling: ⌊log₂ P⌋ steps of N bytes. Ranks beyond the largest power of two hand
/// their data to a partner first and get the result last, in two more steps.
///
/// Both ranks of a pair put the lower one's data first, so they compute the same bits.
pub(super) fn doubling(
    network: &mut dyn Network,
    mut data: InOut<'_>,
    reducer: Reducer,
    mut scratch: Scratch<'_>,
) -> Outcome {
    let (rank, size) = (network.rank(), network.size());
    let core = 1 << size.ilog2();
    let landing = scratch.take(scratch.sizes.segment);
    for window in windows(data.len(), landing.len()) {
        let landing = &mut landing[..window.len()];
        let mut data = data.slice(window);
        if rank >= core {
            network.send(rank - core, data.input())?;
            network.recv(rank - core, data.output())?;
            continue;
        }
        let guest = Some(rank + core).filter(|&guest| guest < size);
        let mut folded = false;
        for partner in guest.into_iter().chain(distances(core).map(|distance| rank ^ distance)) {
            let current = if folded { data.output() } else { data.input() };
            network.exchange(
                (partner < core).then_some((partner, current)).as_slice(),
                &mut [(partner, landing)],
            )?;
            let (output, input) = data.parts();
            let (ours, theirs) = (if folded { Output } else { input }, Bytes(landing));
            let reducer = if partner == rank ^ (core / 2) { reducer } else { reducer.partial() };
            reducer.fold(output, if rank < partner { [ours, theirs] } else { [theirs, ours] });
            folded = true;
        }
        guest.map_or(Ok(()), |guest| network.send(guest, data.output()))?;
    }
    Ok(())
}

/// A reduce-scatter and then an all-gather: the steps of both, and 2N(P − 1)/P bytes.
///
/// It goes `span` bytes at a time, so that what was reduced is still in the cache when it is sent.
pub(super) fn in_halves(
    network: &mut dyn Network,
    mut data: InOut<'_>,
    reducer: Reducer,
    mut scratch: Scratch<'_>,
    span: usize,
    reduce_scatter: reduce_scatter::Method,
    all_gather: impl Fn(&mut dyn Network, &mut [u8], Blocks<'_>) -> Outcome,
) -> Outcome {
    for window in windows(data.len(), span) {
        let blocks = Blocks::divide(window.len(), reducer.dtype().size(), network.size());
        let (others, own) = data.slice(window.clone()).split(blocks, network.rank());
        reduce_scatter(network, others, own, reducer, scratch.rest())?;
        all_gather(network, &mut data.output()[window], blocks)?;
    }
    Ok(())
}
