//! Gather. Both move N(P − 1)/P bytes into the root, and only there is `output` used.

use c10d_kernels::copy;
use smallvec::SmallVec;

use super::blocks::{Blocks, clip};
use super::buffers::Scratch;
use super::{Network, Outcome, Tree};

/// Up a binomial tree: ⌈log₂ P⌉ steps.
pub(super) fn tree(
    network: &mut dyn Network,
    input: &[u8],
    output: &mut [u8],
    blocks: Blocks<'_>,
    root: usize,
    mut scratch: Scratch<'_>,
) -> Outcome {
    let (tree, piece) = (Tree::new(network, root), scratch.sizes.piece(network.size()));
    let staged = scratch.take(tree.size * piece);
    for window in blocks.windows(piece) {
        let offsets = blocks.packed((0..tree.size).map(|position| tree.rank_at(position)), &window);
        let positions = Blocks::Uneven(&offsets);
        staged[positions.of(tree.position)].copy_from_slice(&input[clip(&window, input.len())]);
        for child in tree.children() {
            network.recv(tree.rank_at(child), &mut staged[positions.span(tree.subtree(child))])?;
        }
        match tree.parent() {
            Some(parent) => {
                network.send(parent, &staged[positions.span(tree.subtree(tree.position))])?
            }
            None => positions.split(staged).for_each(|(position, bytes)| {
                copy(&mut output[blocks.piece(tree.rank_at(position), &window)], bytes)
            }),
        }
    }
    Ok(())
}

/// One step, with no copy on the way.
pub(super) fn direct(
    network: &mut dyn Network,
    input: &[u8],
    output: &mut [u8],
    blocks: Blocks<'_>,
    root: usize,
) -> Outcome {
    if network.rank() != root {
        return network.send(root, input);
    }
    let mut recvs: SmallVec<[_; 32]> = blocks.split(output).collect();
    copy(recvs.remove(root).1, input);
    network.exchange(&[], &mut recvs)
}
