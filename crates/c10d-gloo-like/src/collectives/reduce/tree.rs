//! Up a binomial tree: ⌈log₂ P⌉ steps, and N⌈log₂ P⌉ bytes into the root.

use c10d_kernels::Reducer;
use c10d_kernels::Source::{Bytes, Output};

use super::{Args, Reduce};
use crate::collectives::buffers::{InOut, Scratch};
use crate::collectives::cost::Cost;
use crate::collectives::table::{Algorithm, by_messages};
use crate::collectives::tree::Tree;
use crate::collectives::{Lane, Outcome, widened};

pub(super) const ALGORITHM: Algorithm<Reduce> = Algorithm {
    name: "tree",
    ordered: false,
    scratch: |sizes| 3 * sizes.segment,
    cost: |shape| Cost { steps: shape.log(), bytes: shape.bytes * shape.log() },
    run: by_messages!(run),
};

async fn run(lane: Lane<'_>, args: Args<'_>, scratch: Scratch<'_>) -> Outcome {
    let Args { data, reducer, root, .. } = args;
    let tree = Tree::new(lane, root);
    let len = scratch.sizes.segment;
    widened::whole(lane, data, reducer, len, scratch, async |lane, data, reducer, scratch| {
        window(lane, tree, data, reducer, scratch).await
    })
    .await
}

async fn window(
    lane: Lane<'_>,
    tree: Tree,
    mut data: InOut<'_>,
    reducer: Reducer,
    mut scratch: Scratch<'_>,
) -> Outcome {
    let partial = scratch.take(data.len());
    let received = scratch.take(data.len());
    let last = tree.children().next_back();
    for (index, child) in tree.children().enumerate() {
        lane.recv(tree.rank_at(child), received).await?;
        if tree.parent().is_none() && Some(child) == last {
            let (output, input) = data.parts();
            let so_far = if index == 0 { input } else { Bytes(partial) };
            reducer.fold(output, [so_far, Bytes(received)]);
        } else {
            let so_far = if index == 0 { Bytes(data.input()) } else { Output };
            reducer.partial().fold(partial, [so_far, Bytes(received)]);
        }
    }
    if let Some(parent) = tree.parent() {
        lane.send(parent, if last.is_some() { partial } else { data.input() }).await?;
    }
    Ok(())
}
