//! ⌈(P − 1)/8⌉ steps and N(P − 1)/P bytes, with no copy on the way.

use std::mem;

use c10d_kernels::copy;
use smallvec::SmallVec;

use super::{AllToAll, Args};
use crate::collectives::buffers::Scratch;
use crate::collectives::cost::Cost;
use crate::collectives::table::{Algorithm, Run};
use crate::collectives::{Network, Outcome};

pub(super) const ALGORITHM: Algorithm<AllToAll> = Algorithm {
    name: "pairwise",
    ordered: true,
    scratch: |_| 0,
    cost: |shape| Cost { steps: (shape.ranks - 1).div_ceil(PEERS_PER_STEP), bytes: shape.share() },
    run: Run::<AllToAll>::Messages(run),
};

/// How many peers a rank exchanges with at once. More would only crowd the links.
const PEERS_PER_STEP: usize = 8;

fn run(network: &mut dyn Network, args: Args<'_>, _: Scratch<'_>) -> Outcome {
    let Args { input, output, send, recv, .. } = args;
    let rank = network.rank();
    let size = network.size();
    let mut recv_blocks: SmallVec<[_; 32]> = recv.split(output).map(|(_, block)| block).collect();
    copy(recv_blocks[rank], &input[send.of(rank)]);
    for first in (1..size).step_by(PEERS_PER_STEP) {
        let batch = first..size.min(first + PEERS_PER_STEP);
        let sends: SmallVec<[_; PEERS_PER_STEP]> = batch
            .clone()
            .map(|distance| network.ahead(distance))
            .map(|to| (to, &input[send.of(to)]))
            .collect();
        let mut recvs: SmallVec<[_; PEERS_PER_STEP]> = batch
            .map(|distance| network.behind(distance))
            .map(|from| (from, mem::take(&mut recv_blocks[from])))
            .collect();
        network.exchange(&sends, &mut recvs)?;
    }
    Ok(())
}
