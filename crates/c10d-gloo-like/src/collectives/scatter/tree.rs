//! Down a binomial tree: ⌈log₂ P⌉ steps.

use c10d_kernels::copy;

use super::{Args, Scatter};
use crate::collectives::blocks::{Blocks, clip};
use crate::collectives::buffers::Scratch;
use crate::collectives::cost::Cost;
use crate::collectives::table::{Algorithm, by_messages};
use crate::collectives::tree::Tree;
use crate::collectives::{Lane, Outcome};

pub(super) const ALGORITHM: Algorithm<Scatter> = Algorithm {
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
        match tree.parent() {
            Some(parent) => {
                let subtree = positions.span(tree.subtree(tree.position));
                lane.recv(parent, &mut staged[subtree]).await?;
            }
            None => {
                for (position, slot) in positions.split(staged) {
                    copy(slot, &input[blocks.piece(tree.rank_at(position), &window)]);
                }
            }
        }
        for child in tree.children().rev() {
            let subtree = positions.span(tree.subtree(child));
            lane.send(tree.rank_at(child), &staged[subtree]).await?;
        }
        let own = clip(&window, output.len());
        output[own].copy_from_slice(&staged[positions.of(tree.position)]);
    }
    Ok(())
}
