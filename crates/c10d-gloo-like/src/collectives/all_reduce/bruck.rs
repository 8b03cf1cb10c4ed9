//! Bruck's reduce-scatter and all-gather: 2⌈log₂ P⌉ steps.

use c10d_kernels::Reducer;

use super::{AllReduce, Args};
use crate::collectives::blocks::Blocks;
use crate::collectives::buffers::{InOut, Scratch};
use crate::collectives::cost::Cost;
use crate::collectives::table::{Algorithm, by_messages};
use crate::collectives::{Lane, Outcome, all_gather, reduce_scatter, widened};

pub(super) const ALGORITHM: Algorithm<AllReduce> = Algorithm {
    name: "bruck",
    ordered: false,
    scratch: |sizes| 3 * sizes.window,
    cost: |shape| Cost { steps: 2 * shape.log(), bytes: 2 * shape.share() },
    run: by_messages!(run),
};

async fn run(lane: Lane<'_>, args: Args<'_>, scratch: Scratch<'_>) -> Outcome {
    let Args { data, reducer } = args;
    let len = lane.size() * scratch.sizes.piece(lane.size());
    widened::whole(lane, data, reducer, len, scratch, window).await
}

async fn window(
    lane: Lane<'_>,
    mut data: InOut<'_>,
    reducer: Reducer,
    scratch: Scratch<'_>,
) -> Outcome {
    let blocks = Blocks::divide(data.len(), reducer.dtype().size(), lane.size());
    let (others, own) = data.slice(0..blocks.total()).split(blocks, lane.rank());
    reduce_scatter::bruck::window(lane, others, (0..blocks.longest(), own), reducer, scratch)
        .await?;
    all_gather::bruck::run(lane, data.output(), blocks).await
}
