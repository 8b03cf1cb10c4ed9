//! Down a binomial tree: ⌈log₂ P⌉ steps, and N⌈log₂ P⌉ bytes from the root.

use super::{Args, Broadcast};
use crate::collectives::blocks::windows;
use crate::collectives::buffers::Scratch;
use crate::collectives::cost::Cost;
use crate::collectives::table::{Algorithm, Run};
use crate::collectives::tree::Tree;
use crate::collectives::{Network, Outcome};

pub(super) const ALGORITHM: Algorithm<Broadcast> = Algorithm {
    name: "tree",
    ordered: true,
    scratch: |_| 0,
    cost: |shape| Cost { steps: shape.log(), bytes: shape.bytes * shape.log() },
    run: Run::<Broadcast>::Messages(run),
};

fn run(network: &mut dyn Network, args: Args<'_>, scratch: Scratch<'_>) -> Outcome {
    let Args { buffer, root } = args;
    let tree = Tree::new(network, root);
    for window in windows(buffer.len(), scratch.sizes.segment) {
        let segment = &mut buffer[window];
        if let Some(parent) = tree.parent() {
            network.recv(parent, segment)?;
        }
        for child in tree.children().rev() {
            network.send(tree.rank_at(child), segment)?;
        }
    }
    Ok(())
}
