//! The ring's reduce-scatter and all-gather: 2(P − 1) steps between neighbours.

use super::{AllReduce, Args};
use crate::collectives::blocks::Blocks;
use crate::collectives::buffers::Scratch;
use crate::collectives::cost::Cost;
use crate::collectives::pipeline::pipeline;
use crate::collectives::table::{Algorithm, by_messages};
use crate::collectives::{Lane, Outcome, all_gather, reduce_scatter, widened};

pub(super) const ALGORITHM: Algorithm<AllReduce> = Algorithm {
    name: "ring",
    ordered: false,
    scratch: |sizes| 3 * sizes.segment,
    cost: |shape| Cost { steps: 2 * (shape.ranks - 1), bytes: 2 * shape.share() },
    run: by_messages!(run),
};

async fn run(lane: Lane<'_>, args: Args<'_>, scratch: Scratch<'_>) -> Outcome {
    let Args { data, reducer } = args;
    let len = lane.size() * widened::fitting(lane, reducer, scratch.sizes.segment);
    pipeline(lane, scratch, data.windows(len), async |lane, mut data, scratch| {
        let blocks = Blocks::divide(data.len(), reducer.dtype().size(), lane.size());
        let (others, own) = data.slice(0..blocks.total()).split(blocks, lane.rank());
        reduce_scatter::ring::window(lane, others, (0..blocks.longest(), own), reducer, scratch)
            .await?;
        all_gather::ring::window(
            lane,
            blocks.split(data.output()).map(|(_, block)| block).collect(),
        )
        .await
    })
    .await
}
