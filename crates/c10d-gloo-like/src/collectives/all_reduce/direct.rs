//! Each rank folds one block and sends it to all: two steps with a connection to every rank, and one
//! fold. A small buffer has fewer blocks than ranks, and so takes fewer messages.

use c10d_kernels::Reducer;

use super::{AllReduce, Args};
use crate::collectives::blocks::Blocks;
use crate::collectives::buffers::{InOut, Scratch};
use crate::collectives::cost::Cost;
use crate::collectives::fan_in::fold_all;
use crate::collectives::pipeline::pipeline;
use crate::collectives::table::{Algorithm, by_messages};
use crate::collectives::{Lane, Outcome, all_gather};

pub(super) const ALGORITHM: Algorithm<AllReduce> = Algorithm {
    name: "direct",
    ordered: true,
    scratch: |sizes| sizes.window,
    cost: |shape| Cost { steps: 2, bytes: 2 * shape.share() },
    run: by_messages!(run),
};

async fn run(lane: Lane<'_>, args: Args<'_>, scratch: Scratch<'_>) -> Outcome {
    let Args { data, reducer } = args;
    let len = lane.size() * scratch.sizes.piece(lane.size());
    pipeline(lane, scratch, data.windows(len), async |lane, data, scratch| {
        window(lane, data, reducer, scratch).await
    })
    .await
}

async fn window(
    lane: Lane<'_>,
    mut data: InOut<'_>,
    reducer: Reducer,
    scratch: Scratch<'_>,
) -> Outcome {
    let rank = lane.rank();
    let blocks = Blocks::share_out(
        data.len(),
        reducer.dtype().size(),
        lane.size(),
        scratch.sizes.least(lane.size()),
    );
    let owners = || lane.others().filter(|&other| other < blocks.ranks());
    if rank >= blocks.ranks() {
        let input = data.input();
        lane.exchange(owners().map(|owner| (owner, &input[blocks.of(owner)])), None).await?;
        return lane.exchange(None, blocks.split(data.output())).await;
    }
    let (others, own) = data.slice(0..blocks.total()).split(blocks, rank);
    let sends = owners().map(|owner| (owner, others.piece(owner, &(0..blocks.longest()))));
    fold_all(lane, sends, own, reducer, scratch).await?;
    all_gather::direct::run(lane, data.output(), blocks).await
}
