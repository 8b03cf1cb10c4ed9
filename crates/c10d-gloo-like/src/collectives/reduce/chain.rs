//! From rank to rank: P − 1 steps, or one more if the fold is in rank order, and N bytes.

use c10d_kernels::Reducer;
use c10d_kernels::Source::{Bytes, Output};

use super::{Args, Reduce};
use crate::collectives::buffers::{InOut, Scratch};
use crate::collectives::cost::Cost;
use crate::collectives::table::{Algorithm, by_messages};
use crate::collectives::{Lane, Outcome, widened};

pub(super) const ALGORITHM: Algorithm<Reduce> = Algorithm {
    name: "chain",
    ordered: true,
    scratch: |sizes| 2 * sizes.segment,
    cost: |shape| Cost { steps: shape.ranks - 1, bytes: shape.bytes },
    run: by_messages!(run),
};

async fn run(lane: Lane<'_>, args: Args<'_>, scratch: Scratch<'_>) -> Outcome {
    let Args { data, reducer, root, ordered } = args;
    let last = if ordered { lane.size() - 1 } else { root };
    let len = scratch.sizes.segment;
    widened::whole(lane, data, reducer, len, scratch, async |lane, data, reducer, scratch| {
        window(lane, data, reducer, last, root, scratch).await
    })
    .await
}

/// The fold goes round the group and ends at rank `last`, which forwards the result to the root.
async fn window(
    lane: Lane<'_>,
    mut data: InOut<'_>,
    reducer: Reducer,
    last: usize,
    root: usize,
    mut scratch: Scratch<'_>,
) -> Outcome {
    let rank = lane.rank();
    if lane.behind(1) == last {
        lane.send(lane.ahead(1), data.input()).await?;
    } else {
        let partial = scratch.take(data.len());
        lane.recv(lane.behind(1), partial).await?;
        if rank == last && rank == root {
            let (output, input) = data.parts();
            reducer.fold(output, [Bytes(partial), input]);
            return Ok(());
        }
        let (reducer, next) =
            if rank == last { (reducer, root) } else { (reducer.partial(), lane.ahead(1)) };
        reducer.fold(partial, [Output, Bytes(data.input())]);
        lane.send(next, partial).await?;
    }
    if rank == root {
        lane.recv(last, data.output()).await?;
    }
    Ok(())
}
