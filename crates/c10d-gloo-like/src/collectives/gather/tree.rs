//! Up a binomial tree: ⌈log₂ P⌉ steps.

use c10d_kernels::copy;

use super::{Args, Gather};
use crate::collectives::blocks::{Blocks, clip};
use crate::collectives::buffers::Scratch;
use crate::collectives::cost::Cost;
use crate::collectives::table::{Algorithm, by_messages};
use crate::collectives::tree::Tree;
use crate::collectives::{Lane, Outcome};

pub(super) const ALGORITHM: Algorithm<Gather> = Algorithm {
    name: "tree",
    ordered: true,
    scratch: |sizes| sizes.window,
    cost: |shape| Cost { steps: shape.log(), bytes: shape.share() },
    run: by_messages!(run),
};

async fn run(lane: Lane<'_>, args: Args<'_>, mut scratch: Scratch<'_>) -> Outcome {
    let Args { input, output, blocks, root } = args;
    let tree = Tree::new(lane, root);
    let piece = scratch.sizes.piece(lane.size());
    let staged = scratch.take(tree.size * piece);
    for window in blocks.windows(piece) {
        let offsets = blocks.packed((0..tree.size).map(|position| tree.rank_at(position)), &window);
        let positions = Blocks::Uneven(&offsets);
        staged[positions.of(tree.position)].copy_from_slice(&input[clip(&window, input.len())]);
        for child in tree.children() {
            let subtree = positions.span(tree.subtree(child));
            lane.recv(tree.rank_at(child), &mut staged[subtree]).await?;
        }
        match tree.parent() {
            Some(parent) => {
                let subtree = positions.span(tree.subtree(tree.position));
                lane.send(parent, &staged[subtree]).await?;
            }
            None => {
                for (position, bytes) in positions.split(staged) {
                    copy(&mut output[blocks.piece(tree.rank_at(position), &window)], bytes);
                }
            }
        }
    }
    Ok(())
}
