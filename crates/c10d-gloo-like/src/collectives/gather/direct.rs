//! One step, with no copy on the way.

use c10d_kernels::copy;
use smallvec::SmallVec;

use super::{Args, Gather};
use crate::collectives::buffers::Scratch;
use crate::collectives::cost::Cost;
use crate::collectives::table::{Algorithm, by_messages};
use crate::collectives::{Lane, Outcome};

pub(super) const ALGORITHM: Algorithm<Gather> = Algorithm {
    name: "direct",
    ordered: true,
    scratch: |_| 0,
    cost: |shape| Cost { steps: 1, bytes: shape.share() },
    run: by_messages!(run),
};

async fn run(lane: Lane<'_>, args: Args<'_>, _: Scratch<'_>) -> Outcome {
    let Args { input, output, blocks, root } = args;
    if lane.rank() != root {
        return lane.send(root, input).await;
    }
    let mut recvs: SmallVec<[_; 32]> = blocks.split(output).collect();
    copy(recvs.remove(root).1, input);
    lane.exchange(None, recvs.drain(..)).await
}
