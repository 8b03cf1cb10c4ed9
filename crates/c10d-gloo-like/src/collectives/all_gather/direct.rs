//! One step, with a connection to every rank.

use smallvec::SmallVec;

use super::{AllGather, Args};
use crate::collectives::blocks::Blocks;
use crate::collectives::cost::Cost;
use crate::collectives::table::{Algorithm, by_messages};
use crate::collectives::{Lane, Outcome};

pub(super) const ALGORITHM: Algorithm<AllGather> = Algorithm {
    name: "direct",
    ordered: true,
    scratch: |_| 0,
    cost: |shape| Cost { steps: 1, bytes: shape.share() },
    run: by_messages!(async |lane: Lane<'_>, args: Args<'_>, _| {
        let (buffer, blocks) = args.into_output(lane.rank());
        run(lane, buffer, blocks).await
    }),
};

/// This rank's block must be in its place in `buffer`. Ranks beyond the `blocks` are only sent it.
pub(in crate::collectives) async fn run(
    lane: Lane<'_>,
    buffer: &mut [u8],
    blocks: Blocks<'_>,
) -> Outcome {
    let mut recvs: SmallVec<[_; 32]> = blocks.split(buffer).collect();
    let (_, own) = recvs.remove(lane.rank());
    lane.exchange(lane.others().map(|peer| (peer, &*own)), recvs.drain(..)).await
}
