//! One step, with no copy on the way.

use c10d_kernels::copy;
use smallvec::SmallVec;

use super::{Args, Scatter};
use crate::collectives::buffers::Scratch;
use crate::collectives::cost::Cost;
use crate::collectives::table::{Algorithm, Run};
use crate::collectives::{Network, Outcome};

pub(super) const ALGORITHM: Algorithm<Scatter> = Algorithm {
    name: "direct",
    ordered: true,
    scratch: |_| 0,
    cost: |shape| Cost { steps: 1, bytes: shape.share() },
    run: Run::<Scatter>::Messages(run),
};

fn run(network: &mut dyn Network, args: Args<'_>, _: Scratch<'_>) -> Outcome {
    let Args { input, output, blocks, root } = args;
    if network.rank() != root {
        return network.recv(root, output);
    }
    let peers = (1..network.size()).map(|distance| network.ahead(distance));
    let sends: SmallVec<[_; 32]> = peers.map(|peer| (peer, &input[blocks.of(peer)])).collect();
    network.exchange(&sends, &mut [])?;
    copy(output, &input[blocks.of(root)]);
    Ok(())
}
