//! Each rank but the root folds one block and sends it there: two steps and about N bytes, with a
//! connection to every rank. The root folds a small buffer by itself, and any buffer of two ranks.

use c10d_kernels::Reducer;

use super::{Args, Reduce};
use crate::collectives::blocks::Blocks;
use crate::collectives::buffers::{InOut, Scratch};
use crate::collectives::cost::Cost;
use crate::collectives::fan_in::fold_all;
use crate::collectives::pipeline::pipeline;
use crate::collectives::table::{Algorithm, by_messages};
use crate::collectives::{Lane, Outcome};

pub(super) const ALGORITHM: Algorithm<Reduce> = Algorithm {
    name: "direct",
    ordered: true,
    scratch: |sizes| sizes.window + sizes.segment,
    cost: |shape| Cost {
        steps: shape.log().min(2),
        bytes: shape.bytes.max((shape.bytes / 2).div_ceil(shape.ranks - 1) * 2 * (shape.ranks - 1)),
    },
    run: by_messages!(run),
};

async fn run(lane: Lane<'_>, args: Args<'_>, scratch: Scratch<'_>) -> Outcome {
    let Args { data, reducer, root, .. } = args;
    let piece = scratch.sizes.piece(lane.size());
    let is_shared_out = lane.size() > 2 && data.len() >= scratch.sizes.least(lane.size());
    let windows = data.windows((lane.size() - 1) * piece);
    pipeline(lane, scratch, windows, async |lane, data, scratch| match lane.rank() == root {
        _ if is_shared_out => share_out(lane, data, reducer, root, scratch).await,
        true => fold_all(lane, None.into_iter(), data, reducer, scratch).await,
        false => lane.send(root, data.input()).await,
    })
    .await
}

async fn share_out(
    lane: Lane<'_>,
    mut data: InOut<'_>,
    reducer: Reducer,
    root: usize,
    mut scratch: Scratch<'_>,
) -> Outcome {
    let size = lane.size();
    let blocks =
        Blocks::share_out(data.len(), reducer.dtype().size(), size - 1, scratch.sizes.least(size));
    let owner = |block: usize| (root + 1 + block) % size;
    let own = (0..blocks.ranks()).find(|&block| owner(block) == lane.rank());
    let input = data.input();
    let others = (0..blocks.ranks()).filter(|&block| Some(block) != own);
    let sends = others.map(|block| (owner(block), &input[blocks.of(block)]));
    if let Some(own) = own {
        let result = scratch.take(blocks.of(own).len());
        let own = InOut::Apart(&input[blocks.of(own)], result);
        fold_all(lane, sends, own, reducer, scratch).await?;
        return lane.send(root, result).await;
    }
    lane.exchange(sends, None).await?;
    if lane.rank() == root {
        let results = blocks.split(data.output()).map(|(block, result)| (owner(block), result));
        lane.exchange(None, results).await?;
    }
    Ok(())
}
