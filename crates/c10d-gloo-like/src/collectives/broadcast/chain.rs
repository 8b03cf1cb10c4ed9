//! From rank to rank in a pipeline: P − 2 steps more than there are segments, and N bytes.

use super::{Args, Broadcast};
use crate::collectives::blocks::windows;
use crate::collectives::buffers::Scratch;
use crate::collectives::cost::Cost;
use crate::collectives::table::{Algorithm, Run};
use crate::collectives::{Network, Outcome};

pub(super) const ALGORITHM: Algorithm<Broadcast> = Algorithm {
    name: "chain",
    ordered: true,
    scratch: |_| 0,
    cost: |shape| Cost { steps: shape.ranks - 1, bytes: shape.bytes },
    run: Run::<Broadcast>::Messages(run),
};

fn run(network: &mut dyn Network, args: Args<'_>, scratch: Scratch<'_>) -> Outcome {
    let Args { buffer, root } = args;
    let (previous, next) = (network.behind(1), network.ahead(1));
    let mut received: Option<&[u8]> = None;
    let mut rest = buffer;
    for window in windows(rest.len(), scratch.sizes.segment) {
        let segment = rest.split_off_mut(..window.len()).unwrap_or_default();
        if network.rank() == root {
            network.send(next, segment)?;
        } else {
            let forward = received.map(|bytes| (next, bytes));
            network.exchange(forward.as_slice(), &mut [(previous, segment)])?;
            received = (next != root).then_some(segment);
        }
    }
    if let Some(last) = received {
        network.send(next, last)?;
    }
    Ok(())
}
