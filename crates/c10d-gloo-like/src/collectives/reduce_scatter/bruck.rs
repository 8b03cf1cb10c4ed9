//! ⌈log₂ P⌉ steps, each of which halves the run of blocks that a rank holds: Bruck's all-gather
//! backwards. The folds form a binomial tree.

use c10d_core::ranks::distances;
use c10d_kernels::Reducer;
use c10d_kernels::Source::{Bytes, Output};

use super::{Args, ReduceScatter};
use crate::collectives::blocks::{Blocks, clip};
use crate::collectives::buffers::{InOut, Others, Scratch};
use crate::collectives::cost::Cost;
use crate::collectives::table::{Algorithm, Run};
use crate::collectives::{Network, Outcome, widened};

pub(super) const ALGORITHM: Algorithm<ReduceScatter> = Algorithm {
    name: "bruck",
    ordered: false,
    scratch: |sizes| widened::scratch(sizes) + 2 * sizes.window,
    cost: |shape| Cost { steps: shape.log(), bytes: shape.share() },
    run: Run::<ReduceScatter>::Messages(|network, args, scratch| {
        let Args { others, own, reducer } = args;
        widened::scattered(network, others, own, reducer, scratch, run)
    }),
};

pub(in crate::collectives) fn run(
    network: &mut dyn Network,
    others: Others<'_>,
    mut own: InOut<'_>,
    reducer: Reducer,
    mut scratch: Scratch<'_>,
) -> Outcome {
    let size = network.size();
    let piece = scratch.sizes.piece(size);
    let held = scratch.take(size * piece);
    let received = scratch.take(size * piece);
    for window in others.blocks.windows(piece) {
        let mut own = own.slice(clip(&window, own.len()));
        // Position i holds the piece for the rank i ahead.
        let offsets =
            others.blocks.packed((0..size).map(|distance| network.ahead(distance)), &window);
        let positions = Blocks::Uneven(&offsets);
        for (position, slot) in positions.split(held) {
            slot.copy_from_slice(others.piece_or(&own, network.ahead(position), &window));
        }
        for distance in distances(size).rev() {
            let count = distance.min(size - distance);
            let kept = positions.span(0..count);
            let sent = positions.span(distance..distance + count);
            let received = &mut received[kept.clone()];
            network.exchange(
                &[(network.ahead(distance), &held[sent])],
                &mut [(network.behind(distance), received)],
            )?;
            if distance > 1 {
                reducer.partial().fold(&mut held[kept], [Output, Bytes(received)]);
            } else {
                reducer.fold(own.output(), [Bytes(&held[kept]), Bytes(received)]);
            }
        }
    }
    Ok(())
}
