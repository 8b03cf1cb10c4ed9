//! ⌈log₂ P⌉ steps, each of which doubles the run of blocks that a rank holds.

use c10d_core::ranks::distances;

use super::{AllGather, Args};
use crate::collectives::blocks::{Blocks, disjoint};
use crate::collectives::cost::Cost;
use crate::collectives::table::{Algorithm, by_messages};
use crate::collectives::{Lane, Outcome};

pub(super) const ALGORITHM: Algorithm<AllGather> = Algorithm {
    name: "bruck",
    ordered: true,
    scratch: |_| 0,
    cost: |shape| Cost { steps: shape.log(), bytes: shape.share() },
    run: by_messages!(async |lane: Lane<'_>, args: Args<'_>, _| {
        let (buffer, blocks) = args.into_output(lane.rank());
        run(lane, buffer, blocks).await
    }),
};

/// This rank's block must be in its place in `buffer`.
pub(crate) async fn run(lane: Lane<'_>, buffer: &mut [u8], blocks: Blocks<'_>) -> Outcome {
    let size = lane.size();
    // A run of blocks that wraps round the buffer's end travels as two messages. This gives the
    // two ranges of bytes, and how many of them are in use.
    let messages = |first: usize, count: usize| {
        let wrapped = (first + count).saturating_sub(size);
        let ranges = [blocks.span(first..first + count - wrapped), blocks.span(0..wrapped)];
        (ranges, if wrapped > 0 { 2 } else { 1 })
    };
    for distance in distances(size) {
        let to = lane.behind(distance);
        let from = lane.ahead(distance);
        let count = distance.min(size - distance);
        let ([out_a, out_b], sends) = messages(lane.rank(), count);
        let ([in_a, in_b], recvs) = messages(from, count);
        let [out_a, out_b, in_a, in_b] = disjoint(buffer, [out_a, out_b, in_a, in_b]);
        lane.exchange(
            [(to, &*out_a), (to, out_b)].into_iter().take(sends),
            [(from, in_a), (from, in_b)].into_iter().take(recvs),
        )
        .await?;
    }
    Ok(())
}
