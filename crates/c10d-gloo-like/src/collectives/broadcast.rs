//! Broadcast.

use super::blocks::windows;
use super::buffers::Sizes;
use super::{Network, Outcome, Tree};

/// Down a binomial tree: ⌈log₂ P⌉ steps, and N⌈log₂ P⌉ bytes from the root.
pub(super) fn tree(
    network: &mut dyn Network,
    buffer: &mut [u8],
    root: usize,
    sizes: Sizes,
) -> Outcome {
    let tree = Tree::new(network, root);
    for window in windows(buffer.len(), sizes.segment) {
        let segment = &mut buffer[window];
        if let Some(parent) = tree.parent() {
            network.recv(parent, segment)?;
        }
        tree.children().rev().try_for_each(|child| network.send(tree.rank_at(child), segment))?;
    }
    Ok(())
}

/// From rank to rank in a pipeline: P − 2 steps more than there are segments, and N bytes.
pub(super) fn chain(
    network: &mut dyn Network,
    buffer: &mut [u8],
    root: usize,
    sizes: Sizes,
) -> Outcome {
    let (previous, next) = (network.behind(1), network.ahead(1));
    let mut received: Option<&[u8]> = None;
    let mut rest = buffer;
    for window in windows(rest.len(), sizes.segment) {
        let segment = rest.split_off_mut(..window.len()).unwrap_or_default();
        if network.rank() == root {
            network.send(next, segment)?;
        } else {
            network.exchange(
                received.map(|bytes| (next, bytes)).as_slice(),
                &mut [(previous, segment)],
            )?;
            received = (next != root).then_some(segment);
        }
    }
    received.map_or(Ok(()), |last| network.send(next, last))
}
