//! One step, with no copy on the way.

use c10d_kernels::copy;
use smallvec::SmallVec;

use super::{Args, Gather};
use crate::collectives::buffers::Scratch;
use crate::collectives::cost::Cost;
use crate::collectives::table::{Algorithm, Run};
use crate::collectives::{Network, Outcome};

pub(super) const ALGORITHM: Algorithm<Gather> = Algorithm {
    name: "direct",
    ordered: true,
    scratch: |_| 0,
    cost: |shape| Cost { steps: 1, bytes: shape.share() },
    run: Run::<Gather>::Messages(run),
};

fn run(network: &mut dyn Network, args: Args<'_>, _: Scratch<'_>) -> Outcome {
    let Args { input, output, blocks, root } = args;
    if network.rank() != root {
        return network.send(root, input);
    }
    let mut recvs: SmallVec<[_; 32]> = blocks.split(output).collect();
    copy(recvs.remove(root).1, input);
    network.exchange(&[], &mut recvs)
}
