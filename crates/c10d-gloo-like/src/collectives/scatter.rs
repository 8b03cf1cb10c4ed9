//! Scatter. Both move N(P − 1)/P bytes out of the root, and only there is `input` used.

use c10d_kernels::copy;
use smallvec::SmallVec;

use super::blocks::{Blocks, clip};
use super::buffers::Scratch;
use super::{Network, Outcome, Tree};

/// Down a binomial tree: ⌈log₂ P⌉ steps.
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
        match tree.parent() {
            Some(parent) => {
                network.recv(parent, &mut staged[positions.span(tree.subtree(tree.position))])?
            }
            None => positions.split(staged).for_each(|(position, slot)| {
                copy(slot, &input[blocks.piece(tree.rank_at(position), &window)])
            }),
        }
        for child in tree.children().rev() {
            network.send(tree.rank_at(child), &staged[positions.span(tree.subtree(child))])?;
        }
        let own = clip(&window, output.len());
        output[own].copy_from_slice(&staged[positions.of(tree.position)]);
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
        return network.recv(root, output);
    }
    let peers = (1..network.size()).map(|distance| network.ahead(distance));
    let sends: SmallVec<[_; 32]> = peers.map(|peer| (peer, &input[blocks.of(peer)])).collect();
    network.exchange(&sends, &mut [])?;
    copy(output, &input[blocks.of(root)]);
    Ok(())
}
