//! ⌈log₂ P⌉ steps, each of which halves the run of blocks that a rank holds: Bruck's all-gather
//! backwards. The folds form a binomial tree.

use std::ops::Range;

use c10d_core::ranks::distances;
use c10d_kernels::Reducer;
use c10d_kernels::Source::{Bytes, Output};

use super::{Args, ReduceScatter};
use crate::collectives::blocks::Blocks;
use crate::collectives::buffers::{InOut, Others, Scratch};
use crate::collectives::cost::Cost;
use crate::collectives::pipeline::pipeline;
use crate::collectives::table::{Algorithm, by_messages};
use crate::collectives::{Lane, Outcome, widened};

pub(super) const ALGORITHM: Algorithm<ReduceScatter> = Algorithm {
    name: "bruck",
    ordered: false,
    scratch: |sizes| 3 * sizes.window,
    cost: |shape| Cost { steps: shape.log(), bytes: shape.share() },
    run: by_messages!(run),
};

async fn run(lane: Lane<'_>, args: Args<'_>, scratch: Scratch<'_>) -> Outcome {
    let Args { others, own, reducer } = args;
    let len = widened::fitting(lane, reducer, scratch.sizes.piece(lane.size()));
    pipeline(lane, scratch, own.pieces(others.blocks, len), async |lane, piece, scratch| {
        widened::scattered(lane, others, piece, reducer, scratch, window).await
    })
    .await
}

pub(in crate::collectives) async fn window(
    lane: Lane<'_>,
    others: Others<'_>,
    (window, mut own): (Range<usize>, InOut<'_>),
    reducer: Reducer,
    mut scratch: Scratch<'_>,
) -> Outcome {
    let size = lane.size();
    // Position i holds the piece for the rank i ahead.
    let offsets = others.blocks.packed((0..size).map(|distance| lane.ahead(distance)), &window);
    let positions = Blocks::Uneven(&offsets);
    let held = scratch.take(positions.total());
    let received = scratch.take(positions.total());
    for (position, slot) in positions.split(held) {
        slot.copy_from_slice(others.piece_or(&own, lane.ahead(position), &window));
    }
    for distance in distances(size).rev() {
        let count = distance.min(size - distance);
        let kept = positions.span(0..count);
        let sent = positions.span(distance..distance + count);
        let received = &mut received[kept.clone()];
        lane.exchange(
            [(lane.ahead(distance), &held[sent])],
            [(lane.behind(distance), &mut *received)],
        )
        .await?;
        if distance > 1 {
            reducer.partial().fold(&mut held[kept], [Output, Bytes(received)]);
        } else {
            reducer.fold(own.output(), [Bytes(&held[kept]), Bytes(received)]);
        }
    }
    Ok(())
}
