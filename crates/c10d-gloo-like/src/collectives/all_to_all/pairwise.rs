//! N(P − 1)/P bytes, with no copy on the way: in ⌈(P − 1)/32⌉ steps, or for long blocks ⌈(P − 1)/4⌉.

use std::mem;

use c10d_kernels::copy;
use smallvec::SmallVec;

use super::{AllToAll, Args};
use crate::collectives::buffers::Scratch;
use crate::collectives::cost::Cost;
use crate::collectives::table::{Algorithm, by_messages};
use crate::collectives::{Lane, Outcome};
use crate::select::{BRIEF, FEW};

pub(super) const ALGORITHM: Algorithm<AllToAll> = Algorithm {
    name: "pairwise",
    ordered: true,
    scratch: |_| 0,
    cost: |shape| Cost {
        steps: (shape.ranks - 1).div_ceil(peers_per_step(shape.bytes / shape.ranks)),
        bytes: shape.share(),
    },
    run: by_messages!(run),
};

/// How many peers a rank exchanges with at once. More would only crowd the links. Ranks may differ
/// in this, since all go through their peers in the same order.
fn peers_per_step(block: usize) -> usize {
    if block <= BRIEF { FEW } else { 4 }
}

async fn run(lane: Lane<'_>, args: Args<'_>, _: Scratch<'_>) -> Outcome {
    let Args { input, output, send, recv, .. } = args;
    let rank = lane.rank();
    let size = lane.size();
    let mut recv_blocks: SmallVec<[_; 32]> = recv.split(output).map(|(_, block)| block).collect();
    copy(recv_blocks[rank], &input[send.of(rank)]);
    let at_once = peers_per_step(send.total() / size);
    for first in (1..size).step_by(at_once) {
        let batch = first..size.min(first + at_once);
        let sends = batch.clone().map(|distance| lane.ahead(distance));
        let recvs = batch.map(|distance| lane.behind(distance));
        lane.exchange(
            sends.map(|to| (to, &input[send.of(to)])),
            recvs.map(|from| (from, mem::take(&mut recv_blocks[from]))),
        )
        .await?;
    }
    Ok(())
}
