//! Broadcast.

use super::blocks::windows;
use super::buffers::Sizes;
use super::{Outcome, Transport, Tree};

/// Down a binomial tree: ⌈log₂ P⌉ steps, and N⌈log₂ P⌉ bytes from the root.
pub(super) fn tree(
    transport: &mut dyn Transport,
    buffer: &mut [u8],
    root: usize,
    sizes: Sizes,
) -> Outcome {
    let tree = Tree::new(transport, root);
    for window in windows(buffer.len(), sizes.segment) {
        let segment = &mut buffer[window];
        if let Some(parent) = tree.parent() {
            transport.recv(parent, segment)?;
        }
        tree.children().rev().try_for_each(|child| transport.send(tree.rank_at(child), segment))?;
    }
    Ok(())
}

/// From rank to rank in a pipeline: P − 2 steps more than there are segments, and N bytes.
pub(super) fn chain(
    transport: &mut dyn Transport,
    buffer: &mut [u8],
    root: usize,
    sizes: Sizes,
) -> Outcome {
    let (previous, next) = (transport.behind(1), transport.ahead(1));
    let mut received: Option<&[u8]> = None;
    let mut rest = buffer;
    for window in windows(rest.len(), sizes.segment) {
        let segment = rest.split_off_mut(..window.len()).unwrap_or_default();
        if transport.rank() == root {
            transport.send(next, segment)?;
        } else {
            transport.exchange(
                received.map(|bytes| (next, bytes)).as_slice(),
                &mut [(previous, segment)],
            )?;
            received = (next != root).then_some(segment);
        }
    }
    received.map_or(Ok(()), |last| transport.send(next, last))
}
