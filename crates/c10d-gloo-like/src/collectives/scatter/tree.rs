//! Down a binomial tree: ⌈log₂ P⌉ steps.

use c10d_kernels::copy;

use super::{Args, Scatter};
use crate::collectives::blocks::{Blocks, clip};
use crate::collectives::buffers::Scratch;
use crate::collectives::cost::Cost;
use crate::collectives::table::{Algorithm, Run};
use crate::collectives::tree::Tree;
use crate::collectives::{Network, Outcome};

pub(super) const ALGORITHM: Algorithm<Scatter> = Algorithm {
    name: "tree",
    ordered: true,
    scratch: |sizes| sizes.window,
    cost: |shape| Cost { steps: shape.log(), bytes: shape.share() },
    run: Run::<Scatter>::Messages(run),
};

fn run(network: &mut dyn Network, args: Args<'_>, mut scratch: Scratch<'_>) -> Outcome {
    let Args { input, output, blocks, root } = args;
    let tree = Tree::new(network, root);
    let piece = scratch.sizes.piece(network.size());
    let staged = scratch.take(tree.size * piece);
    for window in blocks.windows(piece) {
        let offsets = blocks.packed((0..tree.size).map(|position| tree.rank_at(position)), &window);
        let positions = Blocks::Uneven(&offsets);
        match tree.parent() {
            Some(parent) => {
                let subtree = positions.span(tree.subtree(tree.position));
                network.recv(parent, &mut staged[subtree])?;
            }
            None => {
                for (position, slot) in positions.split(staged) {
                    copy(slot, &input[blocks.piece(tree.rank_at(position), &window)]);
                }
            }
        }
        for child in tree.children().rev() {
            let subtree = positions.span(tree.subtree(child));
            network.send(tree.rank_at(child), &staged[subtree])?;
        }
        let own = clip(&window, output.len());
        output[own].copy_from_slice(&staged[positions.of(tree.position)]);
    }
    Ok(())
}
