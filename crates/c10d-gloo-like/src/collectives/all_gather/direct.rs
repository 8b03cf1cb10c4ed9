//! One step, with a connection to every rank.

use smallvec::SmallVec;

use super::AllGather;
use crate::collectives::blocks::Blocks;
use crate::collectives::cost::Cost;
use crate::collectives::table::{Algorithm, Run};
use crate::collectives::{Network, Outcome};

pub(super) const ALGORITHM: Algorithm<AllGather> = Algorithm {
    name: "direct",
    ordered: true,
    scratch: |_| 0,
    cost: |shape| Cost { steps: 1, bytes: shape.share() },
    run: Run::<AllGather>::Messages(|network, args, _| {
        let (buffer, blocks) = args.into_output(network.rank());
        run(network, buffer, blocks)
    }),
};

/// This rank's block must be in its place in `buffer`.
pub(in crate::collectives) fn run(
    network: &mut dyn Network,
    buffer: &mut [u8],
    blocks: Blocks<'_>,
) -> Outcome {
    let mut recvs: SmallVec<[_; 32]> = blocks.split(buffer).collect();
    let (_, own) = recvs.remove(network.rank());
    let sends: SmallVec<[_; 32]> =
        (1..network.size()).map(|distance| (network.ahead(distance), &*own)).collect();
    network.exchange(&sends, &mut recvs)
}
